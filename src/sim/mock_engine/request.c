#include "sim/mock_engine/request.h"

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
    kvr_ask *ask;
    kvr_text parts[PART_COUNT]; /* as JSON */
    kvr_buf scratch;
    bool has_stream_options;
    bool out_of_memory;
} reader;

static void put_token(reader *in, uint32_t token) {
    in->out_of_memory |= !KVR_PUSH(in->ask->tokens, token);
}

static void put_words(reader *in, kvr_text text) {
    in->out_of_memory |= !kvr_words_tokenize(&in->ask->tokens, text);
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
    if (reasoning.data && in->ask->kind != KVR_ASK_TOKENIZE) {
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
    for (int part = in->ask->kind == KVR_ASK_TOKENIZE ? TOOLS : EFFORT; part <= TOOLS; part++) {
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
    if (kvr_json_peek(json) == KVR_JSON_STRING && in->ask->kind == KVR_ASK_RESPONSE) {
        put_turn(in, kvr_text_of("user"), (kvr_text){0}, kvr_json_skip(json));
    } else if (kvr_json_array(json)) {
        while (kvr_json_element(json)) {
            put_message(in, json);
        }
    }
    open_turn(in, kvr_text_of("assistant"));
}

static void put_one_prompt(reader *in, kvr_json *json) {
    in->ask->tokens.count = 0;
    if (kvr_json_peek(json) == KVR_JSON_ARRAY && in->ask->kind != KVR_ASK_TOKENIZE) {
        kvr_json_tokens(json, &in->ask->tokens, KVR_MAX_PROMPT_TOKENS);
    } else {
        put_words(in, kvr_json_text(json, &in->scratch));
    }
}

static void put_prompts(reader *in, kvr_json *json) {
    kvr_json ahead = *json;
    bool list = in->ask->kind != KVR_ASK_TOKENIZE && kvr_json_array(&ahead) &&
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
    switch (in->ask->kind) {
    case KVR_ASK_COMPLETION:
        return PROMPT;
    case KVR_ASK_RESPONSE:
        return INPUT;
    case KVR_ASK_TOKENIZE:
        return in->parts[PROMPT].data ? PROMPT : MESSAGES;
    default:
        return MESSAGES;
    }
}

static kvr_status render(reader *in, kvr_error *error) {
    if (in->ask->kind == KVR_ASK_ANY) {
        in->ask->kind = in->parts[PROMPT].data  ? KVR_ASK_COMPLETION
                        : in->parts[INPUT].data ? KVR_ASK_RESPONSE
                                                : KVR_ASK_CHAT;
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

static void read_setting(reader *in, kvr_json *json, kvr_text name) {
    kvr_ask *ask = in->ask;
    if (kvr_text_is(name, "model")) {
        kvr_json_append_text(json, &ask->model);
    } else if (kvr_text_is(name, "previous_response_id")) {
        kvr_json_append_text(json, &ask->previous_response_id);
    } else if (kvr_text_is(name, "cache_salt")) {
        if (kvr_json_append_text(json, &ask->cache_salt) && ask->cache_salt.size == 0) {
            kvr_json_reject(json, "must be a non-empty string if provided");
        }
    } else if (is_token_limit(name)) {
        ask->max_tokens = kvr_json_u32(json);
    } else if (kvr_text_is(name, "stream")) {
        ask->stream = kvr_json_bool(json);
    } else if (kvr_text_is(name, "stream_options")) {
        in->has_stream_options = kvr_json_object(json);
        while (kvr_json_find(json, "include_usage")) {
            ask->include_usage = kvr_json_bool(json);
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

kvr_status kvr_ask_read(kvr_ask *ask, kvr_ask_kind kind, kvr_text body, kvr_error *error) {
    *ask = (kvr_ask){.kind = kind, .max_tokens = DEFAULT_MAX_TOKENS};
    reader in = {.ask = ask};
    kvr_json json;
    kvr_json_start(&json, body);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        if (!kvr_json_null(&json)) {
            read_field(&in, &json, name);
        }
    }
    kvr_status status = kvr_json_finish(&json, error);
    if (status == KVR_OK && in.has_stream_options && !ask->stream) {
        status = kvr_fail(error, KVR_EINVAL, "stream_options needs stream to be true.");
    }
    if (status == KVR_OK) {
        status = render(&in, error);
    }
    kvr_buf_free(&in.scratch);
    return status;
}

void kvr_ask_free(kvr_ask *ask) {
    kvr_buf_free(&ask->model);
    kvr_buf_free(&ask->cache_salt);
    kvr_buf_free(&ask->previous_response_id);
    free(ask->tokens.items);
    *ask = (kvr_ask){0};
}

kvr_prompt kvr_ask_prompt(const kvr_ask *ask, const char *base_model) {
    kvr_text model = {ask->model.data, ask->model.size};
    return (kvr_prompt){.tokens = ask->tokens.items,
                        .token_count = (uint32_t)ask->tokens.count,
                        .lora_name = kvr_text_is(model, base_model) ? (kvr_text){0} : model,
                        .cache_salt = {ask->cache_salt.data, ask->cache_salt.size}};
}
