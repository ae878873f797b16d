/* order.h: what routing needs to know of a request's body. The body itself is never changed, and
 * judging it is left to the engine: a field of the wrong type counts as absent. */
#ifndef KVR_PROXY_ORDER_H
#define KVR_PROXY_ORDER_H

#include "dispatch/paths.h"
#include "io/json/reader.h"

enum {
    KVR_MAX_TEXT_PIECES = 1 << 16, /* later ones join the last */
    KVR_MEDIA_PIECE_BYTES = 4096   /* of an image or the like; about its cost in tokens */
};

/* Zeroed, it is empty. Its texts borrow from the body, or from `storage`. */
typedef struct {
    kvr_text model;
    kvr_text lora_path;
    kvr_text cache_salt;
    kvr_text session;
    kvr_text response_id; /* of an earlier response that it needs */
    uint32_t max_tokens;
    bool has_media;
    bool has_extra_key; /* it splits SGLang's cache in a way that no event shows */
    bool has_many_prompts;
    bool misleads_vllm; /* that engine's /tokenize would give other tokens than it computes */
    bool misleads_sglang;
    kvr_tokens tokens;         /* if the prompt is token ids, or once the engine has given them */
    KVR_ARRAY(kvr_text) texts; /* the prompt in the order that templates print it, still escaped */
    struct {
        kvr_buf model, lora_path, cache_salt, response_id;
    } storage; /* for those that had escapes */
} kvr_order;

/* A failure leaves what came before the mistake. */
kvr_status kvr_order_read(kvr_order *order, kvr_api api, kvr_text body, kvr_error *error);

/* Finds the model in a multipart/form-data body. */
void kvr_order_read_form(kvr_order *order, kvr_text body);

/* Leaves it empty. */
void kvr_order_free(kvr_order *order);

/* A hash of the fields that could change the tokens of a body that kvr_order_read took. */
uint64_t kvr_order_digest(kvr_text body, uint64_t seed);

#endif
