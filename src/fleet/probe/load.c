#include "fleet/probe/load.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "fleet/engines/facts.h"
#include "io/json/reader.h"

typedef enum { RUNNING, WAITING, KV_USAGE, CAPACITY, CACHE_CONFIG, SLEEP_STATE, STARTED } figure;

#define SERIES(name, figure)                                                                       \
    { name, sizeof(name) - 1, figure }

static const struct {
    const char *name;
    size_t size;
    figure figure;
} wanted[] = {
    SERIES("vllm:num_requests_running", RUNNING),
    SERIES("vllm:num_requests_waiting", WAITING),
    SERIES("vllm:kv_cache_usage_perc", KV_USAGE),
    SERIES("vllm:gpu_cache_usage_perc", KV_USAGE),
    SERIES("vllm:cache_config_info", CACHE_CONFIG),
    SERIES("vllm:engine_sleep_state", SLEEP_STATE),
    SERIES("sglang:num_running_reqs", RUNNING),
    SERIES("sglang:num_queue_reqs", WAITING),
    SERIES("sglang:token_usage", KV_USAGE),
    SERIES("sglang:max_total_num_tokens", CAPACITY),
    SERIES("trtllm_num_requests_running", RUNNING),
    SERIES("trtllm_num_requests_waiting", WAITING),
    SERIES("llamacpp:requests_processing", RUNNING),
    SERIES("llamacpp:requests_deferred", WAITING),
    SERIES("process_start_time_seconds", STARTED),
};

/* The labels that matter. Numbers that are absent, or are not numbers, stay 0. */
typedef struct {
    uint64_t rank;
    uint64_t block_size;
    uint64_t blocks;
    uint64_t tokens;
    bool awake;
} labels;

static void note_label(labels *found, kvr_text name, kvr_text value) {
    if (kvr_text_is(name, "engine") || kvr_text_is(name, "dp_rank")) {
        kvr_text_to_u64(value, &found->rank);
    } else if (kvr_text_is(name, "block_size")) {
        kvr_text_to_u64(value, &found->block_size);
    } else if (kvr_text_is(name, "num_gpu_blocks")) {
        kvr_text_to_u64(value, &found->blocks);
    } else if (kvr_text_is(name, "kv_cache_size_tokens")) {
        kvr_text_to_u64(value, &found->tokens);
    } else if (kvr_text_is(name, "sleep_state")) {
        found->awake = kvr_text_is(value, "awake");
    }
}

/* Reads from after the '{'. Returns what follows the '}', or NULL. */
static const char *read_labels(const char *at, const char *end, labels *found) {
    for (;;) {
        while (at < end && (*at == ',' || *at == ' ')) {
            at++;
        }
        if (at < end && *at == '}') {
            return at + 1;
        }
        const char *equals = memchr(at, '=', (size_t)(end - at));
        if (!equals || end - equals < 3 || equals[1] != '"') {
            return NULL;
        }
        const char *value = equals + 2;
        const char *quote = value;
        while (quote < end && *quote != '"') {
            quote += *quote == '\\' && quote + 1 < end ? 2 : 1;
        }
        if (quote == end) {
            return NULL;
        }
        note_label(found, (kvr_text){at, (size_t)(equals - at)},
                   (kvr_text){value, (size_t)(quote - value)});
        at = quote + 1;
    }
}

/* NaN unless it is a finite number that is not negative. A timestamp may follow it. */
static double read_value(const char *at, const char *end) {
    char digits[64] = {0};
    memcpy(digits, at, KVR_MIN((size_t)(end - at), sizeof digits - 1));
    char *rest;
    double value = strtod(digits, &rest);
    return rest != digits && strchr(" \t\r", *rest) && isfinite(value) && value >= 0 ? value : NAN;
}

static kvr_rank_load *rank_load(kvr_engine_load *load, uint64_t dp_rank) {
    for (size_t i = 0; i < load->ranks.count; i++) {
        if (load->ranks.items[i].dp_rank == dp_rank) {
            return &load->ranks.items[i];
        }
    }
    bool added = dp_rank <= UINT32_MAX && load->ranks.count < KVR_MAX_ENGINE_RANKS &&
                 KVR_PUSH(load->ranks, (kvr_rank_load){(uint32_t)dp_rank, NAN, NAN, NAN, NAN});
    return added ? &load->ranks.items[load->ranks.count - 1] : NULL;
}

