#include "core/policy/host.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/policy/policy.h"

/* Prompts that came without tokens are measured in these. */
enum { BYTES_PER_TOKEN = 4, TOKENS_PER_HASH = 16 };

/* The frame is the host's first field. */
static kvr_policy_host *host_of(kvr_frame *frame) {
    return (kvr_policy_host *)frame;
}

static void refuse(kvr_frame *frame, const char *reason) {
    const kvr_refusal *kept = kvr_tally_add(&host_of(frame)->reasons, reason);
    frame->items[frame->at].result->reason = kept ? kept->reason : "other";
}

static kvr_limiter *open_line(kvr_policy_host *host) {
    for (size_t i = 0; i < KVR_POLICY_LOG_LINES; i++) {
        if (!host->lines[i].used || host->frame.now_s >= host->lines[i].next_s) {
            return &host->lines[i];
        }
    }
    return NULL;
}

/* Asked first, so that a line that is held back is never formatted. */
static bool may_log(kvr_frame *frame) {
    kvr_policy_host *host = host_of(frame);
    bool allowed = open_line(host);
    host->dropped_lines += !allowed;
    return allowed;
}

static void log_line(kvr_frame *frame, const char *message) {
    kvr_policy_host *host = host_of(frame);
    kvr_limiter *line = open_line(host);
    if (line && !host->muted) {
        line->suppressed = host->dropped_lines;
        host->dropped_lines = 0;
        kvr_log_limited(line, frame->now_s, KVR_LOG_INFO, "policy: %s", message);
    }
}

static int32_t find_counter(kvr_frame *frame, const char *name) {
    kvr_policy_host *host = host_of(frame);
    uint32_t at = 0;
    while (at < host->counter_count && strcmp(host->counter_names[at], name) != 0) {
        at++;
    }
    if (at == host->counter_count) {
        if (at >= KVR_MAX_POLICY_COUNTERS && strcmp(name, "other") != 0) {
            return find_counter(frame, "other");
        }
        snprintf(host->counter_names[at], sizeof host->counter_names[at], "%s", name);
        host->counters[host->counter_count++] = (kvr_policy_counter){host->counter_names[at], 0};
    }
    return (int32_t)at;
}

static int32_t find_header(const kvr_frame *frame, const char *name) {
    const kvr_request *request = &frame->view->request;
    for (uint32_t i = 0; i < request->header_count; i++) {
        if (kvr_text_is_nocase(request->headers[i].name, name)) {
            return (int32_t)i;
        }
    }
    return -1;
}

/* LuaJIT would print a 64-bit integer with a suffix, and cannot compile doing so. */
static const char *worker_name(kvr_frame *frame, int32_t index, bool with_rank) {
    kvr_policy_host *host = host_of(frame);
    const kvr_candidate *worker = &frame->candidates[index];
    snprintf(host->worker_name, sizeof host->worker_name, with_rank ? "%" PRIu64 "/%u" : "%" PRIu64,
             worker->instance_id, worker->dp_rank);
    return host->worker_name;
}

/* 48 bits leave room for Lua's `%`, which divides and multiplies doubles, to be exact. */
static double as_number(uint64_t hash) {
    return (double)(hash >> 16);
}

static uint64_t bits_of(double number) {
    uint64_t bits = 0;
    if (number != 0) { /* -0 hashes as 0 */
        memcpy(&bits, &number, sizeof bits);
    }
    return bits;
}

static double hash_string(const char *data, size_t size, double seed) {
    return as_number(kvr_hash(data, size, bits_of(seed)));
}

static double hash_number(double number, double seed) {
    return as_number(kvr_hash_pair(bits_of(seed) + 1, bits_of(number)));
}

static uint64_t hash_texts(const kvr_request *request, size_t bytes, uint64_t hash) {
    for (uint32_t i = 0; i < request->text_count && bytes > 0; i++) {
        size_t size = KVR_MIN(request->texts[i].size, bytes);
        hash = kvr_hash(request->texts[i].data, size, hash);
        bytes -= size;
    }
    return hash;
}

