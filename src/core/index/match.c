#include "core/index/match.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/bounds.h"
#include "core/index/hit.h"

/* Memory that queries reuse. */
struct kvr_matcher {
    KVR_ARRAY(kvr_address) pending; /* runs whose first block matches */
    KVR_ARRAY(uint32_t) met;        /* lanes */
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
    *hash = kvr_block_hash(shape, tokens, tokens + size, walk->seed);
    return true;
}

/* How many of the run's blocks the prompt has. It is known to have the first. */
static uint32_t count_matches(const walker *walk, const kvr_run *run) {
    const kvr_prompt *prompt = walk->prompt;
    uint32_t size = kvr_shape_tokens(run->shape);
    uint32_t count = 1;
    if (prompt->hash_count > 0) {
        uint32_t first = run->start / size;
        uint32_t length = KVR_MIN(run->length, prompt->hash_count - first);
        while (count < length && run->hashes[count] == prompt->block_hashes[first + count]) {
            count++;
        }
        return count;
    }
    uint64_t hash = 0;
    while (count < run->length && hash_at(walk, run->start + count * size, run->shape, &hash) &&
           hash == run->hashes[count]) {
        count++;
    }
    return count;
}

/* Queues the child of `parent` that the prompt continues with. False if memory ran out. */
static bool follow(const walker *walk, kvr_address parent, kvr_shape shape) {
    uint64_t hash = 0;
    if (!hash_at(walk, kvr_tree_end(walk->tree, parent), shape, &hash)) {
        return true;
    }
    kvr_address child = kvr_tree_child(walk->tree, parent, shape, hash);
    return child == KVR_NOWHERE || KVR_PUSH(walk->matcher->pending, child);
}

static bool follow_forks(const walker *walk, kvr_address first, uint64_t matched) {
    const kvr_run *run = kvr_tree_run(walk->tree, first);
    for (uint32_t i = 0; i < run->fork_count; i++) {
        for (uint64_t rest = run->forks[i].offsets & matched; rest != 0; rest &= rest - 1) {
            if (!follow(walk, first + (uint32_t)__builtin_ctzll(rest), run->forks[i].shape)) {
                return false;
            }
        }
    }
    return true;
}

static bool meet_holders(const walker *walk, kvr_run *run, uint64_t matched) {
    kvr_matcher *matcher = walk->matcher;
    if (!KVR_RESERVE(matcher->spans, matcher->spans.count + run->holder_count)) {
        return false;
    }
    const kvr_holder *holders = kvr_run_holders(run);
    const uint32_t count = run->holder_count;
    const uint32_t start = run->start;
    const uint32_t size = kvr_shape_tokens(run->shape);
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

/* Visits every run that the prompt passes through. With forks there can be several paths. */
static bool descend(const walker *walk, kvr_address root) {
    kvr_matcher *matcher = walk->matcher;
    bool ok = follow_forks(walk, root, 1);
    while (ok && matcher->pending.count > 0) {
        kvr_address first = matcher->pending.items[--matcher->pending.count];
        kvr_run *run = kvr_tree_run(walk->tree, first);
        uint32_t count = count_matches(walk, run);
        uint64_t matched = UINT64_MAX >> (KVR_RUN_BLOCKS - count);
        ok = meet_holders(walk, run, matched) &&
             (!run->has_branched || follow(walk, first + count - 1, run->shape)) &&
             (walk->prompt->hash_count > 0 || follow_forks(walk, first, matched));
    }
    return ok;
}

/* Of several identities, the rank's answer is the one that reaches furthest. */
static void offer(kvr_index *index, kvr_rank *rank, const uint32_t tokens[KVR_TIER_COUNT]) {
    const uint32_t *best = kvr_rank_answer(index, rank);
    if (tokens[KVR_TIER_EXTERNAL] > (best ? best[KVR_TIER_EXTERNAL] : 0)) {
        memcpy(rank->tokens, tokens, sizeof rank->tokens);
        rank->query = index->query;
    }
}

static bool judge_ranks(kvr_index *index) {
    kvr_matcher *matcher = index->matcher;
    for (size_t i = 0; i < matcher->met.count; i++) {
        const kvr_lane *lane = &index->stock.lanes.items[matcher->met.items[i]];
        uint32_t tokens[KVR_TIER_COUNT] = {lane->reach, lane->reach, lane->reach, lane->reach};
        if (lane->plain) {
            offer(index, lane->rank, tokens);
        } else if (lane->rank->walk != matcher->walk) {
            lane->rank->walk = matcher->walk;
            if (!kvr_rank_hit(lane->rank, matcher->walk, matcher->spans.items, &matcher->bits,
                              tokens)) {
                return false;
            }
            offer(index, lane->rank, tokens);
        }
    }
    return true;
}

static bool start_walk(kvr_index *index) {
    kvr_matcher *matcher = index->matcher;
    if (++matcher->walk == 0) { /* old marks could pass for new ones */
        matcher->walk = 1;
        for (size_t i = 0; i < index->stock.lanes.count; i++) {
            kvr_lane *lane = &index->stock.lanes.items[i];
            lane->walk = 0;
        }
        for (kvr_link *link = index->ranks.first; link; link = link->next) {
            KVR_OWNER(link, kvr_rank, link)->walk = 0;
        }
    }
    matcher->pending.count = matcher->met.count = 0;
    matcher->spans.count = 1;
    return KVR_RESERVE(matcher->met, index->stock.lanes.count);
}

kvr_status kvr_match(kvr_index *index, const kvr_space *space, const kvr_prompt *prompt,
                     uint64_t key) {
    index->query++;
    if (KVR_MAX(prompt->token_count, prompt->hash_count) > KVR_MAX_PROMPT_TOKENS) {
        return KVR_ELIMIT;
    }
    uint64_t seeds[KVR_MAX_SEEDS] = {0};
    uint32_t count = prompt->hash_count > 0
                         ? 1
                         : kvr_identity_seeds(&index->stock.identities, space, prompt, key, seeds);
    for (uint32_t i = 0; i < count; i++) {
        walker walk = {index->matcher, &index->stock.tree, index->stock.lanes.items, prompt,
                       seeds[i]};
        if (!start_walk(index) || !descend(&walk, space->root) || !judge_ranks(index)) {
            return KVR_ENOMEM;
        }
    }
    return KVR_OK;
}

kvr_status kvr_index_match(kvr_index *index, kvr_text model, const kvr_prompt *prompt,
                           const kvr_hit **hits, uint32_t *count) {
    kvr_matcher *matcher = index->matcher;
    const kvr_space *space =
        kvr_table_get(&index->stock.identities.spaces, kvr_space_name(model, (kvr_text){0}));
    kvr_status status = space ? kvr_match(index, space, prompt, 0) : KVR_OK;
    matcher->hits.count = 0;
    for (kvr_link *link = index->ranks.first; space && link && !status; link = link->next) {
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
