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
static const double ROLE_S = 2; /* between checks that the server is still a primary */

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
    bool authenticating; /* with the next: the replies that `speaking` awaits before PUBLISH's */
    bool asking_role;
    double role_due_s;
    bool has_role;
    bool has_heard;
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

/* A server's error can quote the command, and so the password. */
static void fail_on_error(kvr_store *store, const char *error) {
    const char *password = store->url.password;
    kvr_error reason;
    int size = (int)(password[0] ? strcspn(error, " ") : strlen(error));
    kvr_error_set(&reason, "it answered \"%.*s\"; check the user, password and channel", size,
                  error);
    fail(store, reason.message);
}

/* Returns true if the store should act on `reply`. */
static bool accept_reply(kvr_store *store, const redisReply *reply) {
    if (reply->type == REDIS_REPLY_ERROR) {
        fail_on_error(store, reply->str);
    }
    return store->stage != FAILING;
}

static void note_if_working(kvr_store *store) {
    if (store->stage == SUBSCRIBED && store->has_role && store->has_heard) {
        store->stage = WORKING;
        kvr_log(KVR_LOG_INFO, "sharing load through %s port %u, channel %s",
                store->url.address.host, store->url.address.port, store->url.channel);
    }
}

/* A replica takes PUBLISH, but passes it to no other server, so the load would be shared with only
 * some routers. A user who may not ask for the role gets the benefit of the doubt. */
static void take_role(kvr_store *store, const redisReply *reply) {
    const redisReply *role =
        reply->type == REDIS_REPLY_ARRAY && reply->elements > 0 ? reply->element[0] : NULL;
    if (role && role->type == REDIS_REPLY_STRING && strcmp(role->str, "slave") == 0) {
        fail(store, "it is a replica, which passes no message to its primary; name the primary");
    }
    store->has_role = true;
    note_if_working(store);
}

static void on_answer(void *context, const redisReply *reply) {
    kvr_store *store = context;
    if (store->authenticating) {
        store->authenticating = false;
        accept_reply(store, reply);
    } else if (store->asking_role) {
        store->asking_role = false;
        take_role(store, reply);
    } else if (accept_reply(store, reply) && reply->type == REDIS_REPLY_INTEGER) {
        store->publishing = false;
        store->handler.on_sent(store->handler.context);
    }
}

static void take_message(kvr_store *store, const redisReply *message) {
    store->has_heard = true;
    note_if_working(store);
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

static void open_link(kvr_store *store, kvr_redis_link *link, const kvr_sockaddr *address) {
    const kvr_store_url *url = &store->url;
    kvr_redis_link_open(link, store->base, url, address);
    if (url->user[0]) {
        kvr_redis_link_send(link, "AUTH %s %s", url->user, url->password);
    } else if (url->password[0]) {
        kvr_redis_link_send(link, "AUTH %s", url->password);
    }
}

/* Whatever fails quietly here ends in silence, which the timer notices. */
static void on_resolved(void *context, const kvr_sockaddrs *addresses) {
    kvr_store *store = context;
    store->lookup = NULL;
    if (addresses->count == 0) {
        fail(store, gai_strerror(addresses->failure));
        return;
    }
    const kvr_sockaddr *address = &addresses->items[store->failures % addresses->count];
    store->stage = CONNECTING;
    store->authenticating = store->url.user[0] || store->url.password[0];
    kvr_timer_set(store->timer, SILENCE_S);
    open_link(store, &store->listening, address);
    open_link(store, &store->speaking, address);
    kvr_redis_link_send(&store->listening, "SUBSCRIBE %s", store->url.channel);
}

static void close_links(kvr_store *store) {
    kvr_redis_link_close(&store->listening);
    kvr_redis_link_close(&store->speaking);
    store->publishing = store->asking_role = store->has_role = store->has_heard = false;
    store->role_due_s = 0;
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
    if (kvr_now_s() >= store->role_due_s) {
        store->role_due_s = kvr_now_s() + ROLE_S;
        store->asking_role = true;
        kvr_redis_link_send(&store->speaking, "ROLE");
    }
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
