#include "io/http/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "core/base/array.h"
#include "core/base/clock.h"

enum {
    MAX_SPARE_BYTES = 16 << 20,
    MAX_AHEAD_BYTES = 64 << 10,
    MAX_READ_BYTES = 256 << 10,
    SLOWEST_BYTES_PER_S = 16 << 10,
    LINGER_S = 2,
    HANDSHAKE_S = 10
};

static bool is_unfinished(const kvr_http_call *call) {
    return call->state == KVR_CALL_OPEN || call->state == KVR_CALL_STREAMING;
}

static bool borrow_parser(kvr_http_call *call) {
    kvr_http_shard *shard = call->shard;
    call->parser = shard->spare_count > 0 ? shard->spares[--shard->spare_count]
                                          : calloc(1, sizeof *call->parser);
    if (!call->parser) {
        return false;
    }
    call->parser->lender = shard;
    size_t bytes = call->parser->bytes.capacity;
    shard->spare_bytes -= bytes;
    /* A request may never need all of a spare buffer, so one that does not fit just goes. */
    if (!kvr_http_server_charge(shard->server, (ptrdiff_t)bytes)) {
        shard->server->request_bytes -= bytes;
        kvr_buf_free(&call->parser->bytes);
    }
    return true;
}

static void recycle(kvr_request_parser *parser) {
    kvr_http_shard *shard = parser->lender;
    shard->server->request_bytes -= parser->bytes.capacity;
    if (shard->spare_count == KVR_SPARE_PARSERS ||
        shard->spare_bytes + parser->bytes.capacity >
            MAX_SPARE_BYTES / shard->server->shard_count) {
        kvr_request_parser_free(parser);
        free(parser);
        return;
    }
    kvr_request_parser_clear(parser);
    shard->spare_bytes += parser->bytes.capacity;
    shard->spares[shard->spare_count++] = parser;
}

static void return_parser(kvr_http_call *call) {
    if (call->parser) {
        recycle(call->parser);
        call->parser = NULL;
    }
}

static void pause_reading(kvr_http_call *call) {
    call->read_paused = true;
    kvr_conn_pause(&call->conn, true);
}

/* The parser leaves with the request, so any pipelined bytes in it go back to `ahead`. */
void kvr_http_retain_request(kvr_http_call *call) {
    const kvr_request_parser *parser = call->parser;
    call->parser = NULL;
    if (kvr_request_parser_is_empty(parser)) {
        return;
    }
    kvr_buf ahead = {0};
    kvr_buf_add(&ahead, parser->bytes.data + parser->start, parser->bytes.size - parser->start);
    kvr_buf_add(&ahead, call->ahead.data, call->ahead.size);
    kvr_buf_free(&call->ahead);
    call->ahead = ahead;
    call->conn.broken |= ahead.failed;
    if (ahead.size >= MAX_AHEAD_BYTES) {
        pause_reading(call);
    }
}

void kvr_http_release_request(const kvr_http_request *request) {
    recycle(KVR_OWNER(request, kvr_request_parser, request));
}

/* Grows by what has come, so a small request that waits for its reply holds little. NULL if memory
 * ran out, or the server's requests together would pass their limit. */
static char *parser_room(kvr_http_call *call, size_t least, size_t *size) {
    kvr_http_server *server = call->shard->server;
    if (!call->parser && !borrow_parser(call)) {
        return NULL;
    }
    size_t before = call->parser->bytes.capacity;
    bool is_full = before - call->parser->bytes.size <= least;
    size_t unread = is_full ? kvr_conn_unread(&call->conn) : 0;
    char *room = kvr_request_parser_room(call->parser, KVR_MAX(least, unread + 1), size);
    size_t growth = call->parser->bytes.capacity - before;
    bool fits = growth > 0 ? kvr_http_server_charge(server, (ptrdiff_t)growth)
                           : server->unsent_bytes <= server->options.max_buffered_bytes;
    return fits ? room : NULL;
}

static void count_unsent(kvr_http_call *call) {
    size_t bytes = call->conn.backlog.capacity;
    if (bytes != call->unsent_bytes) {
        call->shard->server->unsent_bytes += bytes - call->unsent_bytes;
        call->unsent_bytes = bytes;
    }
}

static void listen_again(kvr_http_call *call) {
    if (call->read_paused && call->ahead.size < MAX_AHEAD_BYTES) {
        call->read_paused = false;
        kvr_conn_pause(&call->conn, false);
    }
}

void kvr_connection_settle(kvr_http_call *call) {
    count_unsent(call);
    if (call->in_handler) {
        return;
    }
    if (call->state >= KVR_CALL_CLOSING || (call->state != KVR_CALL_OPEN && call->parser &&
                                            kvr_request_parser_is_empty(call->parser))) {
        return_parser(call);
    }
    call->pipelined = call->state == KVR_CALL_READING && (call->parser || call->ahead.size > 0);
    bool is_due = call->pipelined || call->state == KVR_CALL_CLOSING;
    if (call->conn.broken || (is_due && !kvr_conn_is_behind(&call->conn))) {
        event_active(call->conn.writable, EV_WRITE, 0);
    }
}

