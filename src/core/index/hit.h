/* hit.h: how much of a prompt a rank can reuse, given which of its blocks each lane holds. */
#ifndef KVR_CORE_INDEX_HIT_H
#define KVR_CORE_INDEX_HIT_H

#include "core/index/rank.h"

/* The blocks of one node that a lane holds and the prompt has. */
typedef struct {
    uint64_t blocks;
    uint32_t start;
    uint32_t block_tokens;
    uint32_t previous; /* the same lane's span before it; span 0 stands for none */
} kvr_span;

typedef KVR_ARRAY(uint64_t) kvr_bits;

/* Reads the lanes that `walk` met, and fills `tokens` as in kvr_hit. `scratch` is kept between
 * calls to save allocations. False if memory ran out. */
bool kvr_rank_hit(const kvr_rank *rank, uint32_t walk, const kvr_span *spans, kvr_bits *scratch,
                  uint32_t tokens[KVR_TIER_COUNT]);

#endif
