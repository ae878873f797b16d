/* request_prompt.h: a prompt's text as pieces, in the order that a chat template prints it.
 *
 * Two prompts whose pieces begin alike should have tokens that begin alike. So a piece covers all
 * that a template might print, and leaves out only what engines are known to drop. */
#ifndef KVR_DISPATCH_REQUEST_PROMPT_H
#define KVR_DISPATCH_REQUEST_PROMPT_H

#include "io/json/reader.h"

enum { KVR_MAX_TEXT_PIECES = 1 << 16 }; /* in one field; later ones join the last */

/* Their texts are as they were written, so still escaped, and may be empty. */
typedef KVR_ARRAY(kvr_piece) kvr_prompt_pieces;

/* Set the first three fields, and zero the rest. */
typedef struct {
    kvr_json *json;
    kvr_prompt_pieces *pieces; /* appended to */
    bool drops_billing;        /* as vLLM's Messages API does */
    size_t field_start;
    bool out_of_memory;
} kvr_prompt_reader;

/* Each reads the next value, and appends its pieces. */
typedef void kvr_prompt_read_fn(kvr_prompt_reader *reader);

kvr_prompt_read_fn kvr_prompt_read_messages; /* a list of messages or items, or a bare text */
kvr_prompt_read_fn kvr_prompt_read_system;   /* a text, or a list of blocks */
kvr_prompt_read_fn kvr_prompt_read_tools;
kvr_prompt_read_fn kvr_prompt_read_text; /* any value, as one piece */
kvr_prompt_read_fn kvr_prompt_read_media;

/* A string without its quotes, or any other value as it was written. */
static inline kvr_text kvr_json_unquoted(kvr_json *json) {
    return kvr_json_peek(json) == KVR_JSON_STRING ? kvr_json_raw_text(json) : kvr_json_skip(json);
}

/* Whether `name` is one of the words that follow. */
#define KVR_IS_AMONG(name, ...) kvr_is_among(name, (const char *const[]){__VA_ARGS__, NULL})

static inline bool kvr_is_among(kvr_text name, const char *const *names) {
    while (*names && !(name.size > 0 && name.data[0] == **names && strlen(*names) == name.size &&
                       memcmp(name.data, *names, name.size) == 0)) {
        names++;
    }
    return *names;
}

#endif
