/* change.c: a batch is applied in three steps. Hashes are placed, then copies are counted in the
 * engine's order, and only then are hashes with no copy forgotten: a host store can follow the
 * GPU's removal of the same block, and it names the block by hash alone. A hash that no store of
 * the batch names need not wait for the third step. */
#include "core/index/change.h"

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/index/filter.h"
#include "core/index/place.h"
#include "core/index/save.h"

enum {
    BYTES_PER_BLOCK = 48,   /* about what a new one takes */
    SPARE_BYTES = 32 << 10, /* tables grow by whole segments */
    LANES_PER_LIFETIME = 4, /* so a block that expires lasts at least 3/4 of its time */
};

static const double RECENT_DECAY = 0.97; /* a memory of about 30 stores */

typedef struct {
    kvr_rank *rank;
    kvr_change *changes;
    uint32_t count;
    kvr_filter *named;   /* the hashes that its stores name, if it has removals */
    uint64_t prefetched; /* the position of the first hash that was not */
    uint64_t shed_blocks;
    bool uncounted; /* some store may have entered a hash without a copy */
} batch;

static const char *lookahead_error(const kvr_event *store) {
    for (uint32_t i = 0, start = 0; store->lookahead_ends && i < store->hash_count; i++) {
        if (store->lookahead_ends[i] - start > KVR_MAX_LOOKAHEAD_TOKENS) {
            return "lookahead_token_ids is too long";
        }
        start = store->lookahead_ends[i];
    }
    return NULL;
}

const char *kvr_event_error(const kvr_event *event) {
    if (event->fault || event->type != KVR_EVENT_STORED) {
        return event->fault;
    }
    if (event->block_size > KVR_MAX_BLOCK_TOKENS) {
        return "block_size is too large";
    }
    if (event->opaque_count > event->hash_count) {
        return "opaque_count exceeds the hashes";
    }
    if (event->has_parent && event->hash_count > 0 && event->hashes[0] == event->parent) {
        return "a block is its own parent";
    }
    return lookahead_error(event);
}

static uint64_t class_of(const kvr_event *event) {
    bool local = event->locality.size == 0 || kvr_text_is(event->locality, "LOCAL");
    if (local && event->ownership.size == 0) {
        return 0;
    }
    return kvr_text_hash(event->ownership, local ? 0 : kvr_text_hash(event->locality, 0));
}

static bool is_lane_of(const kvr_lane *lane, const kvr_change *change, uint64_t class_hash) {
    return lane->rank && lane->tier == change->tier && lane->group == change->group &&
           lane->class_hash == class_hash;
}

/* ---- Prefetching ---- */

static uint64_t position_of(const batch *work, const kvr_change *change, uint32_t i) {
    return (uint64_t)(change - work->changes) << 32 | i;
}

static void prefetch_burst(batch *work, const kvr_change *change, uint32_t i) {
    uint64_t keys[KVR_WARM_KEYS];
    uint32_t count = 0;
    for (; change < work->changes + work->count; change++, i = 0) {
        const kvr_event *event = change->event;
        uint32_t end = change->action == KVR_DO_NOTHING ? 0 : event->hash_count;
        if (i == 0 && end > 0 && event->has_parent) {
            keys[count++] = event->parent;
        }
        while (i < end && count < KVR_WARM_KEYS) {
            keys[count++] = event->hashes[i++];
        }
        if (count == KVR_WARM_KEYS) {
            break;
        }
    }
    kvr_table_warm(&work->rank->block_map->entries, keys, count);
    work->prefetched = position_of(work, change, i);
}

/* Call it before each use of the change's hash `i`. */
static inline void prefetch(batch *work, const kvr_change *change, uint32_t i) {
    if (position_of(work, change, i) >= work->prefetched) {
        prefetch_burst(work, change, i);
    }
}

/* ---- Learning ---- */

static const kvr_group_info *group_of(const batch *work, const kvr_change *store) {
    return &work->rank->layout.groups.items[store->group];
}

static bool is_dense_prefix(const batch *work, const kvr_change *store) {
    return store->places && store->tier == KVR_TIER_GPU &&
           group_of(work, store)->rule == KVR_GROUP_PREFIX;
}

/* Reads an offloaded store that has tokens. Returns true if it lists whole pages, which say what
 * prefix they stand for. Chunks do not: they name their group, and leave out salts. */
