#include "io/http/client.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/list.h"
#include "core/base/timer.h"
#include "io/http/channel.h"
#include "io/http/response.h"
#include "io/net/resolver.h"

enum {
    READ_BYTES = 64 << 10,
    KEPT_HEAD_BYTES = 4096,
    DEFAULT_MAX_BODY_BYTES = 128 << 20,
    CONNECT_S = 5,
    IDLE_S = 3,   /* vLLM and SGLang close an idle connection after 5 s, without saying so */
    PLACES_S = 30 /* how long a name's addresses are used before it is looked up again */
};

typedef enum { RESOLVING, CONNECTING, EXCHANGING, FAILING, IDLE } fetch_state;

/* A connection carries one fetch at a time, so the two are one struct. */
struct kvr_http_fetch {
    kvr_link link;
    kvr_http_client *client;
    kvr_channel channel;
    struct event *timer;
    fetch_state state;
    bool may_be_stale;   /* it came from the pool, and has brought no byte since */
    bool deadline_first; /* the deadline comes before the limit on connecting */
    uint32_t place;
    uint32_t places_tried;
    double deadline_s; /* 0 if none; while idle, when it expires */
    kvr_buf head;
    kvr_text body;
    kvr_response_reader reader;
    kvr_http_callback callback;
    void *context;
    kvr_fetch_result result; /* while failing */
    const char *failure;
};

struct kvr_http_client {
    struct event_base *base;
    kvr_url url;
    kvr_buf host_line;
    bool is_named;
    kvr_places places;
    uint32_t good_place;
    double places_until_s;
    kvr_lookup *lookup;
    kvr_list busy;
    kvr_list idle; /* the most recently used is last */
    struct event *expiry;
};

static void connect_fetch(kvr_http_fetch *fetch);

static kvr_http_fetch *fetch_of(kvr_link *link) {
    return KVR_OWNER(link, kvr_http_fetch, link);
}

