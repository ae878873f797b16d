/* errors.h: kvroute's own error replies, in OpenAI's shape. */
#ifndef KVR_DISPATCH_ERRORS_H
#define KVR_DISPATCH_ERRORS_H

#include "io/http/server.h"

typedef enum {
    KVR_REJECT_UNKNOWN_PATH,
    KVR_REJECT_WRONG_METHOD,
    KVR_REJECT_BAD_BODY,
    KVR_REJECT_BAD_KEY,
    KVR_REJECT_UNKNOWN_MODEL,
    KVR_REJECT_NO_WORKER,
    KVR_REJECT_POLICY_REFUSED,
    KVR_REJECT_ENGINE_FAILED,
    KVR_REJECT_ENGINE_TIMEOUT,
    KVR_REJECT_OVERLOADED,
    KVR_REJECT_COUNT
} kvr_rejection;

/* The error's `code`, and its label in the metrics. */
const char *kvr_rejection_name(kvr_rejection rejection);
int kvr_rejection_status(kvr_rejection rejection);

/* `code` may be NULL. The body suits Anthropic's clients too. */
void kvr_error_body_write(kvr_buf *out, int status, const char *code, const char *message);

/* For when there is no memory to write one. */
extern const kvr_http_reply kvr_out_of_memory_reply;

#endif