static bool learn_chunk_size(kvr_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    kvr_chunking *chunking = &rank->layout.chunking[store->tier];
    uint64_t listed = (uint64_t)event->hash_count * event->block_size;
    bool is_page = !event->has_group && listed > 0 && event->token_count >= listed &&
                   event->token_count <= listed + 1; /* LMCache can list one token too many */
    if (!is_page) {
        chunking->tokens = kvr_gcd(chunking->tokens, event->token_count);
        chunking->stated = true;
        return false;
    }
    /* LMCache cuts a prompt's last chunk short, and reuses that only for the very same prompt. */
    uint32_t block_size = kvr_rank_block_size(rank);
    bool is_cut = chunking->stated && event->block_size < chunking->tokens;
    is_cut |= event->hash_count == 1 && block_size > 0 && event->block_size % block_size != 0 &&
              (event->block_size & (event->block_size - 1)) != 0;
    if (!is_cut) {
        chunking->tokens = event->block_size;
        chunking->stated = true;
    }
    return !is_cut;
}

static void learn(batch *work, kvr_change *store) {
    const kvr_event *event = store->event;
    if (!kvr_rank_learn_group(work->rank, event, store->tier, store->rule, &store->group) ||
        group_of(work, store)->rule == KVR_GROUP_IGNORE) {
        store->action = KVR_DO_NOTHING;
        return;
    }
    bool dense = event->token_count > 0 &&
                 event->token_count == (uint64_t)event->hash_count * event->block_size;
    store->places = dense;
    if (store->tier != KVR_TIER_GPU && event->token_count > 0) {
        store->places = learn_chunk_size(work->rank, store);
    }
}

/* An offloaded hash that comes without tokens ends a chunk. */
static void learn_chunk_ends(kvr_rank *rank, const kvr_change *store) {
    kvr_chunking *chunking = &rank->layout.chunking[store->tier];
    for (uint32_t i = 0; i < store->event->hash_count; i++) {
        const kvr_entry *entry = kvr_table_find(&rank->block_map->entries, store->event->hashes[i]);
        if (entry && kvr_is_placed(entry->value)) {
            uint32_t end = kvr_tree_end(&rank->index->shared.tree, entry->value);
            chunking->tokens = kvr_gcd(chunking->tokens, end);
            chunking->ends += chunking->ends < UINT32_MAX;
        }
    }
}

static void note_store(kvr_rank *rank, bool orphan) {
    rank->stores++;
    rank->orphan_stores += orphan;
    rank->recent_stores = rank->recent_stores * RECENT_DECAY + 1;
    /* Left to decay, it would become a subnormal number, which is slow. */
    rank->recent_orphans = KVR_MAX(rank->recent_orphans * RECENT_DECAY, 1e-9) + orphan;
}

/* ---- Stores ---- */

static bool has_room(const batch *work, const kvr_change *store) {
    const kvr_index *index = work->rank->index;
    kvr_block_map_weigh(work->rank->block_map);
    uint64_t wanted = (uint64_t)store->event->hash_count * BYTES_PER_BLOCK + SPARE_BYTES;
    return kvr_index_shared_bytes(&index->shared) + wanted <= index->max_bytes;
}

static void place(batch *work, const kvr_change *store) {
    if (!has_room(work, store)) {
        return;
    }
    kvr_block_map *map = work->rank->block_map;
    kvr_placer placer = kvr_placer_begin(work->rank, store);
    for (uint32_t i = 0; i < store->event->hash_count; i++) {
        prefetch(work, store, i);
        kvr_placer_step(&placer, i, kvr_block_map_enter(map, store->event->hashes[i]));
    }
    kvr_placer_end(&placer);
}

/* A sparse or offloaded store can come before the one that places its hashes. The prefix groups go
 * first, so that the tree's main paths have their block size. */
static void place_ahead(batch *work) {
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t at = 0; at < work->count; at++) {
            const kvr_change *store = &work->changes[at];
            if (store->places && is_dense_prefix(work, store) == (pass == 0)) {
                place(work, store);
            }
        }
    }
    for (uint32_t at = 0; at < work->count; at++) {
        const kvr_change *store = &work->changes[at];
        if (store->action == KVR_DO_STORE && store->tier == KVR_TIER_GPU && !store->places &&
            group_of(work, store)->rule == KVR_GROUP_WINDOW && has_room(work, store)) {
            kvr_place_finer_window(work->rank, work->changes, work->count, at);
        }
    }
}

