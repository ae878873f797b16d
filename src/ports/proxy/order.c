#include "ports/proxy/order.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"

/* The first pieces, whatever the order of the body's fields. */
enum { EXTRA_KEY_PIECE, TOOLS_PIECE, DOCUMENTS_PIECE, SYSTEM_PIECE, FIXED_PIECES };

typedef struct {
    kvr_json json;
    kvr_order *order;
    int session_rank;
    bool out_of_memory;
} reading;

static bool is_next(reading *state, kvr_json_type type) {
    return kvr_json_peek(&state->json) == type;
}

static bool is_among(kvr_text name, const char *const *names) {
    while (*names && !kvr_text_is(name, *names)) {
        names++;
    }
    return *names;
}

#define IS_AMONG(name, ...) is_among(name, (const char *const[]){__VA_ARGS__, NULL})

static kvr_text read_name(reading *state, kvr_buf *storage) {
    if (!is_next(state, KVR_JSON_STRING)) {
        kvr_json_skip(&state->json);
        return (kvr_text){0};
    }
    kvr_text text = kvr_json_text(&state->json, storage);
    if (text.size > KVR_MAX_NAME_BYTES) {
        kvr_json_reject(&state->json, "is longer than %d bytes", KVR_MAX_NAME_BYTES);
        return (kvr_text){0};
    }
    return text.size > 0 ? text : (kvr_text){0};
}

/* A string without its quotes, or any other value as it was written. */
static kvr_text read_raw(reading *state) {
    return is_next(state, KVR_JSON_STRING) ? kvr_json_raw_text(&state->json)
                                           : kvr_json_skip(&state->json);
}

static void add_piece(reading *state, kvr_text piece) {
    kvr_order *order = state->order;
    if (piece.size > 0 && order->texts.count < KVR_MAX_TEXT_PIECES) {
        state->out_of_memory |= !KVR_PUSH(order->texts, piece);
    } else if (piece.size > 0) {
        kvr_text *last = &order->texts.items[order->texts.count - 1];
        last->size = (size_t)(piece.data + piece.size - last->data);
    }
}

/* Its end stands for it, as files of one format all start alike. */
static void add_media(reading *state) {
    kvr_text media = read_raw(state);
    size_t size = KVR_MIN(media.size, (size_t)KVR_MEDIA_PIECE_BYTES);
    state->order->has_media = true;
    if (size > 0) {
        add_piece(state, (kvr_text){media.data + media.size - size, size});
    }
}

/* Adds the text in a list of messages, a message, or a part of one. Only what the model reads is
 * taken, so a history matches itself however the client spells or annotates it. The cursor's limit
 * on depth bounds the recursion. */
static void add_content(reading *state) {
    kvr_json *json = &state->json;
    if (is_next(state, KVR_JSON_ARRAY) && kvr_json_array(json)) {
        while (kvr_json_element(json)) {
            add_content(state);
        }
        return;
    }
    if (!is_next(state, KVR_JSON_OBJECT)) {
        add_piece(state, read_raw(state));
        return;
    }
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (IS_AMONG(name, "content", "text", "output")) {
            add_content(state);
        } else if (kvr_text_is(name, "role")) {
            kvr_json_skip(json);
        } else if (IS_AMONG(name, "tool_calls", "arguments", "input")) {
            add_piece(state, read_raw(state));
        } else if (IS_AMONG(name, "image_url", "video_url", "audio_url", "input_audio", "source",
                            "image_embeds", "audio_embeds", "file", "file_data")) {
            add_media(state);
        } else {
            state->order->misleads_vllm |= IS_AMONG(name, "reasoning_content", "reasoning");
            kvr_json_skip(json);
        }
    }
}

/* Ids that are not plain 32-bit numbers are left for the engine to refuse. */
static void read_token_ids(reading *state) {
    kvr_json bookmark = state->json;
    if (!kvr_json_tokens(&state->json, &state->order->tokens, KVR_MAX_PROMPT_TOKENS) &&
        state->json.status == KVR_EINVAL) {
        state->order->tokens.count = 0;
        state->json = bookmark;
        kvr_json_skip(&state->json);
    }
}

static kvr_json_type first_element_type(const reading *state) {
    kvr_json ahead = state->json;
    return kvr_json_array(&ahead) && kvr_json_element(&ahead) ? kvr_json_peek(&ahead)
                                                              : KVR_JSON_INVALID;
}

/* A string, token ids, or a list of either, which is placed by its first. */
static void read_prompt(reading *state) {
    kvr_order *order = state->order;
    if (!is_next(state, KVR_JSON_ARRAY)) {
        add_piece(state, read_raw(state));
        return;
    }
    if (first_element_type(state) == KVR_JSON_NUMBER) {
        read_token_ids(state);
        return;
    }
    order->misleads_vllm = order->misleads_sglang = true;
    kvr_json_array(&state->json);
    if (kvr_json_element(&state->json)) {
        read_prompt(state);
        while (kvr_json_element(&state->json)) {
            order->has_many_prompts = true;
            kvr_json_skip(&state->json);
        }
    }
}

static void read_max_tokens(reading *state) {
    uint64_t count;
    if (kvr_text_to_u64(kvr_json_skip(&state->json), &count)) {
        state->order->max_tokens = (uint32_t)KVR_MIN(count, UINT32_MAX);
    }
}

/* The most specific of the fields that can name a session wins. It is only compared. */
static void read_session(reading *state, int rank) {
    kvr_text session = read_raw(state);
    if (session.size > 0 && rank > state->session_rank) {
        state->session_rank = rank;
        state->order->session =
            (kvr_text){session.data, KVR_MIN(session.size, (size_t)KVR_MAX_NAME_BYTES)};
    }
}

