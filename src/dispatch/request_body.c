#include "dispatch/request_body.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/list.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/engines/traits.h"

/* Guesses take the end of an image or the like for all of it. That is about its cost in tokens, and
 * files of one format all start alike. */
enum { MEDIA_TEXT_BYTES = 4096 };

/* The parts of a prompt, in the order that templates print them. */
typedef enum {
    SECTION_EXTRA_KEY,
    SECTION_TOOLS,
    SECTION_DOCUMENTS,
    SECTION_SYSTEM,
    SECTION_MEDIA,
    SECTION_MESSAGES,
    SECTION_COUNT
} prompt_section;

typedef struct {
    kvr_json json;
    kvr_request_body *body;
    kvr_api api;
    kvr_prompt_reader prompt;
    kvr_prompt_pieces pieces; /* in the body's order */
    struct {
        size_t start, end;
    } sections[SECTION_COUNT];
    kvr_buf decoded; /* scratch */
    bool out_of_memory;
} body_reader;

static bool is_next(body_reader *reader, kvr_json_type type) {
    return kvr_json_peek(&reader->json) == type;
}

/* Reads a string. If it has escapes, the body keeps the decoded copy. */
static kvr_text read_string(body_reader *reader, kvr_json *json) {
    kvr_text text = kvr_json_text(json, &reader->decoded);
    if (text.size == 0 || text.data != reader->decoded.data) {
        return text;
    }
    char *room = kvr_arena_take(&reader->body->storage, text.size);
    reader->out_of_memory |= !room;
    return room ? kvr_text_copy(text, &room) : (kvr_text){0};
}

static kvr_text read_name(body_reader *reader) {
    if (!is_next(reader, KVR_JSON_STRING)) {
        kvr_json_skip(&reader->json);
        return (kvr_text){0};
    }
    kvr_text text = read_string(reader, &reader->json);
    if (text.size > KVR_MAX_NAME_BYTES) {
        kvr_json_reject(&reader->json, "is longer than %d bytes", KVR_MAX_NAME_BYTES);
        return (kvr_text){0};
    }
    return text.size > 0 ? text : (kvr_text){0};
}

/* ---- Prompts that are a text, token ids, or a list of either ---- */

/* Ids that are not plain 32-bit numbers are left for the engine to refuse. */
static void read_token_ids(body_reader *reader) {
    kvr_json bookmark = reader->json;
    if (!kvr_json_tokens(&reader->json, &reader->body->tokens, KVR_MAX_PROMPT_TOKENS) &&
        reader->json.status == KVR_EINVAL) {
        reader->body->tokens.count = 0;
        reader->json = bookmark;
        kvr_json_skip(&reader->json);
    }
}

static bool is_list_of_prompts(body_reader *reader) {
    if (!is_next(reader, KVR_JSON_ARRAY)) {
        return false;
    }
    kvr_json ahead = reader->json;
    return !(kvr_json_array(&ahead) && kvr_json_element(&ahead) &&
             kvr_json_peek(&ahead) == KVR_JSON_NUMBER);
}

static void read_one_prompt(body_reader *reader) {
    if (is_next(reader, KVR_JSON_ARRAY)) {
        read_token_ids(reader);
    } else if (is_next(reader, KVR_JSON_STRING)) {
        kvr_prompt_read_text(&reader->prompt);
    } else {
        kvr_json_skip(&reader->json);
    }
}

static void count_prompt(kvr_request_body *body, kvr_text prompt) {
    body->prompt_count++;
    if (!kvr_text_starts(prompt, "[")) {
        body->list_bytes += prompt.size > 2 ? prompt.size - 2 : 0;
        return;
    }
    size_t commas = 0;
    for (size_t i = 0; i < prompt.size; i++) {
        commas += prompt.data[i] == ',';
    }
    body->list_tokens += commas + 1;
}

static void read_prompts(kvr_prompt_reader *prompt) {
    body_reader *reader = KVR_OWNER(prompt, body_reader, prompt);
    kvr_request_body *body = reader->body;
    body->tokens.count = body->prompt_count = 0;
    body->list_tokens = body->list_bytes = 0;
    if (!is_list_of_prompts(reader)) {
        read_one_prompt(reader);
        return;
    }
    for (kvr_json_array(&reader->json); kvr_json_element(&reader->json);) {
        const char *start = reader->json.at;
        if (body->prompt_count == 0) {
            read_one_prompt(reader);
        } else {
            kvr_json_skip(&reader->json);
        }
        count_prompt(body, (kvr_text){start, (size_t)(reader->json.at - start)});
    }
}

