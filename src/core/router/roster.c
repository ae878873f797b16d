#include "core/router/roster.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/router/ledger.h"
#include "core/router/worker.h"

enum { MAX_FEEDS = 256 }; /* ranks that one stream may name besides its own */

static kvr_text scope_of(kvr_text routing_group) {
    return kvr_text_is(routing_group, "default") ? (kvr_text){0} : routing_group;
}

kvr_partition *kvr_roster_partition(const kvr_router *router, kvr_text model,
                                    kvr_text routing_group) {
    return kvr_table_get(&router->partitions, kvr_model_tree_name(model, scope_of(routing_group)));
}

static bool comes_before(const kvr_candidate *view, uint64_t instance_id, uint32_t dp_rank) {
    return view->instance_id < instance_id ||
           (view->instance_id == instance_id && view->dp_rank < dp_rank);
}

/* Where the rank is in its partition, or would go. */
static size_t position(const kvr_partition *partition, uint64_t instance_id, uint32_t dp_rank) {
    KVR_LOWER_BOUND(at, partition->workers.count,
                    comes_before(&partition->workers.items[at]->view, instance_id, dp_rank));
    return at;
}

/* The worker at that position, if it belongs to the instance. */
static kvr_worker *rank_at(const kvr_partition *partition, size_t at, uint64_t instance_id) {
    kvr_worker *worker = at < partition->workers.count ? partition->workers.items[at] : NULL;
    return worker && worker->view.instance_id == instance_id ? worker : NULL;
}

kvr_worker *kvr_roster_find(const kvr_partition *partition, uint64_t instance_id,
                            uint32_t dp_rank) {
    kvr_worker *worker = rank_at(partition, position(partition, instance_id, dp_rank), instance_id);
    return worker && worker->view.dp_rank == dp_rank ? worker : NULL;
}

kvr_worker *kvr_roster_sibling(const kvr_worker *worker, uint32_t dp_rank) {
    return kvr_roster_find(worker->partition, worker->view.instance_id, dp_rank);
}

/* ---- Leaving ---- */

static void destroy(kvr_worker *worker) {
    kvr_guesser_release(worker->guesser);
    if (worker->rank) {
        kvr_index_remove_rank(worker->router->index, worker->rank);
    }
    kvr_tally_free(&worker->refusals);
    free((void *)worker->view.labels);
    for (uint32_t i = 0; i < worker->facts.metric_count; i++) {
        free((void *)worker->facts.metrics[i].name.data);
    }
    free(worker->facts.metrics);
    free(worker->feeds.items);
    free(worker);
}

/* Forgets the instance and the partition, if they have no worker. */
static void forget_if_empty(kvr_router *router, kvr_partition *partition, uint64_t instance_id) {
    if (!rank_at(partition, position(partition, instance_id, 0), instance_id)) {
        kvr_table_delete(&router->instances, instance_id);
    }
    if (partition->workers.count == 0) {
        kvr_table_delete(&router->partitions, partition->tree->name_hash);
        free(partition->workers.items);
        free(partition);
    }
}

static void remove_rank(kvr_worker *worker) {
    kvr_partition *partition = worker->partition;
    KVR_ERASE(partition->workers,
              position(partition, worker->view.instance_id, worker->view.dp_rank));
    worker->router->totals.worker_count -= !worker->implicit;
    forget_if_empty(worker->router, partition, worker->view.instance_id);
    destroy(worker);
}

void kvr_router_remove_worker(kvr_router *router, kvr_worker *worker) {
    (void)router;
    kvr_ledger_finish_worker(worker);
    kvr_worker_set_hidden(worker, false);
    kvr_worker_restart(worker); /* nothing will remove what its stream stored in other ranks */
    kvr_partition *partition = worker->partition;
    uint64_t instance_id = worker->view.instance_id;
    size_t first = position(partition, instance_id, 0);
    size_t end = first;
    size_t registered = 0;
    for (const kvr_worker *other; (other = rank_at(partition, end, instance_id)); end++) {
        registered += !other->implicit;
    }
    while (registered == 1 && end-- > first) { /* implicit ranks go with the last stream */
        if (partition->workers.items[end]->implicit) {
            remove_rank(partition->workers.items[end]);
        }
    }
    remove_rank(worker);
}

static bool free_partition(void *context, kvr_slot *slot) {
    (void)context;
    kvr_partition *partition = kvr_slot_pointer(slot);
    for (size_t i = 0; i < partition->workers.count; i++) {
        destroy(partition->workers.items[i]);
    }
    free(partition->workers.items);
    free(partition);
    return false;
}

void kvr_roster_free(kvr_router *router) {
    for (uint64_t cursor = 0;
         kvr_table_sweep(&router->partitions, &cursor, free_partition, NULL);) {
    }
    kvr_table_free(&router->instances);
}

/* ---- Joining ---- */

static kvr_worker *create(kvr_router *router, const kvr_worker_config *config,
                          kvr_model_tree *tree) {
    kvr_worker *worker = malloc(sizeof *worker);
    if (!worker) {
        return NULL;
    }
    *worker = (kvr_worker){.facts.traits = {.max_model_len = NAN, .engine_booked = NAN},
                           .rank = kvr_rank_new(router->index, tree, &config->options),
                           .eventless = config->eventless,
                           .report_s = NAN,
                           .view = {.worker = worker,
                                    .instance_id = config->instance_id,
                                    .dp_rank = config->dp_rank,
                                    .score = NAN},
                           .router = router,
                           .context = config->context,
                           .last_event_s = NAN};
    kvr_worker_set_capacity(worker, config->capacity_tokens);
    if (!worker->rank ||
        kvr_worker_set_labels(worker, config->labels, config->label_count) != KVR_OK) {
        destroy(worker);
        return NULL;
    }
    return worker;
}

