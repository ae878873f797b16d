/* redis_link.h: one connection to a Valkey or Redis server, on the event loop.
 *
 * hiredis formats the commands and reads the replies, and the connection is our own, so TLS needs
 * no second stack. hiredis's asynchronous layer aborts the process on a reply that it did not
 * expect, such as the greeting of another kind of server. */
#ifndef KVR_HA_SHARED_LOAD_REDIS_LINK_H
#define KVR_HA_SHARED_LOAD_REDIS_LINK_H

#include <hiredis/hiredis.h>

#include "ha/shared_load/store_url.h"
#include "io/net/conn.h"
#include "io/net/resolver.h"

enum { KVR_MAX_REDIS_REPLY_BYTES = 4 << 20 };

/* Set the first three, and zero the rest. The callbacks may not close it. */
typedef struct {
    void (*on_reply)(void *context, const redisReply *reply);
    void (*on_failure)(void *context, const char *reason); /* no callback follows */
    void *context;
    kvr_conn conn;
    redisReader *reader;
    bool failed;
} kvr_redis_link;

/* Connects to one of the URL's addresses. This and the next may call `on_failure` before they
 * return. */
void kvr_redis_link_open(kvr_redis_link *link, struct event_base *base, const kvr_store_url *url,
                         const kvr_sockaddr *address);

/* Takes hiredis's format. It writes at once if it can, as the loop's next turn may be a long
 * request away. */
void kvr_redis_link_send(kvr_redis_link *link, const char *format, ...);

/* It can then be opened again. Accepts one that is closed. */
void kvr_redis_link_close(kvr_redis_link *link);

#endif
