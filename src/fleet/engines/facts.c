#include "fleet/engines/facts.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/reader.h"

void kvr_facts_free(kvr_facts *facts) {
    for (size_t i = 0; i < facts->models.count; i++) {
        free(facts->models.items[i].name);
        free(facts->models.items[i].parent);
        free(facts->models.items[i].json);
    }
    for (size_t i = 0; i < facts->ranks.count; i++) {
        free(facts->ranks.items[i].endpoint);
        free(facts->ranks.items[i].replay_endpoint);
        free(facts->ranks.items[i].topic);
    }
    free(facts->models.items);
    free(facts->ranks.items);
    *facts = (kvr_facts){0};
}

static bool same(const char *a, const char *b) {
    return kvr_text_is(kvr_text_of(a), b);
}

/* An entry's JSON is left out: vLLM stamps it anew for each reply. */
bool kvr_facts_equal(const kvr_facts *a, const kvr_facts *b) {
    bool equal = a->kind == b->kind && a->connects_out == b->connects_out &&
                 a->renders == b->renders && a->tokenizes == b->tokenizes &&
                 a->models.count == b->models.count && a->ranks.count == b->ranks.count;
    for (size_t i = 0; equal && i < a->models.count; i++) {
        const kvr_served_model *x = &a->models.items[i];
        const kvr_served_model *y = &b->models.items[i];
        equal = same(x->name, y->name) && same(x->parent, y->parent);
    }
    for (size_t i = 0; equal && i < a->ranks.count; i++) {
        const kvr_engine_rank *x = &a->ranks.items[i];
        const kvr_engine_rank *y = &b->ranks.items[i];
        equal = x->dp_rank == y->dp_rank && same(x->endpoint, y->endpoint) &&
                same(x->replay_endpoint, y->replay_endpoint) && same(x->topic, y->topic);
    }
    return equal;
}

const char *kvr_facts_model(const kvr_facts *facts) {
    for (size_t i = 0; i < facts->models.count; i++) {
        if (!facts->models.items[i].parent) {
            return facts->models.items[i].name;
        }
    }
    return NULL;
}

uint32_t kvr_facts_header_rank(const kvr_facts *facts, uint32_t dp_rank) {
    uint32_t first = dp_rank;
    bool is_listed = false;
    for (size_t i = 0; i < facts->ranks.count; i++) {
        first = KVR_MIN(first, facts->ranks.items[i].dp_rank);
        is_listed |= facts->ranks.items[i].dp_rank == dp_rank;
    }
    return facts->kind == KVR_ENGINE_VLLM && is_listed ? dp_rank - first : dp_rank;
}

kvr_engine_rank *kvr_facts_rank(kvr_facts *facts, uint32_t dp_rank) {
    for (size_t i = 0; i < facts->ranks.count; i++) {
        if (facts->ranks.items[i].dp_rank == dp_rank) {
            return &facts->ranks.items[i];
        }
    }
    bool added = facts->ranks.count < KVR_MAX_ENGINE_RANKS &&
                 KVR_PUSH(facts->ranks, (kvr_engine_rank){.dp_rank = dp_rank});
    return added ? &facts->ranks.items[facts->ranks.count - 1] : NULL;
}

static void replace(kvr_json *json, char **field, kvr_text text) {
    free(*field);
    *field = text.size > 0 ? kvr_text_dup(text) : NULL;
    if (text.size > 0 && !*field) {
        kvr_json_reject(json, "out of memory");
    }
}

/* An empty string leaves `field` NULL. */
static void read_string(kvr_json *json, char **field) {
    kvr_buf storage = {0};
    kvr_text text = kvr_json_text(json, &storage);
    if (text.size > KVR_MAX_NAME_BYTES || (text.size > 0 && memchr(text.data, 0, text.size))) {
        kvr_json_reject(json, "is too long, or holds a NUL");
    } else {
        replace(json, field, text);
    }
    kvr_buf_free(&storage);
}

static void read_model(kvr_json *json, kvr_facts *facts, kvr_served_model *model) {
    kvr_json bookmark = *json;
    replace(json, &model->json, kvr_json_skip(&bookmark));
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "id")) {
            read_string(json, &model->name);
        } else if (kvr_text_is(name, "parent")) {
            read_string(json, &model->parent);
        } else if (kvr_text_is(name, "owned_by")) {
            kvr_text owner = kvr_json_skip(json);
            facts->kind = kvr_text_is(owner, "\"vllm\"")     ? KVR_ENGINE_VLLM
                          : kvr_text_is(owner, "\"sglang\"") ? KVR_ENGINE_SGLANG
                                                             : facts->kind;
        } else {
            kvr_json_skip(json);
        }
    }
    if (!model->name) {
        kvr_json_reject(json, "has no id");
    }
}

kvr_status kvr_facts_read_models(kvr_facts *facts, kvr_text text, kvr_error *error) {
    kvr_json json;
    kvr_json_start(&json, text);
    if (kvr_json_object(&json) && kvr_json_find(&json, "data") && !kvr_json_null(&json)) {
        kvr_json_array(&json);
        while (kvr_json_element(&json)) {
            if (facts->models.count == KVR_MAX_ENGINE_MODELS ||
                !KVR_PUSH(facts->models, (kvr_served_model){0})) {
                return kvr_fail(error, KVR_ELIMIT, "more than %d models", KVR_MAX_ENGINE_MODELS);
            }
            read_model(&json, facts, &facts->models.items[facts->models.count - 1]);
        }
    }
    return kvr_json_check(&json, error);
}

