/* ranks.h: gives the ranks of a fleet their saved caches back.
 *
 * Flags, the configuration and DNS decide which workers exist, and engines say late what their
 * ranks are. So a saved rank waits until a source opens for the same stream:
 *
 *   waiting ── a source opens ──▶ restored, but hidden ── the source catches up ──▶ kept or dropped
 */
#ifndef KVR_HA_SNAPSHOT_RANKS_H
#define KVR_HA_SNAPSHOT_RANKS_H

#include "core/base/prom.h"
#include "fleet/fleet.h"
#include "ha/snapshot/waiting.h"

typedef struct kvr_ranks kvr_ranks;

/* NULL if memory ran out. */
kvr_ranks *kvr_ranks_new(struct event_base *base, kvr_fleet *fleet, kvr_waiting *waiting);
void kvr_ranks_free(kvr_ranks *ranks);

/* While held, new sources queue their batches and nothing is restored. */
void kvr_ranks_hold(kvr_ranks *ranks, bool held);

/* False while a rank is being restored or proved, or is about to be. */
bool kvr_ranks_settled(const kvr_ranks *ranks);

/* Fills in all but the cache, for a rank that has a source. */
void kvr_ranks_describe(const kvr_fleet_rank *rank, kvr_saved_rank *saved);

void kvr_ranks_write_metrics(const kvr_ranks *ranks, kvr_prom *prom);

#endif
