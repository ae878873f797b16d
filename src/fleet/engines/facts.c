#include "fleet/engines/facts.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/engines/traits.h"

void kvr_facts_free(kvr_facts *facts) {
    for (size_t i = 0; i < facts->models.count; i++) {
        free(facts->models.items[i].name);
        free(facts->models.items[i].parent);
        free(facts->models.items[i].root);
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

static bool same_scalars(const kvr_facts *a, const kvr_facts *b) {
    return a->kind == b->kind && a->max_model_len == b->max_model_len && a->role == b->role &&
           a->bootstrap_port == b->bootstrap_port && a->connects_out == b->connects_out &&
           a->renders == b->renders && a->tokenizes == b->tokenizes &&
           a->caches_nothing == b->caches_nothing &&
           a->has_many_frontends == b->has_many_frontends &&
           a->sessions_steer_eviction == b->sessions_steer_eviction;
}

/* An entry's JSON is left out: vLLM stamps it anew for each reply. */
bool kvr_facts_equal(const kvr_facts *a, const kvr_facts *b) {
    bool equal = same_scalars(a, b) && a->models.count == b->models.count &&
                 a->ranks.count == b->ranks.count;
    for (size_t i = 0; equal && i < a->models.count; i++) {
        const kvr_served_model *x = &a->models.items[i];
        const kvr_served_model *y = &b->models.items[i];
        equal = same(x->name, y->name) && same(x->parent, y->parent) && same(x->root, y->root);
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

const kvr_served_model *kvr_facts_find_model(const kvr_facts *facts, kvr_text name) {
    for (size_t i = 0; i < facts->models.count; i++) {
        if (kvr_text_is(name, facts->models.items[i].name)) {
            return &facts->models.items[i];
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
    return kvr_traits_of(facts)->counts_ranks_locally && is_listed ? dp_rank - first : dp_rank;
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

void kvr_facts_set_string(kvr_json *json, char **field, kvr_text text) {
    free(*field);
    *field = text.size > 0 ? kvr_text_dup(text) : NULL;
    if (text.size > 0 && !*field) {
        kvr_json_reject(json, "out of memory");
    }
}

void kvr_facts_read_string(kvr_json *json, char **field) {
    kvr_buf storage = {0};
    kvr_text text = kvr_json_text(json, &storage);
    if (text.size > KVR_MAX_NAME_BYTES || (text.size > 0 && memchr(text.data, 0, text.size))) {
        kvr_json_reject(json, "is too long, or holds a NUL");
    } else {
        kvr_facts_set_string(json, field, text);
    }
    kvr_buf_free(&storage);
}

static void read_model(kvr_json *json, kvr_facts *facts, kvr_served_model *model) {
    uint64_t max_model_len = 0;
    kvr_json bookmark = *json;
    kvr_facts_set_string(json, &model->json, kvr_json_skip(&bookmark));
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "id")) {
            kvr_facts_read_string(json, &model->name);
        } else if (kvr_text_is(name, "parent")) {
            kvr_facts_read_string(json, &model->parent);
        } else if (kvr_text_is(name, "root") && kvr_json_peek(json) == KVR_JSON_STRING) {
            kvr_facts_read_string(json, &model->root);
        } else if (kvr_text_is(name, "max_model_len")) {
            kvr_text_to_u64(kvr_json_skip(json), &max_model_len);
        } else if (kvr_text_is(name, "owned_by") && kvr_json_peek(json) == KVR_JSON_STRING) {
            kvr_engine_kind kind = kvr_engine_kind_of_owner(kvr_json_raw_text(json));
            facts->kind = kind == KVR_ENGINE_OTHER ? facts->kind : kind;
        } else {
            kvr_json_skip(json);
        }
    }
    if (!model->name) {
        kvr_json_reject(json, "has no id");
    }
    facts->max_model_len = KVR_MAX(facts->max_model_len, max_model_len);
}

kvr_status kvr_facts_read_models(kvr_facts *facts, kvr_text reply, const char *host,
                                 kvr_error *error) {
    (void)host;
    kvr_json json;
    kvr_json_start(&json, reply);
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

void kvr_facts_set_endpoint(kvr_json *json, char **field, const char *host, uint64_t port) {
    kvr_buf text = {0};
    kvr_buf_printf(&text, strchr(host, ':') ? "tcp://[%s]:" : "tcp://%s:", host);
    kvr_buf_put_u64(&text, port);
    bool is_port = port > 0 && port <= UINT16_MAX;
    kvr_facts_set_string(json, field, is_port ? kvr_buf_text(&text) : (kvr_text){0});
    kvr_buf_free(&text);
}

bool kvr_is_wildcard_host(kvr_text host) {
    return kvr_text_is(host, "*") || kvr_text_is(host, "0.0.0.0") || kvr_text_is(host, "::") ||
           kvr_text_is(host, "[::]");
}
