/* store.h: one publish-and-subscribe channel of a Valkey or Redis server. It never blocks, and it
 * reconnects by itself. */
#ifndef KVR_HA_SHARED_LOAD_STORE_H
#define KVR_HA_SHARED_LOAD_STORE_H

#include "ha/shared_load/store_url.h"

struct event_base;
typedef struct kvr_store kvr_store;

/* None may free the store. */
typedef struct {
    void (*on_up)(void *context); /* it has subscribed */
    void (*on_down)(void *context);
    void (*on_message)(void *context, kvr_text message); /* its own messages come back too */
    void (*on_sent)(void *context);                      /* it can publish again */
    void *context;
} kvr_store_handler;

/* While it is up, publish at least twice a second: silence is taken for a server that hangs.
 * NULL if memory ran out. */
kvr_store *kvr_store_new(struct event_base *base, const kvr_store_url *url,
                         const kvr_store_handler *handler);
void kvr_store_free(kvr_store *store);

/* It takes one message at a time, so that nothing piles up behind a slow server. */
bool kvr_store_can_publish(const kvr_store *store);

void kvr_store_publish(kvr_store *store, kvr_text message);

/* True once the server has passed on a message, until the connection fails. */
bool kvr_store_works(const kvr_store *store);

uint64_t kvr_store_failures(const kvr_store *store);

#endif
