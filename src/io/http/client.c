#include "io/http/client.h"

#include <errno.h>
#include <math.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/list.h"
#include "core/base/timer.h"
#include "io/http/response.h"
#include "io/net/conn.h"
#include "io/net/descriptors.h"
#include "io/net/resolver.h"

enum {
    READ_BYTES = 64 << 10,
    KEPT_HEAD_BYTES = 4096,
    DEFAULT_MAX_BODY_BYTES = 128 << 20,
    CONNECT_S = 5,
    IDLE_S = 3,      /* vLLM and SGLang close an idle connection after 5 s, without saying so */
    ADDRESSES_S = 30 /* how long a name's addresses are used before it is looked up again */
};

typedef enum { RESOLVING, CONNECTING, HANDSHAKING, EXCHANGING, FAILING, IDLE } fetch_state;

/* A connection carries one fetch at a time, so the two are one struct. */
struct kvr_http_fetch {
    kvr_link link;
    kvr_http_client *client;
    kvr_conn conn;
    struct event *timer;
    fetch_state state;
    bool may_be_stale; /* it came from the pool, and has brought no byte since */
    bool idempotent;
    bool delivered;      /* the server may have received the request */
    bool looked_again;   /* the timer has let the loop poll once more */
    bool deadline_first; /* the deadline comes before the limit on connecting */
    uint32_t address;
    uint32_t addresses_tried;
    double deadline_s; /* 0 if none; while idle, when it expires */
    kvr_buf head;      /* while failing, the cause */
    kvr_text body;
    size_t sent;         /* of the two */
    uint64_t wire_start; /* the connection's `wire_bytes` before this request */
    kvr_response_reader reader;
    kvr_http_callback callback;
    void *context;
    kvr_fetch_result result; /* while failing */
};

struct kvr_http_client {
    struct event_base *base;
    kvr_url url;
    kvr_buf host_line;
    bool is_named;
    kvr_sockaddrs addresses;
    uint32_t good_address;
    double addresses_until_s;
    kvr_lookup *lookup;
    kvr_list busy;
    kvr_list idle; /* the most recently used is last */
    double idle_s;
    struct event *expiry;
};

static void connect_fetch(kvr_http_fetch *fetch);

static kvr_http_fetch *fetch_of(kvr_link *link) {
    return KVR_OWNER(link, kvr_http_fetch, link);
}

static void destroy(kvr_list *list, kvr_http_fetch *fetch) {
    kvr_list_remove(list, &fetch->link);
    kvr_conn_close(&fetch->conn);
    event_free(fetch->timer);
    kvr_buf_free(&fetch->head);
    kvr_buf_free(&fetch->reader.held);
    free(fetch);
}

void kvr_http_fetch_cancel(kvr_http_fetch *fetch) {
    if (fetch) {
        destroy(&fetch->client->busy, fetch);
    }
}

/* The timer reports it, so that no callback runs before kvr_http_fetch_start has returned. */
static void fail(kvr_http_fetch *fetch, kvr_fetch_result result, const char *failure) {
    kvr_buf_clear(&fetch->head);
    kvr_buf_puts(&fetch->head, fetch->state == HANDSHAKING ? "the TLS handshake failed: " : "");
    kvr_buf_puts(&fetch->head, failure);
    kvr_conn_close(&fetch->conn);
    fetch->state = FAILING;
    fetch->result = result;
    kvr_timer_set(fetch->timer, 0);
}

/* ---- The pool ----------------------------------------------------------------------------- */

static void on_expiry(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_client *client = context;
    double now_s = kvr_now_s();
    while (client->idle.first && fetch_of(client->idle.first)->deadline_s <= now_s) {
        destroy(&client->idle, fetch_of(client->idle.first));
    }
    if (client->idle.first) {
        kvr_timer_set(client->expiry, fetch_of(client->idle.first)->deadline_s - now_s);
    }
}

static void put_in_pool(kvr_http_fetch *fetch) {
    kvr_http_client *client = fetch->client;
    kvr_list_remove(&client->busy, &fetch->link);
    kvr_list_append(&client->idle, &fetch->link);
    if (fetch->deadline_s > 0) {
        evtimer_del(fetch->timer);
    }
    if (fetch->head.capacity > KEPT_HEAD_BYTES) {
        kvr_buf_free(&fetch->head);
    }
    fetch->state = IDLE;
    fetch->deadline_s = kvr_now_s() + client->idle_s;
    if (!evtimer_pending(client->expiry, NULL)) {
        kvr_timer_set(client->expiry, client->idle_s);
    }
}

