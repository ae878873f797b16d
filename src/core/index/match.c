#include "core/index/match.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/bounds.h"
#include "core/index/hit.h"
#include "core/index/shared_tier.h"

/* Memory that queries reuse. */
struct kvr_matcher {
    KVR_ARRAY(kvr_block_ref) pending; /* nodes whose first block matches, or places */
    KVR_ARRAY(uint32_t) met;          /* lanes */
    KVR_ARRAY(kvr_span) spans;
    KVR_ARRAY(kvr_hit) hits;
    kvr_bits bits;
    uint32_t walk;
};

/* One prompt under one identity. */
typedef struct {
    kvr_matcher *matcher;
    const kvr_tree *tree;
    kvr_lane *lanes;
    const kvr_prompt *prompt;
    uint64_t seed;
    kvr_hash_memo *memo;
} walker;

kvr_matcher *kvr_matcher_new(void) {
    return calloc(1, sizeof(kvr_matcher));
}

void kvr_matcher_free(kvr_matcher *matcher) {
    if (matcher) {
        free(matcher->pending.items);
        free(matcher->met.items);
        free(matcher->spans.items);
        free(matcher->hits.items);
        free(matcher->bits.items);
        free(matcher);
    }
}

void kvr_hash_memo_free(kvr_hash_memo *memo) {
    free(memo->hashes.items);
    *memo = (kvr_hash_memo){0};
}

static uint64_t remembered_hash(const walker *walk, uint32_t start, kvr_shape shape) {
    kvr_hash_memo *memo = walk->memo;
    if (memo->hashes.count == 0) {
        memo->seed = walk->seed;
        memo->shape = shape;
    }
    uint32_t size = kvr_shape_tokens(shape);
    bool fits = memo->seed == walk->seed && memo->shape == shape && start % size == 0;
    if (fits && start / size < memo->hashes.count) {
        return memo->hashes.items[start / size];
    }
    const uint32_t *tokens = walk->prompt->tokens + start;
    uint64_t hash = kvr_block_hash(shape, tokens, tokens + size, walk->seed);
    if (fits && start / size == memo->hashes.count) {
        (void)KVR_PUSH(memo->hashes, hash);
    }
    return hash;
}

/* Gives the hash of the prompt's block of that shape at `start`. False if it has none. */
static inline bool hash_at(const walker *walk, uint32_t start, kvr_shape shape, uint64_t *hash) {
    const kvr_prompt *prompt = walk->prompt;
    uint32_t size = kvr_shape_tokens(shape);
    if (prompt->hash_count > 0) {
        bool whole = kvr_shape_lookahead(shape) == 0 && start / size < prompt->hash_count;
        *hash = whole ? prompt->block_hashes[start / size] : 0;
        return whole;
    }
    if ((uint64_t)start + size + kvr_shape_lookahead(shape) > prompt->token_count) {
        return false;
    }
    const uint32_t *tokens = prompt->tokens + start;
    *hash = walk->memo ? remembered_hash(walk, start, shape)
                       : kvr_block_hash(shape, tokens, tokens + size, walk->seed);
    return true;
}

/* How many of the node's blocks the prompt has. It is known to have the first. */
static uint32_t count_matches(const walker *walk, const kvr_node *node) {
    const kvr_prompt *prompt = walk->prompt;
    uint32_t size = kvr_shape_tokens(node->shape);
    uint32_t count = 1;
    if (prompt->hash_count > 0) {
        uint32_t first = node->start / size;
        uint32_t length = KVR_MIN(node->length, prompt->hash_count - first);
        while (count < length && node->hashes[count] == prompt->block_hashes[first + count]) {
            count++;
        }
        return count;
    }
    uint64_t hash = 0;
    while (count < node->length && hash_at(walk, node->start + count * size, node->shape, &hash) &&
           hash == node->hashes[count]) {
        count++;
    }
    return count;
}

/* Queues the child of `parent` that the prompt continues with. False if memory ran out. */
static bool follow(const walker *walk, kvr_block_ref parent, kvr_shape shape) {
    uint64_t hash = 0;
    if (!hash_at(walk, kvr_tree_end(walk->tree, parent), shape, &hash)) {
        return true;
    }
    kvr_block_ref child = kvr_tree_child(walk->tree, parent, shape, hash);
    return child == KVR_NO_BLOCK || KVR_PUSH(walk->matcher->pending, child);
}

static bool follow_forks(const walker *walk, kvr_block_ref first, uint64_t matched) {
    const kvr_node *node = kvr_tree_node(walk->tree, first);
    for (uint32_t i = 0; i < node->fork_count; i++) {
        for (uint64_t rest = node->forks[i].offsets & matched; rest != 0; rest &= rest - 1) {
            if (!follow(walk, first + (uint32_t)__builtin_ctzll(rest), node->forks[i].shape)) {
                return false;
            }
        }
    }
    return true;
}

