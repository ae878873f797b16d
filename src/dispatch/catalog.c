#include "dispatch/catalog.h"

#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"
#include "io/json/writer.h"

static kvr_offer *first_named(const kvr_catalog *catalog, kvr_text name) {
    kvr_offer *offer = kvr_table_get(&catalog->by_name, kvr_hash(name.data, name.size, 0));
    return offer && kvr_text_is(name, offer->name) ? offer : NULL;
}

static kvr_offer *offer_for(kvr_catalog *catalog, const char *name, const char *model) {
    kvr_offer *first = first_named(catalog, kvr_text_of(name));
    for (kvr_offer *offer = first; offer; offer = offer->next) {
        if (strcmp(offer->model, model) == 0) {
            return offer;
        }
    }
    kvr_offer *offer = malloc(sizeof *offer);
    if (!offer || !KVR_PUSH(catalog->offers, offer)) {
        free(offer);
        return NULL;
    }
    *offer = (kvr_offer){.name = name, .model = model, .next = first};
    return kvr_table_put(&catalog->by_name, kvr_hash(name, strlen(name), 0), offer) ? offer : NULL;
}

static bool add_name(kvr_catalog *catalog, const kvr_instance *instance, const char *name,
                     const char *json, bool is_adapter) {
    kvr_offer *offer = offer_for(catalog, name, instance->model);
    if (!offer || !KVR_RESERVE(offer->workers, offer->workers.count + instance->members.count)) {
        return false;
    }
    offer->json = offer->json ? offer->json : json;
    offer->is_adapter |= is_adapter;
    size_t count = offer->workers.count;
    bool is_there = count > 0 && kvr_offer_member(offer, count - 1)->instance == instance;
    for (size_t i = 0; i < instance->members.count && !is_there; i++) {
        offer->workers.items[offer->workers.count++] = instance->members.items[i]->worker;
    }
    return true;
}

/* vLLM's further names are aliases, while Ollama's are models that share nothing. SGLang takes an
 * adapter's name only after a colon. */
static bool has_own_cache(const kvr_facts *facts, const kvr_served_model *served) {
    if (served->parent) {
        return facts->kind != KVR_ENGINE_SGLANG;
    }
    return facts->kind == KVR_ENGINE_OTHER && facts->models.count > 1 && !facts->renders &&
           !facts->tokenizes;
}

static bool add_instance(kvr_catalog *catalog, const kvr_instance *instance) {
    const kvr_facts *facts = kvr_probe_facts(instance->probe);
    for (size_t i = 0; i < facts->models.count; i++) {
        const kvr_served_model *served = &facts->models.items[i];
        if (!add_name(catalog, instance, served->name, served->json,
                      has_own_cache(facts, served))) {
            return false;
        }
    }
    if (!add_name(catalog, instance, instance->model, NULL, false)) {
        return false;
    }
    catalog->has_many_models |= strcmp(catalog->offers.items[0]->model, instance->model) != 0;
    return true;
}

bool kvr_catalog_covers(const kvr_catalog *catalog, const kvr_instance *instance) {
    return instance->probe && strcmp(instance->routing_group, catalog->routing_group) == 0;
}

void kvr_catalog_free(kvr_catalog *catalog) {
    for (size_t i = 0; i < catalog->offers.count; i++) {
        free(catalog->offers.items[i]->workers.items);
        free(catalog->offers.items[i]);
    }
    free(catalog->offers.items);
    kvr_table_free(&catalog->by_name);
    *catalog = (kvr_catalog){.fleet = catalog->fleet, .routing_group = catalog->routing_group};
}

