#include "core/index/place.h"

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/index/pages.h"

static kvr_block_ref place_of(const kvr_rank *rank, uint64_t hash) {
    const kvr_entry *entry = kvr_table_find(&rank->block_map->entries, hash);
    return entry ? entry->value : KVR_UNPLACED;
}

static bool has_unnamed_adapter(const kvr_event *store) {
    return store->has_lora_id && store->lora_id != 0 && store->lora_name.size == 0;
}

static uint32_t text_count(const kvr_event *store) {
    return has_unnamed_adapter(store) ? 0 : store->hash_count - store->opaque_count;
}

/* Adds `size` tokens below `parent` as the place of the store's hash `i`. `edge.hash` is that of
 * the block's media keys, or 0. */
static kvr_block_ref add_place(kvr_rank *rank, kvr_block_ref parent, kvr_edge edge,
                               const uint32_t *tokens, uint32_t size, const kvr_event *store,
                               uint32_t i) {
    const uint32_t *lookahead = NULL;
    uint32_t later = 0;
    if (store->lookahead_ends) {
        uint32_t first = i > 0 ? store->lookahead_ends[i - 1] : 0;
        later = store->lookahead_ends[i] - first;
        lookahead = later > 0 ? store->lookahead + first : NULL;
    }
    edge.shape = kvr_shape_of(size, later);
    edge.hash = kvr_block_hash(edge.shape, tokens, lookahead, edge.identity->seed + edge.hash);
    kvr_layout_note_shape(&rank->layout, edge.shape);
    return kvr_index_shared_add(&rank->index->shared, parent, &edge);
}

/* ---- Blocks that cover an image or the like ----
 *
 * Their extra keys go into their hash. So no list of tokens leads to them or past them, but a
 * prompt that was learned from the events does. */

static bool names_identity(const kvr_event *store, kvr_item key) {
    if (key.type != KVR_ITEM_STRING || key.size == 0) {
        return false;
    }
    size_t size = KVR_MIN(store->cache_salt.size, key.size); /* the salt may have a prefix */
    kvr_text tail = {key.data + key.size - size, size};
    return kvr_text_equal(kvr_item_text(key), store->lora_name) ||
           (size > 0 && kvr_text_equal(tail, store->cache_salt));
}

/* Reads one block's extra keys. Returns 0 if they name no more than its adapter and salt. */
static uint64_t read_media_keys(kvr_cursor *keys, const kvr_event *store) {
    const uint8_t *start = keys->at;
    kvr_item list = kvr_cursor_next(keys);
    bool has_media = false;
    for (uint32_t i = 0; list.type == KVR_ITEM_ARRAY && i < list.size; i++) {
        kvr_item key = kvr_cursor_next(keys);
        has_media |= !names_identity(store, key);
        kvr_cursor_skip_members(keys, key);
    }
    if (list.type == KVR_ITEM_MAP) {
        kvr_cursor_skip_members(keys, list);
    }
    return has_media && !keys->error ? kvr_hash(start, (size_t)(keys->at - start), 0) | 1 : 0;
}

/* Moves `keys` to the first opaque block. False unless its keys are what makes it so. */
static bool find_media_keys(const kvr_change *change, kvr_cursor *keys) {
    const kvr_event *store = change->event;
    *keys = kvr_cursor_over(store->extra_keys.data, store->extra_keys.size);
    kvr_item list = kvr_cursor_next(keys);
    if (change->tier != KVR_TIER_GPU || list.type != KVR_ITEM_ARRAY ||
        list.size != store->hash_count || store->wide_tokens || has_unnamed_adapter(store)) {
        return false;
    }
    kvr_cursor_skip(keys, store->hash_count - store->opaque_count);
    kvr_cursor ahead = *keys;
    return read_media_keys(&ahead, store) != 0;
}

/* ---- Stores that have every block's tokens ---- */

/* llm-d's simulator gives a root the parent 0. In a host store, LMCache means mid-prompt by it. */
static bool starts_prompt(const kvr_rank *rank, const kvr_change *store) {
    return !store->event->has_parent || (store->event->parent == 0 && store->tier == KVR_TIER_GPU &&
                                         !kvr_table_find(&rank->block_map->entries, 0));
}

