/* proxy.h: the OpenAI-compatible port. It routes each request, and relays the engine's reply. */
#ifndef KVR_PROXY_PROXY_H
#define KVR_PROXY_PROXY_H

#include "core/base/prom.h"
#include "fleet/decisions.h"
#include "fleet/metrics.h"
#include "io/http/server.h"

typedef struct kvr_proxy kvr_proxy;

/* What the first four point to outlives the proxy. Zero is the default of what follows `http`. */
typedef struct {
    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_decisions *decisions;
    kvr_http_server_options http; /* the address and any limits; the proxy sets the callbacks */
    const char *routing_group;    /* the workers that it uses; NULL is "default" */
    const char *trace_path;       /* NULL, or the file that records the traffic */
    double tokenize_s;            /* how long a request waits for its tokens; 1 */
} kvr_proxy_options;

/* Tokens of the finished requests for which the engine reported its hit. */
typedef struct {
    uint64_t requests;
    uint64_t prompt_tokens;
    uint64_t best_tokens;      /* cached on the best candidate, guesses included */
    uint64_t predicted_tokens; /* on the chosen one */
    uint64_t reported_tokens;
} kvr_proxy_hits;

/* Listens at once. NULL on failure. */
kvr_proxy *kvr_proxy_new(const kvr_proxy_options *options, kvr_error *error);

/* Cuts what is still running, and closes the trace. Call it before freeing the fleet. Accepts
 * NULL. */
void kvr_proxy_free(kvr_proxy *proxy);

/* For its address and its counters, and to drain it before an exit. */
kvr_http_server *kvr_proxy_server(const kvr_proxy *proxy);

/* The kvroute_proxy_* series: those by instance, and the rest. */
extern const kvr_instance_families kvr_proxy_families;
void kvr_proxy_write_totals(const kvr_proxy *proxy, kvr_prom *prom);

/* NULL, or static text that says how the instance's hits fall short of the predictions. */
const char *kvr_proxy_warning(const kvr_instance *instance);

/* Totals since the start, for one instance or with NULL for all. */
kvr_proxy_hits kvr_proxy_get_hits(const kvr_proxy *proxy, const kvr_instance *instance);

#endif
