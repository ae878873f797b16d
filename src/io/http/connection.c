#include "io/http/connection.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "core/base/array.h"
#include "core/base/clock.h"

enum {
    MAX_SPARE_BYTES = 16 << 20,
    MAX_AHEAD_BYTES = 64 << 10,
    SLOWEST_BYTES_PER_S = 16 << 10,
    LINGER_S = 2
};

static bool is_unfinished(const kvr_http_call *call) {
    return call->state == KVR_CALL_OPEN || call->state == KVR_CALL_STREAMING;
}

static bool borrow_inbox(kvr_http_call *call) {
    kvr_http_server *server = call->server;
    call->inbox = server->spare_count > 0 ? server->spares[--server->spare_count]
                                          : calloc(1, sizeof *call->inbox);
    if (call->inbox) {
        server->spare_bytes -= call->inbox->bytes.capacity;
        server->buffered_bytes += call->inbox->bytes.capacity;
    }
    return call->inbox;
}

static void return_inbox(kvr_http_call *call) {
    kvr_http_server *server = call->server;
    kvr_inbox *inbox = call->inbox;
    if (!inbox) {
        return;
    }
    call->inbox = NULL;
    server->buffered_bytes -= inbox->bytes.capacity;
    if (server->spare_count == KVR_SPARE_INBOXES ||
        server->spare_bytes + inbox->bytes.capacity > MAX_SPARE_BYTES) {
        kvr_buf_free(&inbox->bytes);
        free(inbox);
        return;
    }
    kvr_inbox_clear(inbox);
    server->spare_bytes += inbox->bytes.capacity;
    server->spares[server->spare_count++] = inbox;
}

/* Grows by what has come, so a small request that waits for its reply holds little. NULL if memory
 * ran out, or the server's requests together would pass their limit. */
static char *inbox_room(kvr_http_call *call, size_t least, size_t *size) {
    kvr_http_server *server = call->server;
    if (!call->inbox && !borrow_inbox(call)) {
        return NULL;
    }
    size_t before = call->inbox->bytes.capacity;
    bool is_full = before - call->inbox->bytes.size <= least;
    least = is_full ? KVR_MAX(least, kvr_channel_unread(&call->channel) + 1) : least;
    char *room = kvr_inbox_room(call->inbox, least, size);
    size_t growth = call->inbox->bytes.capacity - before;
    server->buffered_bytes += growth;
    return growth > 0 && server->buffered_bytes > server->options.max_buffered_bytes ? NULL : room;
}

static void listen_again(kvr_http_call *call) {
    if (call->deaf && call->ahead.size < MAX_AHEAD_BYTES) {
        call->deaf = false;
        event_add(call->channel.readable, NULL);
    }
}

void kvr_connection_settle(kvr_http_call *call) {
    if (call->in_handler) {
        return;
    }
    if (call->state >= KVR_CALL_CLOSING ||
        (call->state != KVR_CALL_OPEN && call->inbox && kvr_inbox_is_empty(call->inbox))) {
        return_inbox(call);
    }
    call->pipelined = call->state == KVR_CALL_READING && (call->inbox || call->ahead.size > 0);
    bool is_due = call->pipelined || call->state == KVR_CALL_CLOSING;
    if (call->channel.broken || (is_due && !kvr_channel_is_behind(&call->channel))) {
        event_active(call->channel.writable, EV_WRITE, 0);
    }
}

static void dispatch(kvr_http_call *call) {
    kvr_http_server *server = call->server;
    const kvr_inbox *inbox = call->inbox;
    server->stats.requests++;
    call->state = KVR_CALL_OPEN;
    call->watcher = (kvr_http_watcher){0};
    call->old = inbox->head.old;
    call->keep_alive = inbox->head.keep_alive;
    call->head_only = strcmp(inbox->request.method, "HEAD") == 0;
    call->in_handler = true;
    server->options.handler(server->options.context, call, &inbox->request);
    call->in_handler = false;
}

static void read_request(kvr_http_call *call) {
    static const char proceed[] = "HTTP/1.1 100 Continue\r\n\r\n";
    switch (kvr_inbox_next(call->inbox, call->server->options.max_body_bytes)) {
    case KVR_INBOX_REQUEST:
        dispatch(call);
        kvr_connection_settle(call); /* a pipelined request waits for its turn on the loop */
        break;
    case KVR_INBOX_CONTINUE:
        kvr_channel_write(&call->channel, &(kvr_text){proceed, strlen(proceed)}, 1);
        break;
    case KVR_INBOX_MORE:
        listen_again(call);
        break;
    case KVR_INBOX_MALFORMED:
        kvr_server_refuse(call, KVR_HTTP_MALFORMED, call->inbox->head.mistake);
        break;
    case KVR_INBOX_HEAD_TOO_LARGE:
        kvr_server_refuse(call, KVR_HTTP_HEAD_TOO_LARGE, NULL);
        break;
    case KVR_INBOX_BODY_TOO_LARGE:
        kvr_server_refuse(call, KVR_HTTP_BODY_TOO_LARGE, NULL);
        break;
    }
}