/* Returns false, having read nothing, if the field is no part of the prompt. */
static bool read_prompt_field(reading *state, kvr_api api, kvr_text name) {
    kvr_order *order = state->order;
    if (kvr_text_is(name, api == KVR_API_RESPONSES ? "input" : "messages")) {
        add_content(state);
    } else if (api == KVR_API_COMPLETIONS && kvr_text_is(name, "prompt")) {
        read_prompt(state);
    } else if (IS_AMONG(name, "system", "instructions")) {
        order->texts.items[SYSTEM_PIECE] = read_raw(state);
    } else if (kvr_text_is(name, "tools")) {
        order->texts.items[TOOLS_PIECE] = read_raw(state);
    } else if (kvr_text_is(name, "documents")) {
        order->texts.items[DOCUMENTS_PIECE] = read_raw(state);
        order->misleads_vllm = order->misleads_sglang = true;
    } else if (kvr_text_is(name, "extra_key")) {
        order->texts.items[EXTRA_KEY_PIECE] = read_raw(state);
        order->has_extra_key = true;
    } else if (kvr_text_is(name, "prompt_embeds")) {
        add_media(state);
    } else if (kvr_text_is(name, "tool_choice")) {
        order->misleads_vllm |= !kvr_text_is(read_raw(state), "auto");
    } else {
        bool misleads_both = IS_AMONG(name, "truncate_prompt_tokens", "suffix", "response_format");
        order->misleads_sglang |= misleads_both;
        order->misleads_vllm |= misleads_both || kvr_text_is(name, "reasoning_effort");
        return false;
    }
    return true;
}

static void read_field(reading *state, kvr_api api, kvr_text name) {
    kvr_order *order = state->order;
    if (kvr_text_is(name, "model")) {
        order->model = read_name(state, &order->storage.model);
    } else if (api < KVR_API_BY_LOAD && read_prompt_field(state, api, name)) {
        return;
    } else if (kvr_text_is(name, "cache_salt")) {
        order->cache_salt = read_name(state, &order->storage.cache_salt);
    } else if (kvr_text_is(name, "lora_path")) {
        order->lora_path = read_name(state, &order->storage.lora_path);
    } else if (api == KVR_API_RESPONSES && kvr_text_is(name, "previous_response_id")) {
        order->response_id = read_name(state, &order->storage.response_id);
    } else if (IS_AMONG(name, "max_tokens", "max_completion_tokens", "max_output_tokens")) {
        read_max_tokens(state);
    } else if (IS_AMONG(name, "session_id", "prompt_cache_key", "user")) {
        read_session(state, name.data[0] == 's' ? 3 : name.data[0] == 'p' ? 2 : 1);
    } else {
        kvr_json_skip(&state->json);
    }
}

static void drop_empty_pieces(kvr_order *order) {
    size_t kept = 0;
    for (size_t i = 0; i < order->texts.count; i++) {
        if (order->texts.items[i].size > 0) {
            order->texts.items[kept++] = order->texts.items[i];
        }
    }
    order->texts.count = kept;
}

/* Python's reader passes over a byte order mark, so engines take a body that has one. */
static void enter_body(kvr_json *json, kvr_text body) {
    kvr_json_start(json, kvr_text_without_bom(body));
    kvr_json_object(json);
}

kvr_status kvr_order_read(kvr_order *order, kvr_api api, kvr_text body, kvr_error *error) {
    if (!KVR_RESERVE(order->texts, (size_t)4 * FIXED_PIECES)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    memset(order->texts.items, 0, FIXED_PIECES * sizeof(kvr_text));
    order->texts.count = FIXED_PIECES;
    reading state = {.order = order};
    enter_body(&state.json, body);
    for (kvr_text name; kvr_json_given_member(&state.json, &name);) {
        read_field(&state, api, name);
    }
    drop_empty_pieces(order);
    return state.out_of_memory ? kvr_fail(error, KVR_ENOMEM, "out of memory")
                               : kvr_json_finish(&state.json, error);
}

/* What follows `mark` in `text`, or an absent text. */
static kvr_text after(kvr_text text, const char *mark) {
    const char *found = text.size > 0 ? memmem(text.data, text.size, mark, strlen(mark)) : NULL;
    const char *rest = found ? found + strlen(mark) : NULL;
    return (kvr_text){rest, rest ? (size_t)(text.data + text.size - rest) : 0};
}

void kvr_order_read_form(kvr_order *order, kvr_text body) {
    kvr_text value = after(after(body, "; name=\"model\""), "\r\n\r\n");
    kvr_text rest = after(value, "\r\n");
    size_t size = rest.data ? value.size - rest.size - 2 : 0;
    if (size > 0 && size <= KVR_MAX_NAME_BYTES) {
        order->model = (kvr_text){value.data, size};
    }
}

void kvr_order_free(kvr_order *order) {
    free(order->tokens.items);
    free(order->texts.items);
    kvr_buf_free(&order->storage.model);
    kvr_buf_free(&order->storage.lora_path);
    kvr_buf_free(&order->storage.cache_salt);
    kvr_buf_free(&order->storage.response_id);
    *order = (kvr_order){0};
}

uint64_t kvr_order_digest(kvr_text body, uint64_t seed) {
    kvr_json json;
    enter_body(&json, body);
    uint64_t digest = seed;
    for (kvr_text name; kvr_json_member(&json, &name);) {
        bool matters =
            !IS_AMONG(name, "stream", "stream_options", "temperature", "top_p", "top_k", "seed",
                      "n", "stop", "user", "session_id", "request_id", "priority");
        uint64_t field = kvr_hash(name.data, name.size, seed);
        kvr_text value = kvr_json_skip(&json);
        digest += matters ? kvr_hash(value.data, value.size, field) : 0;
    }
    return digest;
}
