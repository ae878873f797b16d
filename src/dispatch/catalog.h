/* catalog.h: which workers serve the name that a client gives as its model. */
#ifndef KVR_DISPATCH_CATALOG_H
#define KVR_DISPATCH_CATALOG_H

#include "dispatch/memo.h"
#include "fleet/fleet.h"

/* The workers that serve one name. They can belong to several of the router's models. */
typedef struct {
    const char *name;
    const char *model;               /* the first of `models` */
    KVR_ARRAY(const char *) models;  /* the router's names for its workers' models */
    const char *json;                /* its entry in an engine's /v1/models, or NULL */
    bool has_own_cache;              /* so the name is also the request's `lora_name` */
    bool is_adapter;                 /* an engine lists it under a parent */
    KVR_ARRAY(kvr_worker *) workers; /* an instance's are side by side */
    size_t listed_count;             /* the first workers list the name; the rest could load it */
} kvr_model_pool;

/* Set the first two fields, and zero the rest. */
typedef struct {
    kvr_fleet *fleet;
    const char *routing_group;
    uint64_t version;
    bool is_built;
    bool is_waiting; /* some engine has yet to say what it serves */
    bool has_many_models;
    kvr_table by_name;
    KVR_ARRAY(kvr_model_pool *) pools;
    kvr_model_pool resolvers; /* the workers that may load an adapter when a request names it */
    kvr_memo on_demand;       /* by such an adapter's name, the model that loaded it */
} kvr_catalog;

/* Brings it up to date with the fleet. Call it before the others: pools borrow from the fleet,
 * and last only until the next call. False if memory ran out. */
bool kvr_catalog_update(kvr_catalog *catalog);
void kvr_catalog_free(kvr_catalog *catalog);

/* Finds a model or an adapter, named in any engine's way, and sets `lora_name` to the adapter or to
 * an absent text. If the fleet has only one model, that also stands for an absent `model`, and for
 * an unknown one if its engines take any name. NULL means that the engines' lists may be stale. */
const kvr_model_pool *kvr_catalog_find(const kvr_catalog *catalog, kvr_text model,
                                       kvr_text lora_path, kvr_text *lora_name);

/* The same once the lists are fresh. A name that is still unknown goes to the workers that might
 * load it, in a pool whose `listed_count` is 0 or that is not the adapter's own. */
const kvr_model_pool *kvr_catalog_find_unlisted(const kvr_catalog *catalog, kvr_text model,
                                                kvr_text lora_path, kvr_text *lora_name);

/* The instance has served a request for this adapter. If it does not list the adapter, it loads
 * adapters on demand, and so will its model's other workers. */
void kvr_catalog_note_served(kvr_catalog *catalog, const kvr_instance *instance,
                             kvr_text lora_name);

/* The name of some model, for a request that needs none; or NULL if no engine is ready. */
const char *kvr_catalog_any_model(const kvr_catalog *catalog);

/* Whether the instance is the proxy's to use. */
bool kvr_catalog_covers(const kvr_catalog *catalog, const kvr_instance *instance);

/* Append the body of /v1/models, or of /v1/models/{name}. The second is false if it is unknown. */
void kvr_catalog_write_models(const kvr_catalog *catalog, kvr_buf *out);
bool kvr_catalog_write_model(const kvr_catalog *catalog, kvr_text name, kvr_buf *out);

static inline kvr_fleet_rank *kvr_model_pool_rank(const kvr_model_pool *pool, size_t position) {
    return kvr_worker_context(pool->workers.items[position]);
}

/* Whether the pool is an adapter's, and the worker has that loaded now. */
bool kvr_model_pool_has_adapter(const kvr_model_pool *pool, size_t position);

#endif
