/* host.h: the daemon, as the code that saves, serves and fetches snapshots sees it. */
#ifndef KVR_HA_SNAPSHOT_HOST_H
#define KVR_HA_SNAPSHOT_HOST_H

#include "ha/snapshot/ranks.h"

typedef struct {
    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_waiting *waiting;
    kvr_ranks *ranks;
} kvr_snapshot_context;

#endif