static void empty_pool(kvr_http_client *client) {
    while (client->idle.first) {
        destroy(&client->idle, fetch_of(client->idle.first));
    }
}

/* A connection leaves the pool well before a server's "Keep-Alive: timeout=N" would close it. */
static void heed_keep_alive(kvr_http_client *client, kvr_http_headers headers) {
    static const char name[] = "timeout=";
    kvr_text value = kvr_http_header(headers, "keep-alive");
    const char *at = value.size > 0 ? memmem(value.data, value.size, name, strlen(name)) : NULL;
    if (!at) {
        return;
    }
    char number[24], *end; /* the header is not terminated */
    at += strlen(name);
    snprintf(number, sizeof number, "%.*s", (int)(value.data + value.size - at), at);
    double timeout_s = (double)strtoul(number, &end, 10);
    if (end > number) {
        client->idle_s = KVR_MIN(timeout_s / 2, IDLE_S);
    }
}

static kvr_http_fetch *take_from_pool(kvr_http_client *client, double now_s) {
    kvr_link *link = client->idle.last;
    if (!link || fetch_of(link)->deadline_s <= now_s) {
        return NULL;
    }
    kvr_list_remove(&client->idle, link);
    return fetch_of(link);
}

/* ---- The request -------------------------------------------------------------------------- */

/* What the socket has not yet taken of the head and the body. */
static size_t unsent_parts(const kvr_http_fetch *fetch, kvr_text parts[2]) {
    size_t of_head = KVR_MIN(fetch->sent, fetch->head.size);
    size_t of_body = fetch->sent - of_head;
    parts[0] = (kvr_text){fetch->head.data + of_head, fetch->head.size - of_head};
    parts[1] = of_body > 0 ? (kvr_text){fetch->body.data + of_body, fetch->body.size - of_body}
                           : fetch->body;
    return parts[0].size + parts[1].size;
}

/* The body goes from the caller's own bytes, so a server that reads slowly costs no copy. */
static void send_more(kvr_http_fetch *fetch) {
    kvr_text parts[2];
    if (unsent_parts(fetch, parts) > 0) {
        fetch->sent += kvr_conn_offer(&fetch->conn, parts, 2);
    }
}

/* The caller's body ends with the first callback. A server that has refused it needs no more. */
static void release_body(kvr_http_fetch *fetch, const kvr_http_response *response) {
    kvr_text parts[2];
    size_t unsent = unsent_parts(fetch, parts);
    if (unsent > 0 && (response->last || response->status >= KVR_HTTP_BAD_REQUEST)) {
        fetch->reader.keep_alive = false;
    } else if (unsent > 0) {
        kvr_conn_write(&fetch->conn, parts, 2);
    }
    fetch->body = (kvr_text){0};
    fetch->sent = fetch->head.size;
}

/* The callback may free anything, so all else is done first. */
static void report(kvr_http_fetch *fetch, const kvr_http_response *response) {
    kvr_http_callback callback = fetch->callback;
    void *context = fetch->context;
    kvr_buf held = {0};
    if (response->first) {
        release_body(fetch, response);
        heed_keep_alive(fetch->client, response->headers);
    }
    if (response->last) {
        held = fetch->reader.held;
        fetch->reader.held = (kvr_buf){0};
        if (response->result == KVR_FETCH_OK && fetch->reader.keep_alive && !fetch->conn.broken &&
            !kvr_conn_is_behind(&fetch->conn)) {
            put_in_pool(fetch);
        } else {
            kvr_http_fetch_cancel(fetch);
        }
    }
    callback(context, response);
    kvr_buf_free(&held);
}

/* A failed write needs no handling: the server may have answered early, and a read will tell. */
static void send_request(kvr_http_fetch *fetch) {
    fetch->state = EXCHANGING;
    fetch->delivered = true;
    if (fetch->deadline_s > 0) {
        kvr_timer_set(fetch->timer, fmax(fetch->deadline_s - kvr_now_s(), 0));
    }
    fetch->sent = 0;
    fetch->wire_start = fetch->conn.wire_bytes;
    send_more(fetch);
}

/* A close acknowledges all that its sender had received. A reset proves nothing, as the server may
 * have read the request and died before its host acknowledged it. */
