/* ranks.h: moves the caches of a fleet's ranks into snapshots, and back.
 *
 * Flags, the configuration and DNS decide which workers exist, and engines say late what their
 * ranks are. So a saved rank waits until a source opens for the same stream:
 *
 *   waiting ── a source opens ──▶ restored, but hidden ── the source catches up ──▶ kept or dropped
 */
#ifndef KVR_REPLICA_RANKS_H
#define KVR_REPLICA_RANKS_H

#include "base/prom.h"
#include "fleet/fleet.h"
#include "replica/snapshot.h"

typedef struct kvr_ranks kvr_ranks;

/* NULL if memory ran out. */
kvr_ranks *kvr_ranks_new(struct event_base *base, kvr_fleet *fleet);
void kvr_ranks_free(kvr_ranks *ranks);

/* Takes over a snapshot and the bytes that it was read from, and leaves both empty. Its ranks
 * replace any that wait for the same streams. */
void kvr_ranks_adopt(kvr_ranks *ranks, kvr_snapshot *snapshot, kvr_buf *bytes);

/* While held, new sources queue their batches and nothing is restored. */
void kvr_ranks_hold(kvr_ranks *ranks, bool held);

/* False while a rank is being restored or proved, or is about to be. */
bool kvr_ranks_settled(const kvr_ranks *ranks);

/* Writes the ranks that have a position, and those that still wait. A child may call it. */
void kvr_ranks_put(const kvr_ranks *ranks, kvr_snapshot_writer *writer);

void kvr_ranks_write_metrics(const kvr_ranks *ranks, kvr_prom *prom);

#endif
