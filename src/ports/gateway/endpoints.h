/* endpoints.h: each engine's address as a gateway takes it: "IP:PORT" or "[IPV6]:PORT". An engine
 * whose URL has a name is looked up in the background, again and again. */
#ifndef KVR_PORTS_GATEWAY_ENDPOINTS_H
#define KVR_PORTS_GATEWAY_ENDPOINTS_H

#include "fleet/fleet.h"

typedef struct kvr_endpoints kvr_endpoints;

typedef struct {
    char text[56];
    uint64_t key;      /* equal for all spellings of the address and the port */
    uint64_t host_key; /* likewise, of the address alone */
} kvr_engine_address;

/* Both outlive it. NULL if memory ran out. */
kvr_endpoints *kvr_endpoints_new(struct event_base *base, kvr_fleet *fleet);

/* Accepts NULL. */
void kvr_endpoints_free(kvr_endpoints *endpoints);

/* NULL if a gateway cannot reach the engine: it has no URL, its name has no address yet, or its
 * URL has a path. */
const kvr_engine_address *kvr_endpoints_get(kvr_endpoints *endpoints, const kvr_instance *instance);

/* The engine with this `key`, or NULL. */
const kvr_instance *kvr_endpoints_find(kvr_endpoints *endpoints, uint64_t key);

/* The `key` of "IP:PORT", or the `host_key` of a bare IP. False if the text is neither. */
bool kvr_endpoints_parse_key(kvr_text text, uint64_t *key);

#endif
