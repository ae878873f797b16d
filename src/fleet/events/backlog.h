/* backlog.h: a bounded queue of numbered batches, in rising order. The oldest make room. */
#ifndef KVR_FLEET_EVENTS_BACKLOG_H
#define KVR_FLEET_EVENTS_BACKLOG_H

#include "kvroute.h"

typedef struct {
    uint64_t seq;
    size_t size;
    char data[];
} kvr_kept;

/* With its two limits set and the rest zeroed, it is empty. */
typedef struct {
    size_t max_count;
    size_t max_bytes; /* the newest batch is kept even if it alone is larger */
    kvr_kept **ring;
    size_t capacity;
    size_t first;
    size_t count;
    size_t bytes;
} kvr_backlog;

static inline kvr_text kvr_kept_payload(const kvr_kept *kept) {
    return (kvr_text){kept->data, kept->size};
}

/* Copies `payload`. `seq` must be above all that it has. False if memory ran out. */
bool kvr_backlog_add(kvr_backlog *backlog, uint64_t seq, kvr_text payload);

/* The oldest batch from `seq` on, or NULL. */
const kvr_kept *kvr_backlog_from(const kvr_backlog *backlog, uint64_t seq);

/* Removes the oldest batch, for the caller to free. There must be one. */
kvr_kept *kvr_backlog_take(kvr_backlog *backlog);

/* Leaves it empty, with no memory held. */
void kvr_backlog_clear(kvr_backlog *backlog);

#endif