/* Reading on is the only way to see a client leave. */
static void read_ahead(kvr_http_call *call) {
    char bytes[16 << 10];
    ssize_t count = kvr_channel_read(&call->channel, bytes, sizeof bytes);
    if (count > 0 && call->state < KVR_CALL_CLOSING) {
        kvr_buf_add(&call->ahead, bytes, (size_t)count);
    }
    /* A client that only closed its sending half is still owed the replies that are ready. */
    bool is_owed = !is_unfinished(call) && call->state != KVR_CALL_LINGERING;
    if ((count < 0 && !is_owed) || call->ahead.failed) {
        kvr_connection_close(call);
    } else if (count < 0 || call->ahead.size >= MAX_AHEAD_BYTES) {
        call->deaf = true;
        event_del(call->channel.readable);
    }
}

static void on_readable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_call *call = context;
    if (call->state != KVR_CALL_READING || call->pipelined || call->ahead.size > 0 ||
        kvr_channel_is_behind(&call->channel)) {
        read_ahead(call);
        return;
    }
    bool was_idle = !call->inbox;
    size_t size;
    char *room = inbox_room(call, 1, &size);
    if (!room) {
        kvr_server_refuse(call, KVR_HTTP_OUT_OF_MEMORY, NULL);
        return;
    }
    ssize_t count = kvr_channel_read(&call->channel, room, size);
    if (count < 0) {
        kvr_connection_close(call);
    } else if (count > 0) {
        call->since_s = was_idle ? kvr_now_s() : call->since_s;
        call->inbox->bytes.size += (size_t)count;
        read_request(call);
    } else if (was_idle) {
        return_inbox(call);
    }
}

/* Takes up what the client sent before its last reply was out. */
static void catch_up(kvr_http_call *call) {
    call->pipelined = false;
    if (call->inbox) {
        read_request(call);
    }
    if (call->state != KVR_CALL_READING || call->pipelined || call->ahead.size == 0 ||
        kvr_channel_is_behind(&call->channel)) {
        return;
    }
    size_t size;
    if (!inbox_room(call, call->ahead.size, &size)) {
        kvr_server_refuse(call, KVR_HTTP_OUT_OF_MEMORY, NULL);
        return;
    }
    kvr_buf_add(&call->inbox->bytes, call->ahead.data, call->ahead.size);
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
    shutdown(call->channel.fd, SHUT_WR);
    kvr_buf_free(&call->ahead);
    listen_again(call);
}

static void on_writable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_call *call = context;
    if (kvr_channel_flush(&call->channel)) {
        call->since_s = kvr_now_s();
    }
    if (call->channel.broken) {
        kvr_connection_close(call);
    } else if (kvr_channel_is_behind(&call->channel)) {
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

kvr_http_call *kvr_connection_open(kvr_http_server *server, int fd) {
    kvr_http_call *call = calloc(1, sizeof *call);
    if (!call) {
        evutil_closesocket(fd);
        return NULL;
    }
    if (!kvr_channel_open(&call->channel, server->base, fd, on_readable, on_writable, call)) {
        free(call);
        return NULL;
    }
    call->server = server;
    call->since_s = kvr_now_s();
    kvr_list_append(&server->connections, &call->link);
    server->stats.connections++;
    return call;
}

void kvr_connection_close(kvr_http_call *call) {
    kvr_http_server *server = call->server;
    if (is_unfinished(call) && call->watcher.on_gone) {
        call->watcher.on_gone(call->watcher.context);
    }
    if (call->reset) {
        struct linger at_once = {.l_onoff = 1};
        setsockopt(call->channel.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    }
    kvr_channel_close(&call->channel);
    return_inbox(call);
    kvr_buf_free(&call->ahead);
    kvr_list_remove(&server->connections, &call->link);
    free(call);
    if (--server->stats.connections == 0 && server->on_drained) {
        event_active(server->sweep, EV_TIMEOUT, 0);
    }
}

static bool has_unread_input(const kvr_http_call *call) {
    char byte;
    return call->ahead.size > 0 || recv(call->channel.fd, &byte, 1, MSG_PEEK) > 0;
}

void kvr_connection_check(kvr_http_call *call, double now_s) {
    kvr_http_server *server = call->server;
    double waited_s = now_s - call->since_s;
    if (kvr_channel_is_behind(&call->channel)) {
        if (waited_s > server->options.slow_s) {
            kvr_server_note(server, KVR_HTTP_SLOW_READER);
            call->reset = true;
            kvr_connection_close(call);
        }
    } else if (call->state == KVR_CALL_LINGERING) {
        if (waited_s > LINGER_S) {
            kvr_connection_close(call);
        }
    } else if (call->state == KVR_CALL_READING && call->inbox) {
        double earned_s = (double)call->inbox->body_size / SLOWEST_BYTES_PER_S;
        if (waited_s > server->options.slow_s + earned_s && !call->pipelined) {
            kvr_server_refuse(call, KVR_HTTP_SLOW_REQUEST, NULL);
        }
    } else if (call->state == KVR_CALL_READING) {
        if ((waited_s > server->options.idle_s || !server->listener) && !has_unread_input(call)) {
            kvr_connection_close(call);
        }
    }
}
