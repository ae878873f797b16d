/* shared_tier.h: a store that several ranks can load from, though only its writer announces a
 * block.
 *
 * Each block stays in its writer's lane, and goes with the writer's removal, expiry or restart. A
 * match lends those lanes to the other ranks. */
#ifndef KVR_CORE_INDEX_SHARED_TIER_H
#define KVR_CORE_INDEX_SHARED_TIER_H

#include "core/index/rank.h"

struct kvr_shared_tier {
    uint64_t key;
    kvr_tier tier;
    KVR_ARRAY(kvr_rank *) ranks;

    /* For the matcher. */
    uint32_t walk;             /* the last one that met it */
    KVR_ARRAY(uint32_t) lanes; /* that that walk met */
};

/* Leaves any other. False if memory ran out. */
bool kvr_rank_share_tier(kvr_rank *rank, kvr_text name, kvr_tier tier);
void kvr_rank_leave_tier(kvr_rank *rank);

#endif
