/* filter.h: a set of hashes that fits the first-level cache. It can answer yes wrongly, never no.
 */
#ifndef KVR_CORE_INDEX_FILTER_H
#define KVR_CORE_INDEX_FILTER_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { KVR_FILTER_MAX_ORDER = 16, KVR_FILTER_BITS_PER_HASH = 32 };

typedef struct {
    uint32_t order; /* it uses 2^order bits */
    uint64_t words[(1 << KVR_FILTER_MAX_ORDER) / 64];
} kvr_filter;

/* Empties it, with a size that suits `count` hashes. */
static inline void kvr_filter_reset(kvr_filter *filter, uint64_t count) {
    filter->order = 6;
    while (filter->order < KVR_FILTER_MAX_ORDER &&
           count * KVR_FILTER_BITS_PER_HASH > 1U << filter->order) {
        filter->order++;
    }
    memset(filter->words, 0, (1U << filter->order) / 8);
}

static inline uint64_t kvr_filter_bit(const kvr_filter *filter, uint64_t hash) {
    return hash * UINT64_C(0x9e3779b97f4a7c15) >> (64 - filter->order);
}

static inline void kvr_filter_add(kvr_filter *filter, uint64_t hash) {
    uint64_t bit = kvr_filter_bit(filter, hash);
    filter->words[bit / 64] |= UINT64_C(1) << bit % 64;
}

static inline bool kvr_filter_may_have(const kvr_filter *filter, uint64_t hash) {
    uint64_t bit = kvr_filter_bit(filter, hash);
    return filter->words[bit / 64] >> bit % 64 & 1;
}

#endif
