#include "replica/store.h"

#include <hiredis/adapters/libevent.h>
#include <netdb.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/status.h"
#include "base/timer.h"
#include "http/resolver.h"

static const double SILENCE_S = 2;
static const double RETRY_S = 0.5;

/* A connection that has subscribed may not publish, hence two. */
enum { LISTENING, SPEAKING, LINK_COUNT };

/* RESTING ─▶ RESOLVING ─▶ CONNECTING ─▶ SUBSCRIBED ─▶ WORKING, and from each to FAILING. hiredis
 * cannot free a connection from all of its callbacks, so that waits for the timer. */
typedef enum { RESTING, RESOLVING, CONNECTING, SUBSCRIBED, WORKING, FAILING } stage;

struct kvr_store {
    struct event_base *base;
    kvr_store_url url;
    kvr_store_handler handler;
    stage stage;
    struct event *timer;
    kvr_lookup *lookup;
    redisAsyncContext *links[LINK_COUNT];
    bool publishing;
    uint64_t failures;
    kvr_limiter limiter;
};

static void fail(kvr_store *store, const char *reason) {
    if (store->stage == FAILING) {
        return;
    }
    if (store->stage == WORKING) {
        store->limiter = (kvr_limiter){0};
    }
    store->stage = FAILING;
    store->failures++;
    kvr_log_limited(&store->limiter, kvr_now_s(), KVR_LOG_WARN,
                    "the load store at %s port %u failed: %s; routing by this replica's own load "
                    "until it is back",
                    store->url.address.host, store->url.address.port, reason);
    kvr_timer_set(store->timer, 0);
}

/* A server's complaint can quote the command, and so the password. */
static void fail_on_complaint(kvr_store *store, const char *complaint) {
    const char *password = store->url.password;
    kvr_error reason;
    int size = (int)(password[0] ? strcspn(complaint, " ") : strlen(complaint));
    kvr_error_set(&reason, "it answered \"%.*s\"; check the user, password and channel", size,
                  complaint);
    fail(store, reason.message);
}

/* Returns the store, if it should act on `reply`. */
static kvr_store *accept_reply(const redisAsyncContext *link, const redisReply *reply) {
    kvr_store *store = link->data;
    if (store && reply && reply->type == REDIS_REPLY_ERROR) {
        fail_on_complaint(store, reply->str);
    }
    return store && reply && store->stage != FAILING ? store : NULL;
}

static void on_authenticated(redisAsyncContext *link, void *reply, void *unused) {
    (void)unused;
    accept_reply(link, reply);
}

static void on_published(redisAsyncContext *link, void *reply, void *unused) {
    (void)unused;
    kvr_store *store = accept_reply(link, reply);
    if (store) {
        store->publishing = false;
        store->handler.on_sent(store->handler.context);
    }
}

static void take_message(kvr_store *store, const redisReply *message) {
    if (store->stage == SUBSCRIBED) {
        store->stage = WORKING;
        kvr_log(KVR_LOG_INFO, "sharing load through %s port %u, channel %s",
                store->url.address.host, store->url.address.port, store->url.channel);
    }
    store->handler.on_message(store->handler.context, (kvr_text){message->str, message->len});
}

/* Gets ["subscribe", channel, count] once, and then ["message", channel, text]. */
static void on_push(redisAsyncContext *link, void *answer, void *unused) {
    (void)unused;
    const redisReply *reply = answer;
    kvr_store *store = accept_reply(link, reply);
    if (!store || reply->type != REDIS_REPLY_ARRAY || reply->elements != 3) {
        return;
    }
    kvr_timer_set(store->timer, SILENCE_S);
    if (store->stage == CONNECTING) {
        store->stage = SUBSCRIBED;
        store->handler.on_up(store->handler.context);
    } else if (reply->element[2]->type == REDIS_REPLY_STRING) {
        take_message(store, reply->element[2]);
    }
}

/* hiredis frees the link when this returns. */
static void on_closed(const redisAsyncContext *link, int status) {
    (void)status;
    kvr_store *store = link->data;
    if (store) {
        store->links[store->links[LISTENING] == link ? LISTENING : SPEAKING] = NULL;
        fail(store, link->err ? link->errstr : "the connection was closed");
    }
}

