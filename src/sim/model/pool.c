#include "sim/model/pool.h"

#include <stdlib.h>

static void unlink_block(kvr_pool *pool, uint32_t block) {
    kvr_pool_block *blocks = pool->blocks.items;
    blocks[blocks[block].older].newer = blocks[block].newer;
    blocks[blocks[block].newer].older = blocks[block].older;
    pool->evictable--;
}

void kvr_pool_pin(kvr_pool *pool, uint32_t block) {
    if (pool->blocks.items[block].users++ == 0) {
        unlink_block(pool, block);
        pool->in_use++;
    }
}

void kvr_pool_unpin(kvr_pool *pool, uint32_t block) {
    kvr_pool_block *blocks = pool->blocks.items;
    if (--blocks[block].users == 0) {
        blocks[block].newer = 0;
        blocks[block].older = blocks[0].older;
        blocks[blocks[0].older].newer = block;
        blocks[0].older = block;
        pool->evictable++;
        pool->in_use--;
    }
}

bool kvr_pool_take(kvr_pool *pool, uint32_t count) {
    pool->in_use += count;
    while (pool->evictable > kvr_pool_available(pool)) {
        uint32_t block = pool->blocks.items[0].newer;
        kvr_pool_block *oldest = &pool->blocks.items[block];
        unlink_block(pool, block);
        kvr_table_delete(&pool->numbers, oldest->hash);
        oldest->older = pool->spare;
        pool->spare = block;
        if (!KVR_PUSH(pool->evicted, oldest->hash)) {
            return false;
        }
    }
    return true;
}

uint32_t kvr_pool_fill(kvr_pool *pool, uint64_t hash) {
    if (pool->blocks.count == 0 && !KVR_PUSH(pool->blocks, (kvr_pool_block){0})) {
        return 0;
    }
    uint32_t block = pool->spare;
    if (block != 0) {
        pool->spare = pool->blocks.items[block].older;
    } else if (KVR_PUSH(pool->blocks, (kvr_pool_block){0})) {
        block = (uint32_t)pool->blocks.count - 1;
    } else {
        return 0;
    }
    pool->blocks.items[block] = (kvr_pool_block){.hash = hash, .users = 1};
    return kvr_table_insert(&pool->numbers, hash, block) ? block : 0;
}

void kvr_pool_free(kvr_pool *pool) {
    kvr_table_free(&pool->numbers);
    free(pool->blocks.items);
    free(pool->evicted.items);
}
