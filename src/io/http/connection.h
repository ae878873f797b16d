/* connection.h: what the server's files share. server.c listens, connection.c turns a socket's
 * bytes into calls, and reply.c writes their answers. */
#ifndef KVR_HTTP_CONNECTION_H
#define KVR_HTTP_CONNECTION_H

#include "core/base/list.h"
#include "core/base/log.h"
#include "io/http/channel.h"
#include "io/http/inbox.h"

enum { KVR_SPARE_INBOXES = 32 };

typedef enum {
    KVR_CALL_READING,   /* idle, or part of a request has come */
    KVR_CALL_OPEN,      /* the handler has the request */
    KVR_CALL_STREAMING, /* its reply has begun */
    KVR_CALL_CLOSING,   /* the last reply is being sent */
    KVR_CALL_LINGERING  /* it has been sent, and the client's own close is awaited */
} kvr_call_state;

/* A connection carries one call at a time, so the two are one struct. */
struct kvr_http_call {
    kvr_link link;
    kvr_http_server *server;
    kvr_channel channel;
    kvr_inbox *inbox; /* NULL while it would be empty, so that idle connections are small */
    kvr_buf ahead;    /* what came while the inbox had to keep still */
    kvr_http_watcher watcher;
    double since_s; /* when the wait that could time out began */
    kvr_call_state state;
    bool in_handler;
    bool pipelined; /* more has come, and is yet to be looked at */
    bool deaf;      /* reading has stopped, as too much came ahead */
    bool head_only;
    bool old;
    bool keep_alive;
    bool chunked;
    bool reset; /* close with an error, since nothing else would show that the reply was cut */
};

struct kvr_http_server {
    struct event_base *base;
    kvr_http_server_options options;
    kvr_http_server_stats stats;
    struct event *listener; /* NULL once draining */
    struct event *sweep;
    kvr_list connections;
    kvr_inbox *spares[KVR_SPARE_INBOXES];
    size_t spare_count;
    size_t spare_bytes;
    size_t buffered_bytes; /* the capacity of the inboxes in use */
    kvr_buf head;          /* of the reply being written */
    kvr_limiter limiters[KVR_HTTP_REFUSAL_COUNT];
    void (*on_drained)(void *context);
    void *drained_context;
};

/* Takes `fd` over. NULL if memory ran out. */
kvr_http_call *kvr_connection_open(kvr_http_server *server, int fd);

/* Tells the watcher, if its call is unfinished. */
void kvr_connection_close(kvr_http_call *call);

/* Closes or refuses it, if it has waited too long. */
void kvr_connection_check(kvr_http_call *call, double now_s);

/* Moves on after reply.c has changed the state. It runs no callback, and frees no connection. */
void kvr_connection_settle(kvr_http_call *call);

/* Counts and logs a refusal. */
void kvr_server_note(kvr_http_server *server, kvr_http_refusal refusal);

/* Also answers it, with `detail` unless that is NULL, and then closes the connection. */
void kvr_server_refuse(kvr_http_call *call, kvr_http_refusal refusal, const char *detail);

#endif
