/* request_parser.h: a client's bytes on their way to being whole requests. It touches no socket.
 *
 *     | earlier requests | head | body, its chunks joined | spent framing | unread |
 *                        start                                           parsed                */
#ifndef KVR_IO_HTTP_REQUEST_PARSER_H
#define KVR_IO_HTTP_REQUEST_PARSER_H

#include "core/base/array.h"
#include "io/http/message.h"
#include "io/http/server.h"

typedef enum {
    KVR_PARSED_REQUEST,
    KVR_PARSED_HEAD, /* its body is still to come; `request` has the rest. Read on at will */
    KVR_PARSED_MORE,
    KVR_PARSED_CONTINUE,  /* as MORE, but the client first wants "100 Continue" */
    KVR_PARSED_MALFORMED, /* see `error` */
    KVR_PARSED_OUT_OF_MEMORY,
    KVR_PARSED_HEAD_TOO_LARGE,
    KVR_PARSED_BODY_TOO_LARGE
} kvr_request_parser_result;

/* Zeroed, it is empty. */
typedef struct {
    struct kvr_http_shard *lender; /* the server's own */
    kvr_buf bytes;
    size_t start;
    size_t parsed;
    size_t body_size;
    bool has_head;
    bool head_moved;
    bool owes_continue;
    kvr_http_body body;
    kvr_http_request request;
    /* Of the head, it keeps only these, as thousands of requests may be waiting. */
    KVR_ARRAY(kvr_pair) headers;
    size_t head_size;
    bool is_http10;
    bool keep_alive;
    const char *error;
} kvr_request_parser;

/* Returns room for at least `least` more bytes, and in `size` how much it is, or NULL. Add what
 * you put there to `bytes.size`. It ends the life of `request`. */
char *kvr_request_parser_room(kvr_request_parser *parser, size_t least, size_t *size);

/* Reads on. After KVR_PARSED_REQUEST, `request` is set, and the next call starts on the
 * next request. */
kvr_request_parser_result kvr_request_parser_next(kvr_request_parser *parser,
                                                  size_t max_body_bytes);

static inline bool kvr_request_parser_is_empty(const kvr_request_parser *parser) {
    return parser->start == parser->bytes.size;
}

/* Empties it, and keeps its memory. */
void kvr_request_parser_clear(kvr_request_parser *parser);

/* Leaves it empty and ready for use. */
void kvr_request_parser_free(kvr_request_parser *parser);

#endif
