#include "core/index/pages.h"

#include "core/base/text.h"

/* Where the page's tokens lead from `first`, the first block of a prompt; or KVR_NO_BLOCK. */
static kvr_block_ref follow(const kvr_tree *tree, kvr_block_ref first, const kvr_event *page) {
    const kvr_node *node = kvr_tree_node(tree, first);
    kvr_shape shape = node->shape;
    uint32_t size = kvr_shape_tokens(shape);
    if (kvr_shape_lookahead(shape) > 0 || page->block_size % size != 0 ||
        !kvr_text_equal(node->identity->lora_name, page->lora_name)) {
        return KVR_NO_BLOCK;
    }
    kvr_block_ref at = node->identity->model_tree->root;
    for (uint32_t start = 0; at != KVR_NO_BLOCK && start < page->block_size; start += size) {
        uint64_t hash = kvr_block_hash(shape, page->tokens + start, NULL, node->identity->seed);
        at = kvr_tree_find(tree, at, shape, hash);
        at = start == 0 && at != first ? KVR_NO_BLOCK : at;
    }
    return at;
}

static bool holds_on_tier(const kvr_rank *rank, kvr_block_ref place, kvr_tier tier) {
    const kvr_index_shared *shared = &rank->index->shared;
    kvr_node *node = kvr_tree_node(&shared->tree, place);
    const kvr_holder *holders = kvr_node_holders(node);
    for (uint32_t i = 0; i < node->holder_count; i++) {
        const kvr_lane *lane = &shared->lanes.items[holders[i].lane];
        if (lane->rank == rank && lane->tier == tier &&
            holders[i].blocks >> kvr_offset(place) & 1) {
            return true;
        }
    }
    return false;
}

/* The place of the one recent prompt that has the page's tokens and still lacks the page. */
static kvr_block_ref find_owner(const kvr_rank *rank, const kvr_change *page) {
    kvr_block_ref found = KVR_NO_BLOCK;
    for (uint32_t i = 0; i < KVR_RECENT_ROOTS; i++) {
        const kvr_entry *root = kvr_table_find(&rank->block_map->entries, rank->recent_roots[i]);
        kvr_block_ref place = root && kvr_is_placed(root->value)
                                  ? follow(&rank->index->shared.tree, root->value, page->event)
                                  : KVR_NO_BLOCK;
        if (place != KVR_NO_BLOCK && place != found && !holds_on_tier(rank, place, page->tier)) {
            if (found != KVR_NO_BLOCK) {
                return KVR_NO_BLOCK;
            }
            found = place;
        }
    }
    return found;
}

bool kvr_pages_find_salt(kvr_rank *rank, const kvr_change *page, kvr_text *salt) {
    const kvr_tree *tree = &rank->index->shared.tree;
    kvr_entry *entry = kvr_table_find(&rank->block_map->entries, page->event->hashes[0]);
    bool is_placed = entry && kvr_is_placed(entry->value);
    /* The hash may be a faster tier's, which then has said whose it is. */
    bool is_settled =
        is_placed && (kvr_entry_placer(entry) != page->tier || !kvr_entry_has_copies(entry));
    kvr_block_ref place = is_settled ? entry->value : find_owner(rank, page);
    if (is_placed && place != entry->value) {
        kvr_block_map_place(rank->block_map, entry, KVR_OPAQUE, page->tier);
        return false;
    }
    if (place != KVR_NO_BLOCK) {
        *salt = kvr_tree_node(tree, place)->identity->cache_salt;
    }
    return place != KVR_NO_BLOCK;
}
