/* lru.h: a bounded set of hashes, in order of use. Zeroed but for `capacity`, it is empty. */
#ifndef KVR_SIM_MODEL_LRU_H
#define KVR_SIM_MODEL_LRU_H

#include "core/base/array.h"
#include "core/base/table.h"

typedef struct {
    uint64_t hash;
    uint32_t older;
    uint32_t newer;
} kvr_lru_node;

typedef struct {
    uint32_t capacity;
    kvr_table places;              /* from a hash to its node */
    KVR_ARRAY(kvr_lru_node) nodes; /* a ring through node 0, which holds no hash */
} kvr_lru;

static inline bool kvr_lru_has(const kvr_lru *lru, uint64_t hash) {
    return kvr_table_find(&lru->places, hash) != NULL;
}

/* Makes the first `count` hashes the most recently used, with the first of them the newest. `count`
 * is at most the capacity. Those that are there already must lead the list: `held` gets their
 * number. `evicted`, which needs room for `count`, gets the hashes that had to go, and
 * `evicted_count` their number. False if memory ran out. */
bool kvr_lru_use(kvr_lru *lru, const uint64_t *hashes, uint32_t count, uint32_t *held,
                 uint64_t *evicted, uint32_t *evicted_count);

/* Leaves it empty and ready for use. */
void kvr_lru_free(kvr_lru *lru);

#endif