static bool find_row(kvr_rank *rank, const kvr_change *store, uint32_t *row) {
    uint64_t class_hash = class_of(store->event);
    double now_s = rank->index->now_s;
    double open_s = rank->options.expiry_s[store->tier] / LANES_PER_LIFETIME;
    for (*row = 0; *row < rank->block_map->rows.count; ++*row) {
        const kvr_lane *lane = kvr_block_map_lane(rank->block_map, *row);
        if (is_lane_of(lane, store, class_hash) && (open_s <= 0 || now_s < lane->born_s + open_s)) {
            return true;
        }
    }
    kvr_lane lane = {.tier = (uint8_t)store->tier,
                     .group = (uint8_t)store->group,
                     .class_hash = class_hash,
                     .born_s = now_s};
    return kvr_rank_add_lane(rank, lane, row);
}

/* A full report lists a whole hit for every group, though some hold only its end. */
static uint32_t first_held(const batch *work, const kvr_change *store) {
    const kvr_event *event = store->event;
    const kvr_group_info *group = group_of(work, store);
    if (!store->places || event->has_parent || group->rule == KVR_GROUP_PREFIX ||
        (group->rule == KVR_GROUP_WINDOW && group->sliding_window == 0)) {
        return 0;
    }
    uint64_t window = group->rule == KVR_GROUP_WINDOW ? group->sliding_window - 1 : 0;
    uint64_t tail = KVR_MAX(1, (window + event->block_size - 1) / event->block_size);
    return event->hash_count - (uint32_t)KVR_MIN(tail, event->hash_count);
}

static void apply_store(batch *work, const kvr_change *store) {
    kvr_rank *rank = work->rank;
    kvr_block_map *map = rank->block_map;
    const kvr_event *event = store->event;
    if (store->tier != KVR_TIER_GPU && event->token_count == 0) {
        learn_chunk_ends(rank, store);
    }
    uint32_t row = 0;
    if (!has_room(work, store) || !find_row(rank, store, &row)) {
        work->shed_blocks += event->hash_count;
        return;
    }
    prefetch(work, store, 0);
    kvr_placer placer = store->places ? kvr_placer_begin(rank, store) : (kvr_placer){0};
    if (is_dense_prefix(work, store)) {
        note_store(rank, placer.at == KVR_UNPLACED);
    }
    bool as_set = rank->options.copies_as_set && store->tier == KVR_TIER_GPU;
    uint32_t first = as_set ? first_held(work, store) : 0;
    work->uncounted |= first > 0;
    for (uint32_t i = 0; i < event->hash_count; i++) {
        prefetch(work, store, i);
        kvr_entry *entry = kvr_block_map_enter(map, event->hashes[i]);
        if (store->places) {
            kvr_placer_step(&placer, i, entry);
        }
        bool skip = entry && (i < first || (as_set && kvr_block_map_copies(map, entry, row) > 0));
        bool counted = skip || (entry && kvr_block_map_add_copies(map, entry, row, 1));
        work->shed_blocks += !counted || placer.failed;
    }
    kvr_placer_end(&placer);
}

/* ---- Removals ---- */

/* A prompt's first page also names the recent prompts, among which it looks for its salt. */
static void list_named(const batch *work) {
    bool has_first_page = false;
    for (uint32_t at = 0; at < work->count; at++) {
        if (work->changes[at].action == KVR_DO_STORE) {
            const kvr_event *store = work->changes[at].event;
            kvr_filter_add(work->named, store->parent);
            for (uint32_t i = 0; i < store->hash_count; i++) {
                kvr_filter_add(work->named, store->hashes[i]);
            }
            has_first_page |= work->changes[at].places && work->changes[at].tier != KVR_TIER_GPU &&
                              !store->has_parent;
        }
    }
    for (uint32_t i = 0; has_first_page && i < KVR_RECENT_ROOTS; i++) {
        kvr_filter_add(work->named, work->rank->recent_roots[i]);
    }
}

static void apply_removal(batch *work, kvr_change *removal) {
    const kvr_event *event = removal->event;
    if (!kvr_rank_find_group(work->rank, event->has_group ? event->group_idx : 0,
                             &removal->group)) {
        return;
    }
    kvr_block_map *map = work->rank->block_map;
    uint64_t class_hash = class_of(event);
    for (uint32_t i = 0; i < event->hash_count; i++) {
        prefetch(work, removal, i);
        kvr_entry *entry = kvr_table_find(&map->entries, event->hashes[i]);
        for (uint32_t row = 0; entry && row < map->rows.count; row++) {
            if (is_lane_of(kvr_block_map_lane(map, row), removal, class_hash) &&
                kvr_block_map_take_copy(map, entry, row)) {
                break;
            }
        }
        if (!kvr_filter_may_have(work->named, event->hashes[i])) {
            kvr_block_map_forget(map, entry);
        }
    }
}