/* Prompts that share no cache should not share a hash, so the adapter and the salt count. */
static uint64_t hash_prompt(const kvr_request *request, size_t tokens) {
    const kvr_prompt *prompt = &request->prompt;
    uint64_t seed = kvr_hash(prompt->lora_name.data, prompt->lora_name.size, 0);
    seed = kvr_hash(prompt->cache_salt.data, prompt->cache_salt.size, seed);
    if (prompt->token_count > 0) {
        size_t count = KVR_MIN(tokens, prompt->token_count);
        return kvr_hash(prompt->tokens, count * sizeof *prompt->tokens, seed);
    }
    if (prompt->hash_count > 0) {
        size_t count = KVR_MIN((tokens - 1) / TOKENS_PER_HASH + 1, prompt->hash_count);
        return kvr_hash(prompt->block_hashes, count * sizeof *prompt->block_hashes, seed);
    }
    return hash_texts(request, tokens * BYTES_PER_TOKEN, seed);
}

/* `length` is at least 1. */
static double hash_prefix(kvr_frame *frame, double length) {
    kvr_policy_host *host = host_of(frame);
    uint32_t tokens = (uint32_t)KVR_MIN(length, UINT32_MAX);
    if (host->prefix_view != frame->view) {
        host->prefix_view = frame->view;
        host->prefix_count = 0;
    }
    for (uint32_t i = 0; i < host->prefix_count; i++) {
        if (host->prefixes[i].tokens == tokens) {
            return host->prefixes[i].hash;
        }
    }
    double hash = as_number(hash_prompt(&frame->view->request, tokens));
    if (host->prefix_count < KVR_PREFIX_HASHES) {
        host->prefixes[host->prefix_count].tokens = tokens;
        host->prefixes[host->prefix_count++].hash = hash;
    }
    return hash;
}

static bool edit(kvr_frame *frame, kvr_request_edit which, const char *data, size_t size) {
    kvr_request_view *view = frame->editable;
    kvr_text *texts[KVR_EDIT_COUNT] = {&view->request.model, &view->request.prompt.cache_salt,
                                       &view->request.session, &view->tenant};
    char *copy = data ? kvr_text_dup((kvr_text){data, size}) : NULL;
    if (data && !copy) {
        return false;
    }
    free(view->edits[which]);
    view->edits[which] = copy;
    *texts[which] = (kvr_text){copy, size};
    return true;
}

void kvr_request_view_free(kvr_request_view *view) {
    for (int which = 0; which < KVR_EDIT_COUNT; which++) {
        free(view->edits[which]);
    }
}

static const kvr_scalar *read_field(kvr_frame *frame, const char *path, size_t size) {
    kvr_scalar *value = &host_of(frame)->field;
    *value = (kvr_scalar){0};
    if (frame->view->field) {
        frame->view->field(frame->view->context, (kvr_text){path, size}, value);
    }
    return value;
}

static double read_metric(const kvr_frame *frame, int32_t index, const char *name, size_t size) {
    const kvr_worker_facts *facts = (const kvr_worker_facts *)frame->candidates[index].worker;
    for (uint32_t i = 0; i < facts->metric_count; i++) {
        const kvr_engine_metric *metric = &facts->metrics[i];
        if (kvr_text_equal(metric->name, (kvr_text){name, size})) {
            return frame->clock_s <= metric->expires_s ? metric->value : NAN;
        }
    }
    return NAN;
}

static double take(kvr_frame *frame, const char *key, size_t size, double amount, double per_s,
                   double burst) {
    kvr_policy_host *host = host_of(frame);
    if (!host->buckets) {
        return host->sample_wait_s;
    }
    kvr_draw draw = {kvr_hash(key, size, 0), amount, per_s, burst};
    bool peek = host->peeks || (frame->view && frame->view->dry_run);
    return kvr_token_buckets_take(host->buckets, &draw, frame->clock_s, peek);
}

void kvr_policy_host_init(kvr_policy_host *host) {
    *host = (kvr_policy_host){.frame = {.refuse = refuse,
                                        .may_log = may_log,
                                        .log = log_line,
                                        .counters = host->counters,
                                        .find_counter = find_counter,
                                        .find_header = find_header,
                                        .worker_name = worker_name,
                                        .hash_string = hash_string,
                                        .hash_number = hash_number,
                                        .hash_prefix = hash_prefix,
                                        .edit = edit,
                                        .read_field = read_field,
                                        .read_metric = read_metric,
                                        .take = take}};
}

void kvr_policy_host_free(kvr_policy_host *host) {
    kvr_tally_free(&host->reasons);
}
