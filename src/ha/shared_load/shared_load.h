/* shared_load.h: lets a policy see the load that other replicas have booked.
 *
 * Each replica publishes a rank's load as soon as it changes, and all of its load as a heartbeat.
 * The server keeps nothing, so it may restart empty, and a replica that falls silent is forgotten.
 */
#ifndef KVR_HA_SHARED_LOAD_SHARED_LOAD_H
#define KVR_HA_SHARED_LOAD_SHARED_LOAD_H

#include "core/base/prom.h"
#include "fleet/fleet.h"
#include "ha/shared_load/store_url.h"

enum { KVR_MAX_OTHER_REPLICAS = 64 };

typedef struct kvr_shared_load kvr_shared_load;

/* NULL if memory ran out. */
kvr_shared_load *kvr_shared_load_new(struct event_base *base, kvr_router *router, kvr_fleet *fleet,
                                     const kvr_store_url *url);
void kvr_shared_load_free(kvr_shared_load *shared);

void kvr_shared_load_write_metrics(const kvr_shared_load *shared, kvr_prom *prom);

#endif