static void begin_prompt(kvr_placer *placer) {
    kvr_rank *rank = placer->rank;
    const kvr_event *event = placer->store->event;
    kvr_text salt = event->cache_salt;
    /* A store with chunks of its own size, such as LMCache, also has its own chain of parents. */
    bool needs_gpu = placer->store->mapped && event->block_size == kvr_rank_block_size(rank);
    if (placer->store->tier == KVR_TIER_GPU) {
        kvr_pages_note_root(rank, event);
    } else if (needs_gpu || (salt.size == 0 && rank->layout.has_salts)) {
        if (!kvr_pages_find_salt(rank, placer->store, &salt)) {
            placer->at = needs_gpu ? KVR_UNPLACED : KVR_OPAQUE;
            return;
        }
    }
    placer->identity = kvr_identity_acquire(&rank->index->shared.identities, rank->model_tree,
                                            event->lora_name, salt);
    placer->failed = !placer->identity;
    placer->at = placer->identity ? rank->model_tree->root : KVR_UNPLACED;
}

kvr_placer kvr_placer_begin(kvr_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    kvr_placer placer = {rank, store, KVR_UNPLACED, .text_count = text_count(event)};
    placer.has_media = event->opaque_count > 0 && find_media_keys(store, &placer.keys);
    if (!starts_prompt(rank, store)) {
        placer.at = place_of(rank, event->parent);
    } else if (placer.text_count == 0 && !placer.has_media) {
        placer.at = KVR_OPAQUE;
    } else if (!store->mapped ||
               (store->tier != KVR_TIER_GPU && place_of(rank, event->hashes[0]) == KVR_UNPLACED)) {
        begin_prompt(&placer);
    }
    return placer;
}

void kvr_placer_end(kvr_placer *placer) {
    if (placer->identity) {
        kvr_identity_release(&placer->rank->index->shared.identities, placer->identity);
    }
}

/* The first place wins, except that slower tiers tend to leave out salts and images. So the GPU's
 * word overrules them, and a faster tier's does if it is the more particular. */
static bool may_place(const kvr_entry *entry, kvr_tier tier, const kvr_identity *identity) {
    return entry->value == KVR_UNPLACED ||
           (tier < kvr_entry_placer(entry) &&
            (tier == KVR_TIER_GPU || !identity || identity->cache_salt.size > 0));
}

void kvr_placer_step(kvr_placer *placer, uint32_t i, kvr_entry *entry) {
    kvr_block_ref parent = placer->at;
    uint64_t media_keys = 0;
    if (i >= placer->text_count && placer->has_media) {
        media_keys = read_media_keys(&placer->keys, placer->store->event);
        /* A slower tier would place an orphan as text. */
        parent = parent == KVR_UNPLACED || placer->keys.error ? KVR_OPAQUE : parent;
    } else if (i >= placer->text_count) {
        parent = KVR_OPAQUE;
    }
    placer->at = entry ? entry->value : KVR_UNPLACED;
    if (!entry || parent == KVR_UNPLACED) {
        return;
    }
    kvr_rank *rank = placer->rank;
    const kvr_tree *tree = &rank->index->shared.tree;
    const kvr_event *event = placer->store->event;
    kvr_edge edge = {.hash = media_keys, .followers = event->hash_count - i - 1};
    if (parent != KVR_OPAQUE) {
        edge.identity = parent == rank->model_tree->root ? placer->identity
                                                         : kvr_tree_node(tree, parent)->identity;
    }
    if (may_place(entry, placer->store->tier, edge.identity)) {
        const uint32_t *tokens = event->tokens + (size_t)i * event->block_size;
        uint32_t step = placer->store->tier == KVR_TIER_GPU ? 0 : kvr_page_step(rank, event);
        kvr_block_ref address = KVR_OPAQUE;
        if (edge.identity && step > 0) {
            address =
                kvr_index_shared_add_path(&rank->index->shared, parent, edge.identity,
                                          kvr_shape_of(step, 0), tokens, event->block_size / step);
        } else if (edge.identity) {
            address = add_place(rank, parent, edge, tokens, event->block_size, event, i);
        }
        placer->failed |= address == KVR_NO_BLOCK;
        placer->at = address == KVR_NO_BLOCK ? KVR_UNPLACED : address;
        kvr_block_map_place(rank->block_map, entry, placer->at, placer->store->tier);
    } else if (edge.identity && kvr_is_placed(entry->value) &&
               kvr_tree_end(tree, entry->value) != kvr_tree_end(tree, parent) + event->block_size) {
        placer->at = KVR_UNPLACED; /* the two stores contradict each other */
    }
}

/* ---- Finer windows ---- */

/* A stretch of a prompt's tokens. */
typedef struct {
    const uint32_t *tokens;
    uint32_t start;
    uint32_t count;
    kvr_block_ref before; /* the place that ends at `start`, if it is known */
} stretch;

