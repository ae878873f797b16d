/* Finds a request's route, and lets it in or says why not. */
#include "ports/control/handlers.h"

#include "core/base/clock.h"
#include "core/base/cut.h"
#include "ports/control/status/page.h"

static int serve_snapshot(kvr_control_call *call) {
    kvr_replica_serve_snapshot(call->control->replica, call->call, call->request);
    return KVR_ANSWERED;
}

static int serve_page(kvr_control_call *call) {
    kvr_page_serve(call->call);
    return KVR_ANSWERED;
}

static int serve_history(kvr_control_call *call) {
    kvr_history_write(&call->control->history, call->now_s, call->out);
    return 200;
}

static int serve_summary(kvr_control_call *call) {
    kvr_control *control = call->control;
    kvr_buf *out = call->out;
    kvr_json_open(out, '{');
    kvr_summary_write(&control->summary, kvr_decisions_open(control->decisions), call->now_s, out);
    kvr_router_stats stats;
    kvr_router_get_stats(control->router, &stats);
    kvr_write_refusals(stats.refusals, stats.refusal_count, kvr_json_key(out, "refused_events"));
    kvr_json_close(out, '}');
    return 200;
}

typedef struct {
    const char *method;
    const char *path;
    int (*serve)(kvr_control_call *call);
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
    {"GET", "/summary", .serve = serve_summary},
    {"GET", "/", serve_page, .open = true},
};

enum { NO_ROUTE = KVR_COUNT(routes), SMALL_BODY_BYTES = 1024 };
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

static int refuse_path(kvr_control_call *call) {
    kvr_text path = call->request->path;
    const char *paths[NO_ROUTE];
    for (size_t i = 0; i < NO_ROUTE; i++) {
        paths[i] = routes[i].path;
    }
    const char *close = kvr_text_suggest(path, paths, NO_ROUTE);
    if (kvr_text_starts(path, "/v1/")) {
        return kvr_refuse(call, 404,
                          "this is the control port; send inference to the one that --proxy opens");
    }
    return kvr_refuse(call, 404, "no such route%s%s%s", close ? "; did you mean " : "",
                      close ? close : "", close ? "?" : "");
}

static int refuse_method(kvr_control_call *call, const route *found) {
    call->headers = strcmp(found->method, "GET") == 0    ? "Allow: GET, HEAD\r\n"
                    : strcmp(found->method, "POST") == 0 ? "Allow: POST\r\n"
                                                         : "Allow: DELETE\r\n";
    return kvr_refuse(call, 405, "%s takes %s, not %s", found->path, found->method,
                      call->request->method);
}

static int dispatch(kvr_control_call *call, const route *found) {
    const kvr_http_request *request = call->request;
    if (!found) {
        return refuse_path(call);
    }
    if (!takes_method(found, request->method)) {
        return refuse_method(call, found);
    }
    int refusal = found->open ? 0 : kvr_access_check(call);
    if (refusal) {
        return refusal;
    }
    if (found->json_body && !is_json(kvr_http_header(request->headers, "content-type"))) {
        return kvr_refuse(call, 415, "send the header Content-Type: application/json");
    }
    return found->serve(call);
}

/* Returns the request's route, or NULL. */
static const route *begin_call(kvr_control_call *call, kvr_control *control, kvr_http_call *http,
                               const kvr_http_request *request) {
    *call = (kvr_control_call){.control = control,
                               .call = http,
                               .request = request,
                               .now_s = kvr_now_s(),
                               .out = &control->scratch.reply,
                               .content_type = "application/json"};
    size_t at = 0;
    while (at < NO_ROUTE && !matches(routes[at].path, request->path, &call->id)) {
        at++;
    }
    call->replies = control->replies[at];
    kvr_buf_clear(call->out);
    return at < NO_ROUTE ? &routes[at] : NULL;
}

void kvr_control_handle(void *context, kvr_http_call *http, const kvr_http_request *request) {
    kvr_control_call call;
    const route *found = begin_call(&call, context, http, request);
    kvr_router_set_time(call.control->router, call.now_s);
    int status = dispatch(&call, found);
    if (status != KVR_ANSWERED) {
        kvr_control_call_finish(&call, status);
    }
}

/* An open route reads no body, so it lets only a trifling one pass without the token. */
static bool has_small_body(const kvr_http_request *request) {
    uint64_t size;
    return kvr_text_to_u64(kvr_http_header(request->headers, "content-length"), &size) &&
           size > 0 && size <= SMALL_BODY_BYTES;
}

void kvr_control_check_head(void *context, kvr_http_call *http, const kvr_http_request *request) {
    if (kvr_access_allows(context, request->headers)) {
        kvr_http_accept_body(http);
        return;
    }
    kvr_control_call call;
    const route *found = begin_call(&call, context, http, request);
    if (found && found->open && has_small_body(request)) {
        kvr_http_accept_body(http);
    } else {
        kvr_control_call_finish(&call, found && found->open ? kvr_access_check(&call)
                                                            : dispatch(&call, found));
    }
}

void kvr_control_write_metrics(const kvr_control *control, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_control_replies_total", KVR_COUNTER,
                    "Replies of the control port's API, by route and class of status.");
    for (size_t at = 0; at <= NO_ROUTE; at++) {
        for (size_t kind = 0; kind < KVR_STATUS_CLASSES; kind++) {
            const char status[] = {(char)('0' + kind), 'x', 'x', '\0'};
            const char *path = at < NO_ROUTE ? routes[at].path : "other";
            if (control->replies[at][kind] > 0) {
                kvr_prom_sample(prom, KVR_LABELS("route", path, "status", status),
                                (double)control->replies[at][kind]);
            }
        }
    }
    kvr_prom_family(prom, "kvroute_control_denied_total", KVR_COUNTER,
                    "Requests that lacked the token, or came from another site's page.");
    kvr_prom_sample(prom, KVR_LABELS("reason", "token"), (double)control->denied[KVR_DENIED_TOKEN]);
    kvr_prom_sample(prom, KVR_LABELS("reason", "origin"),
                    (double)control->denied[KVR_DENIED_ORIGIN]);
}
