#include "ports/proxy/pool.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/text.h"

static kvr_engine_client *add(kvr_client_pool *pool, kvr_text address, const char *ca_file,
                              uint64_t key) {
    kvr_url url;
    kvr_engine_client *engine = calloc(1, sizeof *engine);
    if (!engine || kvr_url_parse(address, &url, NULL) != KVR_OK) {
        free(engine);
        return NULL;
    }
    /* The file was checked at registration. If it has gone since, the handshake says so. */
    snprintf(url.ca_file, sizeof url.ca_file, "%s", ca_file ? ca_file : "");
    engine->key = key;
    engine->client = kvr_http_client_new(pool->base, &url);
    if (!engine->client || !kvr_table_put(&pool->by_url, key, engine)) {
        kvr_http_client_free(engine->client);
        free(engine);
        return NULL;
    }
    kvr_list_append(&pool->clients, &engine->link);
    return engine;
}

kvr_engine_client *kvr_client_pool_hold(kvr_client_pool *pool, kvr_text url, const char *ca_file) {
    uint64_t key = kvr_text_hash(url, kvr_text_hash(kvr_text_of(ca_file), 0));
    kvr_engine_client *engine = kvr_table_get(&pool->by_url, key);
    engine = engine ? engine : add(pool, url, ca_file, key);
    if (engine) {
        engine->users++;
    }
    return engine;
}

void kvr_engine_client_release(kvr_engine_client *engine) {
    if (engine) {
        engine->users--;
        engine->was_used = true;
    }
}

void kvr_client_pool_sweep(kvr_client_pool *pool) {
    for (kvr_link *link = pool->clients.first, *next; link; link = next) {
        next = link->next;
        kvr_engine_client *engine = KVR_OWNER(link, kvr_engine_client, link);
        if (engine->users > 0 || engine->was_used) {
            engine->was_used = false;
            continue;
        }
        kvr_list_remove(&pool->clients, link);
        kvr_table_delete(&pool->by_url, engine->key);
        kvr_http_client_free(engine->client);
        free(engine);
    }
}

void kvr_client_pool_free(kvr_client_pool *pool) {
    kvr_client_pool_sweep(pool);
    kvr_client_pool_sweep(pool);
    kvr_table_free(&pool->by_url);
}
