/* server.h: an HTTP/1.1 server on a libevent loop.
 *
 * The handler gets each request whole, with a call that it must finish exactly once, at once or
 * later: by kvr_http_respond, kvr_http_end or kvr_http_abort. If the client leaves first, the
 * watcher's `on_gone` finishes it instead. No function here runs a callback before it returns,
 * except kvr_http_server_close. The server writes the framing headers and any missing Date, and
 * drops the body of a reply to HEAD. */
#ifndef KVR_IO_HTTP_SERVER_H
#define KVR_IO_HTTP_SERVER_H

#include "io/http/headers.h"
#include "io/loop/mailbox.h"
#include "io/net/address.h"
#include "io/net/descriptors.h"
#include "io/net/tls.h"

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

/* A thread that carries a share of the connections. Their callbacks run there, with `context`. */
typedef struct {
    kvr_mailbox *mailbox; /* NULL is the server's own loop */
    void *context;
} kvr_http_thread;

/* Zero is the default of every field after `context`. */
typedef struct {
    kvr_address address;
    kvr_http_handler handler;
    void *context;
    /* Gets a request whose body has not come with its head, so that it can be refused before the
     * body is buffered. It must call kvr_http_accept_body or kvr_http_respond, at once or later.
     * Other requests go straight to `handler`, which must therefore check again. */
    kvr_http_handler on_head;
    /* Writes the JSON of one of the server's own refusals, whose `message` needs no escaping.
     * The default is {"error": message}. */
    void (*write_error)(kvr_buf *out, int status, const char *message);
    size_t max_body_bytes; /* 128 MiB */
    size_t
        max_buffered_bytes; /* of all requests and unsent replies; 1 GiB, or four bodies if more */
    uint32_t max_connections; /* 16384 */
    double idle_s;            /* between requests; 120 */
    /* For a request to arrive, plus a second for each 16 KB of it; and for a client with output
     * waiting to read any of it. 30 */
    double slow_s;
    kvr_descriptor_use descriptors; /* the range that its connections take; traffic */
    kvr_certificate *certificate;   /* borrowed; NULL serves plain HTTP */
    const kvr_http_thread *threads; /* the mailboxes outlive the server; none means its own loop */
    uint32_t thread_count;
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
    KVR_HTTP_TLS_HANDSHAKE,
    KVR_HTTP_REFUSAL_COUNT
} kvr_http_refusal;

typedef struct {
    _Atomic uint32_t connections; /* open now */
    _Atomic uint64_t requests;
    _Atomic uint64_t refusals[KVR_HTTP_REFUSAL_COUNT];
} kvr_http_server_stats;

/* A metric label, such as "body_too_large". */
const char *kvr_http_refusal_name(kvr_http_refusal refusal);

kvr_http_server_options kvr_http_server_with_defaults(kvr_http_server_options options);

/* Listens at once. A host name is resolved here, which may block. NULL on failure. */
kvr_http_server *kvr_http_server_new(struct event_base *base,
                                     const kvr_http_server_options *options, kvr_error *error);

/* Stops listening, drops every connection, and runs `on_gone` for unfinished calls. Not for use in
 * a handler or a watcher. */
void kvr_http_server_close(kvr_http_server *server);

/* Closes it first. Accepts NULL. */
void kvr_http_server_free(kvr_http_server *server);

/* With the port that was bound, if 0 was asked for. */
const kvr_address *kvr_http_server_address(const kvr_http_server *server);
const kvr_http_server_stats *kvr_http_server_get_stats(const kvr_http_server *server);

/* Counts a handler's own buffers against `max_buffered_bytes`; a negative number takes them off.
 * They count even if it returns false, which says that the limit is passed. For any thread. */
bool kvr_http_server_charge(kvr_http_server *server, ptrdiff_t bytes);

/* Stops listening, and closes each connection once its request is answered. `on_drained` runs from
 * the loop when none is left, and may free the server. The deadline is the caller's. */
void kvr_http_server_drain(kvr_http_server *server, void (*on_drained)(void *context),
                           void *context);

/* For the handler: makes its request last until kvr_http_release_request, whatever becomes of the
 * call. Release it on the same thread, before the server is freed. */
void kvr_http_retain_request(kvr_http_call *call);
void kvr_http_release_request(const kvr_http_request *request);

/* ---- Replying ----------------------------------------------------------------------------- */

typedef struct {
    void (*on_gone)(void *context);     /* the client left, and the call is no more */
    void (*on_writable)(void *context); /* a backlog has been sent; may be NULL */
    void *context;
} kvr_http_watcher;

/* Required before a handler returns with its call unfinished. */
void kvr_http_watch(kvr_http_call *call, kvr_http_watcher watcher);

/* For `on_head`: has the body read, and the whole request go to the handler. It ends the watch. */
void kvr_http_accept_body(kvr_http_call *call);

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
