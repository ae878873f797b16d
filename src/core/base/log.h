/* log.h: one-line messages for the operator. The sink escapes them, so they may hold users' text.
 * Salts, tokens and prompts never go in. */
#ifndef KVR_CORE_BASE_LOG_H
#define KVR_CORE_BASE_LOG_H

#include "core/base/buf.h"

/* Lets one kind of message through every ten seconds. Zeroed, it is ready. */
typedef struct {
    double next_s;
    uint64_t suppressed;
    bool used;
} kvr_limiter;

void kvr_log(kvr_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The next message to pass says how many were held back. */
void kvr_log_limited(kvr_limiter *limiter, double now_s, kvr_log_level level, const char *format,
                     ...) __attribute__((format(printf, 4, 5)));

/* "info", "warning" or "error". */
const char *kvr_log_level_name(kvr_log_level level);

/* Appends `text` with its control characters as \xNN, so that it cannot forge a line or drive a
 * terminal. */
void kvr_log_escape(kvr_buf *out, kvr_text text);

#endif
