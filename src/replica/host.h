/* host.h: the daemon, as the code that saves, serves and fetches snapshots sees it. */
#ifndef KVR_REPLICA_HOST_H
#define KVR_REPLICA_HOST_H

#include "replica/ranks.h"
#include "replica/registrations.h"

typedef struct {
    struct event_base *base;
    kvr_fleet *fleet;
    kvr_ranks *ranks;
} kvr_host;

/* Writes a whole snapshot. With its ranks that takes long, and is work for a child. */
static inline bool kvr_host_capture(const kvr_host *host, bool with_ranks, kvr_write_fn write,
                                    void *context) {
    kvr_snapshot_writer writer;
    kvr_snapshot_begin(&writer, write, context);
    kvr_registrations_put(host->fleet, &writer);
    if (with_ranks) {
        kvr_ranks_put(host->ranks, &writer);
    }
    return kvr_snapshot_end(&writer);
}

#endif
