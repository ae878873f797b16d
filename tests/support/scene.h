/* scene.h: prompts, events and workers for tests of the index and the router. */
#ifndef KVR_SUPPORT_SCENE_H
#define KVR_SUPPORT_SCENE_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum { SCENE_BLOCK = 4, SCENE_BLOCKS = 256, SCENE_TOKENS = SCENE_BLOCK * SCENE_BLOCKS };

/* `hashes[i]` is the engine's name for the block that ends after `SCENE_BLOCK * (i + 1)` tokens. */
typedef struct {
    uint32_t tokens[SCENE_TOKENS];
    uint64_t hashes[SCENE_BLOCKS];
} chain;

/* Different seeds share no token. */
chain make_chain(uint32_t seed);

/* Events about `count` blocks from block `first`. They borrow from the chain. */
kvr_event stored(const chain *blocks, uint32_t first, uint32_t count);
kvr_event removed(const chain *blocks, uint32_t first, uint32_t count);

/* The same event with one field changed. */
kvr_event on_medium(const char *medium, kvr_event event);
kvr_event with_salt(const char *salt, kvr_event event);

/* A window of 0 is none. */
kvr_event in_group(uint32_t group_idx, const char *kind, uint32_t window, kvr_event event);

/* A request to the model "m" for the first `tokens` of the chain. */
kvr_request request_for(const chain *blocks, uint32_t tokens);

/* Adds rank 0 of an instance of "m". `config` may be NULL. NULL on failure. */
kvr_worker *add_worker(kvr_router *router, uint64_t instance_id, const kvr_worker_config *config);

/* Applies its arguments as one batch. */
#define SEND(worker, ...)                                                                          \
    kvr_worker_apply((worker),                                                                     \
                     &(kvr_batch){.events = (const kvr_event[]){__VA_ARGS__},                      \
                                  .event_count = KVR_COUNT(((const kvr_event[]){__VA_ARGS__}))},   \
                     NULL)

/* What a query credits the worker with, up to that tier. 0 if the query fails. */
uint32_t credited(kvr_router *router, const kvr_worker *worker, kvr_request request, kvr_tier tier);

/* A kvr_write_fn that appends to a kvr_buf. */
bool write_to_buf(void *buf, const void *data, size_t size);

/* Appends the next piece, and returns true while more is left. `out` fails if the step does. */
bool save_step(kvr_saving *saving, kvr_buf *out);

/* A kvr_log_fn that appends each line to a kvr_buf, or with NULL discards it. */
void log_to_buf(void *buf, kvr_log_level level, const char *message);

#endif
