#include "sim/model/cache.h"

#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "sim/model/lru.h"

enum { TIERS = KVR_TIER_CPU + 1 };

typedef KVR_ARRAY(uint64_t) hash_list;

struct kvr_cache {
    kvr_cache_options options;
    kvr_lru tiers[TIERS];
    /* What the latest batch points to. */
    kvr_text session_id;
    hash_list hashes;
    hash_list evicted[TIERS];
    kvr_event events[2 * TIERS];
};

kvr_cache *kvr_cache_new(const kvr_cache_options *options) {
    kvr_cache *cache = calloc(1, sizeof *cache);
    if (cache) {
        cache->options = *options;
        cache->tiers[KVR_TIER_GPU].capacity = options->gpu_blocks;
        cache->tiers[KVR_TIER_CPU].capacity = options->host_blocks;
    }
    return cache;
}

void kvr_cache_free(kvr_cache *cache) {
    if (!cache) {
        return;
    }
    for (size_t tier = 0; tier < TIERS; tier++) {
        kvr_lru_free(&cache->tiers[tier]);
        free(cache->evicted[tier].items);
    }
    free(cache->hashes.items);
    free(cache);
}

static uint64_t hash_text(kvr_text text) {
    return text.size > 0 ? kvr_hash(text.data, text.size, 0) : 0;
}

/* What stands for the parent of a prompt's first block. */
static uint64_t root_hash(const kvr_cache *cache, const kvr_prompt *prompt) {
    uint64_t adapter = kvr_hash_pair(cache->options.hash_seed, hash_text(prompt->lora_name));
    return kvr_hash_pair(adapter, hash_text(prompt->cache_salt));
}

static uint64_t block_hash(const kvr_cache *cache, const kvr_prompt *prompt, size_t block,
                           uint64_t parent) {
    size_t size = cache->options.block_size;
    return kvr_hash_pair(parent,
                         kvr_hash(prompt->tokens + block * size, size * sizeof(uint32_t), 0));
}

/* A tier never holds a block without its parent, so the first miss ends the hit. */
kvr_cache_hit kvr_cache_peek(const kvr_cache *cache, const kvr_prompt *prompt) {
    kvr_cache_hit hit = {0};
    uint32_t size = cache->options.block_size;
    uint64_t hash = root_hash(cache, prompt);
    for (uint32_t block = 0; block < prompt->token_count / size; block++) {
        hash = block_hash(cache, prompt, block, hash);
        if (kvr_lru_has(&cache->tiers[KVR_TIER_GPU], hash)) {
            hit.gpu_tokens += size;
        } else if (!kvr_lru_has(&cache->tiers[KVR_TIER_CPU], hash)) {
            break;
        }
        hit.tokens += size;
    }
    return hit;
}

static bool hash_prompt(kvr_cache *cache, const kvr_prompt *prompt) {
    cache->hashes.count = prompt->token_count / cache->options.block_size;
    if (!KVR_RESERVE(cache->hashes, cache->hashes.count)) {
        return false;
    }
    uint64_t hash = root_hash(cache, prompt);
    for (size_t block = 0; block < cache->hashes.count; block++) {
        hash = cache->hashes.items[block] = block_hash(cache, prompt, block, hash);
    }
    return true;
}

static kvr_text medium_of(kvr_tier tier) {
    return kvr_text_of(tier == KVR_TIER_GPU ? "GPU" : "CPU");
}

static kvr_event stored_event(const kvr_cache *cache, const kvr_prompt *prompt, kvr_tier tier,
                              uint32_t first, uint32_t end) {
    uint32_t size = cache->options.block_size;
    return (kvr_event){.type = KVR_EVENT_STORED,
                       .medium = medium_of(tier),
                       .hashes = cache->hashes.items + first,
                       .hash_count = end - first,
                       .has_parent = first > 0,
                       .parent = first > 0 ? cache->hashes.items[first - 1] : 0,
                       .tokens = prompt->tokens + (size_t)first * size,
                       .token_count = (end - first) * size,
                       .block_size = size,
                       .lora_name = prompt->lora_name,
                       .session_id = tier == KVR_TIER_GPU ? cache->session_id : (kvr_text){0},
                       /* vLLM names the salt only in a prompt's first block. */
                       .cache_salt = first > 0 ? (kvr_text){0} : prompt->cache_salt};
}

/* Adds the tier's changes to `batch`, and sets `held` to the blocks that it had before. */
static bool store_on_tier(kvr_cache *cache, const kvr_prompt *prompt, kvr_tier tier, uint32_t *held,
                          kvr_batch *batch) {
    kvr_lru *lru = &cache->tiers[tier];
    hash_list *evicted = &cache->evicted[tier];
    uint32_t count = KVR_MIN((uint32_t)cache->hashes.count, lru->capacity);
    uint32_t evicted_count = 0;
    if (!KVR_RESERVE(*evicted, count) ||
        !kvr_lru_use(lru, cache->hashes.items, count, held, evicted->items, &evicted_count)) {
        return false;
    }
    if (evicted_count > 0) {
        cache->events[batch->event_count++] = (kvr_event){.type = KVR_EVENT_REMOVED,
                                                          .medium = medium_of(tier),
                                                          .hashes = evicted->items,
                                                          .hash_count = evicted_count};
    }
    if (*held < count) {
        cache->events[batch->event_count++] = stored_event(cache, prompt, tier, *held, count);
    }
    return true;
}

kvr_status kvr_cache_store(kvr_cache *cache, const kvr_prompt *prompt, kvr_text session_id,
                           kvr_cache_hit *hit, kvr_batch *events) {
    *events = (kvr_batch){.events = cache->events};
    cache->session_id = session_id;
    uint32_t on_gpu = 0;
    uint32_t on_host = 0;
    if (!hash_prompt(cache, prompt) ||
        !store_on_tier(cache, prompt, KVR_TIER_GPU, &on_gpu, events) ||
        !store_on_tier(cache, prompt, KVR_TIER_CPU, &on_host, events)) {
        return KVR_ENOMEM;
    }
    if (hit) {
        hit->gpu_tokens = on_gpu * cache->options.block_size;
        hit->tokens = KVR_MAX(on_gpu, on_host) * cache->options.block_size;
    }
    return KVR_OK;
}

void kvr_cache_reset(kvr_cache *cache, kvr_batch *events) {
    for (size_t tier = 0; tier < TIERS; tier++) {
        kvr_lru_free(&cache->tiers[tier]);
    }
    cache->events[0] = (kvr_event){.type = KVR_EVENT_CLEARED};
    *events = (kvr_batch){.events = cache->events, .event_count = 1};
}

uint32_t kvr_cache_blocks(const kvr_cache *cache, kvr_tier tier) {
    return tier <= KVR_TIER_CPU ? (uint32_t)cache->tiers[tier].places.count : 0;
}
