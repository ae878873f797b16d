/* connection.h: what the server's files share. server.c listens, connection.c turns a socket's
 * bytes into calls, and reply.c writes their answers. */
#ifndef KVR_IO_HTTP_CONNECTION_H
#define KVR_IO_HTTP_CONNECTION_H

#include <stdatomic.h>

#include "core/base/list.h"
#include "core/base/log.h"
#include "io/http/request_parser.h"
#include "io/net/acceptor.h"
#include "io/net/conn.h"

enum { KVR_SPARE_PARSERS = 32 };

typedef enum {
    KVR_CALL_READING,   /* idle, or part of a request has come */
    KVR_CALL_OPEN,      /* the handler has the request, or `on_head` its head */
    KVR_CALL_STREAMING, /* its reply has begun */
    KVR_CALL_CLOSING,   /* the last reply is being sent */
    KVR_CALL_LINGERING  /* it has been sent, and the client's own close is awaited */
} kvr_call_state;

/* A connection carries one call at a time, so the two are one struct. */
struct kvr_http_call {
    kvr_link link;
    struct kvr_http_shard *shard;
    kvr_conn conn;
    kvr_request_parser
        *parser;   /* NULL while it would be empty, so that idle connections are small */
    kvr_buf ahead; /* pipelined bytes, read while the handler still points into the parser */
    kvr_http_watcher watcher;
    double since_s;      /* when the wait that could time out began */
    size_t unsent_bytes; /* its share of the server's */
    kvr_call_state state;
    bool is_excess; /* over the limit of connections, and refused once its handshake is done */
    bool in_handler;
    bool pipelined;   /* more has come, and is yet to be looked at */
    bool read_paused; /* reading has stopped, as too much came ahead */
    bool head_only;
    bool is_http10;
    bool keep_alive;
    bool chunked;
    bool reset; /* close with an error, since nothing else would show that the reply was cut */
};

/* The connections of one thread, which alone touches it. */
typedef struct kvr_http_shard {
    kvr_http_server *server;
    kvr_mailbox *mailbox; /* NULL on the server's own loop */
    struct event_base *base;
    void *context;
    _Atomic uint32_t connection_count; /* the acceptor's too; with those on their way here */
    kvr_list connections;
    struct event *sweep;
    double swept_s;
    double idle_s;
    bool draining;
    kvr_request_parser *spares[KVR_SPARE_PARSERS];
    size_t spare_count;
    size_t spare_bytes;
    kvr_buf head; /* of the reply being written */
    time_t dated;
    char date_line[48];
    kvr_limiter limiters[KVR_HTTP_REFUSAL_COUNT];
} kvr_http_shard;

struct kvr_http_server {
    kvr_http_server_options options;
    double sweep_s;
    kvr_http_server_stats stats;
    _Atomic size_t request_bytes; /* the capacity of the parsers in use */
    _Atomic size_t unsent_bytes;  /* the capacity of the backlogs */

    /* The rest is for the server's own loop. */
    kvr_acceptor *acceptor;
    kvr_limiter limiters[KVR_HTTP_REFUSAL_COUNT];
    struct event *drain_check;
    void (*on_drained)(void *context);
    void *drained_context;
    size_t turn;
    size_t shard_count;
    kvr_http_shard shards[];
};

/* Takes over `fd`, which the acceptor has already counted. */
void kvr_connection_open(kvr_http_shard *shard, int fd, bool is_excess);

/* Tells the watcher, if its call is unfinished. */
void kvr_connection_close(kvr_http_call *call);

/* Closes or refuses it, if it has waited too long. */
void kvr_connection_check(kvr_http_call *call, double now_s);

/* Moves on after reply.c has changed the state. It runs no callback, and frees no connection. */
void kvr_connection_settle(kvr_http_call *call);

/* Counts and logs a refusal, with `detail` in place of the usual advice unless that is NULL. */
void kvr_server_note(kvr_http_shard *shard, kvr_http_refusal refusal, const char *detail);

/* Also answers it, with `detail` unless that is NULL, and then closes the connection. */
void kvr_server_refuse(kvr_http_call *call, kvr_http_refusal refusal, const char *detail);

#endif
