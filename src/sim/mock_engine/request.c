#include "sim/mock_engine/request.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "sim/mock_engine/words.h"

enum { DEFAULT_MAX_TOKENS = 16 };

/* The fields that make up the prompt, in the template's order. */
enum { EFFORT, DOCUMENTS, TOOLS, SYSTEM, INSTRUCTIONS, MESSAGES, INPUT, PROMPT, PART_COUNT };
static const char *const part_names[PART_COUNT] = {
    "reasoning_effort", "documents", "tools", "system",
    "instructions",     "messages",  "input", "prompt"};

typedef struct {
    kvr_mock_request *input;
    kvr_text parts[PART_COUNT]; /* as JSON */
    kvr_buf scratch;
    bool has_stream_options;
    bool has_max_completion_tokens; /* which wins over the other limits */
    bool out_of_memory;
} reader;

static void put_token(reader *in, uint32_t token) {
    in->out_of_memory |= !KVR_PUSH(in->input->tokens, token);
}

static void put_words(reader *in, kvr_text text) {
    in->out_of_memory |= !kvr_words_tokenize(&in->input->tokens, text);
}

static void open_turn(reader *in, kvr_text role) {
    put_token(in, KVR_TOKEN_TURN_START);
    put_words(in, role);
}

/* Content is a string, or a list of parts of which those with text count. */
static void put_content(reader *in, kvr_text content) {
    kvr_json json;
    kvr_json_start(&json, content);
    if (kvr_json_peek(&json) == KVR_JSON_STRING) {
        put_words(in, kvr_json_text(&json, &in->scratch));
        return;
    }
    kvr_json_array(&json);
    while (kvr_json_element(&json) && kvr_json_object(&json)) {
        while (kvr_json_find(&json, "text")) {
            put_words(in, kvr_json_text(&json, &in->scratch));
        }
    }
}

static void put_turn(reader *in, kvr_text role, kvr_text reasoning, kvr_text content) {
    open_turn(in, role);
    if (reasoning.data && in->input->kind != KVR_MOCK_TOKENIZE) {
        put_content(in, reasoning);
    }
    if (content.data) {
        put_content(in, content);
    }
    put_token(in, KVR_TOKEN_TURN_END);
}

static void put_message(reader *in, kvr_json *json) {
    kvr_text role = {0}, reasoning = {0}, content = {0};
    kvr_json_object(json);
    for (kvr_text name; kvr_json_member(json, &name);) {
        if (kvr_text_is(name, "role")) {
            role = kvr_json_raw_text(json);
        } else if (kvr_text_is(name, "content")) {
            content = kvr_json_skip(json);
        } else if (kvr_text_is(name, "reasoning_content")) {
            reasoning = kvr_json_skip(json);
        } else {
            kvr_json_skip(json);
        }
    }
    put_turn(in, role, reasoning, content);
}

static void put_preamble(reader *in) {
    for (int part = in->input->kind == KVR_MOCK_TOKENIZE ? TOOLS : EFFORT; part <= TOOLS; part++) {
        put_words(in, in->parts[part]);
    }
    for (int part = SYSTEM; part <= INSTRUCTIONS; part++) {
        if (in->parts[part].data) {
            put_turn(in, kvr_text_of("system"), (kvr_text){0}, in->parts[part]);
        }
    }
}

static void put_chat(reader *in, kvr_json *json) {
    put_preamble(in);
    if (kvr_json_peek(json) == KVR_JSON_STRING && in->input->kind == KVR_MOCK_RESPONSE) {
        put_turn(in, kvr_text_of("user"), (kvr_text){0}, kvr_json_skip(json));
    } else if (kvr_json_array(json)) {
        while (kvr_json_element(json)) {
            put_message(in, json);
        }
    }
    open_turn(in, kvr_text_of("assistant"));
}

static void put_one_prompt(reader *in, kvr_json *json) {
    in->input->tokens.count = 0;
    in->input->prompt_count++;
    if (kvr_json_peek(json) == KVR_JSON_ARRAY && in->input->kind != KVR_MOCK_TOKENIZE) {
        kvr_json_tokens(json, &in->input->tokens, KVR_MAX_PROMPT_TOKENS);
    } else {
        put_words(in, kvr_json_text(json, &in->scratch));
    }
}

static void put_prompts(reader *in, kvr_json *json) {
    kvr_json ahead = *json;
    bool list = in->input->kind != KVR_MOCK_TOKENIZE && kvr_json_array(&ahead) &&
                kvr_json_element(&ahead) && kvr_json_peek(&ahead) != KVR_JSON_NUMBER;
    if (!list) {
        put_one_prompt(in, json);
        return;
    }
    kvr_json_array(json);
    while (kvr_json_element(json)) {
        put_one_prompt(in, json);
    }
}

static int main_part(const reader *in) {
    switch (in->input->kind) {
    case KVR_MOCK_COMPLETION:
        return PROMPT;
    case KVR_MOCK_RESPONSE:
        return INPUT;
    case KVR_MOCK_TOKENIZE:
        return in->parts[PROMPT].data ? PROMPT : MESSAGES;
    default:
        return MESSAGES;
    }
}

static kvr_status render(reader *in, kvr_error *error) {
    if (in->input->kind == KVR_MOCK_ANY) {
        in->input->kind = in->parts[PROMPT].data  ? KVR_MOCK_COMPLETION
                          : in->parts[INPUT].data ? KVR_MOCK_RESPONSE
                                                  : KVR_MOCK_CHAT;
    }
    int part = main_part(in);
    if (!in->parts[part].data) {
        return kvr_fail(error, KVR_EINVAL, "Field required: body.%s", part_names[part]);
    }
    kvr_json json;
    kvr_json_start(&json, in->parts[part]);
    (part == PROMPT ? put_prompts : put_chat)(in, &json);
    if (in->out_of_memory) {
        return kvr_fail(error, KVR_ENOMEM, "Out of memory.");
    }
    return kvr_json_finish(&json, error);
}