static void dispatch(kvr_http_call *call, kvr_http_handler handler, bool is_whole) {
    const kvr_request_parser *parser = call->parser;
    call->state = KVR_CALL_OPEN;
    call->watcher = (kvr_http_watcher){0};
    call->is_http10 = parser->is_http10;
    call->keep_alive = parser->keep_alive && is_whole;
    call->head_only = strcmp(parser->request.method, "HEAD") == 0;
    call->in_handler = true;
    handler(call->shard->context, call, &parser->request);
    call->in_handler = false;
}

void kvr_http_accept_body(kvr_http_call *call) {
    call->state = KVR_CALL_READING;
    call->since_s = kvr_now_s();
    kvr_connection_settle(call);
}

static void read_request(kvr_http_call *call) {
    static const char proceed[] = "HTTP/1.1 100 Continue\r\n\r\n";
    kvr_http_server *server = call->shard->server;
    switch (kvr_request_parser_next(call->parser, server->options.max_body_bytes)) {
    case KVR_PARSED_HEAD:
        if (server->options.on_head) {
            dispatch(call, server->options.on_head, false);
        }
        if (call->state == KVR_CALL_READING) {
            read_request(call);
        } else {
            kvr_connection_settle(call);
        }
        break;
    case KVR_PARSED_REQUEST:
        server->stats.requests++;
        dispatch(call, server->options.handler, true);
        kvr_connection_settle(call); /* a pipelined request waits for its turn on the loop */
        break;
    case KVR_PARSED_CONTINUE:
        kvr_conn_write(&call->conn, &(kvr_text){proceed, strlen(proceed)}, 1);
        break;
    case KVR_PARSED_MORE:
        listen_again(call);
        break;
    case KVR_PARSED_MALFORMED:
        kvr_server_refuse(call, KVR_HTTP_MALFORMED, call->parser->error);
        break;
    case KVR_PARSED_OUT_OF_MEMORY:
        kvr_server_refuse(call, KVR_HTTP_OUT_OF_MEMORY, NULL);
        break;
    case KVR_PARSED_HEAD_TOO_LARGE:
        kvr_server_refuse(call, KVR_HTTP_HEAD_TOO_LARGE, NULL);
        break;
    case KVR_PARSED_BODY_TOO_LARGE:
        kvr_server_refuse(call, KVR_HTTP_BODY_TOO_LARGE, NULL);
        break;
    }
}

/* Reading on is the only way to see a client leave. */
static void read_ahead(kvr_http_call *call) {
    char bytes[16 << 10];
    ssize_t count = kvr_conn_read(&call->conn, bytes, sizeof bytes);
    if (count > 0 && call->state < KVR_CALL_CLOSING) {
        kvr_buf_add(&call->ahead, bytes, (size_t)count);
    }
    /* A client that only closed its sending half is still owed the replies that are ready. */
    bool is_owed = !is_unfinished(call) && call->state != KVR_CALL_LINGERING;
    if ((count < 0 && !is_owed) || call->ahead.failed) {
        kvr_connection_close(call);
    } else if (count < 0 || call->ahead.size >= MAX_AHEAD_BYTES) {
        pause_reading(call);
    }
}

static void fail_handshake(kvr_http_call *call) {
    if (kvr_conn_was_only_probed(&call->conn)) {
        kvr_connection_close(call);
        return;
    }
    const char *cause = kvr_conn_failure(&call->conn);
    if (kvr_conn_fall_back_to_plain(&call->conn)) {
        kvr_server_refuse(call, KVR_HTTP_TLS_HANDSHAKE, cause);
    } else {
        kvr_server_note(call->shard, KVR_HTTP_TLS_HANDSHAKE, cause);
        kvr_connection_close(call);
    }
}

static void shake_hands(kvr_http_call *call) {
    if (kvr_conn_shake_hands(&call->conn) < 0) {
        fail_handshake(call);
    } else if (!call->conn.handshaking && call->is_excess) {
        kvr_server_refuse(call, KVR_HTTP_TOO_MANY_CONNECTIONS, NULL);
    }
}

static void on_readable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_call *call = context;
    if (call->conn.handshaking) {
        shake_hands(call);
        return;
    }
    if (call->state != KVR_CALL_READING || call->pipelined || call->ahead.size > 0 ||
        kvr_conn_is_behind(&call->conn)) {
        read_ahead(call);
        return;
    }
    bool was_idle = !call->parser;
    size_t size;
    char *room = parser_room(call, 1, &size);
    if (!room) {
        kvr_server_refuse(call, KVR_HTTP_OUT_OF_MEMORY, NULL);
        return;
    }
    ssize_t count = kvr_conn_read(&call->conn, room, KVR_MIN(size, (size_t)MAX_READ_BYTES));
    if (count < 0) {
        kvr_connection_close(call);
    } else if (count > 0) {
        call->since_s = was_idle ? kvr_now_s() : call->since_s;
        call->parser->bytes.size += (size_t)count;
        read_request(call);
    } else if (was_idle) {
        return_parser(call);
    }
}

