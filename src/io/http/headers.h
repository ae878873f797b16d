/* headers.h: finding and writing HTTP headers. */
#ifndef KVR_IO_HTTP_HEADERS_H
#define KVR_IO_HTTP_HEADERS_H

#include "core/base/buf.h"
#include "io/http/status.h"

enum { KVR_HTTP_MAX_HEAD_BYTES = 64 << 10, KVR_HTTP_MAX_HEADERS = 128 };

typedef struct {
    const kvr_pair *items;
    uint32_t count;
} kvr_http_headers;

/* The first value of that name, in any case, or an absent text. */
kvr_text kvr_http_header(kvr_http_headers headers, const char *name);

/* Appends one line. Control characters in `value` become '?', so it cannot forge another. */
void kvr_http_put_header(kvr_buf *lines, const char *name, kvr_text value);
void kvr_http_put_number(kvr_buf *lines, const char *name, uint64_t value);

/* Appends the headers that a proxy passes on: all but those that frame the message or speak of one
 * connection, and those whose names are in `except`, a list that ends with NULL. */
void kvr_http_forward_headers(kvr_buf *lines, kvr_http_headers headers, const char *const *except);

#endif
