/* match.h: walking a prompt down the tree, to find what each rank can reuse of it. */
#ifndef KVR_INDEX_MATCH_H
#define KVR_INDEX_MATCH_H

#include "core/index/rank.h"

kvr_matcher *kvr_matcher_new(void);
void kvr_matcher_free(kvr_matcher *matcher);

/* Leaves each rank's answer in the rank, until the next query. `key` names the prompt's family. */
kvr_status kvr_match(kvr_index *index, const kvr_space *space, const kvr_prompt *prompt,
                     uint64_t key);

/* The rank's answer to the last query, as in kvr_hit. NULL if it has no hit. */
static inline const uint32_t *kvr_rank_answer(const kvr_index *index, const kvr_rank *rank) {
    return rank->query == index->query ? rank->tokens : NULL;
}

#endif