static bool closed_before_request(const kvr_http_fetch *fetch, int cause) {
    uint64_t sent = fetch->conn.wire_bytes - fetch->wire_start;
    return sent == 0 || (cause == 0 && kvr_conn_unacknowledged(&fetch->conn) >= sent);
}

/* Whatever closed a pooled connection has probably closed the others too. */
static void replace_stale(kvr_http_fetch *fetch, int cause) {
    bool may_have_arrived = !closed_before_request(fetch, cause);
    empty_pool(fetch->client);
    fetch->delivered = may_have_arrived;
    if (may_have_arrived && !fetch->idempotent) {
        fail(fetch, KVR_FETCH_BROKEN, "the connection closed before a reply");
    } else {
        fetch->may_be_stale = false;
        connect_fetch(fetch);
    }
}

static void read_reply(kvr_http_fetch *fetch) {
    char bytes[READ_BYTES];
    ssize_t count = kvr_conn_read(&fetch->conn, bytes, sizeof bytes);
    if (count < 0 && fetch->may_be_stale) {
        replace_stale(fetch, errno);
    } else if (count < 0 && errno != 0) {
        fail(fetch, KVR_FETCH_BROKEN, kvr_conn_failure(&fetch->conn));
    } else if (count != 0) {
        kvr_http_head head;
        kvr_http_response response;
        fetch->may_be_stale = false;
        if (kvr_response_read(&fetch->reader, bytes, count < 0 ? 0 : (size_t)count, &head,
                              &response)) {
            response.delivered = true;
            report(fetch, &response);
        }
    }
}

/* ---- Connecting --------------------------------------------------------------------------- */

/* connect() gives EADDRNOTAVAIL both when ports have run out and when this host has no address of
 * that family. A datagram socket has ports of its own, so it tells the two apart. */
static bool has_route(const kvr_sockaddr *address) {
    int fd = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool found = fd < 0 || connect(fd, &address->any, sizeof *address) == 0;
    if (fd >= 0) {
        evutil_closesocket(fd);
    }
    return found;
}

static void try_next_address(kvr_http_fetch *fetch, int cause) {
    kvr_http_client *client = fetch->client;
    if (cause == EADDRNOTAVAIL && has_route(&client->addresses.items[fetch->address])) {
        fail(fetch, KVR_FETCH_EXHAUSTED, "no local port is free");
        return;
    }
    if (++fetch->addresses_tried < client->addresses.count) {
        connect_fetch(fetch);
        return;
    }
    client->addresses_until_s = 0;
    bool is_ours = cause == EMFILE || cause == ENFILE || cause == ENOBUFS || cause == ENOMEM;
    fail(fetch, is_ours ? KVR_FETCH_EXHAUSTED : KVR_FETCH_UNREACHABLE, strerror(cause));
}

static void shake_hands(kvr_http_fetch *fetch) {
    if (kvr_conn_shake_hands(&fetch->conn) < 0) {
        fail(fetch, KVR_FETCH_UNREACHABLE, kvr_conn_failure(&fetch->conn));
    } else if (!fetch->conn.handshaking) {
        send_request(fetch);
    }
}

static void start_tls(kvr_http_fetch *fetch) {
    const kvr_url *url = &fetch->client->url;
    double patience_s = CONNECT_S;
    if (fetch->deadline_s > 0) {
        patience_s = fmin(patience_s, fmax(fetch->deadline_s - kvr_now_s(), 0));
    }
    kvr_error error;
    fetch->state = HANDSHAKING;
    if (!kvr_conn_connect_tls(&fetch->conn, url->address.host, url->ca_file, patience_s, &error)) {
        fail(fetch, KVR_FETCH_UNREACHABLE, error.message);
    }
}

static void finish_connecting(kvr_http_fetch *fetch) {
    int cause = 0;
    socklen_t size = sizeof cause;
    getsockopt(fetch->conn.fd, SOL_SOCKET, SO_ERROR, &cause, &size);
    if (cause != 0) {
        try_next_address(fetch, cause);
        return;
    }
    fetch->client->good_address = fetch->address;
    event_del(fetch->conn.writable);
    evtimer_del(fetch->timer);
    if (fetch->client->url.tls) {
        start_tls(fetch);
    } else {
        send_request(fetch);
    }
}

