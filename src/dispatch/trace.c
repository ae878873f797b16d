#include "dispatch/trace.h"

#include <inttypes.h>
#include <math.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "io/json/writer.h"

enum {
    BYTES_PER_TOKEN = 4, /* of a token id, and the estimate for text */
    BLOCK_BYTES = KVR_TRACE_BLOCK_TOKENS * BYTES_PER_TOKEN,
    ID_SHIFT = 11 /* keeps ids exact as doubles */
};

/* Cuts bytes into blocks, and writes for each an id that covers all before it too. */
typedef struct {
    kvr_buf *out;
    uint64_t chain;
    size_t total;
    char block[BLOCK_BYTES];
} cutter;

static void end_block(cutter *cut, size_t size) {
    cut->chain = kvr_hash(cut->block, size, cut->chain);
    kvr_json_put_u64(cut->out, cut->chain >> ID_SHIFT);
}

static void cut_bytes(cutter *cut, kvr_text bytes) {
    for (size_t at = 0; at < bytes.size;) {
        size_t used = cut->total % BLOCK_BYTES;
        size_t size = KVR_MIN(bytes.size - at, BLOCK_BYTES - used);
        memcpy(cut->block + used, bytes.data + at, size);
        at += size;
        cut->total += size;
        if (used + size == BLOCK_BYTES) {
            end_block(cut, BLOCK_BYTES);
        }
    }
}

/* Returns the prompt's length in tokens. */
static size_t put_ids(const kvr_trace_options *options, const kvr_request *request, kvr_buf *line) {
    const kvr_prompt *prompt = &request->prompt;
    cutter cut = {.out = line, .chain = kvr_text_hash(request->model, options->key)};
    cut.chain = kvr_text_hash(prompt->cache_salt, kvr_text_hash(prompt->lora_name, cut.chain));
    kvr_json_open(line, '[');
    bool by_text = options->by_text || prompt->token_count == 0;
    for (uint32_t i = 0; by_text && i < request->text_count; i++) {
        cut_bytes(&cut, request->texts[i]);
    }
    if (cut.total == 0) {
        cut_bytes(&cut, (kvr_text){(const char *)prompt->tokens,
                                   (size_t)prompt->token_count * BYTES_PER_TOKEN});
    }
    if (cut.total % BLOCK_BYTES > 0) {
        end_block(&cut, cut.total % BLOCK_BYTES);
    }
    kvr_json_close(line, ']');
    return (cut.total + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN;
}

void kvr_trace_begin(const kvr_trace_options *options, kvr_record *record,
                     const kvr_request *request) {
    kvr_buf *line = &record->trace_line;
    /* The calendar's time, so that several runs can append to one file. */
    double arrived_s = kvr_clock_s(CLOCK_REALTIME) - (kvr_now_s() - record->arrived_s);
    kvr_json_open(line, '{');
    kvr_json_put_rounded(kvr_json_key(line, "timestamp"), arrived_s * 1e3, 1);
    kvr_json_put_u64(kvr_json_key(line, "block_size"), KVR_TRACE_BLOCK_TOKENS);
    size_t length = put_ids(options, request, kvr_json_key(line, "hash_ids"));
    kvr_json_put_u64(kvr_json_key(line, "input_length"), KVR_MAX(length, 1));
    if (request->session.size > 0) {
        kvr_buf_puts(kvr_json_key(line, "session"), "\"");
        kvr_buf_put_u64(line, kvr_text_hash(request->session, options->key));
        kvr_buf_puts(line, "\"");
    }
}

static void put_if_known(kvr_buf *line, const char *name, double value) {
    if (isfinite(value)) {
        kvr_json_put_rounded(kvr_json_key(line, name), value, 3);
    }
}

static void put_if_present(kvr_record *record, const char *name, kvr_record_text which) {
    const char *text = kvr_record_get(record, which);
    if (text) {
        kvr_json_put_string(kvr_json_key(&record->trace_line, name), text);
    }
}

/* What the simulator fits its engine to. A retry or a pair would mix in another engine's time. */
static void put_observations(kvr_record *record) {
    kvr_buf *line = &record->trace_line;
    const kvr_record_try *served = kvr_record_last_try(record, false);
    put_if_known(line, "prompt_tokens", record->input_tokens);
    put_if_known(line, "cached_tokens", record->delivered_tokens);
    if (!served || record->tries.count > 1 || strcmp(record->result, "ok") != 0) {
        return;
    }
    kvr_buf_printf(kvr_json_key(line, "worker"), "\"%" PRIu64 "/%" PRIu32 "\"",
                   served->chosen.instance_id, served->chosen.dp_rank);
    put_if_known(line, "capacity_tokens", served->chosen.capacity_tokens);
    put_if_known(line, "queue_ms", served->started_s * 1e3);
    put_if_known(line, "ttft_ms", record->stream ? record->ttft_s * 1e3 : NAN);
    put_if_known(line, "latency_ms", record->latency_s * 1e3);
}

bool kvr_trace_end(kvr_record *record) {
    kvr_buf *line = &record->trace_line;
    if (line->size == 0 || record->status / 100 != 2) {
        return false;
    }
    kvr_json_put_u64(kvr_json_key(line, "output_length"), isnan(record->output_tokens)
                                                              ? record->output_pieces
                                                              : (uint64_t)record->output_tokens);
    put_if_present(record, "model", KVR_RECORD_BASE_MODEL);
    put_if_present(record, "adapter", KVR_RECORD_ADAPTER);
    put_if_present(record, "tenant", KVR_RECORD_TENANT);
    put_if_known(line, "priority", record->priority != 0 ? record->priority : NAN);
    kvr_json_put_bool(kvr_json_key(line, "stream"), record->stream);
    put_observations(record);
    kvr_buf_puts(line, "}\n");
    return true;
}