static bool meet_holders(const walker *walk, kvr_node *node, uint64_t matched) {
    kvr_matcher *matcher = walk->matcher;
    if (!KVR_RESERVE(matcher->spans, matcher->spans.count + node->holder_count)) {
        return false;
    }
    const kvr_holder *holders = kvr_node_holders(node);
    const uint32_t count = node->holder_count;
    const uint32_t start = node->start;
    const uint32_t size = kvr_shape_tokens(node->shape);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t blocks = holders[i].blocks & matched;
        kvr_lane *lane = &walk->lanes[holders[i].lane];
        if (blocks == 0 || !lane->rank) {
            continue;
        }
        if (lane->walk != matcher->walk) {
            lane->walk = matcher->walk;
            lane->reach = lane->last_span = 0;
            matcher->met.items[matcher->met.count++] = holders[i].lane;
        }
        if (!lane->plain) {
            uint32_t end = start + (64 - (uint32_t)__builtin_clzll(blocks)) * size;
            matcher->spans.items[matcher->spans.count] =
                (kvr_span){blocks, start, size, lane->last_span};
            lane->last_span = (uint32_t)matcher->spans.count++;
            lane->reach = KVR_MAX(lane->reach, end);
        } else if (lane->reach == start) {
            lane->reach += size * (~blocks != 0 ? (uint32_t)__builtin_ctzll(~blocks) : 64);
        }
    }
    return true;
}

/* Visits every node that the prompt passes through. With forks there can be several paths. */
static bool descend(const walker *walk, kvr_block_ref root) {
    kvr_matcher *matcher = walk->matcher;
    bool ok = follow_forks(walk, root, 1);
    while (ok && matcher->pending.count > 0) {
        kvr_block_ref first = matcher->pending.items[--matcher->pending.count];
        kvr_node *node = kvr_tree_node(walk->tree, first);
        uint32_t count = count_matches(walk, node);
        uint64_t matched = UINT64_MAX >> (KVR_NODE_BLOCKS - count);
        ok = meet_holders(walk, node, matched) &&
             (!node->has_branched || follow(walk, first + count - 1, node->shape)) &&
             (walk->prompt->hash_count > 0 || follow_forks(walk, first, matched));
    }
    return ok;
}

/* Of several identities, the rank's answer is the one that reaches furthest. */
static void keep_best(kvr_index *index, kvr_rank *rank, const uint32_t tokens[KVR_TIER_COUNT]) {
    const uint32_t *best = kvr_rank_answer(index, rank);
    if (tokens[KVR_TIER_EXTERNAL] > (best ? best[KVR_TIER_EXTERNAL] : 0)) {
        memcpy(rank->tokens, tokens, sizeof rank->tokens);
        rank->query = index->query;
    }
}

static bool answer_rank(kvr_index *index, kvr_rank *rank) {
    kvr_matcher *matcher = index->matcher;
    uint32_t tokens[KVR_TIER_COUNT];
    if (rank->walk == matcher->walk) {
        return true;
    }
    rank->walk = matcher->walk;
    if (!kvr_rank_hit(rank, matcher->walk, matcher->spans.items, &matcher->bits, tokens)) {
        return false;
    }
    keep_best(index, rank, tokens);
    return true;
}

/* The store that the lane's blocks are lent to other ranks through, or NULL. */
static kvr_shared_tier *lender_of(const kvr_lane *lane) {
    kvr_shared_tier *shared = lane->rank->shared_tier;
    return shared && shared->tier == lane->tier && !*lane->rank->unproved ? shared : NULL;
}

/* Lists the lanes that were met in each shared store, and then answers all of its ranks. */
static bool answer_sharers(kvr_index *index) {
    const kvr_matcher *matcher = index->matcher;
    bool ok = true;
    for (size_t i = 0; ok && i < matcher->met.count; i++) {
        kvr_shared_tier *shared = lender_of(&index->shared.lanes.items[matcher->met.items[i]]);
        if (shared) {
            shared->lanes.count = shared->walk == matcher->walk ? shared->lanes.count : 0;
            shared->walk = matcher->walk;
            ok = KVR_PUSH(shared->lanes, matcher->met.items[i]);
        }
    }
    for (size_t i = 0; ok && i < matcher->met.count; i++) {
        const kvr_shared_tier *shared =
            lender_of(&index->shared.lanes.items[matcher->met.items[i]]);
        bool is_first = shared && shared->lanes.items[0] == matcher->met.items[i];
        for (size_t at = 0; ok && is_first && at < shared->ranks.count; at++) {
            ok = answer_rank(index, shared->ranks.items[at]);
        }
    }
    return ok;
}

static bool answer_ranks(kvr_index *index) {
    const kvr_matcher *matcher = index->matcher;
    bool ok = index->shared_tiers.count == 0 || answer_sharers(index);
    for (size_t i = 0; ok && i < matcher->met.count; i++) {
        const kvr_lane *lane = &index->shared.lanes.items[matcher->met.items[i]];
        if (lane->plain) {
            uint32_t reach = lane->reach;
            keep_best(index, lane->rank, (uint32_t[KVR_TIER_COUNT]){reach, reach, reach, reach});
        } else {
            ok = answer_rank(index, lane->rank);
        }
    }
    return ok;
}

