#include "ha/shared_load/store.h"

#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "ha/shared_load/redis_link.h"
#include "io/net/resolver.h"

static const double SILENCE_S = 2;
static const double RETRY_S = 0.5;

/* RESTING ─▶ RESOLVING ─▶ CONNECTING ─▶ SUBSCRIBED ─▶ WORKING, and from each to FAILING. A link
 * cannot be closed from its callbacks, so that waits for the timer. */
typedef enum { RESTING, RESOLVING, CONNECTING, SUBSCRIBED, WORKING, FAILING } stage;

struct kvr_store {
    struct event_base *base;
    kvr_store_url url;
    kvr_store_handler handler;
    stage stage;
    struct event *timer;
    kvr_lookup *lookup;
    kvr_redis_link listening; /* a connection that has subscribed may not publish, hence two */
    kvr_redis_link speaking;
    bool publishing;
    uint64_t failures;
    kvr_limiter limiter;
};

static void fail(void *context, const char *reason) {
    kvr_store *store = context;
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

/* Returns true if the store should act on `reply`. */
static bool accept_reply(kvr_store *store, const redisReply *reply) {
    if (reply->type == REDIS_REPLY_ERROR) {
        fail_on_complaint(store, reply->str);
    }
    return store->stage != FAILING;
}

/* PUBLISH answers with a number, and AUTH does not. */
static void on_answer(void *context, const redisReply *reply) {
    kvr_store *store = context;
    if (accept_reply(store, reply) && reply->type == REDIS_REPLY_INTEGER) {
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
static void on_push(void *context, const redisReply *reply) {
    kvr_store *store = context;
    if (!accept_reply(store, reply) || reply->type != REDIS_REPLY_ARRAY || reply->elements != 3) {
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

static void open_link(kvr_store *store, kvr_redis_link *link, const char *host) {
    const kvr_store_url *url = &store->url;
    kvr_redis_link_open(link, store->base, host, url->address.port);
    if (url->user[0]) {
        kvr_redis_link_send(link, "AUTH %s %s", url->user, url->password);
    } else if (url->password[0]) {
        kvr_redis_link_send(link, "AUTH %s", url->password);
    }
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
    if (getnameinfo(&place->any, sizeof *place, host, sizeof host, NULL, 0, NI_NUMERICHOST) == 0) {
        open_link(store, &store->listening, host);
        open_link(store, &store->speaking, host);
        kvr_redis_link_send(&store->listening, "SUBSCRIBE %s", store->url.channel);
    }
}

static void close_links(kvr_store *store) {
    kvr_redis_link_close(&store->listening);
    kvr_redis_link_close(&store->speaking);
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

void kvr_store_publish(kvr_store *store, kvr_text message) {
    store->publishing = true;
    kvr_redis_link_send(&store->speaking, "PUBLISH %s %b", store->url.channel, message.data,
                        message.size);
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
    store->listening = (kvr_redis_link){on_push, fail, .context = store};
    store->speaking = (kvr_redis_link){on_answer, fail, .context = store};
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
