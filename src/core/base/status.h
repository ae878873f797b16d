/* status.h: failing with a message. */
#ifndef KVR_CORE_BASE_STATUS_H
#define KVR_CORE_BASE_STATUS_H

#include "kvroute.h"

/* Accepts a NULL `error`. The arguments may point into it. */
void kvr_error_set(kvr_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sets `error` and yields `status`: `return kvr_fail(error, KVR_EINVAL, "no port in %s", url);`.
 * It is a macro so that static analysis sees which status comes back. */
#define kvr_fail(error, status, ...) (kvr_error_set((error), __VA_ARGS__), kvr_pass(status))

static inline kvr_status kvr_pass(kvr_status status) {
    return status;
}

#endif
