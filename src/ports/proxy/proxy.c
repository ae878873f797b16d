/* proxy.c: the port, the routes that it answers itself, and upkeep. */
#include "ports/proxy/proxy.h"

#include <event2/http.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "ports/proxy/exchange.h"

enum { TOKEN_MEMORY_BYTES = 16 << 20, RESPONSE_MEMORY_BYTES = 32 << 20 };

static const double UPKEEP_S = 0.5;
static const char MODELS[] = "/v1/models";

/* ---- Routes ---- */

static void respond_json(kvr_http_call *call, const char *headers, kvr_text body) {
    kvr_http_respond(call, &(kvr_http_reply){.status = 200,
                                             .content_type = "application/json",
                                             .headers = kvr_text_of(headers),
                                             .body = body});
}

static bool write_one_model(kvr_proxy *proxy, kvr_text escaped, kvr_buf *out) {
    char *copy = kvr_text_dup(escaped);
    size_t size;
    char *name = copy ? evhttp_uridecode(copy, 0, &size) : NULL;
    bool found = name && kvr_catalog_write_model(&proxy->catalog, (kvr_text){name, size}, out);
    free(copy);
    free(name);
    return found;
}

/* A browser sends a key to another origin only once a preflight has allowed it, and an engine has
 * answered that. So the engines' own choice of origins holds here too. */
static const char *cross_origin_headers(const kvr_http_request *request) {
    bool was_cleared = kvr_http_header(request->headers, "origin").data &&
                       kvr_http_header(request->headers, "authorization").data;
    return was_cleared ? "Access-Control-Allow-Origin: *\r\nCache-Control: no-store\r\n" : NULL;
}

static void list_models(kvr_proxy *proxy, kvr_http_call *call, const kvr_http_request *request) {
    kvr_text path = request->path;
    kvr_buf body = {0};
    bool found = true;
    body.failed = !kvr_catalog_update(&proxy->catalog);
    if (path.size > sizeof MODELS) {
        found = write_one_model(
            proxy, (kvr_text){path.data + sizeof MODELS, path.size - sizeof MODELS}, &body);
    } else {
        kvr_catalog_write_models(&proxy->catalog, &body);
    }
    if (body.failed) {
        kvr_proxy_refuse(proxy, call, KVR_FAULT_OVERLOADED, (kvr_text){0}, "out of memory");
    } else if (!found) {
        kvr_proxy_refuse(proxy, call, KVR_FAULT_UNKNOWN_MODEL, (kvr_text){0},
                         "no worker serves that model; GET /v1/models lists them");
    } else {
        respond_json(call, cross_origin_headers(request), kvr_buf_text(&body));
    }
    kvr_buf_free(&body);
}

static void refuse_method(kvr_proxy *proxy, kvr_http_call *call, const char *allowed) {
    kvr_proxy_refuse(proxy, call, KVR_FAULT_WRONG_METHOD, kvr_text_of(allowed),
                     "this path does not take that method; see the Allow header");
}

static void answer_here(kvr_proxy *proxy, kvr_http_call *call, const kvr_http_request *request) {
    bool is_health = kvr_text_is(request->path, "/health");
    bool is_models =
        kvr_text_is(request->path, MODELS) || kvr_text_starts(request->path, "/v1/models/");
    if (!is_health && !is_models) {
        kvr_proxy_refuse(proxy, call, KVR_FAULT_UNKNOWN_PATH, (kvr_text){0},
                         "this port forwards only inference routes, such as /v1/chat/completions");
    } else if (strcmp(request->method, "GET") != 0 && strcmp(request->method, "HEAD") != 0) {
        refuse_method(proxy, call, "Allow: GET, HEAD\r\n");
    } else if (is_health) {
        respond_json(call, NULL, kvr_text_of("{\"status\":\"ok\"}"));
    } else {
        list_models(proxy, call, request);
    }
}

