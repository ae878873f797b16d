#include "core/index/place.h"

#include "core/base/bounds.h"

static kvr_address place_of(const kvr_rank *rank, uint64_t hash) {
    const kvr_entry *entry = kvr_table_find(&rank->shelf->entries, hash);
    return entry ? entry->value : KVR_UNPLACED;
}

static uint32_t text_count(const kvr_event *store) {
    bool unnamed_adapter = store->has_lora_id && store->lora_id != 0 && store->lora_name.size == 0;
    return unnamed_adapter ? 0 : store->hash_count - store->opaque_count;
}

/* Adds `size` tokens below `parent` as the place of the store's hash `i`. */
static kvr_address add_place(kvr_rank *rank, kvr_address parent, kvr_edge edge,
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
    edge.hash = kvr_block_hash(edge.shape, tokens, lookahead, edge.identity->seed);
    kvr_layout_note_shape(&rank->layout, edge.shape);
    return kvr_stock_add(&rank->index->stock, parent, &edge);
}

/* ---- Stores that have every block's tokens ---- */

/* llm-d's simulator gives a root the parent 0. In a host store, LMCache means mid-prompt by it. */
static bool starts_prompt(const kvr_rank *rank, const kvr_change *store) {
    return !store->event->has_parent || (store->event->parent == 0 && store->tier == KVR_TIER_GPU &&
                                         !kvr_table_find(&rank->shelf->entries, 0));
}

kvr_placer kvr_placer_begin(kvr_rank *rank, const kvr_change *store) {
    const kvr_event *event = store->event;
    kvr_placer placer = {rank, store, KVR_UNPLACED, .text_count = text_count(event)};
    if (!starts_prompt(rank, store)) {
        placer.at = place_of(rank, event->parent);
    } else if (placer.text_count == 0) {
        placer.at = KVR_OPAQUE;
    } else if (!store->mapped) {
        placer.identity = kvr_identity_acquire(&rank->index->stock.identities, rank->space,
                                               event->lora_name, event->cache_salt);
        placer.failed = !placer.identity;
        placer.at = placer.identity ? rank->space->root : KVR_UNPLACED;
    }
    return placer;
}

void kvr_placer_end(kvr_placer *placer) {
    if (placer->identity) {
        kvr_identity_release(&placer->rank->index->stock.identities, placer->identity);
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
    kvr_address parent = i < placer->text_count ? placer->at : KVR_OPAQUE;
    placer->at = entry ? entry->value : KVR_UNPLACED;
    if (!entry || parent == KVR_UNPLACED) {
        return;
    }
    kvr_rank *rank = placer->rank;
    const kvr_tree *tree = &rank->index->stock.tree;
    const kvr_event *event = placer->store->event;
    kvr_edge edge = {.followers = event->hash_count - i - 1};
    if (parent != KVR_OPAQUE) {
        edge.identity =
            parent == rank->space->root ? placer->identity : kvr_tree_run(tree, parent)->identity;
    }
    if (may_place(entry, placer->store->tier, edge.identity)) {
        const uint32_t *tokens = event->tokens + (size_t)i * event->block_size;
        kvr_address address =
            edge.identity ? add_place(rank, parent, edge, tokens, event->block_size, event, i)
                          : KVR_OPAQUE;
        placer->failed |= address == KVR_NOWHERE;
        placer->at = address == KVR_NOWHERE ? KVR_UNPLACED : address;
        kvr_shelf_place(rank->shelf, entry, placer->at, placer->store->tier);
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
    kvr_address before; /* the place that ends at `start`, if it is known */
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
    kvr_address parent = store->has_parent ? place_of(rank, store->parent) : rank->space->root;
    if (!kvr_is_placed(parent)) {
        return (stretch){0};
    }
    return (stretch){store->tokens, kvr_tree_end(&rank->index->stock.tree, parent),
                     store->token_count, store->has_parent ? parent : KVR_NOWHERE};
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
                return (stretch){store->tokens, end - through, store->token_count, KVR_NOWHERE};
            }
        }
    }
    return (stretch){0};
}

/* The deepest block on the way to `address` that ends at or before `position`. */
static kvr_address ancestor(const kvr_tree *tree, kvr_address address, uint32_t position) {
    while (kvr_tree_end(tree, address) > position) {
        address = kvr_offset(address) > 0 ? address - 1 : kvr_tree_run(tree, address)->parent;
    }
    return address;
}

/* Adds the place that ends one block before `next`, with tokens from `known`. */
static kvr_address place_before(kvr_rank *rank, kvr_address next, stretch known,
                                const kvr_event *store, uint32_t i) {
    kvr_stock *stock = &rank->index->stock;
    uint32_t end = kvr_tree_end(&stock->tree, next) - store->block_size;
    kvr_address base = ancestor(&stock->tree, next, end);
    uint32_t start = kvr_tree_end(&stock->tree, base);
    if (start == end) {
        kvr_stock_pin(stock, base);
        return base;
    }
    kvr_edge edge = {.identity = kvr_tree_run(&stock->tree, next)->identity};
    if (start < known.start && known.start < end && known.before != KVR_NOWHERE &&
        kvr_tree_run(&stock->tree, known.before)->identity == edge.identity) {
        base = known.before;
        start = known.start;
    }
    if (start < known.start || end - known.start > known.count) {
        return KVR_NOWHERE;
    }
    return add_place(rank, base, edge, known.tokens + (start - known.start), end - start, store, i);
}

void kvr_place_finer_window(kvr_rank *rank, const kvr_change *changes, uint32_t count,
                            uint32_t which) {
    const kvr_event *store = changes[which].event;
    if (store->hash_count < 2 || !is_finer(&rank->layout, store->block_size)) {
        return;
    }
    const kvr_tree *tree = &rank->index->stock.tree;
    stretch known = own_tokens(rank, store);
    int searches_left = 2;
    for (uint32_t i = store->hash_count - 1; i-- > 0;) {
        kvr_address next = place_of(rank, store->hashes[i + 1]);
        if (i >= text_count(store) || !kvr_is_placed(next) ||
            kvr_tree_end(tree, next) <= store->block_size ||
            place_of(rank, store->hashes[i]) != KVR_UNPLACED) {
            continue;
        }
        kvr_address address = place_before(rank, next, known, store, i);
        if (address == KVR_NOWHERE && searches_left-- > 0) {
            known = neighbours_tokens(changes, count, which, store->hashes[i + 1],
                                      kvr_tree_end(tree, next));
            address = place_before(rank, next, known, store, i);
        }
        kvr_entry *entry = address ? kvr_shelf_enter(rank->shelf, store->hashes[i]) : NULL;
        if (entry) {
            kvr_shelf_place(rank->shelf, entry, address, KVR_TIER_GPU);
        } else {
            kvr_stock_unpin(&rank->index->stock, address);
        }
    }
}
