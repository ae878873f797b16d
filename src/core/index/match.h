/* match.h: walking a prompt down the tree, to find what each rank can reuse of it. */
#ifndef KVR_CORE_INDEX_MATCH_H
#define KVR_CORE_INDEX_MATCH_H

#include "core/index/rank.h"

kvr_matcher *kvr_matcher_new(void);
void kvr_matcher_free(kvr_matcher *matcher);

/* The block hashes of a prompt that is matched again and again. Zeroed, it is empty. It holds
 * those of the first identity and block shape that it meets. */
typedef struct {
    uint64_t seed;
    kvr_shape shape;
    KVR_ARRAY(uint64_t) hashes;
} kvr_hash_memo;

void kvr_hash_memo_free(kvr_hash_memo *memo);

/* Leaves each rank's answer in the rank, until the next query. `key` names the prompt's family.
 * `memo` has only ever been used for these tokens, or is NULL. */
kvr_status kvr_match(kvr_index *index, const kvr_model_tree *model_tree, const kvr_prompt *prompt,
                     uint64_t key, kvr_hash_memo *memo);

/* As kvr_match, for the prompt whose blocks are those on the way to any of `places`, cut off
 * after `max_tokens`. */
kvr_status kvr_match_places(kvr_index *index, const kvr_block_ref *places, size_t count,
                            uint32_t max_tokens);

/* The rank's answer to the last query, as in kvr_hit. NULL if it has no hit. */
static inline const uint32_t *kvr_rank_answer(const kvr_index *index, const kvr_rank *rank) {
    return rank->query == index->query ? rank->tokens : NULL;
}

#endif
