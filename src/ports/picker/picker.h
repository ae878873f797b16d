/* picker.h: the endpoint picker, which tells Envoy and other gateways where to send each request.
 * It serves ext_proc and gRPC's health check. */
#ifndef KVR_PORTS_PICKER_PICKER_H
#define KVR_PORTS_PICKER_PICKER_H

#include "core/base/prom.h"
#include "ports/gateway/gateway.h"

typedef struct kvr_picker kvr_picker;

typedef struct {
    kvr_gateway gateway;
    /* Of these it takes the address, the certificate, the limits on bodies and connections, and
     * `slow_s`. */
    kvr_http_server_options limits;
    const kvr_address *health_address; /* NULL, or a plaintext port for probes */
    uint32_t endpoint_count;           /* in each answer, at most; 0 is 1 */
    bool (*is_ready)(void *context);
    void *context;
} kvr_picker_options;

/* Listens at once. NULL on failure. */
kvr_picker *kvr_picker_new(const kvr_picker_options *options, kvr_error *error);

/* Cuts what is still running. Call it before freeing dispatch. Accepts NULL. */
void kvr_picker_free(kvr_picker *picker);

/* With the ports that were bound. The second is NULL without a `health_address`. */
const kvr_address *kvr_picker_address(const kvr_picker *picker);
const kvr_address *kvr_picker_health_address(const kvr_picker *picker);

uint32_t kvr_picker_open_streams(const kvr_picker *picker);

/* Stops being ready, but serves old and new streams, since a gateway fails a request whose stream
 * is refused. `on_drained` runs from the loop when none is open. The deadline is the caller's. */
void kvr_picker_drain(kvr_picker *picker, void (*on_drained)(void *context), void *context);

void kvr_picker_write_metrics(const kvr_picker *picker, kvr_prom *prom);

#endif