static void forget_named(const batch *work) {
    kvr_block_map *map = work->rank->block_map;
    bool stores_too = work->uncounted || work->shed_blocks > 0;
    for (uint32_t at = 0; at < work->count; at++) {
        const kvr_event *event = work->changes[at].event;
        bool is_removal = work->changes[at].action == KVR_DO_REMOVE;
        if (is_removal || (work->changes[at].action == KVR_DO_STORE && stores_too)) {
            for (uint32_t i = 0; i < event->hash_count; i++) {
                if (!is_removal || kvr_filter_may_have(work->named, event->hashes[i])) {
                    kvr_block_map_forget(map, kvr_table_find(&map->entries, event->hashes[i]));
                }
            }
        }
    }
}

/* ---- Batches ---- */

/* Takes changes that have no clear among them. Returns how many blocks it shed. */
static uint64_t apply_stretch(kvr_rank *rank, kvr_change *changes, uint32_t count) {
    kvr_filter named;
    batch work = {.rank = rank, .changes = changes, .count = count, .named = &named};
    bool removes = false;
    uint64_t stored_blocks = 0;
    bool in_order = true;
    for (uint32_t at = 0; at < count; at++) {
        changes[at].places = false;
        removes |= changes[at].action == KVR_DO_REMOVE;
        if (changes[at].action == KVR_DO_STORE) {
            learn(&work, &changes[at]);
        }
        if (changes[at].action == KVR_DO_STORE) {
            stored_blocks += changes[at].event->hash_count;
            in_order &= is_dense_prefix(&work, &changes[at]);
        }
    }
    if (!rank->block_map && (stored_blocks == 0 || !kvr_rank_open(rank))) {
        return stored_blocks;
    }
    kvr_filter_reset(&named, removes ? stored_blocks : 0);
    if (removes) {
        list_named(&work);
    }
    if (!in_order) {
        place_ahead(&work);
        work.prefetched = 0;
    }
    for (uint32_t at = 0; at < count; at++) {
        if (changes[at].action == KVR_DO_STORE) {
            apply_store(&work, &changes[at]);
        } else if (changes[at].action == KVR_DO_REMOVE) {
            apply_removal(&work, &changes[at]);
        }
    }
    forget_named(&work);
    kvr_block_map_weigh(rank->block_map);
    return work.shed_blocks;
}

static void report_shed(kvr_index *index, uint64_t blocks) {
    index->shed_blocks += blocks;
    kvr_log_limited(&index->shed_warning, index->now_s, KVR_LOG_WARN,
                    "the index had no room for %llu blocks, so hits will be under-predicted; it "
                    "holds %zu MiB and %zu pairs of adapter and salt. Raise its memory limit, or "
                    "see docs/limits.md",
                    (unsigned long long)blocks, kvr_index_shared_bytes(&index->shared) >> 20,
                    index->shared.identities.by_seed.count);
}

void kvr_rank_apply(kvr_rank *rank, kvr_change *changes, uint32_t count) {
    for (uint32_t at = 0; rank->savers.first && at < count; at++) {
        if (changes[at].action == KVR_DO_STORE || changes[at].action == KVR_DO_REMOVE) {
            kvr_rank_save_early(rank, changes[at].event);
        }
    }
    uint64_t shed_blocks = 0;
    uint32_t first = 0;
    for (uint32_t at = 0; at < count; at++) {
        kvr_action action = changes[at].action;
        if (action == KVR_DO_CLEAR || action == KVR_DO_EMPTY) {
            shed_blocks += apply_stretch(rank, changes + first, at - first);
            first = at + 1;
            if (action == KVR_DO_CLEAR) {
                kvr_rank_clear(rank);
            } else {
                kvr_index_empty(rank->index, rank);
            }
        }
    }
    if (first < count) {
        shed_blocks += apply_stretch(rank, changes + first, count - first);
    }
    kvr_rank_refresh(rank);
    if (shed_blocks > 0) {
        report_shed(rank->index, shed_blocks);
    }
}
