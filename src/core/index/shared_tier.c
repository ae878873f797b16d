#include "core/index/shared_tier.h"

#include <stdlib.h>

#include "core/base/text.h"

static void free_if_unused(kvr_index *index, kvr_shared_tier *shared) {
    if (shared->ranks.count == 0) {
        kvr_table_delete(&index->shared_tiers, shared->key);
        free(shared->ranks.items);
        free(shared->lanes.items);
        free(shared);
    }
}

void kvr_rank_leave_tier(kvr_rank *rank) {
    kvr_shared_tier *shared = rank->shared_tier;
    if (!shared) {
        return;
    }
    size_t at = 0;
    while (shared->ranks.items[at] != rank) {
        at++;
    }
    shared->ranks.items[at] = shared->ranks.items[--shared->ranks.count];
    free_if_unused(rank->index, shared);
    rank->shared_tier = NULL;
    kvr_rank_refresh(rank);
}

bool kvr_rank_share_tier(kvr_rank *rank, kvr_text name, kvr_tier tier) {
    kvr_rank_leave_tier(rank);
    uint64_t key = kvr_hash_pair(kvr_text_hash(name, tier), rank->model_tree->name_hash);
    kvr_shared_tier *shared = kvr_table_get(&rank->index->shared_tiers, key);
    if (!shared) {
        shared = malloc(sizeof *shared);
        if (!shared || !kvr_table_put(&rank->index->shared_tiers, key, shared)) {
            free(shared);
            return false;
        }
        *shared = (kvr_shared_tier){.key = key, .tier = tier};
    }
    if (!KVR_PUSH(shared->ranks, rank)) {
        free_if_unused(rank->index, shared);
        return false;
    }
    rank->shared_tier = shared;
    kvr_rank_refresh(rank);
    return true;
}
