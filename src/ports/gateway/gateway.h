/* gateway.h: what the picker and the hook share. Both serve a gateway, which carries the request to
 * the engine itself, and needs to be told only where, and with which headers. */
#ifndef KVR_PORTS_GATEWAY_GATEWAY_H
#define KVR_PORTS_GATEWAY_GATEWAY_H

#include "dispatch/port.h"
#include "fleet/discovery/discovery.h"
#include "ports/gateway/endpoints.h"

/* The name of the choice, as a header and as metadata. */
#define KVR_DESTINATION "x-gateway-destination-endpoint"

/* What these point to outlives the picker or the hook. */
typedef struct {
    struct event_base *base;
    kvr_fleet *fleet;
    kvr_dispatch *dispatch;
    kvr_discovery *const *discovery; /* for objectives; it must be set before the loop runs */
    /* The picker or the hook sets the rest. */
    kvr_endpoints *endpoints;
    bool forwards_models; /* the gateway cannot answer GET /v1/models with kvroute's own list */
} kvr_gateway;

/* Sets `path`, `tenant` and `priority` of a submission for `request`, and reads its body. It may
 * shorten the request's path, since a gateway often strips a prefix only after asking. */
void kvr_gateway_prepare(const kvr_gateway *gateway, kvr_http_request *request,
                         kvr_submission *submission);

/* Appends the lines of the headers to set on the request. The first is the destination. */
void kvr_gateway_write_headers(const kvr_gateway *gateway, const kvr_send *send, kvr_buf *lines);

/* Appends the lines of a refusal's headers, with llm-d's name for its reason. */
void kvr_gateway_write_refusal_headers(const kvr_http_reply *reply, kvr_buf *lines);

/* Takes the first of `lines`, as kvr_http_put_header wrote them. False if there is none. */
bool kvr_next_header_line(kvr_text *lines, kvr_pair *header);

#endif