static kvr_partition *open_partition(kvr_router *router, kvr_model_tree *tree) {
    kvr_partition *partition = kvr_table_get(&router->partitions, tree->name_hash);
    if (partition) {
        return partition;
    }
    partition = calloc(1, sizeof *partition);
    if (!partition || !kvr_table_put(&router->partitions, tree->name_hash, partition)) {
        free(partition);
        return NULL;
    }
    partition->tree = tree;
    return partition;
}

/* Takes the place of an implicit worker, if there is one. NULL if memory ran out. */
static kvr_worker *insert_rank(kvr_router *router, const kvr_worker_config *config,
                               kvr_model_tree *tree) {
    kvr_partition *partition = open_partition(router, tree);
    if (!partition) {
        return NULL;
    }
    bool room = KVR_RESERVE(partition->workers, partition->workers.count + 1) &&
                kvr_table_put(&router->instances, config->instance_id, partition);
    kvr_worker *worker = room ? create(router, config, tree) : NULL;
    if (!worker) {
        forget_if_empty(router, partition, config->instance_id);
        return NULL;
    }
    worker->partition = partition;
    kvr_worker *replaced = kvr_roster_find(partition, config->instance_id, config->dp_rank);
    size_t at = position(partition, config->instance_id, config->dp_rank);
    if (replaced) {
        KVR_ERASE(partition->workers, at);
        destroy(replaced);
    }
    KVR_INSERT(partition->workers, at, worker);
    return worker;
}

static kvr_status check(const kvr_router *router, const kvr_worker_config *config,
                        kvr_error *error) {
    if (KVR_MAX(config->model.size, config->routing_group.size) > KVR_MAX_NAME_BYTES) {
        return kvr_fail(error, KVR_ELIMIT, "a model or routing group has at most %d bytes",
                        KVR_MAX_NAME_BYTES);
    }
    if (!kvr_labels_fit(config->labels, config->label_count)) {
        return kvr_fail(error, KVR_ELIMIT, "a worker has at most %d labels, each of %d bytes",
                        KVR_MAX_LABELS, KVR_MAX_NAME_BYTES);
    }
    if (router->totals.worker_count == KVR_MAX_WORKERS) {
        return kvr_fail(error, KVR_ELIMIT, "there are %d ranks already, which is the limit",
                        KVR_MAX_WORKERS);
    }
    const kvr_partition *registered = kvr_table_get(&router->instances, config->instance_id);
    if (registered &&
        registered != kvr_roster_partition(router, config->model, config->routing_group)) {
        return kvr_fail(error, KVR_EEXIST,
                        "instance %" PRIu64 " serves another model or routing group",
                        config->instance_id);
    }
    const kvr_worker *same =
        registered ? kvr_roster_find(registered, config->instance_id, config->dp_rank) : NULL;
    if (same && !same->implicit) {
        return kvr_fail(error, KVR_EEXIST, "rank %u of instance %" PRIu64 " is registered already",
                        config->dp_rank, config->instance_id);
    }
    return KVR_OK;
}

kvr_status kvr_router_add_worker(kvr_router *router, const kvr_worker_config *config,
                                 kvr_worker **worker, kvr_error *error) {
    *worker = NULL;
    kvr_status status = check(router, config, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_identities *identities = &router->index->shared.identities;
    kvr_model_tree *tree =
        kvr_model_tree_acquire(identities, config->model, scope_of(config->routing_group));
    if (tree) {
        *worker = insert_rank(router, config, tree);
        kvr_model_tree_release(identities, tree);
    }
    if (!*worker) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    router->totals.worker_count++;
    kvr_queue_wake(&router->queue);
    return KVR_OK;
}

static bool note_feed(kvr_worker *feeder, uint32_t dp_rank) {
    for (size_t i = 0; i < feeder->feeds.count; i++) {
        if (feeder->feeds.items[i] == dp_rank) {
            return true;
        }
    }
    return feeder->feeds.count < MAX_FEEDS && KVR_PUSH(feeder->feeds, dp_rank);
}

kvr_worker *kvr_roster_feed(kvr_worker *feeder, uint32_t dp_rank) {
    if (dp_rank == feeder->view.dp_rank) {
        return feeder;
    }
    if (!note_feed(feeder, dp_rank)) {
        return NULL;
    }
    kvr_worker *fed = kvr_roster_sibling(feeder, dp_rank);
    if (!fed) {
        kvr_worker_config config = {.instance_id = feeder->view.instance_id,
                                    .dp_rank = dp_rank,
                                    .labels = feeder->view.labels,
                                    .label_count = feeder->view.label_count,
                                    .options = feeder->rank->options};
        fed = insert_rank(feeder->router, &config, feeder->partition->tree);
        if (!fed) {
            return NULL;
        }
        fed->implicit = true;
        kvr_log_limited(&feeder->stream_warning, kvr_router_now(feeder->router), KVR_LOG_WARN,
                        "worker %" PRIu64 " rank %u: its events are about rank %u, which is not "
                        "registered and gets no requests; register the stream with that dp_rank",
                        config.instance_id, feeder->view.dp_rank, dp_rank);
    }
    fed->feeder_hidden = feeder->hidden;
    return fed;
}