static void on_readable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_fetch *fetch = context;
    if (fetch->state == IDLE) {
        char byte; /* TLS has messages of its own, which bring none */
        if (kvr_conn_read(&fetch->conn, &byte, 1) != 0) {
            destroy(&fetch->client->idle, fetch);
        }
    } else if (fetch->state == CONNECTING) {
        finish_connecting(fetch);
    } else if (fetch->state == HANDSHAKING) {
        shake_hands(fetch);
    } else {
        read_reply(fetch);
    }
}

static void on_writable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_fetch *fetch = context;
    if (fetch->state == CONNECTING) {
        finish_connecting(fetch);
    } else {
        kvr_conn_flush(&fetch->conn);
        if (fetch->state == EXCHANGING) {
            send_more(fetch);
        }
    }
}

static void report_failure(kvr_http_fetch *fetch) {
    kvr_buf cause = fetch->head;
    fetch->head = (kvr_buf){0};
    report(fetch,
           &(kvr_http_response){fetch->result, kvr_buf_string(&cause), .last = true,
                                .delivered = fetch->delivered,
                                .stale = fetch->may_be_stale && fetch->result == KVR_FETCH_BROKEN});
    kvr_buf_free(&cause);
}

static void on_timer(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_fetch *fetch = context;
    bool is_late = fetch->state == EXCHANGING || fetch->deadline_first;
    if (fetch->state == FAILING) {
        report_failure(fetch);
    } else if (!fetch->looked_again) { /* after a stall, the answer may be waiting unread */
        fetch->looked_again = true;
        kvr_timer_set(fetch->timer, 0);
    } else if (is_late) {
        fail(fetch, KVR_FETCH_TIMED_OUT, "no answer in time");
    } else if (fetch->state == RESOLVING) {
        fail(fetch, KVR_FETCH_UNREACHABLE, "the host's name was not resolved in time");
    } else {
        try_next_address(fetch, ETIMEDOUT);
    }
}

/* Returns 0, or why the connection failed at once. */
static int open_socket(kvr_http_fetch *fetch, const kvr_sockaddr *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return errno;
    }
    if (!kvr_descriptor_is_allowed(fd, KVR_FOR_TRAFFIC)) {
        evutil_closesocket(fd);
        return EMFILE;
    }
    kvr_socket_tune(fd);
    socklen_t size = address->any.sa_family == AF_INET ? sizeof address->four : sizeof address->six;
    if (connect(fd, &address->any, size) != 0 && errno != EINPROGRESS) {
        int cause = errno;
        evutil_closesocket(fd);
        return cause;
    }
    bool is_open =
        kvr_conn_open(&fetch->conn, fetch->client->base, fd, on_readable, on_writable, fetch);
    return is_open && event_add(fetch->conn.writable, NULL) == 0 ? 0 : ENOMEM;
}

/* A failed lookup keeps the addresses that were known, so an outage of DNS stops no traffic. */
static void on_resolved(void *context, const kvr_sockaddrs *addresses) {
    kvr_http_client *client = context;
    client->lookup = NULL;
    client->addresses_until_s = kvr_now_s() + ADDRESSES_S;
    if (addresses->count > 0) {
        client->addresses = *addresses;
    }
    for (kvr_link *link = client->busy.first; link; link = link->next) {
        if (fetch_of(link)->state == RESOLVING && addresses->count > 0) {
            connect_fetch(fetch_of(link));
        } else if (fetch_of(link)->state == RESOLVING) {
            fail(fetch_of(link), KVR_FETCH_UNREACHABLE, gai_strerror(addresses->failure));
        }
    }
}

static void connect_fetch(kvr_http_fetch *fetch) {
    kvr_http_client *client = fetch->client;
    double now_s = kvr_now_s();
    kvr_conn_close(&fetch->conn);
    if (client->is_named && !client->lookup &&
        (client->addresses.count == 0 || now_s >= client->addresses_until_s)) {
        client->lookup = kvr_lookup_start(client->base, &client->url.address, on_resolved, client);
    }
    fetch->deadline_first = fetch->deadline_s > 0 && fetch->deadline_s < now_s + CONNECT_S;
    kvr_timer_set(fetch->timer,
                  fetch->deadline_first ? KVR_MAX(fetch->deadline_s - now_s, 0) : CONNECT_S);
    if (client->addresses.count == 0) {
        fetch->state = RESOLVING;
        if (!client->lookup) {
            fail(fetch, KVR_FETCH_EXHAUSTED, "no thread or descriptor to resolve the host's name");
        }
        return;
    }
    fetch->state = CONNECTING;
    fetch->address = (fetch->addresses_tried ? fetch->address + 1 : client->good_address) %
                     client->addresses.count;
    int cause = open_socket(fetch, &client->addresses.items[fetch->address]);
    if (cause != 0) {
        try_next_address(fetch, cause);
    }
}

