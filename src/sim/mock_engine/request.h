/* request.h: reading an inference request, and rendering its prompt with a small chat template. */
#ifndef KVR_SIM_MOCK_ENGINE_REQUEST_H
#define KVR_SIM_MOCK_ENGINE_REQUEST_H

#include "io/json/reader.h"
#include "io/net/address.h"

typedef enum {
    KVR_MOCK_COMPLETION,
    KVR_MOCK_CHAT,
    KVR_MOCK_RESPONSE,
    KVR_MOCK_MESSAGE,
    /* A prompt or a chat. As vLLM's /tokenize does, it overlooks `reasoning_effort`, `documents`
     * and `reasoning_content`, and so can give other tokens than the request will have. */
    KVR_MOCK_TOKENIZE,
    KVR_MOCK_ANY /* whichever of the first four its fields suggest */
} kvr_mock_api;

/* A request's kv_transfer_params. */
typedef struct {
    bool remote_decode;  /* compute the prompt, and hold its blocks for a decoder */
    bool remote_prefill; /* pull the blocks that the rest names */
    bool has_cached_tokens;
    uint32_t cached_tokens; /* the prefill worker's hit */
    uint64_t lease;         /* 0 if not given */
    kvr_address peer;
} kvr_mock_transfer;

/* Zeroed, it is empty. It borrows nothing. */
typedef struct {
    kvr_mock_api kind;
    kvr_buf model;
    kvr_buf cache_salt;
    kvr_buf previous_response_id;
    kvr_tokens tokens; /* of a list of prompts, the last one's */
    kvr_buf session_id;
    kvr_mock_transfer transfer;
    uint32_t prompt_count; /* in a list of prompts */
    uint32_t choice_count; /* `n` */
    uint32_t min_tokens;
    uint32_t max_tokens;
    bool stream;
    bool include_usage;
} kvr_mock_request;

/* Free `input` whatever this returns. */
kvr_status kvr_mock_request_read(kvr_mock_request *input, kvr_mock_api kind, kvr_text body,
                                 kvr_error *error);
void kvr_mock_request_free(kvr_mock_request *input);

/* Its tokens, adapter and salt, borrowed. Any model but `base_model` is an adapter. */
kvr_prompt kvr_mock_request_prompt(const kvr_mock_request *input, const char *base_model);

#endif