/* ---- The members ---- */

#define API(name) (1U << KVR_API_##name)
#define TEMPLATED (API(CHAT) | API(RESPONSES) | API(MESSAGES))

static const struct {
    const char *name;
    unsigned apis;
    prompt_section section;
    kvr_prompt_read_fn *read;
} prompt_fields[] = {
    {"messages", API(CHAT) | API(MESSAGES), SECTION_MESSAGES, kvr_prompt_read_messages},
    {"input", API(RESPONSES), SECTION_MESSAGES, kvr_prompt_read_messages},
    {"prompt", API(COMPLETIONS) | API(GENERATE), SECTION_MESSAGES, read_prompts},
    {"text", API(GENERATE), SECTION_MESSAGES, read_prompts},
    {"input_ids", API(GENERATE), SECTION_MESSAGES, read_prompts},
    {"token_ids", API(GENERATE), SECTION_MESSAGES, read_prompts},
    {"system", API(MESSAGES), SECTION_SYSTEM, kvr_prompt_read_system},
    {"instructions", API(RESPONSES), SECTION_SYSTEM, kvr_prompt_read_system},
    {"tools", TEMPLATED, SECTION_TOOLS, kvr_prompt_read_tools},
    {"documents", API(CHAT), SECTION_DOCUMENTS, kvr_prompt_read_text},
    {"extra_key", TEMPLATED | API(COMPLETIONS) | API(GENERATE), SECTION_EXTRA_KEY,
     kvr_prompt_read_text},
    {"prompt_embeds", API(COMPLETIONS), SECTION_MEDIA, kvr_prompt_read_media},
    {"image_data", API(GENERATE), SECTION_MEDIA, kvr_prompt_read_media},
    {"features", API(GENERATE), SECTION_MEDIA, kvr_prompt_read_media},
};

/* Returns false, having read nothing, if the field is no part of the prompt. */
static bool read_prompt_field(body_reader *reader, kvr_text name) {
    for (size_t i = 0; i < KVR_COUNT(prompt_fields); i++) {
        if (prompt_fields[i].apis >> reader->api & 1 && KVR_IS_AMONG(name, prompt_fields[i].name)) {
            if (!kvr_json_null(&reader->json)) {
                prompt_section section = prompt_fields[i].section;
                reader->sections[section].start = reader->prompt.field_start = reader->pieces.count;
                prompt_fields[i].read(&reader->prompt);
                reader->sections[section].end = reader->pieces.count;
            }
            return true;
        }
    }
    return false;
}

/* Fields that choose how to sample, stream or account. Any other might change the tokens. */
static bool is_harmless(kvr_text name) {
    return KVR_IS_AMONG(
        name, "stream", "stream_options", "max_tokens", "max_completion_tokens",
        "max_output_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n", "best_of",
        "stop", "stop_sequences", "stop_token_ids", "min_tokens", "ignore_eos", "frequency_penalty",
        "presence_penalty", "repetition_penalty", "length_penalty", "logit_bias", "logprobs",
        "top_logprobs", "prompt_logprobs", "return_logprob", "return_token_ids", "sampling_params",
        "skip_special_tokens", "include_stop_str_in_output", "include", "include_reasoning", "user",
        "metadata", "session_id", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
        "request_id", "rid", "priority", "service_tier", "store", "background", "cache_control",
        "vllm_xargs", "kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room");
}

static void read_other_field(body_reader *reader, kvr_text name) {
    kvr_request_body *body = reader->body;
    kvr_text value = kvr_json_skip(&reader->json);
    if (is_harmless(name) || kvr_text_is(value, "null")) {
        return;
    }
    /* A sum does not depend on the fields' order. */
    body->template_hash += kvr_text_hash(value, kvr_text_hash(name, 0));
    if (KVR_IS_AMONG(name, "truncate_prompt_tokens", "suffix", "response_format")) {
        body->features |= KVR_PROMPT_EXTRAS;
    } else if (kvr_text_is(name, "reasoning_effort")) {
        body->features |= KVR_PROMPT_REASONING;
    } else if (kvr_text_is(name, "tool_choice") && !kvr_text_is(value, "\"auto\"")) {
        body->features |= KVR_PROMPT_TOOL_CHOICE;
    }
}

