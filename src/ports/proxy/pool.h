/* pool.h: the proxy's connections to the engines, by URL. */
#ifndef KVR_PORTS_PROXY_POOL_H
#define KVR_PORTS_PROXY_POOL_H

#include "core/base/list.h"
#include "core/base/table.h"
#include "io/http/client.h"

/* One engine's connections. They outlive its registration, so removing a worker cuts no stream. */
typedef struct {
    kvr_link link;
    uint64_t key;
    kvr_http_client *client;
    size_t users;
    bool was_used; /* since the last sweep */
} kvr_engine_client;

/* Set `base`, and zero the rest. */
typedef struct {
    struct event_base *base;
    kvr_table by_url;
    kvr_list clients;
} kvr_client_pool;

/* Finds or makes the client, and holds it until kvr_engine_client_release. NULL on failure. */
kvr_engine_client *kvr_client_pool_hold(kvr_client_pool *pool, kvr_text url, const char *ca_file);

/* Accepts NULL. */
void kvr_engine_client_release(kvr_engine_client *engine);

/* Frees the clients that nobody has held since the last sweep. */
void kvr_client_pool_sweep(kvr_client_pool *pool);

/* Every client must have been released. */
void kvr_client_pool_free(kvr_client_pool *pool);

#endif
