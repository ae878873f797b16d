/* One request on a line: Mooncake's form, with what AIPerf, Bailian and kvroute add to it. */
#include <math.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "io/http/headers.h"
#include "sim/workload/reader.h"

enum { MOONCAKE_BLOCK_SIZE = 512, BAILIAN_BLOCK_SIZE = 16 };

/* Past this, in milliseconds, a double can no longer tell microseconds apart. */
static const double LATEST_TIMESTAMP = 9e12;

/* What a line leaves out is NaN, 0 or false. Names are kept as their hashes. */
typedef struct {
    kvr_trace_reader *from;
    kvr_json json;
    kvr_trace_request request;
    double timestamp;
    double delay_ms;
    uint32_t block_size;
    uint64_t session;
    uint64_t chat;
    uint64_t parent_chat;
    bool has_ids;
    bool is_aiperf;
    bool is_weka;
    bool has_details;
    bool was_observed;
    bool out_of_memory;
    kvr_trace_details details;
    kvr_observed_times observed;
} line;

static void *keep(line *at, const void *data, size_t size) {
    void *copy = kvr_arena_take(&at->from->trace->arena, size);
    at->out_of_memory |= !copy;
    return copy && size > 0 ? memcpy(copy, data, size) : copy;
}

static kvr_text keep_text(line *at, kvr_text text) {
    const char *copy = text.size > 0 ? keep(at, text.data, text.size) : NULL;
    return (kvr_text){copy, copy ? text.size : 0};
}

/* A string, or a number as it was written. */
static kvr_text read_name(line *at) {
    bool number = kvr_json_peek(&at->json) == KVR_JSON_NUMBER;
    kvr_text name =
        number ? kvr_json_skip(&at->json) : kvr_json_text(&at->json, &at->from->storage);
    if (name.size > KVR_MAX_NAME_BYTES) {
        kvr_json_reject(&at->json, "longer than the limit of %d bytes", KVR_MAX_NAME_BYTES);
    }
    return name;
}

/* 0 for an empty name. */
static uint64_t read_key(line *at) {
    kvr_text name = read_name(at);
    return name.size > 0 ? kvr_text_hash(name, 0) | 1 : 0;
}

/* Numbers the distinct keys from 1. */
static uint32_t number_of(line *at, kvr_table *numbers, uint64_t key, uint32_t *count) {
    const kvr_slot *slot = kvr_table_insert(numbers, key, *count + 1);
    at->out_of_memory |= !slot;
    *count += slot && slot->value > *count;
    return slot ? slot->value : 0;
}

static void read_headers(line *at) {
    kvr_pair headers[KVR_HTTP_MAX_HEADERS];
    uint32_t count = 0;
    kvr_json_object(&at->json);
    for (kvr_text name; kvr_json_given_member(&at->json, &name); count++) {
        if (count == KVR_COUNT(headers)) {
            kvr_json_reject(&at->json, "more than %u headers", count);
            return;
        }
        headers[count].name = keep_text(at, name);
        headers[count].value = keep_text(at, read_name(at));
    }
    at->details.headers = keep(at, headers, count * sizeof *headers);
    at->details.header_count = count;
}

static bool read_detail(line *at, kvr_text name) {
    kvr_trace_details *details = &at->details;
    kvr_text *text = kvr_text_is(name, "model")        ? &details->model
                     : kvr_text_is(name, "adapter")    ? &details->adapter
                     : kvr_text_is(name, "cache_salt") ? &details->cache_salt
                     : kvr_text_is(name, "tenant")     ? &details->tenant
                     : kvr_text_is(name, "path")       ? &details->path
                                                       : NULL;
    if (text) {
        *text = keep_text(at, read_name(at));
    } else if (kvr_text_is(name, "priority")) {
        details->priority = kvr_json_double(&at->json);
    } else if (kvr_text_is(name, "max_tokens")) {
        details->max_tokens = kvr_trace_read_count(&at->json, 0, UINT32_MAX);
    } else if (kvr_text_is(name, "stream")) {
        details->stream = kvr_json_bool(&at->json);
    } else if (kvr_text_is(name, "headers")) {
        read_headers(at);
    } else if (kvr_text_is(name, "body")) {
        details->body = keep_text(at, kvr_json_skip(&at->json));
    } else {
        return false;
    }
    return at->has_details = true;
}