static bool is_finer(const kvr_layout *layout, uint32_t block_size) {
    for (size_t i = 0; i < layout->groups.count; i++) {
        const kvr_group_info *group = &layout->groups.items[i];
        bool other_kind = group->rule == KVR_GROUP_PREFIX || group->rule == KVR_GROUP_STATE;
        if (other_kind && group->block_size > 0 && block_size % group->block_size != 0) {
            return true;
        }
    }
    return false;
}

/* A store's own tokens, if it is known where they start. */
static stretch own_tokens(const kvr_rank *rank, const kvr_event *store) {
    kvr_block_ref parent =
        store->has_parent ? place_of(rank, store->parent) : rank->model_tree->root;
    if (!kvr_is_placed(parent)) {
        return (stretch){0};
    }
    return (stretch){store->tokens, kvr_tree_end(&rank->index->shared.tree, parent),
                     store->token_count, store->has_parent ? parent : KVR_NO_BLOCK};
}

/* The tokens of a dense store that lists `hash`, which ends at `end`. An engine sends one request's
 * stores together, so it is near. */
static stretch neighbours_tokens(const kvr_change *changes, uint32_t count, uint32_t which,
                                 uint64_t hash, uint32_t end) {
    uint32_t last = KVR_MIN(count, which + KVR_MAX_GROUPS);
    for (uint32_t at = which - KVR_MIN(which, KVR_MAX_GROUPS); at < last; at++) {
        const kvr_event *store = changes[at].event;
        for (uint32_t i = 0; changes[at].places && i < store->hash_count; i++) {
            uint32_t through = (i + 1) * store->block_size;
            if (store->hashes[i] == hash && through <= end) {
                return (stretch){store->tokens, end - through, store->token_count, KVR_NO_BLOCK};
            }
        }
    }
    return (stretch){0};
}

/* Adds the place that ends one block before `next`, with tokens from `known`. */
static kvr_block_ref place_before(kvr_rank *rank, kvr_block_ref next, stretch known,
                                  const kvr_event *store, uint32_t i) {
    kvr_index_shared *shared = &rank->index->shared;
    uint32_t end = kvr_tree_end(&shared->tree, next) - store->block_size;
    kvr_block_ref base = kvr_tree_ancestor(&shared->tree, next, end);
    uint32_t start = kvr_tree_end(&shared->tree, base);
    if (start == end) {
        kvr_index_shared_pin(shared, base);
        return base;
    }
    kvr_edge edge = {.identity = kvr_tree_node(&shared->tree, next)->identity};
    if (start < known.start && known.start < end && known.before != KVR_NO_BLOCK &&
        kvr_tree_node(&shared->tree, known.before)->identity == edge.identity) {
        base = known.before;
        start = known.start;
    }
    if (start < known.start || end - known.start > known.count) {
        return KVR_NO_BLOCK;
    }
    return add_place(rank, base, edge, known.tokens + (start - known.start), end - start, store, i);
}

void kvr_place_finer_window(kvr_rank *rank, const kvr_change *changes, uint32_t count,
                            uint32_t which) {
    const kvr_event *store = changes[which].event;
    if (store->hash_count < 2 || !is_finer(&rank->layout, store->block_size)) {
        return;
    }
    const kvr_tree *tree = &rank->index->shared.tree;
    stretch known = own_tokens(rank, store);
    int searches_left = 2;
    for (uint32_t i = store->hash_count - 1; i-- > 0;) {
        kvr_block_ref next = place_of(rank, store->hashes[i + 1]);
        if (i >= text_count(store) || !kvr_is_placed(next) ||
            kvr_tree_end(tree, next) <= store->block_size ||
            place_of(rank, store->hashes[i]) != KVR_UNPLACED) {
            continue;
        }
        kvr_block_ref address = place_before(rank, next, known, store, i);
        if (address == KVR_NO_BLOCK && searches_left-- > 0) {
            known = neighbours_tokens(changes, count, which, store->hashes[i + 1],
                                      kvr_tree_end(tree, next));
            address = place_before(rank, next, known, store, i);
        }
        kvr_entry *entry = address ? kvr_block_map_enter(rank->block_map, store->hashes[i]) : NULL;
        if (entry) {
            kvr_block_map_place(rank->block_map, entry, address, KVR_TIER_GPU);
        } else {
            kvr_index_shared_unpin(&rank->index->shared, address);
        }
    }
}
