/* redis_link.h: one connection to a Valkey or Redis server, on the event loop.
 *
 * It drives hiredis's non-blocking context. The asynchronous layer above that aborts the process on
 * a reply that it did not expect, such as the greeting of another kind of server. */
#ifndef KVR_REPLICA_REDIS_LINK_H
#define KVR_REPLICA_REDIS_LINK_H

#include <hiredis/hiredis.h>
#include <stdbool.h>

struct event_base;

enum { KVR_MAX_REDIS_REPLY_BYTES = 4 << 20 };

/* Set the first three, and zero the rest. The callbacks may not close it. */
typedef struct {
    void (*on_reply)(void *context, const redisReply *reply);
    void (*on_failure)(void *context, const char *reason); /* no callback follows */
    void *context;
    redisContext *redis;
    struct event *readable;
    struct event *writable;
    bool failed;
} kvr_redis_link;

/* `host` is a number: given a name, hiredis would block on it. This and the next may call
 * `on_failure` before they return. */
void kvr_redis_link_open(kvr_redis_link *link, struct event_base *base, const char *host, int port);

/* Takes hiredis's format. It writes at once if it can, as the loop's next turn may be a long
 * request away. */
void kvr_redis_link_send(kvr_redis_link *link, const char *format, ...);

/* It can then be opened again. Accepts one that is closed. */
void kvr_redis_link_close(kvr_redis_link *link);

#endif
