#include "ports/proxy/recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "io/json/writer.h"

enum {
    BYTES_PER_TOKEN = 4, /* of a token id, and the estimate for text */
    BLOCK_BYTES = KVR_TRACE_BLOCK_TOKENS * BYTES_PER_TOKEN,
    FLUSH_BYTES = 64 << 10,
    ID_SHIFT = 11 /* keeps ids exact as doubles */
};

struct kvr_recorder {
    int fd;
    uint64_t key;
    double epoch_s; /* what turns the steady clock into the calendar's, so that runs can append */
    kvr_buf backlog;
    bool is_stuck; /* the last write left some behind */
    uint64_t dropped;
    kvr_limiter limiter;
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

static uint64_t hash_text(kvr_text text, uint64_t seed) {
    return kvr_hash(text.data, text.size, seed);
}

/* Returns the prompt's length in tokens. */
static size_t put_ids(const kvr_recorder *recorder, const kvr_request *request, kvr_buf *line) {
    const kvr_prompt *prompt = &request->prompt;
    cutter cut = {.out = line, .chain = hash_text(request->model, recorder->key)};
    cut.chain = hash_text(prompt->cache_salt, hash_text(prompt->lora_name, cut.chain));
    kvr_json_open(line, '[');
    cut_bytes(&cut, (kvr_text){(const char *)prompt->tokens,
                               (size_t)prompt->token_count * BYTES_PER_TOKEN});
    for (uint32_t i = 0; i < request->text_count && prompt->token_count == 0; i++) {
        cut_bytes(&cut, request->texts[i]);
    }
    if (cut.total % BLOCK_BYTES > 0) {
        end_block(&cut, cut.total % BLOCK_BYTES);
    }
    kvr_json_close(line, ']');
    return (cut.total + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN;
}

void kvr_recorder_describe(const kvr_recorder *recorder, const kvr_request *request,
                           double arrived_s, kvr_buf *line) {
    kvr_buf_clear(line);
    kvr_json_open(line, '{');
    kvr_json_put_rounded(kvr_json_key(line, "timestamp"), (recorder->epoch_s + arrived_s) * 1e3, 1);
    kvr_json_put_u64(kvr_json_key(line, "block_size"), KVR_TRACE_BLOCK_TOKENS);
    size_t length = put_ids(recorder, request, kvr_json_key(line, "hash_ids"));
    kvr_json_put_u64(kvr_json_key(line, "input_length"), KVR_MAX(length, 1));
    if (request->session.size > 0) {
        kvr_buf_puts(kvr_json_key(line, "session"), "\"");
        kvr_buf_put_u64(line, hash_text(request->session, recorder->key));
        kvr_buf_puts(line, "\"");
    }
}

void kvr_recorder_add(kvr_recorder *recorder, const kvr_buf *line, uint64_t output_tokens) {
    enum { ENDING_BYTES = 64 };
    kvr_buf *out = &recorder->backlog;
    if (line->failed || out->size > KVR_MAX_TRACE_BACKLOG_BYTES ||
        !kvr_buf_room(out, line->size + ENDING_BYTES)) {
        out->failed = false;
        recorder->dropped++;
        kvr_log_limited(&recorder->limiter, kvr_now_s(), KVR_LOG_WARN,
                        "the trace is losing requests, as its file does not take them: check it");
        return;
    }
    kvr_buf_add(out, line->data, line->size);
    kvr_json_put_u64(kvr_json_key(out, "output_length"), output_tokens);
    kvr_buf_puts(out, "}\n");
    if (out->size >= FLUSH_BYTES && !recorder->is_stuck) {
        kvr_recorder_flush(recorder);
    }
}

void kvr_recorder_flush(kvr_recorder *recorder) {
    kvr_buf *backlog = &recorder->backlog;
    ssize_t count = backlog->size > 0 ? write(recorder->fd, backlog->data, backlog->size) : 0;
    if (count > 0) {
        backlog->size -= (size_t)count;
        memmove(backlog->data, backlog->data + count, backlog->size);
    } else if (count < 0 && errno != EAGAIN && errno != EINTR) {
        kvr_log_limited(&recorder->limiter, kvr_now_s(), KVR_LOG_WARN,
                        "cannot write the trace: %s. Requests are served all the same",
                        strerror(errno));
    }
    recorder->is_stuck = backlog->size > 0;
}

uint64_t kvr_recorder_dropped(const kvr_recorder *recorder) {
    return recorder->dropped;
}

kvr_recorder *kvr_recorder_open(const char *path, uint64_t key, kvr_error *error) {
    kvr_recorder *recorder = malloc(sizeof *recorder);
    int fd =
        recorder ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0644) : -1;
    if (fd < 0) {
        kvr_error_set(error, "cannot open the trace %s: %s", path, strerror(errno));
        free(recorder);
        return NULL;
    }
    *recorder = (kvr_recorder){.fd = fd, .key = key, .epoch_s = (double)time(NULL) - kvr_now_s()};
    return recorder;
}

void kvr_recorder_close(kvr_recorder *recorder) {
    if (recorder) {
        kvr_recorder_flush(recorder);
        close(recorder->fd);
        kvr_buf_free(&recorder->backlog);
        free(recorder);
    }
}
