#include <stdlib.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/http/connection.h"

enum { REFUSALS_AT_ONCE = 64 };

static const double LONGEST_SWEEP_S = 0.5;
static const double DRAIN_CHECK_S = 0.01;
static const double HANDED_OVER_IDLE_S = 5;

static const struct {
    const char *name;
    int status;
    const char *message;
    const char *advice;
} refusals[] = {
    [KVR_HTTP_MALFORMED] =
        {"malformed", 400, "the request is not valid HTTP",
         "check that the client speaks HTTP/1.1, with TLS only if this port has it"},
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
    [KVR_HTTP_TLS_HANDSHAKE] = {"tls_handshake", 400, "a TLS handshake failed",
                                "check that the client uses https://, and trusts the certificate"},
};

const char *kvr_http_refusal_name(kvr_http_refusal refusal) {
    return refusals[refusal].name;
}

static void note(kvr_http_server *server, kvr_limiter *limiters, kvr_http_refusal refusal,
                 const char *detail) {
    server->stats.refusals[refusal]++;
    kvr_log_limited(&limiters[refusal], kvr_now_s(), KVR_LOG_WARN, "port %u: %s: %s",
                    server->options.address.port, refusals[refusal].message,
                    detail ? detail : refusals[refusal].advice);
}

void kvr_server_note(kvr_http_shard *shard, kvr_http_refusal refusal, const char *detail) {
    note(shard->server, shard->limiters, refusal, detail);
}

static void write_plain_error(kvr_buf *out, int status, const char *message) {
    (void)status;
    kvr_buf_printf(out, "{\"error\":\"%s\"}", message);
}

void kvr_server_refuse(kvr_http_call *call, kvr_http_refusal refusal, const char *detail) {
    kvr_http_server *server = call->shard->server;
    kvr_server_note(call->shard, refusal, refusal == KVR_HTTP_TLS_HANDSHAKE ? detail : NULL);
    kvr_buf message = {0};
    kvr_buf_puts(&message, refusals[refusal].message);
    if (detail) {
        kvr_buf_printf(&message, ": %s", detail);
    } else if (refusal == KVR_HTTP_BODY_TOO_LARGE) {
        kvr_buf_printf(&message, " of %zu bytes", server->options.max_body_bytes);
    }
    kvr_buf body = {0};
    server->options.write_error(&body, refusals[refusal].status, kvr_buf_string(&message));
    bool may_pass = refusals[refusal].status == KVR_HTTP_SERVICE_UNAVAILABLE;
    call->state = KVR_CALL_OPEN;
    call->keep_alive = call->head_only = false;
    kvr_http_respond(call,
                     &(kvr_http_reply){.status = refusals[refusal].status,
                                       .content_type = "application/json",
                                       .headers = kvr_text_of(may_pass ? "Retry-After: 1\r\n" : ""),
                                       .body = kvr_buf_text(&body)});
    kvr_buf_free(&message);
    kvr_buf_free(&body);
}

/* ---- Shards ---- */

static void on_shard_sweep(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_shard *shard = context;
    double now_s = kvr_now_s();
    /* Time in which this process did not run is not the clients' delay. */
    double stalled_s = KVR_MAX(now_s - shard->swept_s - 2 * shard->server->sweep_s, 0);
    shard->swept_s = now_s;
    for (kvr_link *link = shard->connections.first, *next; link; link = next) {
        next = link->next;
        kvr_http_call *call = KVR_OWNER(link, kvr_http_call, link);
        call->since_s = KVR_MIN(call->since_s + stalled_s, now_s);
        kvr_connection_check(call, now_s);
    }
}

/* One timer for all connections spares each request the upkeep of its own. */
static void start_shard(void *context) {
    kvr_http_shard *shard = context;
    struct timeval period = kvr_timeval(shard->server->sweep_s);
    shard->swept_s = kvr_now_s();
    shard->sweep = event_new(shard->base, -1, EV_PERSIST, on_shard_sweep, shard);
    if (shard->sweep && event_add(shard->sweep, &period) != 0) {
        event_free(shard->sweep);
        shard->sweep = NULL;
    }
}

static void close_connections(void *context) {
    kvr_http_shard *shard = context;
    while (shard->connections.first) {
        kvr_connection_close(KVR_OWNER(shard->connections.first, kvr_http_call, link));
    }
}

static void stop_shard(void *context) {
    kvr_http_shard *shard = context;
    for (size_t i = 0; i < shard->spare_count; i++) {
        kvr_request_parser_free(shard->spares[i]);
        free(shard->spares[i]);
    }
    kvr_event_free(shard->sweep);
    kvr_buf_free(&shard->head);
}

static void drain_shard(void *context) {
    kvr_http_shard *shard = context;
    shard->draining = true;
    /* With a successor on the port, a client that was promised keep-alive may still use it, and
     * then hears "Connection: close". Closing under it could lose the request that it is sending.
     */
    bool has_successor = kvr_acceptor_was_handed_over(shard->server->acceptor);
    shard->idle_s = has_successor ? KVR_MIN(shard->idle_s, HANDED_OVER_IDLE_S) : 0;
    event_active(shard->sweep, EV_TIMEOUT, 0);
}

static void run_on(kvr_http_shard *shard, void (*function)(void *shard)) {
    if (shard->mailbox) {
        kvr_mailbox_call(shard->mailbox, function, shard);
    } else {
        function(shard);
    }
}

/* ---- Accepting ---- */

