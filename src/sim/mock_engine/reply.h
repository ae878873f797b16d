/* reply.h: writing a reply in the shapes of vLLM's four inference APIs, whole or as a stream. */
#ifndef KVR_DEMO_STANDIN_ANSWER_H
#define KVR_DEMO_STANDIN_ANSWER_H

#include "sim/mock_engine/request.h"

typedef struct {
    const kvr_ask *ask;
    char id[32];
    uint64_t created; /* Unix time */
    uint32_t prompt_tokens;
    uint32_t cached_tokens;
    uint32_t output_tokens; /* so far */
    uint32_t sequence;      /* of the next event in a /v1/responses stream */
} kvr_answer;

/* A stream is `open`, then `token` after each rise of `output_tokens`, then `close`. */
typedef struct {
    const char *id_prefix;
    void (*whole)(kvr_buf *out, kvr_answer *answer);
    void (*open)(kvr_buf *out, kvr_answer *answer);
    void (*token)(kvr_buf *out, kvr_answer *answer);
    void (*close)(kvr_buf *out, kvr_answer *answer);
} kvr_answer_shape;

/* `kind` is one of the four APIs. */
const kvr_answer_shape *kvr_answer_shape_of(kvr_ask_kind kind);

#endif
