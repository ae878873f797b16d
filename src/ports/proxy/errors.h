/* errors.h: the proxy's own error replies, in OpenAI's shape. */
#ifndef KVR_PROXY_ERRORS_H
#define KVR_PROXY_ERRORS_H

#include "core/base/buf.h"

typedef enum {
    KVR_FAULT_UNKNOWN_PATH,
    KVR_FAULT_WRONG_METHOD,
    KVR_FAULT_BAD_BODY,
    KVR_FAULT_UNKNOWN_MODEL,
    KVR_FAULT_NO_WORKER,
    KVR_FAULT_POLICY_REFUSED,
    KVR_FAULT_ENGINE_FAILED,
    KVR_FAULT_OVERLOADED,
    KVR_FAULT_COUNT
} kvr_fault;

/* The error's `code`, and its label in the metrics. */
const char *kvr_fault_name(kvr_fault fault);
int kvr_fault_status(kvr_fault fault);

/* `code` may be NULL. The body suits Anthropic's clients too. */
void kvr_fault_write(kvr_buf *out, int status, const char *code, const char *message);

#endif
