#include "dispatch/catalog.h"

#include <stdlib.h>

#include "core/base/text.h"
#include "fleet/engines/traits.h"
#include "io/json/writer.h"

enum { ON_DEMAND_BYTES = 1 << 20 };

/* Seeds of the keys in `by_name`. */
enum { FULL_NAME, WITHOUT_DEFAULT_TAG };

static const kvr_engine_traits *traits_of(const kvr_model_pool *pool) {
    return kvr_instance_traits(kvr_model_pool_rank(pool, 0)->instance);
}

static kvr_model_pool *pool_named(const kvr_catalog *catalog, kvr_text name) {
    kvr_model_pool *pool = kvr_table_get(&catalog->by_name, kvr_text_hash(name, FULL_NAME));
    return pool && kvr_text_is(name, pool->name) ? pool : NULL;
}

/* ---- Building ---- */

static bool has_model(const kvr_model_pool *pool, const char *model) {
    for (size_t i = 0; i < pool->models.count; i++) {
        if (strcmp(pool->models.items[i], model) == 0) {
            return true;
        }
    }
    return false;
}

static bool add_workers(kvr_model_pool *pool, const kvr_instance *instance) {
    size_t count = pool->workers.count;
    if (count > 0 && kvr_model_pool_rank(pool, count - 1)->instance == instance) {
        return true;
    }
    if (!KVR_RESERVE(pool->workers, count + instance->ranks.count) ||
        !(has_model(pool, instance->model) || KVR_PUSH(pool->models, instance->model))) {
        return false;
    }
    pool->model = pool->models.items[0];
    for (size_t i = 0; i < instance->ranks.count; i++) {
        pool->workers.items[pool->workers.count++] = instance->ranks.items[i]->worker;
    }
    return true;
}

static kvr_model_pool *add_pool(kvr_catalog *catalog, const char *name) {
    kvr_model_pool *pool = malloc(sizeof *pool);
    if (!pool || !KVR_PUSH(catalog->pools, pool)) {
        free(pool);
        return NULL;
    }
    *pool = (kvr_model_pool){.name = name};
    uint64_t key = kvr_text_hash(kvr_text_of(name), FULL_NAME);
    return kvr_table_put(&catalog->by_name, key, pool) ? pool : NULL;
}

/* Ollama takes "name" for "name:latest". */
static bool add_short_name(kvr_catalog *catalog, kvr_model_pool *pool, const char *default_tag) {
    const char *tag = strrchr(pool->name, ':');
    if (!default_tag || !tag || strcmp(tag, default_tag) != 0) {
        return true;
    }
    kvr_text short_name = {pool->name, (size_t)(tag - pool->name)};
    return kvr_table_put(&catalog->by_name, kvr_text_hash(short_name, WITHOUT_DEFAULT_TAG), pool);
}

/* Returns the name's pool, or NULL if memory ran out. */
static kvr_model_pool *add_name(kvr_catalog *catalog, const kvr_instance *instance,
                                const char *name) {
    kvr_model_pool *pool = pool_named(catalog, kvr_text_of(name));
    pool = pool ? pool : add_pool(catalog, name);
    if (!pool || !add_workers(pool, instance) ||
        !add_short_name(catalog, pool, kvr_instance_traits(instance)->default_name_tag)) {
        return NULL;
    }
    pool->listed_count = pool->workers.count;
    return pool;
}

static bool add_instance(kvr_catalog *catalog, const kvr_instance *instance) {
    const kvr_facts *facts = kvr_instance_facts(instance);
    for (size_t i = 0; i < facts->models.count; i++) {
        const kvr_served_model *served = &facts->models.items[i];
        kvr_model_pool *pool = add_name(catalog, instance, served->name);
        if (!pool) {
            return false;
        }
        pool->json = pool->json ? pool->json : served->json;
        pool->has_own_cache |= kvr_facts_has_own_cache(facts, served);
        pool->is_adapter |= served->parent != NULL;
    }
    if (!add_name(catalog, instance, instance->model)) {
        return false;
    }
    catalog->has_many_models |= strcmp(kvr_catalog_any_model(catalog), instance->model) != 0;
    return !kvr_instance_traits(instance)->may_resolve_adapters ||
           add_workers(&catalog->resolvers, instance);
}

static bool lists(const kvr_instance *instance, kvr_text name) {
    return kvr_facts_find_model(kvr_instance_facts(instance), name);
}