/* ---- The interface ------------------------------------------------------------------------ */

static kvr_http_fetch *new_fetch(kvr_http_client *client) {
    kvr_http_fetch *fetch = calloc(1, sizeof *fetch);
    if (!fetch) {
        return NULL;
    }
    fetch->client = client;
    fetch->timer = evtimer_new(client->base, on_timer, fetch);
    if (!fetch->timer) {
        free(fetch);
        return NULL;
    }
    return fetch;
}

static void put_head(kvr_buf *out, const kvr_http_client *client, const char *method,
                     const kvr_http_fetch_options *options) {
    kvr_buf_clear(out);
    kvr_buf_puts(out, method);
    kvr_buf_puts(out, " ");
    kvr_buf_puts(out, client->url.prefix);
    kvr_buf_add(out, options->path.data, options->path.size);
    kvr_buf_puts(out, " HTTP/1.1\r\n");
    kvr_buf_add(out, client->host_line.data, client->host_line.size);
    kvr_buf_add(out, options->headers.data, options->headers.size);
    if (options->body.size > 0 || method[0] == 'P') { /* POST, PUT and PATCH always have one */
        kvr_http_put_number(out, "Content-Length", options->body.size);
    }
    kvr_buf_puts(out, "\r\n");
}

kvr_http_fetch *kvr_http_fetch_start(kvr_http_client *client,
                                     const kvr_http_fetch_options *options) {
    const char *method = options->method ? options->method : "GET";
    double now_s = kvr_now_s();
    kvr_http_fetch *pooled = take_from_pool(client, now_s);
    kvr_http_fetch *fetch = pooled ? pooled : new_fetch(client);
    if (!fetch) {
        return NULL;
    }
    kvr_list_append(&client->busy, &fetch->link);
    put_head(&fetch->head, client, method, options);
    if (fetch->head.failed) {
        kvr_http_fetch_cancel(fetch);
        return NULL;
    }
    fetch->may_be_stale = pooled;
    fetch->idempotent =
        options->idempotent || strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
    fetch->delivered = fetch->looked_again = false;
    fetch->addresses_tried = 0;
    fetch->deadline_s = options->timeout_s > 0 ? now_s + options->timeout_s : 0;
    fetch->body = options->body;
    fetch->callback = options->callback;
    fetch->context = options->context;
    fetch->reader =
        (kvr_response_reader){.streamed = options->streamed,
                              .head_only = strcmp(method, "HEAD") == 0,
                              .max_body_bytes = options->max_body_bytes ? options->max_body_bytes
                                                                        : DEFAULT_MAX_BODY_BYTES};
    if (pooled) {
        send_request(fetch);
    } else {
        connect_fetch(fetch);
    }
    return fetch;
}

void kvr_http_fetch_pause(kvr_http_fetch *fetch, bool paused) {
    if (fetch->state == EXCHANGING) {
        kvr_conn_pause(&fetch->conn, paused);
    }
}

kvr_http_client *kvr_http_client_new(struct event_base *base, const kvr_url *url) {
    kvr_http_client *client = calloc(1, sizeof *client);
    if (!client) {
        return NULL;
    }
    client->base = base;
    client->url = *url;
    client->idle_s = IDLE_S;
    client->is_named = !kvr_places_of_number(&url->address, &client->addresses);
    client->expiry = evtimer_new(base, on_expiry, client);
    kvr_buf_puts(&client->host_line, "Host: ");
    kvr_address_write(&client->host_line, &url->address);
    kvr_buf_puts(&client->host_line, "\r\n");
    if (!client->expiry || client->host_line.failed) {
        kvr_http_client_free(client);
        return NULL;
    }
    return client;
}

void kvr_http_client_free(kvr_http_client *client) {
    if (!client) {
        return;
    }
    while (client->busy.first) {
        destroy(&client->busy, fetch_of(client->busy.first));
    }
    empty_pool(client);
    kvr_event_free(client->expiry);
    kvr_lookup_cancel(client->lookup);
    kvr_buf_free(&client->host_line);
    free(client);
}