typedef struct {
    kvr_mail mail;
    kvr_http_shard *shard;
    int fd;
    bool is_excess;
} arrival;

static void take_arrival(kvr_mail *mail) {
    arrival *client = KVR_OWNER(mail, arrival, mail);
    kvr_connection_open(client->shard, client->fd, client->is_excess);
    free(client);
}

static kvr_http_shard *least_loaded(kvr_http_server *server) {
    kvr_http_shard *best = NULL;
    server->turn++; /* ties take turns */
    for (size_t i = 0; i < server->shard_count; i++) {
        kvr_http_shard *shard = &server->shards[(server->turn + i) % server->shard_count];
        best = !best || shard->connection_count < best->connection_count ? shard : best;
    }
    return best;
}

static void on_accept(void *context, int fd) {
    kvr_http_server *server = context;
    uint64_t limit = server->options.max_connections;
    if (server->stats.connections >= limit + REFUSALS_AT_ONCE) {
        note(server, server->limiters, KVR_HTTP_TOO_MANY_CONNECTIONS, NULL);
        close(fd);
        return;
    }
    kvr_http_shard *shard = least_loaded(server);
    arrival *client = malloc(sizeof *client);
    if (!client) {
        note(server, server->limiters, KVR_HTTP_OUT_OF_MEMORY, NULL);
        close(fd);
        return;
    }
    shard->connection_count++;
    *client = (arrival){{.deliver = take_arrival}, shard, fd, ++server->stats.connections > limit};
    if (shard->mailbox) {
        kvr_mailbox_post(shard->mailbox, &client->mail);
    } else {
        take_arrival(&client->mail);
    }
}

static void on_exhausted(void *context) {
    kvr_http_server *server = context;
    note(server, server->limiters, KVR_HTTP_OUT_OF_DESCRIPTORS, NULL);
}

/* ---- The interface ---- */

kvr_http_server_options kvr_http_server_with_defaults(kvr_http_server_options options) {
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

static void on_drain_check(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_server *server = context;
    if (server->stats.connections > 0) {
        kvr_timer_set(server->drain_check, DRAIN_CHECK_S);
    } else {
        server->on_drained(server->drained_context);
    }
}

static bool start_shards(kvr_http_server *server, struct event_base *base) {
    const kvr_http_server_options *options = &server->options;
    for (size_t i = 0; i < KVR_MAX(options->thread_count, 1U); i++) {
        kvr_http_thread thread = options->thread_count > 0
                                     ? options->threads[i]
                                     : (kvr_http_thread){.context = options->context};
        kvr_http_shard *shard = &server->shards[server->shard_count++];
        shard->server = server;
        shard->mailbox = thread.mailbox;
        shard->base = thread.mailbox ? kvr_mailbox_base(thread.mailbox) : base;
        shard->context = thread.context;
        shard->idle_s = options->idle_s;
        run_on(shard, start_shard);
        if (!shard->sweep) {
            return false;
        }
    }
    return true;
}

kvr_http_server *kvr_http_server_new(struct event_base *base,
                                     const kvr_http_server_options *options, kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_http_server *server =
        calloc(1, sizeof *server + KVR_MAX(options->thread_count, 1U) * sizeof *server->shards);
    if (!server) {
        return NULL;
    }
    server->options = kvr_http_server_with_defaults(*options);
    double shortest_s = KVR_MIN(server->options.idle_s, server->options.slow_s);
    server->sweep_s = KVR_MIN(shortest_s / 4, LONGEST_SWEEP_S);
    server->drain_check = evtimer_new(base, on_drain_check, server);
    kvr_acceptor_options listening = {options->address, options->descriptors, on_accept,
                                      on_exhausted, server};
    if (server->drain_check && start_shards(server, base)) {
        server->acceptor = kvr_acceptor_new(base, &listening, error);
    }
    if (!server->acceptor) {
        kvr_http_server_free(server);
        return NULL;
    }
    server->options.address = *kvr_acceptor_address(server->acceptor);
    return server;
}

void kvr_http_server_close(kvr_http_server *server) {
    kvr_acceptor_free(server->acceptor);
    server->acceptor = NULL;
    for (size_t i = 0; i < server->shard_count; i++) {
        run_on(&server->shards[i], close_connections);
    }
}

void kvr_http_server_free(kvr_http_server *server) {
    if (!server) {
        return;
    }
    kvr_http_server_close(server);
    for (size_t i = 0; i < server->shard_count; i++) {
        run_on(&server->shards[i], stop_shard);
    }
    kvr_event_free(server->drain_check);
    free(server);
}

const kvr_address *kvr_http_server_address(const kvr_http_server *server) {
    return &server->options.address;
}

const kvr_http_server_stats *kvr_http_server_get_stats(const kvr_http_server *server) {
    return &server->stats;
}

bool kvr_http_server_charge(kvr_http_server *server, ptrdiff_t bytes) {
    /* Read apart: GCC 12 can compile `atomic_fetch_add(&x, n) + n` as twice the old x. */
    server->request_bytes += (size_t)bytes;
    return server->request_bytes + server->unsent_bytes <= server->options.max_buffered_bytes;
}

void kvr_http_server_drain(kvr_http_server *server, void (*on_drained)(void *context),
                           void *context) {
    kvr_acceptor_stop(server->acceptor);
    for (size_t i = 0; i < server->shard_count; i++) {
        run_on(&server->shards[i], drain_shard);
    }
    server->on_drained = on_drained;
    server->drained_context = context;
    kvr_timer_set(server->drain_check, 0);
}
