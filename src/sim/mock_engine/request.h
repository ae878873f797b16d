/* request.h: reading an inference request, and rendering its prompt with a small chat template. */
#ifndef KVR_DEMO_STANDIN_ASK_H
#define KVR_DEMO_STANDIN_ASK_H

#include "io/json/reader.h"

typedef enum {
    KVR_ASK_COMPLETION,
    KVR_ASK_CHAT,
    KVR_ASK_RESPONSE,
    KVR_ASK_MESSAGE,
    /* A prompt or a chat. As vLLM's /tokenize does, it overlooks `reasoning_effort`, `documents`
     * and `reasoning_content`, and so can give other tokens than the request will have. */
    KVR_ASK_TOKENIZE,
    KVR_ASK_ANY /* whichever of the first four its fields suggest */
} kvr_ask_kind;

/* Zeroed, it is empty. It borrows nothing. */
typedef struct {
    kvr_ask_kind kind;
    kvr_buf model;
    kvr_buf cache_salt;
    kvr_buf previous_response_id;
    kvr_tokens tokens; /* of a list of prompts, the last one's */
    uint32_t max_tokens;
    bool stream;
    bool include_usage;
} kvr_ask;

/* Free `ask` whatever this returns. */
kvr_status kvr_ask_read(kvr_ask *ask, kvr_ask_kind kind, kvr_text body, kvr_error *error);
void kvr_ask_free(kvr_ask *ask);

/* Its tokens, adapter and salt, borrowed. Any model but `base_model` is an adapter. */
kvr_prompt kvr_ask_prompt(const kvr_ask *ask, const char *base_model);

#endif