static void read_value(body_reader *reader, kvr_text name) {
    kvr_request_body *body = reader->body;
    if (kvr_text_is(name, "model")) {
        body->model = read_name(reader);
    } else if (kvr_text_is(name, "cache_salt")) {
        body->cache_salt = read_name(reader);
    } else if (kvr_text_is(name, "lora_path")) {
        body->lora_path = read_name(reader);
    } else if (reader->api == KVR_API_RESPONSES && kvr_text_is(name, "previous_response_id")) {
        body->response_id = read_name(reader);
    } else if (!read_prompt_field(reader, name)) {
        read_other_field(reader, name);
    }
}

static void read_members(body_reader *reader) {
    kvr_json *json = &reader->json;
    const char *after_last = json->at;
    for (kvr_text name; kvr_json_member(json, &name); after_last = json->at) {
        if (reader->body->members.count == KVR_MAX_BODY_MEMBERS) {
            kvr_json_reject(json, "is past the limit of %d fields", KVR_MAX_BODY_MEMBERS);
            json->status = KVR_ELIMIT;
            return;
        }
        const char *value = json->at;
        const char *quote = memchr(after_last, '"', (size_t)(value - after_last));
        if (memchr(quote, '\\', (size_t)(value - quote))) { /* `name` may not last, or be decoded */
            kvr_json key;
            kvr_json_start(&key, (kvr_text){quote, (size_t)(value - quote)});
            name = read_string(reader, &key);
        }
        read_value(reader, name);
        kvr_body_member member = {
            name, {quote, (size_t)(json->at - quote)}, {value, (size_t)(json->at - value)}};
        if (json->status == KVR_OK) {
            reader->out_of_memory |= !KVR_PUSH(reader->body->members, member);
        }
    }
}

/* ---- What follows from the members ---- */

/* A scalar without its quotes: engines take "2" for 2, and "true" for true. */
static kvr_text scalar_at(const kvr_request_body *body, const char *path) {
    kvr_text value = kvr_request_body_find(body, kvr_text_of(path));
    return kvr_text_starts(value, "\"") ? (kvr_text){value.data + 1, value.size - 2} : value;
}

static bool flag_at(const kvr_request_body *body, const char *path) {
    static const char *const truths[] = {"true", "1", "1.0", "t", "yes", "y", "on"};
    kvr_text value = scalar_at(body, path);
    bool is_true = false;
    for (size_t i = 0; i < KVR_COUNT(truths) && value.size > 0 && !is_true; i++) {
        is_true = kvr_text_is_nocase(value, truths[i]);
    }
    return is_true;
}

/* The first of `paths` that has a value. The list ends with NULL. */
static kvr_text first_scalar(const kvr_request_body *body, const char *const *paths) {
    kvr_text value = {0};
    while (*paths && value.size == 0) {
        value = scalar_at(body, *paths++);
    }
    return value.size > 0 ? value : (kvr_text){0};
}

#define FIRST_SCALAR(body, ...) first_scalar(body, (const char *const[]){__VA_ARGS__, NULL})

static uint32_t to_count(kvr_text value) {
    const char *point = value.size > 0 ? memchr(value.data, '.', value.size) : NULL;
    value.size = point ? (size_t)(point - value.data) : value.size;
    uint64_t count;
    return kvr_text_to_u64(value, &count) ? (uint32_t)KVR_MIN(count, UINT32_MAX) : 0;
}

static void find_settings(kvr_request_body *body) {
    body->stream = flag_at(body, "stream");
    body->background = flag_at(body, "background");
    body->has_prompt_logprobs =
        FIRST_SCALAR(body, "prompt_logprobs", "sampling_params.prompt_logprobs").size > 0;
    body->n = to_count(FIRST_SCALAR(body, "n", "sampling_params.n"));
    body->max_tokens =
        to_count(FIRST_SCALAR(body, "max_completion_tokens", "max_tokens", "max_output_tokens",
                              "sampling_params.max_tokens", "sampling_params.max_new_tokens"));
    body->session = kvr_text_truncate(
        FIRST_SCALAR(body, "session_id", "prompt_cache_key", "metadata.user_id", "user"),
        KVR_MAX_NAME_BYTES);
}

