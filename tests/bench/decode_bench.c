/* What decoding and encoding cost, on the shapes of batch that engines send most. */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/buf.h"
#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/wire/decoder.h"

enum { BATCHES = 64, BLOCKS = 512, MAX_BLOCK_SIZE = 16, VOCABULARY = 128000, ROUNDS = 40 };

typedef struct {
    const char *name;
    kvr_event_type type;
    uint32_t events; /* in a batch */
    uint32_t blocks; /* in an event */
    uint32_t block_size;
    kvr_encoding encoding;
} workload;

static const workload WORKLOADS[] = {
    {"prompts of 512 blocks", KVR_EVENT_STORED, 1, 512, 16, KVR_ENCODING_MAP},
    {"one-block stores", KVR_EVENT_STORED, 32, 1, 16, KVR_ENCODING_MAP},
    {"one-block stores, arrays", KVR_EVENT_STORED, 32, 1, 16, KVR_ENCODING_ARRAY},
    {"a lone one-block store", KVR_EVENT_STORED, 1, 1, 16, KVR_ENCODING_MAP},
    {"one-block removals", KVR_EVENT_REMOVED, 512, 1, 16, KVR_ENCODING_MAP},
    {"one-token pages", KVR_EVENT_STORED, 1, 512, 1, KVR_ENCODING_MAP},
};

static void need(bool ok) {
    if (!ok) {
        fprintf(stderr, "decode_bench: a batch failed\n");
        exit(1);
    }
}

/* Makes a batch of random hashes and tokens, and returns the seconds that encoding it took. */
static double make_payload(const workload *work, kvr_encoder *encoder, uint64_t seed,
                           kvr_buf *out) {
    static uint64_t hashes[BLOCKS];
    static uint32_t tokens[BLOCKS * MAX_BLOCK_SIZE];
    static kvr_event events[BLOCKS];
    for (size_t i = 0; i < KVR_COUNT(tokens); i++) {
        hashes[i % BLOCKS] = kvr_random(&seed);
        tokens[i] = (uint32_t)(kvr_random(&seed) % VOCABULARY);
    }
    for (size_t i = 0; i < work->events; i++) {
        events[i] = (kvr_event){.type = work->type,
                                .hashes = hashes + i * work->blocks,
                                .hash_count = work->blocks,
                                .medium = kvr_text_of("GPU"),
                                .has_group = true,
                                .has_parent = true,
                                .parent = kvr_random(&seed),
                                .tokens = tokens + i * work->blocks * work->block_size,
                                .token_count = work->blocks * work->block_size,
                                .block_size = work->block_size,
                                .kind = kvr_text_of("full_attention")};
    }
    kvr_batch batch = {.events = events, .event_count = work->events, .has_rank = true};
    kvr_text payload;
    double start_s = kvr_now_s();
    need(kvr_encoder_encode(encoder, &batch, &payload) == KVR_OK);
    double took_s = kvr_now_s() - start_s;
    kvr_buf_add(out, payload.data, payload.size);
    return took_s;
}

/* The best round's seconds for each batch. */
static double time_decoding(const kvr_buf *payloads, bool plain) {
    kvr_decoder *decoder = kvr_decoder_new();
    need(decoder != NULL);
    if (plain) {
        kvr_decoder_make_plain(decoder);
    }
    double best_s = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        double start_s = kvr_now_s();
        for (const kvr_buf *payload = payloads; payload < payloads + BATCHES; payload++) {
            kvr_batch batch;
            need(kvr_decoder_decode(decoder, payload->data, payload->size, &batch, NULL) == KVR_OK);
        }
        double took_s = kvr_now_s() - start_s;
        best_s = KVR_MIN(best_s, took_s);
    }
    kvr_decoder_free(decoder);
    return best_s / BATCHES;
}

static void measure(const workload *work) {
    kvr_buf payloads[BATCHES] = {0};
    kvr_encoder *encoder = kvr_encoder_new(work->encoding);
    need(encoder != NULL);
    double encode_s = 1e9;
    for (size_t i = 0; i < BATCHES; i++) {
        double took_s = make_payload(work, encoder, i, &payloads[i]);
        encode_s = KVR_MIN(encode_s, took_s);
    }
    double scale = 1e9 / (work->events * work->blocks);
    printf("%-28s %8.1f %8.1f %8.1f\n", work->name, time_decoding(payloads, false) * scale,
           time_decoding(payloads, true) * scale, encode_s * scale);
    for (size_t i = 0; i < BATCHES; i++) {
        kvr_buf_free(&payloads[i]);
    }
    kvr_encoder_free(encoder);
}

int main(void) {
    printf("%-28s %8s %8s %8s\n", "ns per block", "decode", "plain", "encode");
    for (size_t i = 0; i < KVR_COUNT(WORKLOADS); i++) {
        measure(&WORKLOADS[i]);
    }
    return 0;
}
