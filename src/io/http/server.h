/* server.h: an HTTP/1.1 server on a libevent loop.
 *
 * The handler gets each request whole, with a call that it must finish exactly once, at once or
 * later: by kvr_http_respond, kvr_http_end or kvr_http_abort. If the client leaves first, the
 * watcher's `on_gone` finishes it instead. No function here runs a callback before it returns,
 * except kvr_http_server_free. The server writes the framing headers, and drops the body of a
 * reply to HEAD. */
#ifndef KVR_HTTP_SERVER_H
#define KVR_HTTP_SERVER_H

#include "io/http/headers.h"
#include "io/net/address.h"

struct event_base;
typedef struct kvr_http_server kvr_http_server;
typedef struct kvr_http_call kvr_http_call;

/* It lasts until the handler has returned and the reply has begun, whichever is later. */
typedef struct {
    const char *method; /* static, such as "GET" */
    kvr_text path;      /* as sent, with no escape decoded */
    kvr_text query;     /* absent, or after the '?' that follows `path` */
    kvr_http_headers headers;
    kvr_text body;
} kvr_http_request;

/* Everything in it is sent or copied before the function that takes it returns. */
typedef struct {
    int status;
    const char *content_type; /* may be NULL */
    kvr_text headers;         /* further lines, as from kvr_http_put_header */
    kvr_text body;            /* for kvr_http_begin, its first piece */
    uint64_t length;          /* for kvr_http_begin: of the whole body, or 0 if unknown */
} kvr_http_reply;

typedef void (*kvr_http_handler)(void *context, kvr_http_call *call,
                                 const kvr_http_request *request);

/* Zero is the default of every field after `context`. */
typedef struct {
    kvr_address address;
    kvr_http_handler handler;
    void *context;
    /* Writes the JSON of one of the server's own refusals, whose `message` needs no escaping.
     * The default is {"error": message}. */
    void (*write_error)(kvr_buf *out, int status, const char *message);
    size_t max_body_bytes;     /* 128 MiB */
    size_t max_buffered_bytes; /* of all requests together; 1 GiB, or four bodies if more */
    uint32_t max_connections;  /* 16384 */
    double idle_s;             /* between requests; 120 */
    /* For a request to arrive, plus a second for each 16 KB of it; and for a client with output
     * waiting to read any of it. 30 */
    double slow_s;
} kvr_http_server_options;

/* Why the server itself refused a request or dropped a connection. */
typedef enum {
    KVR_HTTP_MALFORMED,
    KVR_HTTP_HEAD_TOO_LARGE,
    KVR_HTTP_BODY_TOO_LARGE,
    KVR_HTTP_OUT_OF_MEMORY,
    KVR_HTTP_TOO_MANY_CONNECTIONS,
    KVR_HTTP_OUT_OF_DESCRIPTORS,
    KVR_HTTP_SLOW_REQUEST,
    KVR_HTTP_SLOW_READER,
    KVR_HTTP_REFUSAL_COUNT
} kvr_http_refusal;

typedef struct {
    uint32_t connections; /* open now */
    uint64_t requests;
    uint64_t refusals[KVR_HTTP_REFUSAL_COUNT];
} kvr_http_server_stats;

/* A metric label, such as "body_too_large". */
const char *kvr_http_refusal_name(kvr_http_refusal refusal);

/* Listens at once. A host name is resolved here, which may block. NULL on failure. */
kvr_http_server *kvr_http_server_new(struct event_base *base,
                                     const kvr_http_server_options *options, kvr_error *error);

/* Drops every connection, and runs `on_gone` for unfinished calls. Not for use in a handler or a
 * watcher. Accepts NULL. */
void kvr_http_server_free(kvr_http_server *server);

/* With the port that was bound, if 0 was asked for. */
const kvr_address *kvr_http_server_address(const kvr_http_server *server);
const kvr_http_server_stats *kvr_http_server_get_stats(const kvr_http_server *server);

/* Stops listening, and closes each connection once its request is answered. `on_drained` runs from
 * the loop when none is left, and may free the server. The deadline is the caller's. */
void kvr_http_server_drain(kvr_http_server *server, void (*on_drained)(void *context),
                           void *context);

/* ---- Replying ----------------------------------------------------------------------------- */

typedef struct {
    void (*on_gone)(void *context);     /* the client left, and the call is no more */
    void (*on_writable)(void *context); /* a backlog has been sent; may be NULL */
    void *context;
} kvr_http_watcher;

/* Required before a handler returns with its call unfinished. */
void kvr_http_watch(kvr_http_call *call, kvr_http_watcher watcher);

/* Sends a whole reply, and finishes the call. */
void kvr_http_respond(kvr_http_call *call, const kvr_http_reply *reply);

/* These two start and continue a streamed reply. Each writes at once, and returns false if the
 * client is behind: nothing is lost, but send no more until `on_writable`. */
bool kvr_http_begin(kvr_http_call *call, const kvr_http_reply *reply);
bool kvr_http_send(kvr_http_call *call, kvr_text piece);

/* Ends a streamed reply, with a last piece that may be empty, and finishes the call. */
void kvr_http_end(kvr_http_call *call, kvr_text piece);

/* Finishes the call by closing the connection, so that the client sees an incomplete reply. */
void kvr_http_abort(kvr_http_call *call);

#endif
