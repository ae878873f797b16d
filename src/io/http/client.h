/* client.h: HTTP/1.1 requests to one server, over pooled connections, on a libevent loop.
 *
 * Nothing blocks, name resolution included. If a pooled connection closes before its reply, the
 * request goes once more on a new one, but only if it is idempotent or the server provably never
 * got it. Callbacks run only from the loop, and may start or cancel any fetch, or free the client.
 */
#ifndef KVR_IO_HTTP_CLIENT_H
#define KVR_IO_HTTP_CLIENT_H

#include "io/http/headers.h"
#include "io/net/address.h"

struct event_base;
typedef struct kvr_http_client kvr_http_client;
typedef struct kvr_http_fetch kvr_http_fetch;

typedef enum {
    KVR_FETCH_OK,          /* whatever the status */
    KVR_FETCH_UNREACHABLE, /* no connection was made, or its TLS handshake failed */
    KVR_FETCH_TIMED_OUT,
    KVR_FETCH_BROKEN, /* the reply was missing, cut short or not HTTP */
    KVR_FETCH_TOO_LARGE,
    KVR_FETCH_EXHAUSTED /* this process is out of memory, descriptors or local ports */
} kvr_fetch_result;

/* It lasts until the callback returns. */
typedef struct {
    kvr_fetch_result result;
    const char *failure; /* NULL, or words such as "Connection refused" */
    bool first;          /* this callback brings the head: `status`, `headers` and `length` */
    bool last;           /* the fetch is no more. Every failure is last, and brings nothing else */
    int status;
    kvr_http_headers headers;
    uint64_t length; /* of the whole body, or 0 if the head does not say */
    kvr_text body;   /* all of it, or for a streamed fetch the next piece, which may be empty */
    bool delivered;  /* after a failure: the server may have received the request */
    bool stale;      /* and a pooled connection closed without a byte: by idleness, or by a crash */
} kvr_http_response;

typedef void (*kvr_http_callback)(void *context, const kvr_http_response *response);

/* `body` must last until the first callback or a cancel. The rest is copied. */
typedef struct {
    const char *method; /* NULL is "GET" */
    kvr_text path;      /* with any query; it follows the URL's prefix */
    kvr_text headers;   /* lines, as from kvr_http_put_header, but not Host or Content-Length */
    kvr_text body;
    double timeout_s;      /* for the whole exchange; 0 is none. Connecting gets at most 5 */
    size_t max_body_bytes; /* unless streamed; 0 is 128 MiB */
    bool streamed;         /* call back for each read, not once at the end */
    kvr_http_callback callback;
    void *context;
    bool idempotent; /* it does no harm if it is sent twice, as GET and HEAD never do */
} kvr_http_fetch_options;

/* NULL if memory ran out. */
kvr_http_client *kvr_http_client_new(struct event_base *base, const kvr_url *url);

/* Cancels its fetches. Accepts NULL. */
void kvr_http_client_free(kvr_http_client *client);

/* Starts a request. NULL if memory ran out, and then no callback follows. */
kvr_http_fetch *kvr_http_fetch_start(kvr_http_client *client,
                                     const kvr_http_fetch_options *options);

/* Closes the connection, so the server sees the client leave. No callback follows. Accepts NULL. */
void kvr_http_fetch_cancel(kvr_http_fetch *fetch);

/* Stops or resumes reading a streamed reply, after its first callback. */
void kvr_http_fetch_pause(kvr_http_fetch *fetch, bool paused);

#endif
