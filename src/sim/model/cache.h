/* cache.h: a model of an engine's prefix cache, which publishes its changes as vLLM does.
 *
 * Each tier holds whole blocks and evicts the least recently used, a prompt's tail before its head.
 * The host tier is written through: it gets every block that the GPU does, and outlasts it. */
#ifndef KVR_SIM_MODEL_CACHE_H
#define KVR_SIM_MODEL_CACHE_H

#include "kvroute.h"

typedef struct kvr_cache kvr_cache;

typedef struct {
    uint32_t block_size;  /* in tokens, at least 1 */
    uint32_t gpu_blocks;  /* below 2^31, as is the next */
    uint32_t host_blocks; /* 0 for no host tier */
    uint64_t hash_seed;   /* engines with different seeds name the same block differently */
} kvr_cache_options;

/* A cached prefix, in whole blocks. It can be the whole prompt, though an engine would then
 * compute the last token again. */
typedef struct {
    uint32_t gpu_tokens;
    uint32_t tokens; /* on either tier */
} kvr_cache_hit;

/* NULL if memory ran out. */
kvr_cache *kvr_cache_new(const kvr_cache_options *options);
void kvr_cache_free(kvr_cache *cache);

/* The true hit, with no side effect. It reads the prompt's tokens, adapter and salt. */
kvr_cache_hit kvr_cache_peek(const kvr_cache *cache, const kvr_prompt *prompt);

/* Makes the prompt's whole blocks the most recently used, and stores those that are missing, as far
 * as they fit. To cache an output, store the prompt and the output together. `hit`, unless NULL,
 * gets what was there before. The GPU's stores carry `session_id`, which may be absent.
 *
 * `events` gets the removals and stores to publish, which may be none. It has no time or rank yet,
 * and borrows from `prompt`, and from the cache until its next change. After KVR_ENOMEM the cache
 * is only good for freeing. */
kvr_status kvr_cache_store(kvr_cache *cache, const kvr_prompt *prompt, kvr_text session_id,
                           kvr_cache_hit *hit, kvr_batch *events);

/* Empties both tiers. `events` is as above. */
void kvr_cache_reset(kvr_cache *cache, kvr_batch *events);

/* How many blocks the GPU or the CPU tier holds. */
uint32_t kvr_cache_blocks(const kvr_cache *cache, kvr_tier tier);

#endif
