/* pool.h: a model of an engine's GPU blocks, as vLLM manages them.
 *
 * A block is empty, in use by running requests, or cached and evictable. A block that is in use
 * but not yet full has no hash, so the pool only counts it. Zeroed but for `capacity`, it is empty.
 */
#ifndef KVR_SIM_MODEL_POOL_H
#define KVR_SIM_MODEL_POOL_H

#include "core/base/array.h"
#include "core/base/table.h"

typedef struct {
    uint64_t hash;
    uint32_t users;
    uint32_t older; /* among the evictable; also links the spare entries */
    uint32_t newer;
} kvr_pool_block;

typedef struct {
    uint32_t capacity;
    uint32_t in_use;
    uint32_t evictable;
    uint32_t spare;                   /* the first entry of `blocks` that holds nothing, or 0 */
    kvr_table numbers;                /* from a hash to its entry */
    KVR_ARRAY(kvr_pool_block) blocks; /* entry 0 closes the ring of evictable blocks */
    KVR_ARRAY(uint64_t) evicted;      /* for the caller to read and empty */
} kvr_pool;

static inline uint32_t kvr_pool_available(const kvr_pool *pool) {
    return pool->capacity - pool->in_use;
}

/* The number of the cached block with this hash, or 0. */
static inline uint32_t kvr_pool_find(const kvr_pool *pool, uint64_t hash) {
    const kvr_slot *slot = kvr_table_find(&pool->numbers, hash);
    return slot ? slot->value : 0;
}

/* Each adds or drops one user of a cached block. Its last user leaves it the newest evictable. */
void kvr_pool_pin(kvr_pool *pool, uint32_t block);
void kvr_pool_unpin(kvr_pool *pool, uint32_t block);

/* Takes `count` of the available blocks: empty ones first, then the least recently freed. False if
 * memory ran out. */
bool kvr_pool_take(kvr_pool *pool, uint32_t count);

/* Gives back blocks that were taken and never filled. */
static inline void kvr_pool_give_back(kvr_pool *pool, uint32_t count) {
    pool->in_use -= count;
}

/* Caches a block that was taken, under a hash that the pool lacks. Returns its number, with the
 * caller as its user; or 0 if memory ran out. */
uint32_t kvr_pool_fill(kvr_pool *pool, uint64_t hash);

void kvr_pool_free(kvr_pool *pool);

#endif
