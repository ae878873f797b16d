/* roster.h: which workers there are. */
#ifndef KVR_CORE_ROUTER_ROSTER_H
#define KVR_CORE_ROUTER_ROSTER_H

#include "core/router/router.h"

/* NULL if the model and group have no worker. */
kvr_partition *kvr_roster_partition(const kvr_router *router, kvr_text model,
                                    kvr_text routing_group);

/* NULL if the partition has no such rank. */
kvr_worker *kvr_roster_find(const kvr_partition *partition, uint64_t instance_id, uint32_t dp_rank);

/* Another rank of the worker's instance, or NULL. */
kvr_worker *kvr_roster_sibling(const kvr_worker *worker, uint32_t dp_rank);

/* The rank that a batch on the worker's stream names, added as an implicit worker if need be.
 * NULL if there is no room. */
kvr_worker *kvr_roster_feed(kvr_worker *feeder, uint32_t dp_rank);

/* Removes every worker. */
void kvr_roster_free(kvr_router *router);

#endif
