/* message.h: reading HTTP/1 messages from bytes.
 *
 * A library splits the head. Some builds of it are lenient and take any byte for a line's end, so
 * framing is checked here: two readers that disagree on where a message ends can be made to smuggle
 * one request inside another. */
#ifndef KVR_IO_HTTP_MESSAGE_H
#define KVR_IO_HTTP_MESSAGE_H

#include "io/http/headers.h"

typedef enum { KVR_READ_DONE, KVR_READ_MORE, KVR_READ_BAD, KVR_READ_TOO_LARGE } kvr_read_result;

typedef enum { KVR_FRAMED_BY_LENGTH, KVR_FRAMED_BY_CHUNKS, KVR_FRAMED_BY_CLOSE } kvr_framing;

/* Where a body's reader stands. */
typedef struct {
    kvr_framing framing;
    int step;          /* within a chunk's framing */
    uint64_t left;     /* of the body, or of this chunk */
    uint32_t overhead; /* bytes of framing since the last data */
} kvr_http_body;

/* Its texts point into the bytes that it was read from. */
typedef struct {
    size_t size;
    const char *error; /* static words, after KVR_READ_BAD */
    const char *method;
    kvr_text target;
    int status;
    bool is_http10;
    bool keep_alive;
    kvr_http_body body;
    uint32_t header_count;
    kvr_pair headers[KVR_HTTP_MAX_HEADERS];
} kvr_http_head;

/* Reads the head that `bytes` begin with. `seen` of them were there at the last KVR_READ_MORE,
 * which keeps a head that arrives byte by byte from being parsed as often. */
kvr_read_result kvr_http_read_head(kvr_http_head *head, bool is_request, kvr_text bytes,
                                   size_t seen);

/* The library's half of that: it sets all but `body`, and checks no framing. */
kvr_read_result kvr_http_parse_head(kvr_http_head *head, bool is_request, kvr_text bytes);

static inline kvr_http_headers kvr_http_head_headers(const kvr_http_head *head) {
    return (kvr_http_headers){head->headers, head->header_count};
}

typedef struct {
    size_t used; /* of the input; less than all only if the body ended or is bad */
    size_t size; /* of the body's bytes among them */
} kvr_body_progress;

/* Takes the next bytes, and moves the body's own to `out`, which is `bytes.data` or before it. */
kvr_read_result kvr_http_read_body(kvr_http_body *body, kvr_text bytes, char *out,
                                   kvr_body_progress *progress);

#endif