/* Takes up what the client sent before its last reply was out. */
static void catch_up(kvr_http_call *call) {
    call->pipelined = false;
    if (call->parser) {
        read_request(call);
    }
    if (call->state != KVR_CALL_READING || call->pipelined || call->ahead.size == 0 ||
        kvr_conn_is_behind(&call->conn)) {
        return;
    }
    size_t size;
    if (!parser_room(call, call->ahead.size, &size)) {
        kvr_server_refuse(call, KVR_HTTP_OUT_OF_MEMORY, NULL);
        return;
    }
    kvr_buf_add(&call->parser->bytes, call->ahead.data, call->ahead.size);
    kvr_buf_free(&call->ahead);
    listen_again(call);
    read_request(call);
}

/* Closing with input unread would send a reset, which can destroy the reply before it is read. */
static void linger(kvr_http_call *call) {
    if (call->reset) {
        kvr_connection_close(call);
        return;
    }
    call->state = KVR_CALL_LINGERING;
    kvr_conn_shutdown(&call->conn);
    kvr_buf_free(&call->ahead);
    listen_again(call);
}

static void on_writable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_call *call = context;
    if (kvr_conn_flush(&call->conn)) {
        call->since_s = kvr_now_s();
    }
    count_unsent(call);
    if (call->conn.broken) {
        kvr_connection_close(call);
    } else if (kvr_conn_is_behind(&call->conn)) {
        return;
    } else if (call->state == KVR_CALL_CLOSING) {
        linger(call);
    } else if (call->state == KVR_CALL_READING) {
        listen_again(call);
        catch_up(call);
    } else if (call->state == KVR_CALL_STREAMING && call->watcher.on_writable) {
        call->watcher.on_writable(call->watcher.context);
    }
}

static void uncount(kvr_http_shard *shard) {
    shard->connection_count--;
    shard->server->stats.connections--;
}

void kvr_connection_open(kvr_http_shard *shard, int fd, bool is_excess) {
    const kvr_http_server_options *options = &shard->server->options;
    kvr_http_call *call = calloc(1, sizeof *call);
    if (!call) {
        evutil_closesocket(fd);
        kvr_server_note(shard, KVR_HTTP_OUT_OF_MEMORY, NULL);
        uncount(shard);
        return;
    }
    call->shard = shard;
    call->since_s = kvr_now_s();
    call->is_excess = is_excess;
    kvr_list_append(&shard->connections, &call->link);
    if (!kvr_conn_open(&call->conn, shard->base, fd, on_readable, on_writable, call) ||
        (options->certificate && !kvr_conn_accept_tls(&call->conn, options->certificate, "http/1.1",
                                                      KVR_MIN(options->slow_s, HANDSHAKE_S)))) {
        kvr_server_note(shard, KVR_HTTP_OUT_OF_MEMORY, NULL);
        kvr_connection_close(call);
    } else if (is_excess && !options->certificate) {
        kvr_server_refuse(call, KVR_HTTP_TOO_MANY_CONNECTIONS, NULL);
    }
}

void kvr_connection_close(kvr_http_call *call) {
    kvr_http_shard *shard = call->shard;
    if (is_unfinished(call) && call->watcher.on_gone) {
        call->watcher.on_gone(call->watcher.context);
    }
    if (call->reset) {
        struct linger at_once = {.l_onoff = 1};
        setsockopt(call->conn.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    }
    kvr_conn_close(&call->conn);
    return_parser(call);
    kvr_buf_free(&call->ahead);
    count_unsent(call);
    kvr_list_remove(&shard->connections, &call->link);
    free(call);
    uncount(shard);
}

static bool has_unread_input(const kvr_http_call *call) {
    return call->ahead.size > 0 || kvr_conn_unread(&call->conn) > 0;
}

void kvr_connection_check(kvr_http_call *call, double now_s) {
    kvr_http_server *server = call->shard->server;
    double waited_s = now_s - call->since_s;
    if (call->conn.handshaking) {
        return; /* that has its own deadline */
    }
    if (kvr_conn_is_behind(&call->conn)) {
        if (waited_s > server->options.slow_s) {
            kvr_server_note(call->shard, KVR_HTTP_SLOW_READER, NULL);
            call->reset = true;
            kvr_connection_close(call);
        }
    } else if (call->state == KVR_CALL_LINGERING) {
        if (waited_s > LINGER_S) {
            kvr_connection_close(call);
        }
    } else if (call->state == KVR_CALL_READING && call->parser) {
        double earned_s = (double)call->parser->body_size / SLOWEST_BYTES_PER_S;
        if (waited_s > server->options.slow_s + earned_s && !call->pipelined) {
            kvr_server_refuse(call, KVR_HTTP_SLOW_REQUEST, NULL);
        }
    } else if (call->state == KVR_CALL_READING) {
        if (waited_s >= call->shard->idle_s && !has_unread_input(call)) {
            kvr_conn_shutdown(&call->conn);
            kvr_connection_close(call);
        }
    }
}