static bool start_walk(kvr_index *index) {
    kvr_matcher *matcher = index->matcher;
    if (++matcher->walk == 0) { /* old marks could pass for new ones */
        matcher->walk = 1;
        for (size_t i = 0; i < index->shared.lanes.count; i++) {
            kvr_lane *lane = &index->shared.lanes.items[i];
            lane->walk = 0;
        }
        for (kvr_link *link = index->ranks.first; link; link = link->next) {
            kvr_rank *rank = KVR_OWNER(link, kvr_rank, link);
            rank->walk = 0;
            if (rank->shared_tier) {
                rank->shared_tier->walk = 0;
            }
        }
    }
    matcher->pending.count = matcher->met.count = 0;
    matcher->spans.count = 1;
    return KVR_RESERVE(matcher->met, index->shared.lanes.count);
}

kvr_status kvr_match(kvr_index *index, const kvr_model_tree *model_tree, const kvr_prompt *prompt,
                     uint64_t key, kvr_hash_memo *memo) {
    index->query++;
    if (KVR_MAX(prompt->token_count, prompt->hash_count) > KVR_MAX_PROMPT_TOKENS) {
        return KVR_ELIMIT;
    }
    uint64_t seeds[KVR_MAX_SEEDS] = {0};
    uint32_t count = prompt->hash_count > 0 ? 1
                                            : kvr_identity_seeds(&index->shared.identities,
                                                                 model_tree, prompt, key, seeds);
    for (uint32_t i = 0; i < count; i++) {
        walker walk = {
            index->matcher, &index->shared.tree, index->shared.lanes.items, prompt, seeds[i], memo};
        if (!start_walk(index) || !descend(&walk, model_tree->root) || !answer_ranks(index)) {
            return KVR_ENOMEM;
        }
    }
    return KVR_OK;
}

/* ---- Matching places ---- */

/* Lists the deepest block of each node on the way to the places, every node after its parent. */
static bool list_paths(kvr_matcher *matcher, const kvr_tree *tree, const kvr_block_ref *places,
                       size_t count, uint32_t max_tokens) {
    kvr_table listed = {0}; /* from a node to 1 + its position in `pending` */
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        size_t first = matcher->pending.count;
        kvr_block_ref at = kvr_tree_ancestor(tree, places[i], max_tokens);
        for (; ok && kvr_tree_end(tree, at) > 0; at = kvr_tree_node(tree, at)->parent) {
            const kvr_slot *slot = kvr_table_find(&listed, kvr_node_block(at));
            if (slot) {
                kvr_block_ref *deepest = &matcher->pending.items[slot->value - 1];
                *deepest = KVR_MAX(*deepest, at);
                break;
            }
            ok = KVR_PUSH(matcher->pending, at);
        }
        kvr_block_ref *items = matcher->pending.items;
        for (size_t low = first, high = matcher->pending.count; low + 1 < high; low++, high--) {
            kvr_block_ref swapped = items[low];
            items[low] = items[high - 1];
            items[high - 1] = swapped;
        }
        for (size_t j = first; ok && i + 1 < count && j < matcher->pending.count; j++) {
            ok = kvr_table_insert(&listed, kvr_node_block(items[j]), (uint32_t)j + 1) != NULL;
        }
    }
    kvr_table_free(&listed);
    return ok;
}

kvr_status kvr_match_places(kvr_index *index, const kvr_block_ref *places, size_t count,
                            uint32_t max_tokens) {
    index->query++;
    kvr_matcher *matcher = index->matcher;
    walker walk = {matcher, &index->shared.tree, .lanes = index->shared.lanes.items};
    bool ok = start_walk(index) && list_paths(matcher, walk.tree, places, count, max_tokens);
    for (size_t i = 0; ok && i < matcher->pending.count; i++) {
        kvr_block_ref last = matcher->pending.items[i];
        ok = meet_holders(&walk, kvr_tree_node(walk.tree, last),
                          UINT64_MAX >> (KVR_NODE_BLOCKS - 1 - kvr_offset(last)));
    }
    return ok && answer_ranks(index) ? KVR_OK : KVR_ENOMEM;
}

kvr_status kvr_index_match(kvr_index *index, kvr_text model, const kvr_prompt *prompt,
                           const kvr_hit **hits, uint32_t *count) {
    kvr_matcher *matcher = index->matcher;
    const kvr_model_tree *model_tree = kvr_table_get(&index->shared.identities.model_trees,
                                                     kvr_model_tree_name(model, (kvr_text){0}));
    kvr_status status = model_tree ? kvr_match(index, model_tree, prompt, 0, NULL) : KVR_OK;
    matcher->hits.count = 0;
    for (kvr_link *link = index->ranks.first; model_tree && link && !status; link = link->next) {
        kvr_hit hit = {.rank = KVR_OWNER(link, kvr_rank, link)};
        if (kvr_rank_answer(index, hit.rank)) {
            memcpy(hit.tokens, hit.rank->tokens, sizeof hit.tokens);
            status = KVR_PUSH(matcher->hits, hit) ? KVR_OK : KVR_ENOMEM;
        }
    }
    *hits = matcher->hits.items;
    *count = status == KVR_OK ? (uint32_t)matcher->hits.count : 0;
    return status;
}
