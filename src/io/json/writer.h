/* writer.h: appending compact JSON to a kvr_buf.
 *
 *     kvr_json_open(out, '{');
 *     kvr_json_put_u64(kvr_json_key(out, "instance_id"), id);
 *     kvr_json_open(kvr_json_key(out, "tiers"), '[');
 *     kvr_json_put_string(out, "gpu");
 *     kvr_json_close(out, ']');
 *     kvr_json_close(out, '}');
 *
 * There is no state but the buffer. A key or a value gets a comma before it unless the buffer is
 * empty or ends in one of `{ [ : ,`, a space or a newline, so a document can follow HTTP headers,
 * "data: " or an earlier line. Check `out->failed` once, at the end. */
#ifndef KVR_IO_JSON_WRITER_H
#define KVR_IO_JSON_WRITER_H

#include "core/base/buf.h"

/* `bracket` is '{' or '['. */
void kvr_json_open(kvr_buf *out, char bracket);

/* `bracket` is '}' or ']'. */
static inline void kvr_json_close(kvr_buf *out, char bracket) {
    kvr_buf_add(out, &bracket, 1);
}

/* The general half of kvr_json_key. */
kvr_buf *kvr_json_plain_key(kvr_buf *out, const char *name, size_t size);

/* Each writes a member's name and returns `out`, for the call that writes its value.
 * kvr_json_key is for the program's own names: it escapes nothing. */
static inline kvr_buf *kvr_json_key(kvr_buf *out, const char *name) {
    return kvr_json_plain_key(out, name, strlen(name));
}
kvr_buf *kvr_json_text_key(kvr_buf *out, kvr_text name);
kvr_buf *kvr_json_u64_key(kvr_buf *out, uint64_t name);

void kvr_json_put_null(kvr_buf *out);
void kvr_json_put_bool(kvr_buf *out, bool value);
void kvr_json_put_u64(kvr_buf *out, uint64_t value);
void kvr_json_put_i64(kvr_buf *out, int64_t value);

/* It reads back as the same double. NaN and the infinities become null. */
void kvr_json_put_double(kvr_buf *out, double value);

/* Rounded to at most `decimals` places, from 0 to 9. Many times faster than the above. */
void kvr_json_put_rounded(kvr_buf *out, double value, unsigned decimals);

/* Any bytes: those that are not UTF-8 become U+FFFD. An absent text, or NULL, becomes null. */
void kvr_json_put_text(kvr_buf *out, kvr_text text);
void kvr_json_put_string(kvr_buf *out, const char *string);

/* A whole array of integers. */
void kvr_json_put_tokens(kvr_buf *out, const uint32_t *tokens, size_t count);

/* What is already JSON, such as the result of kvr_json_skip. */
void kvr_json_put_raw(kvr_buf *out, kvr_text json);

#endif
