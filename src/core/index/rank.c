#include "core/index/rank.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/index/save.h"
#include "core/index/shared_tier.h"

/* A gcd of chunk ends can start too large. After this many, that has become very unlikely. */
enum { TRUSTED_ENDS = 16 };

static void reset_layout(kvr_rank *rank) {
    free(rank->layout.groups.items);
    rank->layout = (kvr_layout){.untagged_s = -INFINITY};
    uint32_t tokens = rank->options.offload_chunk_tokens;
    for (int tier = KVR_TIER_CPU; tier < KVR_TIER_COUNT; tier++) {
        rank->layout.chunking[tier] = (kvr_chunking){.tokens = tokens, .stated = tokens > 0};
    }
    rank->recent_stores = rank->recent_orphans = 0;
    rank->evicted_age_s = NAN;
}

kvr_rank *kvr_rank_new(kvr_index *index, kvr_model_tree *model_tree,
                       const kvr_rank_options *options) {
    kvr_rank *rank = calloc(1, sizeof *rank);
    if (!rank) {
        return NULL;
    }
    model_tree->uses++;
    rank->index = index;
    rank->model_tree = model_tree;
    rank->options = options ? *options : (kvr_rank_options){0};
    reset_layout(rank);
    kvr_list_append(&index->ranks, &rank->link);
    return rank;
}

kvr_rank *kvr_index_add_rank(kvr_index *index, kvr_text model, const kvr_rank_options *options) {
    kvr_model_tree *model_tree =
        kvr_model_tree_acquire(&index->shared.identities, model, (kvr_text){0});
    if (!model_tree) {
        return NULL;
    }
    kvr_rank *rank = kvr_rank_new(index, model_tree, options);
    kvr_model_tree_release(&index->shared.identities, model_tree);
    return rank;
}

void kvr_index_remove_rank(kvr_index *index, kvr_rank *rank) {
    kvr_rank_detach_savers(rank);
    kvr_rank_leave_tier(rank);
    kvr_rank_restart(rank);
    kvr_list_remove(&index->ranks, &rank->link);
    kvr_model_tree_release(&index->shared.identities, rank->model_tree);
    free(rank);
}

void kvr_index_empty(kvr_index *index, kvr_rank *rank) {
    (void)index;
    if (rank->block_map) {
        kvr_block_map_discard(rank->block_map);
        rank->block_map = NULL;
    }
    rank->resident_tokens = 0;
}

void kvr_rank_restart(kvr_rank *rank) {
    kvr_index_empty(rank->index, rank);
    reset_layout(rank);
}

void kvr_rank_clear(kvr_rank *rank) {
    rank->recent_stores = rank->recent_orphans = 0; /* every prefix will be announced afresh */
    if (!rank->options.clear_gpu_only) {
        kvr_index_empty(rank->index, rank);
    }
    for (uint32_t row = 0; row < kvr_rank_row_count(rank); row++) {
        const kvr_lane *lane = kvr_block_map_lane(rank->block_map, row);
        if (lane->rank && lane->tier == KVR_TIER_GPU) {
            kvr_block_map_retire(rank->block_map, row);
        }
    }
}

typedef struct {
    kvr_block_map *map;
    kvr_text lora_name;
} adapter_sweep;

static bool unplace_if_adapters(void *context, kvr_entry *entry) {
    const adapter_sweep *sweep = context;
    if (kvr_is_placed(entry->value)) {
        const kvr_node *node = kvr_tree_node(&sweep->map->shared->tree, entry->value);
        if (kvr_text_equal(node->identity->lora_name, sweep->lora_name)) {
            kvr_block_map_place(sweep->map, entry, KVR_UNPLACED, KVR_TIER_GPU);
        }
    }
    return true;
}

void kvr_rank_forget_adapter(kvr_rank *rank, kvr_text lora_name) {
    adapter_sweep sweep = {rank->block_map, lora_name};
    for (uint64_t cursor = 0;
         sweep.map && lora_name.size > 0 &&
         kvr_table_sweep(&sweep.map->entries, &cursor, unplace_if_adapters, &sweep);) {
    }
}

/* ---- Lanes ---- */

static double expiry_of(const kvr_lane *lane) {
    double lasts_s = lane->rank ? lane->rank->options.expiry_s[lane->tier] : 0;
    return lasts_s > 0 ? lane->born_s + lasts_s : INFINITY;
}

double kvr_rank_expire(kvr_rank *rank) {
    double next_s = INFINITY;
    for (uint32_t row = 0; row < kvr_rank_row_count(rank); row++) {
        double due_s = expiry_of(kvr_block_map_lane(rank->block_map, row));
        if (due_s <= rank->index->now_s) {
            kvr_block_map_retire(rank->block_map, row);
            kvr_rank_refresh(rank);
        } else {
            next_s = KVR_MIN(next_s, due_s);
        }
    }
    return next_s;
}

bool kvr_rank_open(kvr_rank *rank) {
    rank->block_map = rank->block_map ? rank->block_map : kvr_block_map_new(&rank->index->shared);
    return rank->block_map != NULL;
}