static void add_piece(kvr_request_body *body, const kvr_piece *piece) {
    body->pieces.items[body->pieces.count++] = *piece;
    body->has_media |= piece->kind == KVR_PIECE_MEDIA;
    body->features |= piece->kind == KVR_PIECE_REASONING ? KVR_PROMPT_REASONING : 0;
    kvr_text text = piece->text;
    if (piece->kind == KVR_PIECE_MEDIA && text.size > MEDIA_TEXT_BYTES) {
        text = (kvr_text){text.data + text.size - MEDIA_TEXT_BYTES, MEDIA_TEXT_BYTES};
    }
    if (text.size > 0 && piece->kind != KVR_PIECE_REASONING) {
        body->texts.items[body->texts.count++] = text;
    }
}

static bool has_section(const body_reader *reader, prompt_section section) {
    return reader->sections[section].end > reader->sections[section].start;
}

static bool join_sections(const body_reader *reader) {
    kvr_request_body *body = reader->body;
    if (!KVR_RESERVE(body->pieces, reader->pieces.count) ||
        !KVR_RESERVE(body->texts, reader->pieces.count)) {
        return false;
    }
    for (prompt_section section = 0; section < SECTION_COUNT; section++) {
        for (size_t i = reader->sections[section].start; i < reader->sections[section].end; i++) {
            add_piece(body, &reader->pieces.items[i]);
        }
    }
    body->has_extra_key = has_section(reader, SECTION_EXTRA_KEY);
    body->features |= has_section(reader, SECTION_DOCUMENTS) ? KVR_PROMPT_EXTRAS : 0;
    body->features |= reader->api == KVR_API_CHAT ? KVR_PROMPT_CHAT : 0;
    return true;
}

kvr_status kvr_request_body_read(kvr_request_body *body, kvr_api api, kvr_text text,
                                 kvr_error *error) {
    body_reader reader = {.body = body, .api = api};
    reader.prompt = (kvr_prompt_reader){
        .json = &reader.json, .pieces = &reader.pieces, .drops_billing = api == KVR_API_MESSAGES};
    body->template_hash = kvr_mix(api + 1);
    /* Python's reader takes a byte order mark, NaN and Infinity, so engines do. */
    kvr_json_start(&reader.json, kvr_text_without_bom(text));
    reader.json.python_numbers = true;
    kvr_json_object(&reader.json);
    read_members(&reader);
    find_settings(body);
    bool has_memory =
        join_sections(&reader) && !reader.out_of_memory && !reader.prompt.out_of_memory;
    free(reader.pieces.items);
    kvr_buf_free(&reader.decoded);
    return has_memory ? kvr_json_finish(&reader.json, error)
                      : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

/* What follows `mark` in `text`, or an absent text. */
static kvr_text after(kvr_text text, const char *mark) {
    const char *found = text.size > 0 ? memmem(text.data, text.size, mark, strlen(mark)) : NULL;
    const char *rest = found ? found + strlen(mark) : NULL;
    return (kvr_text){rest, rest ? (size_t)(text.data + text.size - rest) : 0};
}

void kvr_request_body_read_form(kvr_request_body *body, kvr_text text) {
    kvr_text value = after(after(text, "; name=\"model\""), "\r\n\r\n");
    kvr_text rest = after(value, "\r\n");
    size_t size = rest.data ? value.size - rest.size - 2 : 0;
    if (size > 0 && size <= KVR_MAX_NAME_BYTES) {
        body->model = (kvr_text){value.data, size};
    }
}

void kvr_request_body_free(kvr_request_body *body) {
    free(body->members.items);
    free(body->tokens.items);
    free(body->pieces.items);
    free(body->texts.items);
    kvr_arena_reset(&body->storage, 0);
    *body = (kvr_request_body){0};
}

uint64_t kvr_request_body_hash(const kvr_request_body *body, uint64_t seed) {
    uint64_t hash = seed;
    for (size_t i = 0; i < body->members.count; i++) {
        const kvr_body_member *member = &body->members.items[i];
        /* A sum, since clients write the same fields in any order. */
        hash += is_harmless(member->name) ? 0 : kvr_text_hash(member->whole, seed);
    }
    return hash;
}