bool kvr_catalog_update(kvr_catalog *catalog) {
    uint64_t version = kvr_fleet_version(catalog->fleet);
    if (catalog->is_built && catalog->version == version) {
        return true;
    }
    kvr_catalog_free(catalog);
    for (size_t i = 0; i < kvr_fleet_count(catalog->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(catalog->fleet, i);
        if (!kvr_catalog_covers(catalog, instance)) {
            continue;
        }
        if (instance->members.count == 0) {
            catalog->is_waiting = true;
        } else if (!add_instance(catalog, instance)) {
            kvr_catalog_free(catalog);
            return false;
        }
    }
    catalog->version = version;
    catalog->is_built = true;
    return true;
}

static size_t count_up(const kvr_offer *offer) {
    size_t count = 0;
    for (size_t i = 0; i < offer->workers.count; i++) {
        count += kvr_member_state(kvr_offer_member(offer, i)) == KVR_WORKER_UP;
    }
    return count;
}

/* The router chooses within one model, so a name that several have goes to the strongest. */
static const kvr_offer *best_named(const kvr_catalog *catalog, kvr_text name) {
    const kvr_offer *best = name.size > 0 ? first_named(catalog, name) : NULL;
    for (const kvr_offer *other = best ? best->next : NULL; other; other = other->next) {
        best = count_up(other) >= count_up(best) ? other : best;
    }
    return best;
}

static kvr_engine_kind kind_of(const kvr_offer *offer) {
    return kvr_probe_facts(kvr_offer_member(offer, 0)->instance->probe)->kind;
}

/* NULL if there are several. */
static const kvr_offer *only_model(const kvr_catalog *catalog) {
    bool is_alone = catalog->offers.count > 0 && !catalog->has_many_models;
    return is_alone ? best_named(catalog, kvr_text_of(catalog->offers.items[0]->model)) : NULL;
}

/* Finds the base of SGLang's "base:adapter". A base's own name may have colons. */
static const kvr_offer *base_of(const kvr_catalog *catalog, kvr_text model) {
    kvr_text base = model;
    const char *colon;
    while (base.size > 0 && (colon = memrchr(base.data, ':', base.size))) {
        base.size = (size_t)(colon - base.data);
        const kvr_offer *offer = best_named(catalog, base);
        if (offer && kind_of(offer) == KVR_ENGINE_SGLANG) {
            return offer;
        }
    }
    return NULL;
}

static kvr_text adapter_in(kvr_text model, const kvr_offer *base) {
    size_t skip = kvr_text_starts(model, base->name) ? strlen(base->name) : 0;
    const char *colon = model.size > 0 ? memchr(model.data + skip, ':', model.size - skip) : NULL;
    return colon ? (kvr_text){colon + 1, (size_t)(model.data + model.size - colon - 1)}
                 : (kvr_text){0};
}

/* Only vLLM insists on a name that it lists: SGLang and llama.cpp take any, and Ollama completes
 * it. So where there is one model to go to, the others are left to judge for themselves. */
static const kvr_offer *find_model(const kvr_catalog *catalog, kvr_text model) {
    const kvr_offer *offer = best_named(catalog, model);
    offer = offer ? offer : base_of(catalog, model);
    if (offer) {
        return offer;
    }
    offer = only_model(catalog);
    return offer && (model.size == 0 || kind_of(offer) != KVR_ENGINE_VLLM) ? offer : NULL;
}

const kvr_offer *kvr_catalog_find(const kvr_catalog *catalog, kvr_text model, kvr_text lora_path,
                                  kvr_text *lora_name) {
    const kvr_offer *offer = find_model(catalog, model);
    if (!offer || kind_of(offer) != KVR_ENGINE_SGLANG) {
        *lora_name = offer && offer->is_adapter ? model : (kvr_text){0};
        return offer;
    }
    kvr_text adapter = adapter_in(model, offer);
    *lora_name = adapter.size > 0 ? adapter : lora_path;
    const kvr_offer *holders = best_named(catalog, *lora_name);
    return holders && strcmp(holders->model, offer->model) == 0 ? holders : offer;
}

static void write_entry(const kvr_offer *offer, kvr_buf *out) {
    if (offer->json) {
        kvr_json_put_raw(out, kvr_text_of(offer->json));
        return;
    }
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "id"), offer->name);
    kvr_json_put_string(kvr_json_key(out, "object"), "model");
    kvr_json_put_u64(kvr_json_key(out, "created"), 0);
    kvr_json_put_string(kvr_json_key(out, "owned_by"), "kvroute");
    kvr_json_close(out, '}');
}

void kvr_catalog_write_models(const kvr_catalog *catalog, kvr_buf *out) {
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "object"), "list");
    kvr_json_open(kvr_json_key(out, "data"), '[');
    for (size_t i = 0; i < catalog->offers.count; i++) {
        if (!catalog->offers.items[i]->next) {
            write_entry(catalog->offers.items[i], out);
        }
    }
    kvr_json_close(out, ']');
    kvr_json_close(out, '}');
}

bool kvr_catalog_write_model(const kvr_catalog *catalog, kvr_text name, kvr_buf *out) {
    const kvr_offer *offer = first_named(catalog, name);
    if (offer) {
        write_entry(offer, out);
    }
    return offer;
}