bool kvr_rank_add_lane(kvr_rank *rank, kvr_lane lane, uint32_t *row) {
    lane.rank = rank;
    rank->index->next_expiry_s = KVR_MIN(rank->index->next_expiry_s, expiry_of(&lane));
    return kvr_block_map_add_lane(rank->block_map, &lane, row);
}

static bool has_plain_layout(const kvr_rank *rank) {
    const kvr_layout *layout = &rank->layout;
    return layout->groups.count == 1 && layout->groups.items[0].rule == KVR_GROUP_PREFIX &&
           layout->groups.items[0].block_size == layout->grain &&
           kvr_shape_tokens(layout->shape) == layout->grain && !layout->mixed_shapes &&
           !layout->lost_group && !rank->options.lookahead;
}

void kvr_rank_refresh(kvr_rank *rank) {
    uint32_t lanes_in_use = 0;
    rank->resident_tokens = 0;
    for (uint32_t row = 0; row < kvr_rank_row_count(rank); row++) {
        const kvr_lane *lane = kvr_block_map_lane(rank->block_map, row);
        lanes_in_use += lane->rank && lane->blocks > 0;
        if (lane->rank && lane->tier == KVR_TIER_GPU) {
            uint64_t tokens = lane->blocks * rank->layout.groups.items[lane->group].block_size;
            rank->resident_tokens = KVR_MAX(rank->resident_tokens, tokens);
        }
    }
    bool plain = lanes_in_use == 1 && !rank->shared_tier && has_plain_layout(rank);
    for (uint32_t row = 0; row < kvr_rank_row_count(rank); row++) {
        kvr_lane *lane = kvr_block_map_lane(rank->block_map, row);
        lane->plain = plain && lane->tier == KVR_TIER_GPU;
    }
    if (rank->block_map && rank->block_map->evicted_age > 0) {
        rank->evicted_age_s = (double)(rank->block_map->evicted_age - 1) / KVR_STAMPS_PER_S;
    }
}

void kvr_rank_count_blocks(const kvr_rank *rank, uint64_t blocks[KVR_TIER_COUNT]) {
    for (uint32_t row = 0; row < kvr_rank_row_count(rank); row++) {
        const kvr_lane *lane = kvr_block_map_lane(rank->block_map, row);
        blocks[lane->tier] += lane->rank ? lane->blocks : 0;
    }
}

/* ---- The layout ---- */

bool kvr_rank_find_group(const kvr_rank *rank, uint32_t group_idx, uint32_t *position) {
    for (*position = 0; *position < rank->layout.groups.count; ++*position) {
        if (rank->layout.groups.items[*position].group_idx == group_idx) {
            return true;
        }
    }
    return false;
}

bool kvr_rank_learn_group(kvr_rank *rank, const kvr_event *store, kvr_tier tier,
                          kvr_group_rule rule, uint32_t *position) {
    kvr_layout *layout = &rank->layout;
    uint32_t group_idx = store->has_group ? store->group_idx : 0;
    if (!kvr_rank_find_group(rank, group_idx, position) &&
        (layout->groups.count == KVR_MAX_GROUPS ||
         !KVR_PUSH(layout->groups, (kvr_group_info){.group_idx = group_idx}))) {
        if (!layout->lost_group) {
            kvr_log(KVR_LOG_WARN,
                    "a rank has more cache groups than the %zu that there is room for; it earns "
                    "no credit until its engine restarts",
                    layout->groups.count);
        }
        layout->lost_group = true;
        return false;
    }
    /* Offload events say less than the GPU's, and their block size can be a chunk's. */
    kvr_group_info *group = &layout->groups.items[*position];
    bool trusted = tier == KVR_TIER_GPU || group->block_size == 0;
    if (trusted && (store->kind.size > 0 || group->kind[0] == '\0')) {
        size_t size = KVR_MIN(store->kind.size, sizeof group->kind - 1);
        memcpy(group->kind, size > 0 ? store->kind.data : "", size);
        group->kind[size] = '\0';
        group->rule = rule;
        group->sliding_window = KVR_MAX(group->sliding_window, store->sliding_window);
    }
    if (tier == KVR_TIER_GPU) {
        group->block_size = KVR_MAX(group->block_size, store->block_size);
        layout->grain = kvr_gcd(layout->grain, store->block_size);
    }
    return true;
}

uint32_t kvr_rank_block_size(const kvr_rank *rank) {
    for (size_t i = 0; i < rank->layout.groups.count; i++) {
        const kvr_group_info *group = &rank->layout.groups.items[i];
        if (group->rule == KVR_GROUP_PREFIX && group->block_size > 0) {
            return group->block_size;
        }
    }
    return rank->layout.grain;
}

uint32_t kvr_rank_chunk_tokens(const kvr_rank *rank, kvr_tier tier) {
    const kvr_chunking *chunking = &rank->layout.chunking[tier];
    bool settled = chunking->stated || chunking->ends >= TRUSTED_ENDS ||
                   chunking->tokens == rank->layout.grain;
    return settled ? chunking->tokens : 0;
}
