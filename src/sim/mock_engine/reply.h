/* reply.h: writing a reply in the shapes of vLLM's four inference APIs, whole or as a stream. */
#ifndef KVR_SIM_MOCK_ENGINE_REPLY_H
#define KVR_SIM_MOCK_ENGINE_REPLY_H

#include "sim/mock_engine/request.h"

typedef struct {
    const kvr_mock_request *input;
    char id[32];
    uint64_t created; /* Unix time */
    uint32_t prompt_tokens;
    uint32_t cached_tokens;
    uint32_t output_tokens; /* so far */
    uint32_t sequence;      /* of the next event in a /v1/responses stream */
} kvr_mock_reply;

/* A stream is `open`, then `token` after each rise of `output_tokens`, then `close`. */
typedef struct {
    const char *id_prefix;
    void (*whole)(kvr_buf *out, kvr_mock_reply *reply);
    void (*open)(kvr_buf *out, kvr_mock_reply *reply);
    void (*token)(kvr_buf *out, kvr_mock_reply *reply);
    void (*close)(kvr_buf *out, kvr_mock_reply *reply);
} kvr_mock_format;

/* `kind` is one of the four APIs. */
const kvr_mock_format *kvr_mock_format_of(kvr_mock_api kind);

#endif
