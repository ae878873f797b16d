/* catalog.h: which workers serve the name that a client gives as its model. */
#ifndef KVR_PROXY_CATALOG_H
#define KVR_PROXY_CATALOG_H

#include "core/base/table.h"
#include "fleet/fleet.h"

/* The workers of one of the router's models that serve one name. */
typedef struct kvr_offer {
    const char *name;
    const char *model;
    const char *json;                /* its entry in an engine's /v1/models, or NULL */
    bool is_adapter;                 /* the name picks a cache of its own on those workers */
    KVR_ARRAY(kvr_worker *) workers; /* an instance's are side by side */
    struct kvr_offer *next;          /* of the same name, and another model */
} kvr_offer;

/* Set the first two fields, and zero the rest. */
typedef struct {
    kvr_fleet *fleet;
    const char *routing_group;
    uint64_t version;
    bool is_built;
    bool is_waiting; /* some engine has yet to say what it serves */
    bool has_many_models;
    kvr_table by_name;
    KVR_ARRAY(kvr_offer *) offers;
} kvr_catalog;

/* Brings it up to date with the fleet. Call it before the others: offers borrow from the fleet,
 * and last only until that changes. False if memory ran out. */
bool kvr_catalog_update(kvr_catalog *catalog);
void kvr_catalog_free(kvr_catalog *catalog);

/* Finds a model or an adapter, named in vLLM's way or SGLang's, and sets `lora_name` to the
 * adapter or to an absent text. If the fleet has only one model, that also stands for an absent
 * `model`, and for an unknown one unless the engine is vLLM. */
const kvr_offer *kvr_catalog_find(const kvr_catalog *catalog, kvr_text model, kvr_text lora_path,
                                  kvr_text *lora_name);

/* Whether the instance is the proxy's to use. */
bool kvr_catalog_covers(const kvr_catalog *catalog, const kvr_instance *instance);

/* Append the body of /v1/models, or of /v1/models/{name}. The second is false if it is unknown. */
void kvr_catalog_write_models(const kvr_catalog *catalog, kvr_buf *out);
bool kvr_catalog_write_model(const kvr_catalog *catalog, kvr_text name, kvr_buf *out);

static inline kvr_member *kvr_offer_member(const kvr_offer *offer, size_t position) {
    return kvr_worker_context(offer->workers.items[position]);
}

#endif