/* A rank can have several samples of a figure: SGLang repeats it for each tensor-parallel
 * process, and gives parts of it by priority beside the total. The largest is the rank's. */
static void note_figure(kvr_rank_load *rank, figure kind, const labels *found, double value) {
    if (kind == CACHE_CONFIG) {
        value = found->tokens ? (double)found->tokens
                              : (double)found->blocks * (double)found->block_size;
    }
    if (kind == RUNNING) {
        rank->running = fmax(rank->running, value);
    } else if (kind == WAITING) {
        rank->waiting = fmax(rank->waiting, value);
    } else if (kind == KV_USAGE) {
        rank->kv_usage = fmax(rank->kv_usage, fmin(value, 1));
    } else if (value >= 1 && value <= 0x1p53) {
        rank->capacity_tokens = fmax(rank->capacity_tokens, value);
    }
}

/* `at` is after the series' name. */
static void read_sample(kvr_engine_load *load, figure kind, const char *at, const char *end) {
    labels found = {0};
    at = *at == '{' ? read_labels(at + 1, end, &found) : at;
    double value = at ? read_value(at, end) : NAN;
    if (isnan(value)) {
        return;
    }
    if (kind == STARTED) {
        load->started_s = value;
    } else if (kind == SLEEP_STATE) {
        load->asleep |= found.awake && value == 0;
    } else {
        kvr_rank_load *rank = rank_load(load, found.rank);
        if (rank) {
            note_figure(rank, kind, &found, value);
        }
    }
}

static void read_line(kvr_engine_load *load, const char *line, size_t size) {
    for (size_t i = 0; i < KVR_COUNT(wanted); i++) {
        size_t name = wanted[i].size;
        if (size > name && (line[name] == '{' || line[name] == ' ') &&
            memcmp(line, wanted[i].name, name) == 0) {
            read_sample(load, wanted[i].figure, line + name, line + size);
            return;
        }
    }
}

static void forget(kvr_engine_load *load) {
    load->ranks.count = 0;
    load->started_s = NAN;
    load->asleep = false;
}

void kvr_engine_load_read(kvr_engine_load *load, kvr_text metrics) {
    forget(load);
    for (size_t at = 0; at < metrics.size;) {
        const char *line = metrics.data + at;
        const char *newline = memchr(line, '\n', metrics.size - at);
        size_t size = newline ? (size_t)(newline - line) : metrics.size - at;
        read_line(load, line, size);
        at += size + 1;
    }
}

/* ---- /v1/loads ---- */

static double read_number(kvr_json *json) {
    kvr_text number = kvr_json_skip(json);
    return number.size > 0 ? read_value(number.data, number.data + number.size) : NAN;
}

static void read_rank(kvr_engine_load *load, kvr_json *json) {
    static const char *const names[] = {[RUNNING] = "num_running_reqs",
                                        [WAITING] = "num_waiting_reqs",
                                        [KV_USAGE] = "token_usage",
                                        [CAPACITY] = "max_total_num_tokens"};
    double values[KVR_COUNT(names)] = {NAN, NAN, NAN, NAN};
    labels found = {0};
    kvr_json_object(json);
    for (kvr_text name; kvr_json_member(json, &name);) {
        figure kind = 0;
        while (kind < KVR_COUNT(names) && !kvr_text_is(name, names[kind])) {
            kind++;
        }
        if (kind < KVR_COUNT(names)) {
            values[kind] = read_number(json);
        } else if (kvr_text_is(name, "dp_rank")) {
            kvr_text_to_u64(kvr_json_skip(json), &found.rank);
        } else {
            kvr_json_skip(json);
        }
    }
    kvr_rank_load *rank = json->status == KVR_OK ? rank_load(load, found.rank) : NULL;
    for (figure kind = 0; rank && kind < KVR_COUNT(names); kind++) {
        if (!isnan(values[kind])) {
            note_figure(rank, kind, &found, values[kind]);
        }
    }
}

void kvr_engine_load_read_json(kvr_engine_load *load, kvr_text reply) {
    forget(load);
    kvr_json json;
    kvr_json_start(&json, reply);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        if (kvr_text_is(name, "process_start_time")) {
            load->started_s = read_number(&json);
        } else if (kvr_text_is(name, "loads") && kvr_json_array(&json)) {
            while (kvr_json_element(&json)) {
                read_rank(load, &json);
            }
        } else {
            kvr_json_skip(&json);
        }
    }
}
