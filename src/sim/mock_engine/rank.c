#include "sim/mock_engine/rank.h"

#include <stdlib.h>
#include <time.h>

#include "core/base/log.h"
#include "core/base/status.h"

static const char *write_endpoint(kvr_buf *out, kvr_address address, uint32_t port) {
    address.port = (uint16_t)port;
    kvr_buf_puts(out, "tcp://");
    kvr_address_write(out, &address);
    return kvr_buf_string(out);
}

static kvr_status open_publisher(kvr_mock_engine_rank *rank, kvr_sockets *sockets,
                                 kvr_error *error) {
    const kvr_mock_engine_settings *settings = rank->settings;
    kvr_buf live = {0}, replay = {0};
    kvr_publisher_config config = {
        .endpoint = write_endpoint(&live, settings->address, settings->event_ports[rank->number]),
        .buffer_batches = settings->replay_batches};
    if (settings->replay) {
        config.replay_endpoint =
            write_endpoint(&replay, settings->address, settings->replay_ports[rank->number]);
    }
    kvr_status status = kvr_publisher_open(sockets, &config, &rank->publisher, error);
    kvr_buf_free(&live);
    kvr_buf_free(&replay);
    return status;
}

kvr_status kvr_mock_engine_rank_open(kvr_mock_engine_rank *rank, uint32_t number,
                                     kvr_sockets *sockets, const kvr_mock_engine_settings *settings,
                                     kvr_error *error) {
    if (settings->block_size == 0 || settings->blocks == 0) {
        return kvr_fail(error, KVR_EINVAL, "block_size and blocks must be above 0");
    }
    rank->settings = settings;
    rank->number = number;
    rank->cache = kvr_cache_new(&(kvr_cache_options){.block_size = settings->block_size,
                                                     .gpu_blocks = settings->blocks,
                                                     .host_blocks = settings->host_blocks});
    rank->encoder = kvr_encoder_new(KVR_ENCODING_MAP);
    if (!rank->cache || !rank->encoder) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return settings->events ? open_publisher(rank, sockets, error) : KVR_OK;
}

void kvr_mock_engine_rank_close(kvr_mock_engine_rank *rank) {
    kvr_mock_engine_rank_end_step(rank);
    free(rank->unsent.items);
    kvr_publisher_close(rank->publisher);
    kvr_encoder_free(rank->encoder);
    kvr_cache_free(rank->cache);
}

/* An engine that cannot keep its cache and its events in step would mislead whatever it tests. */
static _Noreturn void run_out_of_memory(void) {
    kvr_log(KVR_LOG_ERROR, "the simulated engine ran out of memory");
    abort();
}

void kvr_mock_engine_rank_announce(kvr_mock_engine_rank *rank, kvr_batch batch) {
    if (!rank->publisher || batch.event_count == 0) {
        return;
    }
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    batch.timestamp_s = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    batch.dp_rank = rank->number;
    batch.has_rank = true;

    kvr_text payload;
    kvr_buf copy = {0};
    if (kvr_encoder_encode(rank->encoder, &batch, &payload) != KVR_OK) {
        run_out_of_memory();
    }
    kvr_buf_add(&copy, payload.data, payload.size);
    if (copy.failed || !KVR_PUSH(rank->unsent, copy)) {
        run_out_of_memory();
    }
}

static void publish(kvr_mock_engine_rank *rank, kvr_text payload) {
    if (rank->batches_to_lose == 0) {
        kvr_publisher_send(rank->publisher, payload);
        return;
    }
    rank->batches_to_lose--;
    if (rank->lose_for_good) {
        kvr_publisher_skip(rank->publisher);
    } else {
        kvr_publisher_withhold(rank->publisher, payload);
    }
}

void kvr_mock_engine_rank_end_step(kvr_mock_engine_rank *rank) {
    for (size_t i = 0; i < rank->unsent.count; i++) {
        publish(rank, kvr_buf_text(&rank->unsent.items[i]));
        kvr_buf_free(&rank->unsent.items[i]);
    }
    rank->unsent.count = 0;
}

uint32_t kvr_mock_engine_rank_store(kvr_mock_engine_rank *rank, const kvr_prompt *prompt,
                                    kvr_text session_id) {
    kvr_cache_hit hit;
    kvr_batch batch;
    session_id = rank->settings->echo_session && session_id.size > 0 ? session_id : (kvr_text){0};
    if (kvr_cache_store(rank->cache, prompt, session_id, &hit, &batch) != KVR_OK) {
        run_out_of_memory();
    }
    kvr_mock_engine_rank_announce(rank, batch);
    /* The last token is always computed, and with it the rest of its block. */
    return hit.tokens == prompt->token_count ? hit.tokens - rank->settings->block_size : hit.tokens;
}

bool kvr_mock_engine_rank_reset(kvr_mock_engine_rank *rank) {
    if (rank->requests > 0) {
        return false;
    }
    kvr_batch batch;
    kvr_cache_reset(rank->cache, &batch);
    kvr_mock_engine_rank_announce(rank, batch);
    return true;
}
