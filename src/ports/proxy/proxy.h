/* proxy.h: the OpenAI-compatible port. It submits each request to dispatch, calls the engines that
 * dispatch names, and relays the reply. */
#ifndef KVR_PORTS_PROXY_PROXY_H
#define KVR_PORTS_PROXY_PROXY_H

#include "dispatch/port.h"

enum { KVR_MAX_IO_THREADS = 64 };

typedef struct kvr_proxy kvr_proxy;

/* What it points to outlives the proxy. */
typedef struct {
    struct event_base *base;
    kvr_dispatch *dispatch;
    kvr_http_server_options http; /* the address and any limits; the proxy sets the callbacks */
    double preamble_s; /* how long a stream's preamble is held, so that it can move; 0 is 5 */
    /* Loops for the connections. One is the caller's own; more are threads beside it. 0 follows the
     * usable CPUs. */
    uint32_t io_threads;
} kvr_proxy_options;

/* Listens at once. NULL on failure. */
kvr_proxy *kvr_proxy_new(const kvr_proxy_options *options, kvr_error *error);

/* Cuts what is still running. Call it before freeing dispatch. Accepts NULL. */
void kvr_proxy_free(kvr_proxy *proxy);

uint32_t kvr_proxy_io_threads(const kvr_proxy *proxy);

/* For its address and its counters, and to drain it before an exit. */
kvr_http_server *kvr_proxy_server(const kvr_proxy *proxy);

#endif
