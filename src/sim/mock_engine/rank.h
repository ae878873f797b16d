/* rank.h: one rank of the mock engine: its prefix cache, and the stream that announces it. */
#ifndef KVR_SIM_MOCK_ENGINE_RANK_H
#define KVR_SIM_MOCK_ENGINE_RANK_H

#include "core/base/array.h"
#include "sim/mock_engine/mock_engine.h"
#include "sim/model/cache.h"

typedef struct kvr_mock_engine_rank {
    const kvr_mock_engine_settings *settings;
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
} kvr_mock_engine_rank;

/* `rank` must be zeroed, and closed whatever this returns. */
kvr_status kvr_mock_engine_rank_open(kvr_mock_engine_rank *rank, uint32_t number,
                                     kvr_sockets *sockets, const kvr_mock_engine_settings *settings,
                                     kvr_error *error);
void kvr_mock_engine_rank_close(kvr_mock_engine_rank *rank);

/* Caches a prompt, and returns how many of its tokens needed no computing. As in vLLM, other
 * requests can reuse the blocks before they are announced. */
uint32_t kvr_mock_engine_rank_store(kvr_mock_engine_rank *rank, const kvr_prompt *prompt,
                                    kvr_text session_id);

/* Queues events for the end of the step. */
void kvr_mock_engine_rank_announce(kvr_mock_engine_rank *rank, kvr_batch batch);

/* Publishes what is queued. */
void kvr_mock_engine_rank_end_step(kvr_mock_engine_rank *rank);

/* Empties the cache, unless the rank is busy. The event waits for the next request's step. */
bool kvr_mock_engine_rank_reset(kvr_mock_engine_rank *rank);

#endif
