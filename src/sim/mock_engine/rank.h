/* rank.h: one rank of the stand-in: its prefix cache, and the stream that announces it. */
#ifndef KVR_DEMO_STANDIN_RANK_H
#define KVR_DEMO_STANDIN_RANK_H

#include "core/base/array.h"
#include "sim/mock_engine/standin.h"
#include "sim/model/cache.h"

typedef struct kvr_standin_rank {
    const kvr_standin_settings *settings;
    uint32_t number;
    kvr_cache *cache;
    kvr_encoder *encoder;
    kvr_publisher *publisher;  /* NULL without events */
    KVR_ARRAY(kvr_buf) unsent; /* batches that wait for the end of a step */
    uint32_t requests;         /* in flight */
    uint32_t waiting;          /* those of them that have had no token yet */
    uint64_t held_tokens;      /* their prompts */
    uint32_t batches_to_lose;  /* the next ones, which no subscriber gets */
    bool lose_for_good;        /* nor does replay */
} kvr_standin_rank;

/* `rank` must be zeroed, and closed whatever this returns. */
kvr_status kvr_standin_rank_open(kvr_standin_rank *rank, uint32_t number, kvr_sockets *sockets,
                                 const kvr_standin_settings *settings, kvr_error *error);
void kvr_standin_rank_close(kvr_standin_rank *rank);

/* Caches a prompt, and returns how many of its tokens needed no computing. As in vLLM, other
 * requests can reuse the blocks before they are announced. */
uint32_t kvr_standin_rank_store(kvr_standin_rank *rank, const kvr_prompt *prompt);

/* Queues events for the end of the step. */
void kvr_standin_rank_announce(kvr_standin_rank *rank, kvr_batch batch);

/* Publishes what is queued. */
void kvr_standin_rank_end_step(kvr_standin_rank *rank);

/* Empties the cache, unless the rank is busy. The event waits for the next request's step. */
bool kvr_standin_rank_reset(kvr_standin_rank *rank);

#endif
