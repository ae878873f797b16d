#include "ha/shared_load/redis_link.h"

#include <stdarg.h>

#include "core/base/timer.h"

static void fail(kvr_redis_link *link, const char *reason) {
    link->failed = true;
    if (link->readable && link->writable) {
        event_del(link->readable);
        event_del(link->writable);
    }
    link->on_failure(link->context, reason);
}

/* A socket that is still connecting takes nothing, and one that was refused says so here. */
static void on_writable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_redis_link *link = context;
    int done = 0;
    if (redisBufferWrite(link->redis, &done) != REDIS_OK) {
        fail(link, link->redis->errstr);
    } else if (!done) {
        event_add(link->writable, NULL);
    }
}

static void on_readable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_redis_link *link = context;
    void *reply = NULL;
    int status = redisBufferRead(link->redis);
    while (status == REDIS_OK && !link->failed &&
           (status = redisGetReplyFromReader(link->redis, &reply)) == REDIS_OK && reply) {
        link->on_reply(link->context, reply);
        freeReplyObject(reply);
    }
    if (link->failed) {
        return;
    }
    if (status != REDIS_OK) {
        fail(link, link->redis->errstr);
    } else if (link->redis->reader->len > KVR_MAX_REDIS_REPLY_BYTES) {
        fail(link, "a message is too large to be a load report");
    }
}

void kvr_redis_link_open(kvr_redis_link *link, struct event_base *base, const char *host,
                         int port) {
    link->redis = redisConnectNonBlock(host, port);
    if (!link->redis || link->redis->err) {
        fail(link, link->redis ? link->redis->errstr : "out of memory");
        return;
    }
    link->readable = event_new(base, link->redis->fd, EV_READ | EV_PERSIST, on_readable, link);
    link->writable = event_new(base, link->redis->fd, EV_WRITE, on_writable, link);
    if (!link->readable || !link->writable || event_add(link->readable, NULL) != 0) {
        fail(link, "out of memory");
    }
}

void kvr_redis_link_send(kvr_redis_link *link, const char *format, ...) {
    if (link->failed) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    int status = redisvAppendCommand(link->redis, format, arguments);
    va_end(arguments);
    if (status == REDIS_OK) {
        on_writable(link->redis->fd, EV_WRITE, link);
    } else {
        fail(link, link->redis->errstr);
    }
}

void kvr_redis_link_close(kvr_redis_link *link) {
    kvr_event_free(link->readable);
    kvr_event_free(link->writable);
    redisFree(link->redis);
    *link = (kvr_redis_link){link->on_reply, link->on_failure, .context = link->context};
}
