/* hook.h: the plain HTTP port for gateways that have no ext_proc, such as nginx and HAProxy. The
 * gateway sends a copy of each request, and gets the engine's address and a reservation. */
#ifndef KVR_PORTS_HOOK_HOOK_H
#define KVR_PORTS_HOOK_HOOK_H

#include "core/base/prom.h"
#include "ports/gateway/gateway.h"

typedef struct kvr_hook_port kvr_hook_port;

/* Listens at once, at the address and with the limits of `http`. NULL on failure. */
kvr_hook_port *kvr_hook_port_new(const kvr_gateway *gateway, const kvr_http_server_options *http,
                                 kvr_error *error);

/* Ends its reservations. Call it before freeing dispatch. Accepts NULL. */
void kvr_hook_port_free(kvr_hook_port *hook);

/* For its address and its counters, and to drain it before an exit. */
kvr_http_server *kvr_hook_port_server(const kvr_hook_port *hook);

void kvr_hook_port_write_metrics(const kvr_hook_port *hook, kvr_prom *prom);

#endif
