/* request_body.h: what routing needs to know of a request's body, read in one pass. The body itself
 * is never changed, and judging it is left to the engine: a field of the wrong type counts as
 * absent. Of two fields with one name the last counts, as it does in the engines. */
#ifndef KVR_DISPATCH_REQUEST_BODY_H
#define KVR_DISPATCH_REQUEST_BODY_H

#include "core/base/arena.h"
#include "dispatch/paths.h"
#include "dispatch/request_prompt.h"
#include "io/http/headers.h"

enum { KVR_MAX_BODY_MEMBERS = 4096 };

/* A top-level member. Its two spans lie in the body. */
typedef struct {
    kvr_text name;  /* decoded */
    kvr_text whole; /* from the name's opening quote to the value's last byte */
    kvr_text value; /* as it was written */
} kvr_body_member;

/* Zeroed, it is empty. Its texts borrow from the body, or from `storage`. */
typedef struct {
    KVR_ARRAY(kvr_body_member) members; /* all of them in order, with repeats and nulls */

    kvr_text model;
    kvr_text lora_path;
    kvr_text cache_salt;
    kvr_text session;     /* the body's own; see kvr_request_session */
    kvr_text response_id; /* of an earlier response that it needs */
    uint32_t max_tokens;
    uint32_t n; /* replies to each prompt; 0 if it is not given */
    bool stream;
    bool background;
    bool has_prompt_logprobs;

    /* A list of prompts is placed by its first. These describe the whole list. */
    uint32_t prompt_count; /* 0 unless the prompt is a list of prompts */
    uint64_t list_tokens;  /* in those that are token ids */
    uint64_t list_bytes;   /* in those that are text */

    bool has_media;
    bool has_extra_key;        /* it splits SGLang's cache in a way that no event shows */
    unsigned features;         /* a set of kvr_prompt_feature */
    kvr_tokens tokens;         /* if the prompt is token ids, or once the engine has given them */
    kvr_prompt_pieces pieces;  /* the prompt as text, for learning */
    KVR_ARRAY(kvr_text) texts; /* the pieces' bare texts, for guessing */
    uint64_t template_hash;    /* of the other fields that could change the tokens */
    kvr_arena storage;         /* for texts that had escapes */
} kvr_request_body;

/* A failure leaves what came before the error. More than KVR_MAX_BODY_MEMBERS is KVR_ELIMIT. */
kvr_status kvr_request_body_read(kvr_request_body *body, kvr_api api, kvr_text text,
                                 kvr_error *error);

/* Finds the model in a multipart/form-data body. */
void kvr_request_body_read_form(kvr_request_body *body, kvr_text text);

/* Leaves it empty. */
void kvr_request_body_free(kvr_request_body *body);

/* A hash of every field that could change the tokens. */
uint64_t kvr_request_body_hash(const kvr_request_body *body, uint64_t seed);

/* ---- request_field.c ---- */

/* The value at a dotted path such as "metadata.user_id", as it was written. Absent if it is missing
 * or null. */
kvr_text kvr_request_body_find(const kvr_request_body *body, kvr_text path);

/* Reads the scalar at a dotted path. A string with escapes replaces the content of `storage`. */
kvr_scalar kvr_request_body_field(const kvr_request_body *body, kvr_text path, kvr_buf *storage);

/* The session that the client names, in the most specific of the headers and fields that agents
 * use; or an absent text. It borrows from either, and is still escaped: it is only compared. */
kvr_text kvr_request_session(const kvr_request_body *body, kvr_http_headers headers);

#endif
