#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "io/http/connection.h"

enum { ACCEPTS_PER_TURN = 64, REFUSALS_AT_ONCE = 64, BACKLOG = 4096 };

static const double LONGEST_SWEEP_S = 0.5;

static const struct {
    const char *name;
    int status;
    const char *message;
    const char *advice;
} refusals[] = {
    [KVR_HTTP_MALFORMED] = {"malformed", 400, "the request is not valid HTTP",
                            "check that the client speaks plain HTTP/1.1, without TLS"},
    [KVR_HTTP_HEAD_TOO_LARGE] = {"head_too_large", 431,
                                 "the request has over 128 headers, or over 64 KiB of them",
                                 "send fewer"},
    [KVR_HTTP_BODY_TOO_LARGE] = {"body_too_large", 413, "the request's body is over the limit",
                                 "send less, or raise the limit"},
    [KVR_HTTP_OUT_OF_MEMORY] = {"out_of_memory", 503, "there is no memory for another request",
                                "send fewer large requests at once, or add a replica"},
    [KVR_HTTP_TOO_MANY_CONNECTIONS] = {"too_many_connections", 503,
                                       "there are too many connections",
                                       "raise the limit, or add a replica"},
    [KVR_HTTP_OUT_OF_DESCRIPTORS] = {"out_of_descriptors", 503,
                                     "there is no file descriptor for another connection",
                                     "clients wait until one is free; raise `ulimit -n`"},
    [KVR_HTTP_SLOW_REQUEST] = {"slow_request", 408, "the request took too long to arrive",
                               "check the client and its network"},
    [KVR_HTTP_SLOW_READER] = {"slow_reader", 408, "a client stopped reading its reply",
                              "it was dropped; check the client and its network"},
};

const char *kvr_http_refusal_name(kvr_http_refusal refusal) {
    return refusals[refusal].name;
}

void kvr_server_note(kvr_http_server *server, kvr_http_refusal refusal) {
    server->stats.refusals[refusal]++;
    kvr_log_limited(&server->limiters[refusal], kvr_now_s(), KVR_LOG_WARN, "port %u: %s: %s",
                    server->options.address.port, refusals[refusal].message,
                    refusals[refusal].advice);
}

static void write_plain_error(kvr_buf *out, int status, const char *message) {
    (void)status;
    kvr_buf_printf(out, "{\"error\":\"%s\"}", message);
}

void kvr_server_refuse(kvr_http_call *call, kvr_http_refusal refusal, const char *detail) {
    kvr_http_server *server = call->server;
    kvr_server_note(server, refusal);
    kvr_buf message = {0};
    kvr_buf_puts(&message, refusals[refusal].message);
    if (detail) {
        kvr_buf_printf(&message, ": %s", detail);
    } else if (refusal == KVR_HTTP_BODY_TOO_LARGE) {
        kvr_buf_printf(&message, " of %zu bytes", server->options.max_body_bytes);
    }
    kvr_buf body = {0};
    server->options.write_error(&body, refusals[refusal].status, kvr_buf_string(&message));
    call->state = KVR_CALL_OPEN;
    call->keep_alive = call->head_only = false;
    kvr_http_respond(call, &(kvr_http_reply){.status = refusals[refusal].status,
                                             .content_type = "application/json",
                                             .body = kvr_buf_text(&body)});
    kvr_buf_free(&message);
    kvr_buf_free(&body);
}

static void admit(kvr_http_server *server, int fd) {
    uint64_t limit = server->options.max_connections;
    if (server->stats.connections >= limit + REFUSALS_AT_ONCE) {
        kvr_server_note(server, KVR_HTTP_TOO_MANY_CONNECTIONS);
        close(fd);
        return;
    }
    kvr_http_call *call = kvr_connection_open(server, fd);
    if (!call) {
        kvr_server_note(server, KVR_HTTP_OUT_OF_MEMORY);
    } else if (server->stats.connections > limit) {
        kvr_server_refuse(call, KVR_HTTP_TOO_MANY_CONNECTIONS, NULL);
    }
}