static bool is_token_limit(kvr_text name) {
    return kvr_text_is(name, "max_tokens") || kvr_text_is(name, "max_completion_tokens") ||
           kvr_text_is(name, "max_output_tokens");
}

/* Of two equal keys, the last wins. */
static bool replace_text(kvr_json *json, kvr_buf *text) {
    kvr_buf_clear(text);
    return kvr_json_append_text(json, text);
}

static void read_transfer(reader *in, kvr_json *json) {
    kvr_mock_transfer *transfer = &in->input->transfer;
    *transfer = (kvr_mock_transfer){0};
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "do_remote_decode")) {
            transfer->remote_decode = kvr_json_bool(json);
        } else if (kvr_text_is(name, "do_remote_prefill")) {
            transfer->remote_prefill = kvr_json_bool(json);
        } else if (kvr_text_is(name, "remote_prefill_cached_tokens")) {
            transfer->has_cached_tokens = true;
            transfer->cached_tokens = kvr_json_u32(json);
        } else if (kvr_text_is(name, "remote_request_id")) {
            kvr_text_to_u64(kvr_json_raw_text(json), &transfer->lease);
        } else if (kvr_text_is(name, "remote_host")) {
            kvr_text host = kvr_json_raw_text(json);
            snprintf(transfer->peer.host, sizeof transfer->peer.host, "%.*s", KVR_TEXT_ARG(host));
        } else if (kvr_text_is(name, "remote_port")) {
            transfer->peer.port = (uint16_t)kvr_json_u32(json);
        } else {
            kvr_json_skip(json);
        }
    }
}

static void read_setting(reader *in, kvr_json *json, kvr_text name) {
    kvr_mock_request *input = in->input;
    if (kvr_text_is(name, "model")) {
        replace_text(json, &input->model);
    } else if (kvr_text_is(name, "previous_response_id")) {
        replace_text(json, &input->previous_response_id);
    } else if (kvr_text_is(name, "cache_salt")) {
        if (replace_text(json, &input->cache_salt) && input->cache_salt.size == 0) {
            kvr_json_reject(json, "must be a non-empty string if provided");
        }
    } else if (is_token_limit(name)) {
        bool wins = kvr_text_is(name, "max_completion_tokens");
        uint32_t limit = kvr_json_u32(json);
        input->max_tokens = wins || !in->has_max_completion_tokens ? limit : input->max_tokens;
        in->has_max_completion_tokens |= wins;
    } else if (kvr_text_is(name, "min_tokens")) {
        input->min_tokens = kvr_json_u32(json);
    } else if (kvr_text_is(name, "n")) {
        input->choice_count = kvr_json_u32(json);
    } else if (kvr_text_is(name, "session_id")) {
        replace_text(json, &input->session_id);
    } else if (kvr_text_is(name, "kv_transfer_params")) {
        read_transfer(in, json);
    } else if (kvr_text_is(name, "stream")) {
        input->stream = kvr_json_bool(json);
    } else if (kvr_text_is(name, "stream_options")) {
        in->has_stream_options = kvr_json_object(json);
        while (kvr_json_find(json, "include_usage")) {
            input->include_usage = kvr_json_bool(json);
        }
    } else if (!kvr_text_is(name, "temperature")) {
        kvr_json_skip(json);
    } else if (kvr_json_double(json) < 0) {
        kvr_json_reject(json, "must be non-negative");
    }
}

static void read_field(reader *in, kvr_json *json, kvr_text name) {
    for (size_t part = 0; part < PART_COUNT; part++) {
        if (kvr_text_is(name, part_names[part])) {
            in->parts[part] = kvr_json_skip(json);
            return;
        }
    }
    read_setting(in, json, name);
}

kvr_status kvr_mock_request_read(kvr_mock_request *input, kvr_mock_api kind, kvr_text body,
                                 kvr_error *error) {
    *input = (kvr_mock_request){.kind = kind, .max_tokens = DEFAULT_MAX_TOKENS};
    reader in = {.input = input};
    kvr_json json;
    kvr_json_start(&json, body);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        if (!kvr_json_null(&json)) {
            read_field(&in, &json, name);
        }
    }
    kvr_status status = kvr_json_finish(&json, error);
    if (status == KVR_OK && in.has_stream_options && !input->stream) {
        status = kvr_fail(error, KVR_EINVAL, "stream_options needs stream to be true.");
    }
    if (status == KVR_OK && input->min_tokens > input->max_tokens) {
        status = kvr_fail(error, KVR_EINVAL, "min_tokens must not be above max_tokens.");
    }
    if (status == KVR_OK) {
        status = render(&in, error);
    }
    kvr_buf_free(&in.scratch);
    return status;
}

void kvr_mock_request_free(kvr_mock_request *input) {
    kvr_buf_free(&input->model);
    kvr_buf_free(&input->cache_salt);
    kvr_buf_free(&input->previous_response_id);
    kvr_buf_free(&input->session_id);
    free(input->tokens.items);
    *input = (kvr_mock_request){0};
}

kvr_prompt kvr_mock_request_prompt(const kvr_mock_request *input, const char *base_model) {
    kvr_text model = {input->model.data, input->model.size};
    return (kvr_prompt){.tokens = input->tokens.items,
                        .token_count = (uint32_t)input->tokens.count,
                        .lora_name = kvr_text_is(model, base_model) ? (kvr_text){0} : model,
                        .cache_salt = {input->cache_salt.data, input->cache_salt.size}};
}