static void on_request(void *context, kvr_http_call *call, const kvr_http_request *request) {
    static const kvr_path preflight = {MODELS, KVR_API_BY_LOAD, NULL};
    kvr_proxy *proxy = context;
    kvr_text response_id = {0};
    const kvr_path *path =
        kvr_text_is(request->path, MODELS) && strcmp(request->method, "OPTIONS") == 0
            ? &preflight
            : kvr_path_find(request->path, &response_id);
    if (!path) {
        answer_here(proxy, call, request);
    } else if (!kvr_path_allows(path, request->method)) {
        refuse_method(proxy, call,
                      path->api == KVR_API_STORED ? "Allow: GET, POST, DELETE\r\n"
                                                  : "Allow: POST\r\n");
    } else {
        kvr_exchange_start(proxy, call, request, path, response_id);
    }
}

static void write_error(kvr_buf *out, int status, const char *message) {
    kvr_fault_write(out, status, NULL, message);
}

/* ---- Upkeep ---- */

static void on_upkeep(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_proxy *proxy = context;
    double now_s = kvr_now_s();
    for (kvr_link *link = proxy->exchanges.first, *next; link; link = next) {
        next = link->next;
        kvr_forward_check(KVR_OWNER(link, kvr_exchange, link), now_s);
    }
    if (proxy->recorder) {
        kvr_recorder_flush(proxy->recorder);
    }
    kvr_timer_set(proxy->upkeep, UPKEEP_S);
}

static void on_instance_removing(void *context, kvr_instance *instance) {
    (void)context;
    kvr_backend_detach(instance);
}

/* ---- Life ---- */

static bool set_up(kvr_proxy *proxy, kvr_error *error) {
    kvr_proxy_options *options = &proxy->options;
    options->tokenize_s = options->tokenize_s > 0 ? options->tokenize_s : 1;
    options->http.handler = on_request;
    options->http.context = proxy;
    options->http.write_error = write_error;
    proxy->routing_group = strdup(options->routing_group ? options->routing_group : "default");
    proxy->catalog = (kvr_catalog){.fleet = options->fleet, .routing_group = proxy->routing_group};
    proxy->upkeep = evtimer_new(options->base, on_upkeep, proxy);
    proxy->await_timer = evtimer_new(options->base, kvr_await_poll, proxy);
    if (!proxy->routing_group || !proxy->upkeep || !proxy->await_timer) {
        return false;
    }
    kvr_timer_set(proxy->upkeep, UPKEEP_S);
    uint64_t trace_key;
    evutil_secure_rng_get_bytes(&trace_key, sizeof trace_key);
    evutil_secure_rng_get_bytes(&proxy->seed, sizeof proxy->seed);
    if (options->trace_path) {
        proxy->recorder = kvr_recorder_open(options->trace_path, trace_key, error);
        if (!proxy->recorder) {
            return false;
        }
    }
    proxy->server = kvr_http_server_new(options->base, &options->http, error);
    return proxy->server;
}

kvr_proxy *kvr_proxy_new(const kvr_proxy_options *options, kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_proxy *proxy = malloc(sizeof *proxy);
    if (!proxy) {
        return NULL;
    }
    *proxy = (kvr_proxy){.options = *options,
                         .observer.instance_removing = on_instance_removing,
                         .tokens.max_bytes = TOKEN_MEMORY_BYTES,
                         .responses.max_bytes = RESPONSE_MEMORY_BYTES};
    kvr_fleet_observe(options->fleet, &proxy->observer);
    if (!set_up(proxy, error)) {
        kvr_proxy_free(proxy);
        return NULL;
    }
    return proxy;
}

void kvr_proxy_free(kvr_proxy *proxy) {
    if (!proxy) {
        return;
    }
    kvr_fleet *fleet = proxy->options.fleet;
    kvr_http_server_free(proxy->server);
    kvr_fleet_unobserve(fleet, &proxy->observer);
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        kvr_backend_detach(kvr_fleet_at(fleet, i));
    }
    kvr_event_free(proxy->upkeep);
    kvr_event_free(proxy->await_timer);
    kvr_recorder_close(proxy->recorder);
    kvr_catalog_free(&proxy->catalog);
    kvr_memo_free(&proxy->tokens);
    kvr_memo_free(&proxy->responses);
    kvr_buf_free(&proxy->lines);
    free(proxy->among.items);
    free(proxy->routing_group);
    free(proxy);
}

kvr_http_server *kvr_proxy_server(const kvr_proxy *proxy) {
    return proxy->server;
}