static bool read_observation(line *at, kvr_text name) {
    kvr_observed_times *observed = &at->observed;
    double *time_s = kvr_text_is(name, "queue_ms")     ? &observed->queue_s
                     : kvr_text_is(name, "ttft_ms")    ? &observed->ttft_s
                     : kvr_text_is(name, "latency_ms") ? &observed->latency_s
                                                       : NULL;
    double *count = kvr_text_is(name, "cached_tokens")     ? &observed->cached_tokens
                    : kvr_text_is(name, "prompt_tokens")   ? &observed->prompt_tokens
                    : kvr_text_is(name, "capacity_tokens") ? &observed->capacity_tokens
                                                           : NULL;
    if (time_s) {
        *time_s = kvr_trace_read_duration(&at->json) / 1e3;
    } else if (count) {
        *count = kvr_trace_read_count(&at->json, 0, INT32_MAX);
    } else if (kvr_text_is(name, "worker")) {
        observed->worker = number_of(at, &at->from->worker_numbers, read_key(at),
                                     &at->from->trace->observed_workers);
    } else {
        return false;
    }
    return at->was_observed = true;
}

static void read_member(line *at, kvr_text name) {
    kvr_json *json = &at->json;
    if (kvr_text_is(name, "timestamp")) {
        at->timestamp = kvr_json_double(json);
        if (fabs(at->timestamp) > LATEST_TIMESTAMP) {
            kvr_json_reject(json, "too large for a time in milliseconds");
        }
    } else if (kvr_text_is(name, "delay")) {
        at->delay_ms = kvr_trace_read_duration(json);
    } else if (kvr_text_is(name, "input_length")) {
        at->request.prompt_tokens = kvr_trace_read_count(json, 1, KVR_MAX_PROMPT_TOKENS);
    } else if (kvr_text_is(name, "output_length")) {
        uint32_t length = kvr_trace_read_count(json, 0, KVR_MAX_OUTPUT_TOKENS);
        at->request.output_tokens = KVR_MAX(length, 1);
    } else if (kvr_text_is(name, "block_size")) {
        at->block_size = kvr_trace_read_count(json, 1, KVR_MAX_BLOCK_TOKENS);
    } else if (kvr_text_is(name, "hash_ids")) {
        at->has_ids = kvr_json_hashes(json, &at->from->ids, KVR_MAX_PROMPT_TOKENS);
    } else if (kvr_text_is(name, "session") || kvr_text_is(name, "session_id")) {
        at->is_aiperf = kvr_text_is(name, "session_id");
        at->session = read_key(at);
    } else if (kvr_text_is(name, "chat_id")) {
        at->chat = read_key(at);
    } else if (kvr_text_is(name, "parent_chat_id")) {
        at->parent_chat = read_key(at);
    } else if (kvr_text_is(name, "requests")) {
        at->is_weka = true;
    } else if (!read_detail(at, name) && !read_observation(at, name)) {
        kvr_json_skip(json);
    }
}

static kvr_status check_members(const line *at, kvr_text text, kvr_error *error) {
    static const char *const texts[] = {"text_input", "messages", "payload", "turns", "text"};
    for (size_t i = 0; at->request.prompt_tokens == 0 && i < KVR_COUNT(texts); i++) {
        kvr_json json;
        kvr_json_start(&json, text);
        if (kvr_json_object(&json) && kvr_json_find(&json, texts[i])) {
            return kvr_fail(error, KVR_EINVAL,
                            "the prompt is given as %s, but the simulator has no tokenizer; give "
                            "input_length and hash_ids, as kvroute serve --trace-out does",
                            texts[i]);
        }
    }
    bool is_turn = at->is_aiperf || !isnan(at->delay_ms);
    const char *missing = isnan(at->timestamp) && !is_turn ? "timestamp"
                          : at->request.prompt_tokens == 0 ? "input_length"
                          : at->request.output_tokens == 0 ? "output_length"
                          : !at->has_ids && !is_turn       ? "hash_ids"
                                                           : NULL;
    return missing ? kvr_fail(error, KVR_EINVAL, "%s is missing", missing) : KVR_OK;
}

/* Bailian's times are in seconds, and a turn names the one before it. */
static void join_chat(line *at) {
    kvr_trace_reader *from = at->from;
    const kvr_slot *parent = kvr_table_find(&from->chat_sessions, at->parent_chat);
    at->request.session = parent ? parent->value : ++from->trace->session_count;
    at->request.time_s = at->timestamp;
    at->out_of_memory |= !kvr_table_insert(&from->chat_sessions, at->chat, at->request.session);
    at->block_size = at->block_size ? at->block_size : BAILIAN_BLOCK_SIZE;
    from->trace->form = "Bailian";
}

