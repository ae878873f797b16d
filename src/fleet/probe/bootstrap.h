/* bootstrap.h: follows the bootstrap server of a vLLM prefill worker that has the Mooncake
 * connector. Its /query gives the engine id of each rank, which a decode worker must be told. */
#ifndef KVR_FLEET_PROBE_BOOTSTRAP_H
#define KVR_FLEET_PROBE_BOOTSTRAP_H

#include "io/net/address.h"

struct event_base;
typedef struct kvr_bootstrap kvr_bootstrap;

/* Starts asking, and goes on until it is freed. NULL if memory ran out. */
kvr_bootstrap *kvr_bootstrap_new(struct event_base *base, const kvr_address *address);

/* Accepts NULL. */
void kvr_bootstrap_free(kvr_bootstrap *bootstrap);

/* NULL unless the server has listed the rank. It lasts until the loop runs again. */
const char *kvr_bootstrap_engine_id(const kvr_bootstrap *bootstrap, uint32_t dp_rank);

#endif