static void on_connected(const redisAsyncContext *link, int status) {
    if (status != REDIS_OK) {
        on_closed(link, status);
    }
}

static int authenticate(redisAsyncContext *link, const kvr_store_url *url) {
    if (url->user[0]) {
        return redisAsyncCommand(link, on_authenticated, NULL, "AUTH %s %s", url->user,
                                 url->password);
    }
    return url->password[0]
               ? redisAsyncCommand(link, on_authenticated, NULL, "AUTH %s", url->password)
               : REDIS_OK;
}

/* `host` is a number: given a name, hiredis would block on it. */
static bool open_link(kvr_store *store, size_t which, const char *host) {
    redisAsyncContext *link = redisAsyncConnect(host, store->url.address.port);
    store->links[which] = link;
    if (!link || link->err || redisLibeventAttach(link, store->base) != REDIS_OK) {
        fail(store, link && link->err ? link->errstr : "out of memory");
        return false;
    }
    link->data = store;
    redisAsyncSetConnectCallback(link, on_connected);
    redisAsyncSetDisconnectCallback(link, on_closed);
    return authenticate(link, &store->url) == REDIS_OK;
}

/* Whatever fails quietly here ends in silence, which the timer notices. */
static void on_resolved(void *context, const kvr_places *places) {
    kvr_store *store = context;
    store->lookup = NULL;
    if (places->count == 0) {
        fail(store, gai_strerror(places->failure));
        return;
    }
    const kvr_place *place = &places->items[store->failures % places->count];
    char host[NI_MAXHOST];
    store->stage = CONNECTING;
    kvr_timer_set(store->timer, SILENCE_S);
    if (getnameinfo(&place->any, sizeof *place, host, sizeof host, NULL, 0, NI_NUMERICHOST) == 0 &&
        open_link(store, LISTENING, host) && open_link(store, SPEAKING, host)) {
        redisAsyncCommand(store->links[LISTENING], on_push, NULL, "SUBSCRIBE %s",
                          store->url.channel);
    }
}

static void close_links(kvr_store *store) {
    for (size_t i = 0; i < LINK_COUNT; i++) {
        if (store->links[i]) {
            store->links[i]->data = NULL;
            redisAsyncFree(store->links[i]);
            store->links[i] = NULL;
        }
    }
    store->publishing = false;
}

static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_store *store = context;
    if (store->stage == RESTING) {
        store->stage = RESOLVING;
        store->lookup = kvr_lookup_start(store->base, &store->url.address, on_resolved, store);
        if (!store->lookup) {
            fail(store, "out of memory, descriptors or threads");
        }
    } else if (store->stage == FAILING) {
        close_links(store);
        store->stage = RESTING;
        kvr_timer_set(store->timer, RETRY_S);
        store->handler.on_down(store->handler.context);
    } else {
        fail(store, "it does not answer");
    }
}

bool kvr_store_can_publish(const kvr_store *store) {
    return (store->stage == SUBSCRIBED || store->stage == WORKING) && !store->publishing;
}

/* It writes at once, as the loop's next turn may be a long request away. */
void kvr_store_publish(kvr_store *store, kvr_text message) {
    store->publishing = true;
    if (redisAsyncCommand(store->links[SPEAKING], on_published, NULL, "PUBLISH %s %b",
                          store->url.channel, message.data, message.size) != REDIS_OK) {
        fail(store, "out of memory");
    } else if (store->stage == WORKING) {
        redisAsyncHandleWrite(store->links[SPEAKING]);
    }
}

bool kvr_store_works(const kvr_store *store) {
    return store->stage == WORKING;
}

uint64_t kvr_store_failures(const kvr_store *store) {
    return store->failures;
}

kvr_store *kvr_store_new(struct event_base *base, const kvr_store_url *url,
                         const kvr_store_handler *handler) {
    kvr_store *store = malloc(sizeof *store);
    struct event *timer = store ? evtimer_new(base, on_timer, store) : NULL;
    if (!timer) {
        free(store);
        return NULL;
    }
    *store = (kvr_store){.base = base, .url = *url, .handler = *handler, .timer = timer};
    kvr_timer_set(timer, 0);
    return store;
}

void kvr_store_free(kvr_store *store) {
    if (store) {
        kvr_lookup_cancel(store->lookup);
        close_links(store);
        event_free(store->timer);
        free(store);
    }
}
