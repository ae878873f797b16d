#include "ports/picker/grpc_server.h"

#include <stdlib.h>
#include <unistd.h>

#include "core/base/list.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "io/net/conn.h"

enum { READ_BYTES = 256 << 10, WRITE_BYTES = 128 << 10 };

struct kvr_grpc_server {
    kvr_grpc_server_options options;
    kvr_acceptor *acceptor;
    kvr_list connections;
    uint32_t connection_count;
    kvr_buf output;
    char input[READ_BYTES];
};

typedef struct {
    kvr_link link;
    kvr_grpc_server *server;
    kvr_conn conn;
    kvr_grpc_session *session;
    struct event *output_ready;
    double progress_s; /* when it opened, or last took any output */
} connection;

static void close_connection(connection *self) {
    kvr_grpc_session_free(self->session);
    kvr_event_free(self->output_ready);
    kvr_conn_close(&self->conn);
    kvr_list_remove(&self->server->connections, &self->link);
    self->server->connection_count--;
    free(self);
}

/* While the socket is behind, output stays in the session, where flow control bounds it. */
static void write_output(connection *self) {
    kvr_buf *output = &self->server->output;
    bool is_open = true;
    for (bool has_more = true; is_open && has_more && !kvr_conn_is_behind(&self->conn);) {
        kvr_buf_clear(output);
        is_open = kvr_grpc_output(self->session, output, WRITE_BYTES);
        kvr_text bytes = kvr_buf_text(output);
        kvr_conn_write(&self->conn, &bytes, 1);
        has_more = bytes.size >= WRITE_BYTES;
        if (kvr_conn_is_behind(&self->conn)) {
            self->progress_s = kvr_now_s();
        }
    }
    if (!is_open) {
        close_connection(self);
    }
}

static void on_output_ready(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    write_output(context);
}

/* It runs later in this turn of the loop, so all that the turn produces shares one write. */
static void on_output(void *context) {
    event_active(((connection *)context)->output_ready, EV_TIMEOUT, 0);
}

static void on_writable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    connection *self = context;
    if (kvr_conn_flush(&self->conn)) {
        self->progress_s = kvr_now_s();
    }
    write_output(self);
}

static void on_readable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    connection *self = context;
    kvr_grpc_server *server = self->server;
    ssize_t size = kvr_conn_read(&self->conn, server->input, sizeof server->input);
    if (size < 0 && self->conn.handshaking && !kvr_conn_was_only_probed(&self->conn)) {
        kvr_error cause;
        kvr_error_set(&cause, "a TLS handshake failed (%s)", kvr_conn_failure(&self->conn));
        kvr_grpc_note(server->options.service, KVR_GRPC_BAD_TLS, cause.message);
    }
    if (size < 0 ||
        (size > 0 && !kvr_grpc_receive(self->session, (kvr_text){server->input, (size_t)size}))) {
        close_connection(self);
    }
}

static bool start(connection *self, int fd) {
    const kvr_grpc_server_options *options = &self->server->options;
    if (!kvr_conn_open(&self->conn, options->base, fd, on_readable, on_writable, self)) {
        return false;
    }
    self->output_ready = event_new(options->base, -1, 0, on_output_ready, self);
    self->session = kvr_grpc_session_new(options->service, on_output, self);
    return self->output_ready && self->session &&
           (!options->certificate ||
            kvr_conn_accept_tls(&self->conn, options->certificate, "h2", options->slow_s));
}

static void on_accept(void *context, int fd) {
    kvr_grpc_server *server = context;
    bool has_room = server->connection_count < server->options.max_connections;
    connection *self = has_room ? malloc(sizeof *self) : NULL;
    if (!self) {
        kvr_grpc_note(server->options.service,
                      has_room ? KVR_GRPC_OUT_OF_MEMORY : KVR_GRPC_TOO_MANY_CONNECTIONS, NULL);
        close(fd);
        return;
    }
    *self = (connection){.server = server, .progress_s = kvr_now_s()};
    kvr_list_append(&server->connections, &self->link);
    server->connection_count++;
    if (!start(self, fd)) {
        kvr_grpc_note(server->options.service, KVR_GRPC_OUT_OF_MEMORY, NULL);
        close_connection(self);
    }
}

static void on_exhausted(void *context) {
    kvr_grpc_note(((kvr_grpc_server *)context)->options.service, KVR_GRPC_OUT_OF_DESCRIPTORS, NULL);
}

void kvr_grpc_server_ask_to_reconnect(kvr_grpc_server *server) {
    for (kvr_link *link = server->connections.first; link; link = link->next) {
        kvr_grpc_ask_to_reconnect(KVR_OWNER(link, connection, link)->session);
    }
}

/* An idle connection stays: closing it could cross a new stream, which would fail its request. */
void kvr_grpc_server_sweep(kvr_grpc_server *server, double now_s) {
    for (kvr_link *link = server->connections.first, *next; link; link = next) {
        next = link->next;
        connection *self = KVR_OWNER(link, connection, link);
        if ((kvr_conn_is_behind(&self->conn) || !kvr_grpc_has_greeted(self->session)) &&
            now_s > self->progress_s + server->options.slow_s) {
            kvr_grpc_note(server->options.service, KVR_GRPC_TOO_SLOW, NULL);
            close_connection(self);
        }
    }
}

kvr_grpc_server *kvr_grpc_server_new(const kvr_grpc_server_options *options, kvr_error *error) {
    kvr_grpc_server *server = calloc(1, sizeof *server);
    if (!server) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    server->options = *options;
    kvr_acceptor_options listening = {.address = options->address,
                                      .descriptors = options->descriptors,
                                      .on_accept = on_accept,
                                      .on_exhausted = on_exhausted,
                                      .context = server};
    server->acceptor = kvr_acceptor_new(options->base, &listening, error);
    if (!server->acceptor) {
        free(server);
        return NULL;
    }
    return server;
}

void kvr_grpc_server_free(kvr_grpc_server *server) {
    if (!server) {
        return;
    }
    kvr_acceptor_free(server->acceptor);
    for (kvr_link *link = server->connections.first, *next; link; link = next) {
        next = link->next;
        close_connection(KVR_OWNER(link, connection, link));
    }
    kvr_buf_free(&server->output);
    free(server);
}

const kvr_address *kvr_grpc_server_address(const kvr_grpc_server *server) {
    return kvr_acceptor_address(server->acceptor);
}

uint32_t kvr_grpc_server_connections(const kvr_grpc_server *server) {
    return server->connection_count;
}