static void set_endpoint(kvr_json *json, char **field, const char *host, uint64_t port) {
    kvr_buf text = {0};
    kvr_buf_printf(&text, strchr(host, ':') ? "tcp://[%s]:" : "tcp://%s:", host);
    kvr_buf_put_u64(&text, port);
    replace(json, field, port > 0 && port <= UINT16_MAX ? kvr_buf_text(&text) : (kvr_text){0});
    kvr_buf_free(&text);
}

/* Whatever address the engine bound, the one that is known to reach it is its HTTP host. */
static void localize(kvr_json *json, char **endpoint, const char *host) {
    uint64_t port = 0;
    if (kvr_text_starts(kvr_text_of(*endpoint), "tcp://")) {
        kvr_text_to_u64(kvr_text_of(strrchr(*endpoint, ':') + 1), &port);
        set_endpoint(json, endpoint, host, port);
    } else if (!kvr_text_starts(kvr_text_of(*endpoint), "ipc://")) {
        replace(json, endpoint, (kvr_text){0});
    }
}

/* vLLM's own rule for whether it binds an endpoint or connects to it. */
static bool is_bound(const char *endpoint) {
    return strchr(endpoint, '*') || strstr(endpoint, "::") || strncmp(endpoint, "tcp://", 6) != 0;
}

static void read_source(kvr_json *json, kvr_facts *facts, kvr_engine_rank *rank, const char *host) {
    bool enabled = true;
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "endpoint")) {
            read_string(json, &rank->endpoint);
        } else if (kvr_text_is(name, "replay_endpoint")) {
            read_string(json, &rank->replay_endpoint);
        } else if (kvr_text_is(name, "topic")) {
            read_string(json, &rank->topic);
        } else if (kvr_text_is(name, "enable_kv_cache_events")) {
            enabled &= kvr_json_bool(json);
        } else if (kvr_text_is(name, "publisher")) {
            enabled &= kvr_text_is(kvr_json_raw_text(json), "zmq");
        } else {
            kvr_json_skip(json);
        }
    }
    if (enabled && rank->endpoint && !is_bound(rank->endpoint)) {
        facts->connects_out = true;
        enabled = false;
    }
    if (!enabled) {
        replace(json, &rank->endpoint, (kvr_text){0});
        replace(json, &rank->replay_endpoint, (kvr_text){0});
    }
    localize(json, &rank->endpoint, host);
    localize(json, &rank->replay_endpoint, host);
}

kvr_status kvr_facts_read_sources(kvr_facts *facts, kvr_text text, const char *host,
                                  kvr_error *error) {
    kvr_json json;
    kvr_json_start(&json, text);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        uint64_t number;
        bool is_rank = kvr_text_to_u64(name, &number) && number <= UINT32_MAX;
        kvr_engine_rank *rank = is_rank ? kvr_facts_rank(facts, (uint32_t)number) : NULL;
        if (!rank) {
            return kvr_fail(error, KVR_EINVAL, "its keys must be ranks, at most %d of them",
                            KVR_MAX_ENGINE_RANKS);
        }
        read_source(&json, facts, rank, host);
    }
    return kvr_json_finish(&json, error);
}

typedef struct {
    uint32_t rank_count;
    uint32_t port;
    uint32_t replay_port;
    char *topic;
} sglang_events;

static void read_kv_events(kvr_json *json, sglang_events *events) {
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "endpoint_port_base")) {
            events->port = kvr_json_u32(json);
        } else if (kvr_text_is(name, "replay_endpoint_port_base")) {
            events->replay_port = kvr_json_u32(json);
        } else if (kvr_text_is(name, "dp_size")) {
            events->rank_count = kvr_json_u32(json);
        } else if (kvr_text_is(name, "topic")) {
            read_string(json, &events->topic);
        } else {
            kvr_json_skip(json);
        }
    }
}

static void add_sglang_ranks(kvr_json *json, kvr_facts *facts, const sglang_events *events,
                             const char *host) {
    for (uint64_t i = 0; i < events->rank_count; i++) {
        kvr_engine_rank *rank = kvr_facts_rank(facts, (uint32_t)i);
        if (!rank) {
            kvr_json_reject(json, "has more than %d ranks", KVR_MAX_ENGINE_RANKS);
            return;
        }
        set_endpoint(json, &rank->endpoint, host, events->port ? events->port + i : 0);
        set_endpoint(json, &rank->replay_endpoint, host,
                     events->replay_port ? events->replay_port + i : 0);
        replace(json, &rank->topic, kvr_text_of(events->topic));
    }
}

kvr_status kvr_facts_read_server_info(kvr_facts *facts, kvr_text text, const char *host,
                                      kvr_error *error) {
    sglang_events events = {0};
    uint32_t dp_size = 0;
    kvr_json json;
    kvr_json_start(&json, text);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "kv_events")) {
            read_kv_events(&json, &events);
        } else if (kvr_text_is(name, "dp_size")) {
            dp_size = kvr_json_u32(&json);
        } else {
            kvr_json_skip(&json);
        }
    }
    if (events.rank_count == 0) {
        events.rank_count = KVR_MAX(dp_size, events.port > 0 ? 1U : 0U);
    }
    facts->kind = events.rank_count > 0 ? KVR_ENGINE_SGLANG : facts->kind;
    add_sglang_ranks(&json, facts, &events, host);
    free(events.topic);
    return kvr_json_finish(&json, error);
}
