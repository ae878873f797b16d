/* Finds a request's route, and lets it in or says why not. */
#include "ports/control/handlers.h"

#include "core/base/clock.h"
#include "core/base/cut.h"
#include "ports/control/status/page.h"

static int serve_snapshot(kvr_exchange *exchange) {
    kvr_replica_serve_snapshot(exchange->daemon->replica, exchange->call, exchange->request);
    return KVR_ANSWERED;
}

static int serve_page(kvr_exchange *exchange) {
    kvr_page_serve(exchange->call);
    return KVR_ANSWERED;
}

static int serve_history(kvr_exchange *exchange) {
    kvr_history_write(&exchange->daemon->history, exchange->now_s, exchange->out);
    return 200;
}

typedef struct {
    const char *method;
    const char *path;
    int (*serve)(kvr_exchange *exchange);
    bool open;      /* to anyone, with no token */
    bool json_body; /* it needs one */
} route;

/* The busiest come first. docs/openapi.json describes each. */
static const route routes[] = {
    {"POST", "/route", kvr_serve_route, .json_body = true},
    {"POST", "/query", kvr_serve_query, .json_body = true},
    {"POST", "/query_by_hash", kvr_serve_query_by_hash, .json_body = true},
    {"POST", "/reservations/{id}/prefill_complete", .serve = kvr_serve_prefill_complete},
    {"DELETE", "/reservations/{id}", .serve = kvr_serve_release},
    {"GET", "/health", kvr_serve_health, .open = true},
    {"GET", "/ready", kvr_serve_ready, .open = true},
    {"GET", "/metrics", kvr_serve_metrics, .open = true},
    {"POST", "/register", kvr_serve_register, .json_body = true},
    {"POST", "/unregister", kvr_serve_unregister, .json_body = true},
    {"POST", "/drain", kvr_serve_drain, .json_body = true},
    {"POST", "/undrain", kvr_serve_undrain, .json_body = true},
    {"GET", "/workers", .serve = kvr_serve_workers},
    {"GET", "/decisions", .serve = kvr_serve_decisions},
    {"GET", "/decisions/{id}", .serve = kvr_serve_decision},
    {"GET", "/policy", .serve = kvr_serve_policy},
    {"POST", "/reload", .serve = kvr_serve_reload},
    {"GET", "/snapshot", .serve = serve_snapshot},
    {"GET", "/history", .serve = serve_history},
    {"GET", "/", serve_page, .open = true},
};

enum { NO_ROUTE = KVR_COUNT(routes) };
_Static_assert(KVR_COUNT(routes) < KVR_MAX_ROUTES, "each route needs its counters");

static bool matches(const char *pattern, kvr_text path, kvr_text *id) {
    const char *at = path.data;
    const char *end = path.data + path.size;
    while (at < end && *pattern) {
        if (*pattern == '{') {
            const char *slash = memchr(at, '/', (size_t)(end - at));
            *id = (kvr_text){at, (size_t)((slash ? slash : end) - at)};
            at += id->size;
            pattern += strlen("{id}");
        } else if (*pattern++ != *at++) {
            return false;
        }
    }
    return at == end && !*pattern;
}

static bool takes_method(const route *found, const char *method) {
    return strcmp(method, found->method) == 0 ||
           (strcmp(method, "HEAD") == 0 && strcmp(found->method, "GET") == 0);
}

/* application/json, or application/ANY+json, with or without parameters. */
static bool is_json(kvr_text type) {
    type = kvr_text_cut(&type, ';');
    while (type.size > 0 && type.data[type.size - 1] == ' ') {
        type.size--;
    }
    size_t head = strlen("application/");
    size_t tail = strlen("+json");
    return kvr_text_is_nocase(type, "application/json") ||
           (type.size > head + tail &&
            kvr_text_is_nocase((kvr_text){type.data, head}, "application/") &&
            kvr_text_is_nocase((kvr_text){type.data + type.size - tail, tail}, "+json"));
}

static int refuse_path(kvr_exchange *exchange) {
    kvr_text path = exchange->request->path;
    const char *paths[NO_ROUTE];
    for (size_t i = 0; i < NO_ROUTE; i++) {
        paths[i] = routes[i].path;
    }
    const char *close = kvr_text_suggest(path, paths, NO_ROUTE);
    if (kvr_text_starts(path, "/v1/")) {
        return kvr_refuse(exchange, 404,
                          "this is the control port; send inference to the one that --proxy opens");
    }
    return kvr_refuse(exchange, 404, "no such route%s%s%s", close ? "; did you mean " : "",
                      close ? close : "", close ? "?" : "");
}

static int refuse_method(kvr_exchange *exchange, const route *found) {
    exchange->headers = strcmp(found->method, "GET") == 0    ? "Allow: GET, HEAD\r\n"
                        : strcmp(found->method, "POST") == 0 ? "Allow: POST\r\n"
                                                             : "Allow: DELETE\r\n";
    return kvr_refuse(exchange, 405, "%s takes %s, not %s", found->path, found->method,
                      exchange->request->method);
}

static int dispatch(kvr_exchange *exchange, const route *found) {
    const kvr_http_request *request = exchange->request;
    if (!found) {
        return refuse_path(exchange);
    }
    if (!takes_method(found, request->method)) {
        return refuse_method(exchange, found);
    }
    int refusal = found->open ? 0 : kvr_access_check(exchange);
    if (refusal) {
        return refusal;
    }
    if (found->json_body && !is_json(kvr_http_header(request->headers, "content-type"))) {
        return kvr_refuse(exchange, 415, "send the header Content-Type: application/json");
    }
    return found->serve(exchange);
}

void kvr_control_handle(void *context, kvr_http_call *call, const kvr_http_request *request) {
    kvr_daemon *daemon = context;
    kvr_exchange exchange = {.daemon = daemon,
                             .call = call,
                             .request = request,
                             .now_s = kvr_now_s(),
                             .out = &daemon->scratch.reply,
                             .content_type = "application/json"};
    size_t at = 0;
    while (at < NO_ROUTE && !matches(routes[at].path, request->path, &exchange.id)) {
        at++;
    }
    exchange.replies = daemon->replies[at];
    kvr_buf_clear(exchange.out);
    kvr_router_set_time(daemon->router, exchange.now_s);
    int status = dispatch(&exchange, at < NO_ROUTE ? &routes[at] : NULL);
    if (status != KVR_ANSWERED) {
        kvr_exchange_finish(&exchange, status);
    }
}

void kvr_control_write_metrics(const kvr_daemon *daemon, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_control_replies_total", KVR_COUNTER,
                    "Replies of the control port's API, by route and class of status.");
    for (size_t at = 0; at <= NO_ROUTE; at++) {
        for (size_t kind = 0; kind < KVR_STATUS_CLASSES; kind++) {
            const char status[] = {(char)('0' + kind), 'x', 'x', '\0'};
            const char *path = at < NO_ROUTE ? routes[at].path : "other";
            if (daemon->replies[at][kind] > 0) {
                kvr_prom_sample(prom, KVR_LABELS("route", path, "status", status),
                                (double)daemon->replies[at][kind]);
            }
        }
    }
    kvr_prom_family(prom, "kvroute_control_denied_total", KVR_COUNTER,
                    "Requests that lacked the token, or came from another site's page.");
    kvr_prom_sample(prom, KVR_LABELS("reason", "token"), (double)daemon->denied[KVR_DENIED_TOKEN]);
    kvr_prom_sample(prom, KVR_LABELS("reason", "origin"),
                    (double)daemon->denied[KVR_DENIED_ORIGIN]);
}
