/* response.h: a server's bytes on their way to being a response. It touches no socket. */
#ifndef KVR_IO_HTTP_RESPONSE_H
#define KVR_IO_HTTP_RESPONSE_H

#include "io/http/client.h"
#include "io/http/message.h"

/* Zero all but the first three fields. Free it with `kvr_buf_free(&reader.held)`. */
typedef struct {
    bool streamed;
    bool head_only; /* the request was HEAD */
    size_t max_body_bytes;
    bool has_head;
    bool keep_alive; /* after the last response: the connection can take another request */
    size_t head_size;
    size_t body_size;
    kvr_http_body body;
    kvr_buf held; /* part of a head; or, unless streamed, the head and the body so far */
} kvr_response_reader;

/* Takes the next bytes, which it may rewrite; none means that the server closed the connection.
 * Returns true if there is something to report. `response` points into `bytes`, `held` and `head`.
 */
bool kvr_response_read(kvr_response_reader *reader, char *bytes, size_t size, kvr_http_head *head,
                       kvr_http_response *response);

#endif