/* NULL if the request has no session, or memory ran out. */
static kvr_trace_session *find_session(line *at) {
    kvr_trace_reader *from = at->from;
    if (at->session == 0) {
        return NULL;
    }
    at->request.session =
        number_of(at, &from->session_numbers, at->session, &from->trace->session_count);
    while (!at->out_of_memory && from->sessions.count <= at->request.session) {
        at->out_of_memory = !KVR_PUSH(from->sessions, (kvr_trace_session){0});
    }
    return at->out_of_memory ? NULL : &from->sessions.items[at->request.session];
}

/* AIPerf sends a later turn as the history and this line's tokens. */
static kvr_status append_turn(line *at, kvr_trace_request *before, kvr_error *error) {
    kvr_trace *trace = at->from->trace;
    if (!before->output_returns) {
        before->branch =
            kvr_trace_add_branch(trace, before->branch, before->prompt_tokens / trace->block_size);
        before->output_returns = true;
    }
    at->request.branch = before->branch;
    at->request.output_returns = true;
    at->request.prompt_tokens += before->prompt_tokens + before->output_tokens;
    if (at->request.prompt_tokens > KVR_MAX_PROMPT_TOKENS) {
        return kvr_fail(error, KVR_ELIMIT, "the session grew past the limit of %d tokens",
                        KVR_MAX_PROMPT_TOKENS);
    }
    return KVR_OK;
}

static kvr_status place_prompt(line *at, kvr_trace_session *session, kvr_error *error) {
    kvr_trace_reader *from = at->from;
    uint32_t block_size = at->block_size ? at->block_size : MOONCAKE_BLOCK_SIZE;
    bool has_ids = at->has_ids && from->ids.count > 0;
    if (session && session->request == 0) {
        *session = (kvr_trace_session){0, has_ids, has_ids ? from->ids.items[0] : 0};
    } else if (session && at->is_aiperf &&
               !(has_ids && session->has_ids && session->first_id == from->ids.items[0])) {
        return append_turn(at, kvr_trace_at(from->trace, session->request), error);
    }
    if (at->has_ids && (has_ids || at->chat == 0)) {
        return kvr_trace_place(from, &at->request, block_size, 0, error);
    }
    from->trace->block_size = from->trace->block_size ? from->trace->block_size : block_size;
    at->request.branch = kvr_trace_add_branch(from->trace, 0, 0);
    return KVR_OK;
}

static kvr_status add_request(line *at, kvr_error *error) {
    kvr_trace *trace = at->from->trace;
    kvr_trace_request *request = &at->request;
    kvr_trace_session *session = find_session(at);
    double think_s = isnan(at->delay_ms) ? 0 : at->delay_ms / 1e3;
    request->time_s = isnan(at->timestamp) ? think_s : at->timestamp / 1e3;
    if (at->chat != 0) {
        join_chat(at);
    } else if (session && (isnan(at->timestamp) || !isnan(at->delay_ms))) {
        request->follows = session->request;
        request->think_s = think_s;
    }
    trace->form = at->is_aiperf ? "AIPerf" : trace->form;
    request->details = at->has_details ? keep(at, &at->details, sizeof at->details) : NULL;
    request->observed = at->was_observed ? keep(at, &at->observed, sizeof at->observed) : NULL;
    kvr_status status = at->out_of_memory ? kvr_fail(error, KVR_ENOMEM, "out of memory")
                                          : place_prompt(at, session, error);
    status = status == KVR_OK ? kvr_trace_add(trace, request, error) : status;
    if (status == KVR_OK && session) {
        session->request = (uint32_t)trace->requests.count;
    }
    return status;
}

kvr_status kvr_trace_add_line(kvr_trace_reader *from, kvr_text text, kvr_error *error) {
    line at = {.from = from,
               .timestamp = NAN,
               .delay_ms = NAN,
               .observed = {NAN, NAN, NAN, NAN, NAN, NAN, 0}};
    kvr_json_start(&at.json, text);
    kvr_json_object(&at.json);
    for (kvr_text name; !at.is_weka && kvr_json_given_member(&at.json, &name);) {
        read_member(&at, name);
    }
    if (at.is_weka) {
        return kvr_trace_add_weka(from, text, error);
    }
    kvr_status status = kvr_json_finish(&at.json, error);
    status = status == KVR_OK ? check_members(&at, text, error) : status;
    return status == KVR_OK ? add_request(&at, error) : status;
}