/* The kernel gives out the lowest free descriptor, so a copy shows which one would come next. */
static int accept_unreserved(int listener) {
    int next = fcntl(listener, F_DUPFD_CLOEXEC, 0);
    if (next < 0) {
        return -1;
    }
    close(next);
    if (kvr_descriptor_is_reserved(next)) {
        errno = EMFILE;
        return -1;
    }
    return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

/* Returns false once nobody is waiting, or nobody can be taken. */
static bool accept_one(kvr_http_server *server) {
    int fd = accept_unreserved(event_get_fd(server->listener));
    if (fd >= 0) {
        admit(server, fd);
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        /* The listener would stay readable, and spin the loop. The next sweep tries again. */
        event_del(server->listener);
        kvr_server_note(server, KVR_HTTP_OUT_OF_DESCRIPTORS);
    }
    return fd >= 0;
}

static void on_connection(int fd, short what, void *context) {
    (void)fd, (void)what;
    for (int i = 0; i < ACCEPTS_PER_TURN && accept_one(context); i++) {
    }
}

/* One timer for all connections spares each request the upkeep of its own. */
static void on_sweep(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_server *server = context;
    double now_s = kvr_now_s();
    for (kvr_link *link = server->connections.first, *next; link; link = next) {
        next = link->next;
        kvr_connection_check(KVR_OWNER(link, kvr_http_call, link), now_s);
    }
    if (server->listener) {
        event_add(server->listener, NULL);
    } else if (server->on_drained && server->stats.connections == 0) {
        void (*on_drained)(void *) = server->on_drained;
        server->on_drained = NULL;
        on_drained(server->drained_context);
    }
}

static int listen_at(const struct addrinfo *place, uint16_t *port) {
    int fd = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return -1;
    }
    evutil_make_listen_socket_reuseable(fd);
    kvr_socket_tune(fd);
    kvr_socket_limit_unsent(fd);
    struct sockaddr_in6 bound = {0}; /* its port is where a sockaddr_in has it */
    socklen_t size = sizeof bound;
    if (bind(fd, place->ai_addr, place->ai_addrlen) != 0 || listen(fd, BACKLOG) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &size) != 0) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    *port = ntohs(bound.sin6_port);
    return fd;
}

static int open_listener(kvr_address *address, kvr_error *error) {
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *places;
    int failure = getaddrinfo(address->host, port, &hints, &places);
    if (failure) {
        kvr_error_set(error, "cannot listen on %s: %s", address->host, gai_strerror(failure));
        return -1;
    }
    /* Clients of "localhost" all try 127.0.0.1, but not all try ::1. */
    const struct addrinfo *place = places;
    while (place->ai_family != AF_INET && place->ai_next) {
        place = place->ai_next;
    }
    int fd = listen_at(place->ai_family == AF_INET ? place : places, &address->port);
    if (fd < 0) {
        kvr_error_set(error, "cannot listen on %s:%s: %s", address->host, port, strerror(errno));
    }
    freeaddrinfo(places);
    return fd;
}

static kvr_http_server_options with_defaults(kvr_http_server_options options) {
    options.write_error = options.write_error ? options.write_error : write_plain_error;
    options.max_body_bytes = options.max_body_bytes ? options.max_body_bytes : 128 << 20;
    if (options.max_buffered_bytes == 0) {
        options.max_buffered_bytes = KVR_MAX((size_t)1 << 30, 4 * options.max_body_bytes);
    }
    options.max_connections = options.max_connections ? options.max_connections : 16384;
    options.idle_s = options.idle_s > 0 ? options.idle_s : 120;
    options.slow_s = options.slow_s > 0 ? options.slow_s : 30;
    return options;
}

static bool start(kvr_http_server *server, int fd) {
    server->listener = event_new(server->base, fd, EV_READ | EV_PERSIST, on_connection, server);
    if (!server->listener) {
        close(fd);
        return false;
    }
    double shortest_s = KVR_MIN(server->options.idle_s, server->options.slow_s);
    struct timeval period = kvr_timeval(KVR_MIN(shortest_s / 4, LONGEST_SWEEP_S));
    server->sweep = event_new(server->base, -1, EV_PERSIST, on_sweep, server);
    return server->sweep && event_add(server->sweep, &period) == 0 &&
           event_add(server->listener, NULL) == 0;
}

kvr_http_server *kvr_http_server_new(struct event_base *base,
                                     const kvr_http_server_options *options, kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_http_server *server = calloc(1, sizeof *server);
    if (!server) {
        return NULL;
    }
    server->base = base;
    server->options = with_defaults(*options);
    int fd = open_listener(&server->options.address, error);
    if (fd < 0 || !start(server, fd)) {
        kvr_http_server_free(server);
        return NULL;
    }
    return server;
}

static void stop_listening(kvr_http_server *server) {
    if (server->listener) {
        int fd = event_get_fd(server->listener);
        event_free(server->listener);
        close(fd);
        server->listener = NULL;
    }
}

void kvr_http_server_free(kvr_http_server *server) {
    if (!server) {
        return;
    }
    stop_listening(server);
    server->on_drained = NULL;
    while (server->connections.first) {
        kvr_connection_close(KVR_OWNER(server->connections.first, kvr_http_call, link));
    }
    for (size_t i = 0; i < server->spare_count; i++) {
        kvr_buf_free(&server->spares[i]->bytes);
        free(server->spares[i]);
    }
    kvr_event_free(server->sweep);
    kvr_buf_free(&server->head);
    free(server);
}

const kvr_address *kvr_http_server_address(const kvr_http_server *server) {
    return &server->options.address;
}

const kvr_http_server_stats *kvr_http_server_get_stats(const kvr_http_server *server) {
    return &server->stats;
}

void kvr_http_server_drain(kvr_http_server *server, void (*on_drained)(void *context),
                           void *context) {
    /* Closing the listener would reset the clients that the kernel has already let in. */
    for (int i = 0; i < BACKLOG && server->listener && accept_one(server); i++) {
    }
    stop_listening(server);
    server->on_drained = on_drained;
    server->drained_context = context;
    event_active(server->sweep, EV_TIMEOUT, 0);
}