/* The pool of the model that has loaded this adapter on demand, or NULL. */
static const kvr_model_pool *loaders_of(const kvr_catalog *catalog, kvr_text adapter) {
    kvr_text model = kvr_memo_peek(&catalog->on_demand, kvr_text_hash(adapter, 0));
    return model.data ? pool_named(catalog, model) : NULL;
}

static bool add_loaders(const kvr_catalog *catalog, kvr_model_pool *pool) {
    const kvr_model_pool *loaders =
        pool->is_adapter ? loaders_of(catalog, kvr_text_of(pool->name)) : NULL;
    for (size_t i = 0; loaders && i < loaders->workers.count; i++) {
        const kvr_instance *instance = kvr_model_pool_rank(loaders, i)->instance;
        if (!lists(instance, kvr_text_of(pool->name)) && !add_workers(pool, instance)) {
            return false;
        }
    }
    return true;
}

static bool build(kvr_catalog *catalog) {
    for (size_t i = 0; i < kvr_fleet_count(catalog->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(catalog->fleet, i);
        if (!kvr_catalog_covers(catalog, instance)) {
            continue;
        }
        if (instance->ranks.count == 0) {
            catalog->is_waiting = true;
        } else if (!add_instance(catalog, instance)) {
            return false;
        }
    }
    for (size_t i = 0; i < catalog->pools.count; i++) {
        if (!add_loaders(catalog, catalog->pools.items[i])) {
            return false;
        }
    }
    return true;
}

static void empty_pool(kvr_model_pool *pool) {
    free(pool->workers.items);
    free(pool->models.items);
}

static void drop_pools(kvr_catalog *catalog) {
    for (size_t i = 0; i < catalog->pools.count; i++) {
        empty_pool(catalog->pools.items[i]);
        free(catalog->pools.items[i]);
    }
    free(catalog->pools.items);
    empty_pool(&catalog->resolvers);
    kvr_table_free(&catalog->by_name);
    *catalog = (kvr_catalog){.fleet = catalog->fleet,
                             .routing_group = catalog->routing_group,
                             .resolvers.name = "an unlisted adapter",
                             .on_demand = catalog->on_demand};
}

void kvr_catalog_free(kvr_catalog *catalog) {
    drop_pools(catalog);
    kvr_memo_free(&catalog->on_demand);
}

bool kvr_catalog_update(kvr_catalog *catalog) {
    uint64_t version = kvr_fleet_version(catalog->fleet);
    if (catalog->is_built && catalog->version == version) {
        return true;
    }
    drop_pools(catalog);
    if (!build(catalog)) {
        drop_pools(catalog);
        return false;
    }
    catalog->version = version;
    catalog->is_built = true;
    return true;
}

void kvr_catalog_note_served(kvr_catalog *catalog, const kvr_instance *instance,
                             kvr_text lora_name) {
    uint64_t key = kvr_text_hash(lora_name, 0);
    if (lora_name.size > 0 && !kvr_memo_get(&catalog->on_demand, key).data &&
        !lists(instance, lora_name)) {
        catalog->on_demand.max_bytes = ON_DEMAND_BYTES;
        kvr_memo_put(&catalog->on_demand, key, instance->model, strlen(instance->model));
        catalog->is_built = false;
    }
}

/* ---- Finding ---- */

bool kvr_catalog_covers(const kvr_catalog *catalog, const kvr_instance *instance) {
    return instance->probe && strcmp(instance->routing_group, catalog->routing_group) == 0;
}

const char *kvr_catalog_any_model(const kvr_catalog *catalog) {
    return catalog->pools.count > 0 ? catalog->pools.items[0]->model : NULL;
}

static const kvr_model_pool *find_name(const kvr_catalog *catalog, kvr_text name) {
    const kvr_model_pool *pool = pool_named(catalog, name);
    return pool ? pool : kvr_table_get(&catalog->by_name, kvr_text_hash(name, WITHOUT_DEFAULT_TAG));
}

/* Finds the base of SGLang's "base:adapter". A base's own name may have colons. */
static const kvr_model_pool *base_of(const kvr_catalog *catalog, kvr_text model) {
    kvr_text base = model;
    const char *colon;
    while (base.size > 0 && (colon = memrchr(base.data, ':', base.size))) {
        base.size = (size_t)(colon - base.data);
        const kvr_model_pool *pool = pool_named(catalog, base);
        if (pool && traits_of(pool)->adapter_follows_colon) {
            return pool;
        }
    }
    return NULL;
}

static kvr_text adapter_in(kvr_text model, const kvr_model_pool *base) {
    size_t skip = kvr_text_starts(model, base->name) ? strlen(base->name) : 0;
    const char *colon = model.size > 0 ? memchr(model.data + skip, ':', model.size - skip) : NULL;
    return colon ? (kvr_text){colon + 1, (size_t)(model.data + model.size - colon - 1)}
                 : (kvr_text){0};
}

/* Where there is one model to go to, engines that take any name are left to judge it. */
static const kvr_model_pool *find_model(const kvr_catalog *catalog, kvr_text model) {
    const kvr_model_pool *pool = model.size > 0 ? find_name(catalog, model) : NULL;
    pool = pool ? pool : base_of(catalog, model);
    if (pool || catalog->pools.count == 0 || catalog->has_many_models) {
        return pool;
    }
    pool = pool_named(catalog, kvr_text_of(kvr_catalog_any_model(catalog)));
    return model.size == 0 || !traits_of(pool)->checks_model_name ? pool : NULL;
}

/* `unlisted` gets the workers that might load an adapter which no engine lists. */
static const kvr_model_pool *find_listed(const kvr_catalog *catalog, kvr_text model,
                                         kvr_text lora_path, kvr_text *lora_name,
                                         const kvr_model_pool **unlisted) {
    const kvr_model_pool *pool = find_model(catalog, model);
    if (!pool) {
        *lora_name = model;
        *unlisted = model.size > 0 && catalog->resolvers.model ? &catalog->resolvers : NULL;
        return NULL;
    }
    if (!traits_of(pool)->adapter_follows_colon) {
        *lora_name = pool->has_own_cache ? kvr_text_of(pool->name) : (kvr_text){0};
        return pool;
    }
    kvr_text adapter = adapter_in(model, pool);
    *lora_name = adapter.size > 0 ? adapter : lora_path;
    if (lora_name->size == 0) {
        return pool;
    }
    *unlisted = pool;
    const kvr_model_pool *holders = pool_named(catalog, *lora_name);
    return holders && has_model(pool, holders->model) ? holders : NULL;
}

const kvr_model_pool *kvr_catalog_find(const kvr_catalog *catalog, kvr_text model,
                                       kvr_text lora_path, kvr_text *lora_name) {
    const kvr_model_pool *unlisted = NULL;
    const kvr_model_pool *pool = find_listed(catalog, model, lora_path, lora_name, &unlisted);
    if (pool || !unlisted) {
        return pool;
    }
    const kvr_model_pool *loaders = loaders_of(catalog, *lora_name);
    return loaders && unlisted != &catalog->resolvers ? unlisted : loaders;
}

const kvr_model_pool *kvr_catalog_find_unlisted(const kvr_catalog *catalog, kvr_text model,
                                                kvr_text lora_path, kvr_text *lora_name) {
    const kvr_model_pool *pool = kvr_catalog_find(catalog, model, lora_path, lora_name);
    if (!pool) {
        find_listed(catalog, model, lora_path, lora_name, &pool);
    }
    return pool;
}

bool kvr_model_pool_has_adapter(const kvr_model_pool *pool, size_t position) {
    return pool->is_adapter && position < pool->listed_count &&
           kvr_instance_has_adapter(kvr_model_pool_rank(pool, position)->instance, pool->name);
}

/* ---- /v1/models ---- */

static void write_entry(const kvr_model_pool *pool, kvr_buf *out) {
    if (pool->json) {
        kvr_json_put_raw(out, kvr_text_of(pool->json));
        return;
    }
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "id"), pool->name);
    kvr_json_put_string(kvr_json_key(out, "object"), "model");
    kvr_json_put_u64(kvr_json_key(out, "created"), 0);
    kvr_json_put_string(kvr_json_key(out, "owned_by"), "kvroute");
    kvr_json_close(out, '}');
}

void kvr_catalog_write_models(const kvr_catalog *catalog, kvr_buf *out) {
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "object"), "list");
    kvr_json_open(kvr_json_key(out, "data"), '[');
    for (size_t i = 0; i < catalog->pools.count; i++) {
        write_entry(catalog->pools.items[i], out);
    }
    kvr_json_close(out, ']');
    kvr_json_close(out, '}');
}

bool kvr_catalog_write_model(const kvr_catalog *catalog, kvr_text name, kvr_buf *out) {
    const kvr_model_pool *pool = find_name(catalog, name);
    if (pool) {
        write_entry(pool, out);
    }
    return pool;
}
