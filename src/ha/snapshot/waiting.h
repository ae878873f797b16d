/* waiting.h: saved ranks that no worker has claimed yet, and the snapshots that hold their bytes.
 */
#ifndef KVR_HA_SNAPSHOT_WAITING_H
#define KVR_HA_SNAPSHOT_WAITING_H

#include "ha/snapshot/snapshot.h"

struct event_base;
typedef struct kvr_waiting kvr_waiting;

typedef struct {
    const kvr_saved_rank *saved;
    double overlap_s; /* a source connected since then has had every batch that `saved` lacks */
} kvr_waiting_rank;

/* NULL if memory ran out. */
kvr_waiting *kvr_waiting_new(struct event_base *base, kvr_router *router);
void kvr_waiting_free(kvr_waiting *waiting);

/* Takes over a snapshot and the bytes that it was read from, and leaves both empty. Its ranks
 * replace any that wait for the same workers. `overlap_s` is -INFINITY for a file. Its learned
 * prompts go to the router, a slice at a time. */
void kvr_waiting_adopt(kvr_waiting *waiting, kvr_snapshot *snapshot, kvr_buf *bytes,
                       double overlap_s);

bool kvr_waiting_is_restoring(const kvr_waiting *waiting);

/* In each result, `saved` is NULL if there is none. It lasts until the loop's next turn, or while
 * there have been more calls that pin than that unpin. Start `cursor` at 0. */
kvr_waiting_rank kvr_waiting_find(const kvr_waiting *waiting, uint64_t instance_id,
                                  uint32_t dp_rank);
kvr_waiting_rank kvr_waiting_next(const kvr_waiting *waiting, size_t *cursor);
void kvr_waiting_pin(kvr_waiting *waiting, bool pinned);

void kvr_waiting_remove(kvr_waiting *waiting, const kvr_saved_rank *saved);

/* How many have been dropped because nobody claimed them in time. */
uint64_t kvr_waiting_unclaimed(const kvr_waiting *waiting);

#endif