static void destroy(kvr_list *list, kvr_http_fetch *fetch) {
    kvr_list_remove(list, &fetch->link);
    kvr_channel_close(&fetch->channel);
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
    kvr_channel_close(&fetch->channel);
    fetch->state = FAILING;
    fetch->result = result;
    fetch->failure = failure;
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
    fetch->deadline_s = kvr_now_s() + IDLE_S;
    if (!evtimer_pending(client->expiry, NULL)) {
        kvr_timer_set(client->expiry, IDLE_S);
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

/* ---- The exchange ------------------------------------------------------------------------- */

/* The callback may free anything, so all else is done first. */
static void report(kvr_http_fetch *fetch, const kvr_http_response *response) {
    kvr_http_callback callback = fetch->callback;
    void *context = fetch->context;
    kvr_buf held = {0};
    if (response->last) {
        held = fetch->reader.held;
        fetch->reader.held = (kvr_buf){0};
        if (response->result == KVR_FETCH_OK && fetch->reader.keep_alive &&
            !fetch->channel.broken && !kvr_channel_is_behind(&fetch->channel)) {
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
    if (fetch->deadline_s > 0) {
        kvr_timer_set(fetch->timer, KVR_MAX(fetch->deadline_s - kvr_now_s(), 0));
    }
    kvr_channel_write(&fetch->channel, (kvr_text[]){kvr_buf_text(&fetch->head), fetch->body}, 2);
}

static void read_reply(kvr_http_fetch *fetch) {
    char bytes[READ_BYTES];
    ssize_t count = kvr_channel_read(&fetch->channel, bytes, sizeof bytes);
    if (count < 0 && fetch->may_be_stale) {
        fetch->may_be_stale = false;
        connect_fetch(fetch);
    } else if (count < 0 && errno != 0) {
        fail(fetch, KVR_FETCH_BROKEN, strerror(errno));
    } else if (count != 0) {
        kvr_http_head head;
        kvr_http_response response;
        fetch->may_be_stale = false;
        if (kvr_response_read(&fetch->reader, bytes, count < 0 ? 0 : (size_t)count, &head,
                              &response)) {
            report(fetch, &response);
        }
    }
}

/* ---- Connecting --------------------------------------------------------------------------- */

static void try_next_place(kvr_http_fetch *fetch, int cause) {
    kvr_http_client *client = fetch->client;
    if (++fetch->places_tried < client->places.count) {
        connect_fetch(fetch);
        return;
    }
    client->places_until_s = 0;
    bool is_ours = cause == EMFILE || cause == ENFILE || cause == ENOBUFS || cause == ENOMEM;
    fail(fetch, is_ours ? KVR_FETCH_EXHAUSTED : KVR_FETCH_UNREACHABLE, strerror(cause));
}

static void finish_connecting(kvr_http_fetch *fetch) {
    int cause = 0;
    socklen_t size = sizeof cause;
    getsockopt(fetch->channel.fd, SOL_SOCKET, SO_ERROR, &cause, &size);
    if (cause != 0) {
        try_next_place(fetch, cause);
        return;
    }
    fetch->client->good_place = fetch->place;
    event_del(fetch->channel.writable);
    evtimer_del(fetch->timer);
    send_request(fetch);
}

static void on_readable(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_fetch *fetch = context;
    if (fetch->state == IDLE) {
        destroy(&fetch->client->idle, fetch);
    } else if (fetch->state == CONNECTING) {
        finish_connecting(fetch);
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
        kvr_channel_flush(&fetch->channel);
    }
}

static void on_timer(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_http_fetch *fetch = context;
    bool is_late = fetch->state == EXCHANGING || fetch->deadline_first;
    if (fetch->state == FAILING) {
        report(fetch, &(kvr_http_response){fetch->result, fetch->failure, .last = true});
    } else if (is_late) {
        fail(fetch, KVR_FETCH_TIMED_OUT, "no answer in time");
    } else if (fetch->state == RESOLVING) {
        fail(fetch, KVR_FETCH_UNREACHABLE, "the host's name was not resolved in time");
    } else {
        try_next_place(fetch, ETIMEDOUT);
    }
}

/* Returns 0, or why the connection failed at once. */
static int open_socket(kvr_http_fetch *fetch, const kvr_place *place) {
    int fd = socket(place->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return errno;
    }
    if (kvr_descriptor_is_reserved(fd)) {
        evutil_closesocket(fd);
        return EMFILE;
    }
    kvr_socket_tune(fd);
    socklen_t size = place->any.sa_family == AF_INET ? sizeof place->four : sizeof place->six;
    if (connect(fd, &place->any, size) != 0 && errno != EINPROGRESS) {
        int cause = errno;
        evutil_closesocket(fd);
        return cause;
    }
    bool is_open =
        kvr_channel_open(&fetch->channel, fetch->client->base, fd, on_readable, on_writable, fetch);
    return is_open && event_add(fetch->channel.writable, NULL) == 0 ? 0 : ENOMEM;
}

/* A failed lookup keeps the addresses that were known, so an outage of DNS stops no traffic. */
static void on_resolved(void *context, const kvr_places *places) {
    kvr_http_client *client = context;
    client->lookup = NULL;
    client->places_until_s = kvr_now_s() + PLACES_S;
    if (places->count > 0) {
        client->places = *places;
    }
    for (kvr_link *link = client->busy.first; link; link = link->next) {
        if (fetch_of(link)->state == RESOLVING && places->count > 0) {
            connect_fetch(fetch_of(link));
        } else if (fetch_of(link)->state == RESOLVING) {
            fail(fetch_of(link), KVR_FETCH_UNREACHABLE, gai_strerror(places->failure));
        }
    }
}

static void connect_fetch(kvr_http_fetch *fetch) {
    kvr_http_client *client = fetch->client;
    double now_s = kvr_now_s();
    kvr_channel_close(&fetch->channel);
    if (client->is_named && !client->lookup &&
        (client->places.count == 0 || now_s >= client->places_until_s)) {
        client->lookup = kvr_lookup_start(client->base, &client->url.address, on_resolved, client);
    }
    fetch->deadline_first = fetch->deadline_s > 0 && fetch->deadline_s < now_s + CONNECT_S;
    kvr_timer_set(fetch->timer,
                  fetch->deadline_first ? KVR_MAX(fetch->deadline_s - now_s, 0) : CONNECT_S);
    if (client->places.count == 0) {
        fetch->state = RESOLVING;
        if (!client->lookup) {
            fail(fetch, KVR_FETCH_EXHAUSTED, "no thread or descriptor to resolve the host's name");
        }
        return;
    }
    fetch->state = CONNECTING;
    fetch->place =
        (fetch->places_tried ? fetch->place + 1 : client->good_place) % client->places.count;
    int cause = open_socket(fetch, &client->places.items[fetch->place]);
    if (cause != 0) {
        try_next_place(fetch, cause);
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
    fetch->places_tried = 0;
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
    if (fetch->state == EXCHANGING && paused) {
        event_del(fetch->channel.readable);
    } else if (fetch->state == EXCHANGING) {
        event_add(fetch->channel.readable, NULL);
    }
}

kvr_http_client *kvr_http_client_new(struct event_base *base, const kvr_url *url) {
    kvr_http_client *client = calloc(1, sizeof *client);
    if (!client) {
        return NULL;
    }
    client->base = base;
    client->url = *url;
    client->is_named = !kvr_places_of_number(&url->address, &client->places);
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
    while (client->idle.first) {
        destroy(&client->idle, fetch_of(client->idle.first));
    }
    kvr_event_free(client->expiry);
    kvr_lookup_cancel(client->lookup);
    kvr_buf_free(&client->host_line);
    free(client);
}
