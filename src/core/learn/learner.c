/* learner.c: the learner's life, settings and totals. */
#include "core/learn/learner.h"

#include <math.h>
#include <stdlib.h>

enum { DEFAULT_BYTES = 64 << 20, MAX_MODELS = 4096 };

kvr_learner *kvr_learner_new(kvr_router *router) {
    kvr_learner *learner = calloc(1, sizeof *learner);
    if (learner) {
        learner->router = router;
        learner->tree = &router->index->shared.tree;
        learner->prompts.shared = &router->index->shared;
        learner->prompts.max_bytes = DEFAULT_BYTES;
        learner->other_models = kvr_model_defaults();
    }
    return learner;
}

static bool free_model(void *context, kvr_slot *slot) {
    (void)context;
    free(kvr_slot_pointer(slot));
    return false;
}

void kvr_learner_free(kvr_learner *learner) {
    if (!learner) {
        return;
    }
    while (kvr_flights_expire(learner, INFINITY)) {
    }
    kvr_prompts_free(&learner->prompts);
    for (uint64_t cursor = 0; kvr_table_sweep(&learner->models, &cursor, free_model, NULL);) {
    }
    kvr_trails_free(&learner->trails);
    free(learner->places.items);
    free(learner);
}

kvr_model_habits *kvr_learner_model(kvr_learner *learner, uint64_t name_hash) {
    kvr_model_habits *model = kvr_table_get(&learner->models, name_hash);
    if (model) {
        return model;
    }
    model = learner->models.count < MAX_MODELS ? malloc(sizeof *model) : NULL;
    if (!model || !kvr_table_put(&learner->models, name_hash, model)) {
        free(model);
        return &learner->other_models;
    }
    *model = kvr_model_defaults();
    return model;
}

bool kvr_learner_tick(kvr_learner *learner) {
    bool more = kvr_flights_expire(learner, kvr_router_now(learner->router));
    return kvr_prompts_trim(&learner->prompts) || more;
}

void kvr_router_watch_hits(kvr_router *router, kvr_observe_fn observed, void *context) {
    router->learner->watcher = observed;
    router->learner->watcher_context = context;
}

void kvr_router_set_learned_bytes(kvr_router *router, uint64_t bytes) {
    router->learner->prompts.max_bytes = bytes > 0 ? bytes : DEFAULT_BYTES;
}

void kvr_router_get_learning_stats(const kvr_router *router, kvr_learning_stats *stats) {
    const kvr_prompts *prompts = &router->learner->prompts;
    *stats = router->learner->totals;
    stats->prompts = prompts->by_key.count;
    stats->bytes = kvr_prompts_bytes(prompts);
    stats->max_bytes = prompts->max_bytes;
    stats->forgotten = prompts->forgotten;
}

kvr_echo kvr_worker_echo(const kvr_worker *worker) {
    return worker->rank->layout.echo;
}
