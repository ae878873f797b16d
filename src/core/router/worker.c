#include "core/router/worker.h"

#include <stdlib.h>

#include "core/base/text.h"
#include "core/index/shared_tier.h"
#include "core/router/roster.h"

enum { MAX_METRICS = 64 };

/* ---- Settings ---- */

bool kvr_labels_fit(const kvr_pair *labels, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        if (KVR_MAX(labels[i].name.size, labels[i].value.size) > KVR_MAX_NAME_BYTES) {
            return false;
        }
    }
    return count <= KVR_MAX_LABELS;
}

kvr_status kvr_worker_set_labels(kvr_worker *worker, const kvr_pair *labels, uint32_t count) {
    if (!kvr_labels_fit(labels, count)) {
        return KVR_ELIMIT;
    }
    kvr_pair *copies = kvr_pairs_copy(labels, count, (kvr_text *[]){NULL});
    if (!copies) {
        return KVR_ENOMEM;
    }
    free((void *)worker->view.labels);
    worker->view.labels = copies;
    worker->view.label_count = count;
    worker->view.serial = ++worker->router->last_serial;
    return KVR_OK;
}

void kvr_worker_set_state(kvr_worker *worker, kvr_worker_state state) {
    if (state == KVR_WORKER_UP && worker->state != state) {
        kvr_queue_wake(&worker->router->queue);
    }
    worker->state = state;
}

void kvr_worker_sync_blindness(kvr_worker *worker) {
    if (worker->guesser) {
        worker->guesser->blind = kvr_worker_is_blind(worker);
    }
}

void kvr_worker_set_eventless(kvr_worker *worker, bool eventless) {
    worker->eventless = eventless;
    kvr_worker_sync_blindness(worker);
}

void kvr_worker_set_capacity(kvr_worker *worker, uint64_t tokens) {
    worker->view.capacity_tokens = tokens > 0 ? (double)tokens : NAN;
}

kvr_status kvr_worker_set_store(kvr_worker *worker, kvr_text name, kvr_tier tier) {
    if (name.size == 0) {
        kvr_rank_leave_tier(worker->rank);
        return KVR_OK;
    }
    if (tier == KVR_TIER_GPU || (uint32_t)tier >= KVR_TIER_COUNT) {
        return KVR_EINVAL;
    }
    worker->rank->unproved = &worker->hidden;
    return kvr_rank_share_tier(worker->rank, name, tier) ? KVR_OK : KVR_ENOMEM;
}

void kvr_worker_sync_load(kvr_worker *worker) {
    const kvr_load *own = &worker->load;
    const kvr_load *outside = &worker->outside_load;
    worker->view.active_requests = (double)own->active_requests + (double)outside->active_requests;
    worker->view.active_tokens = (double)own->active_tokens + (double)outside->active_tokens;
    worker->view.pending_prefill_tokens =
        (double)own->pending_prefill_tokens + (double)outside->pending_prefill_tokens;
    worker->peak_requests = KVR_MAX(worker->peak_requests, worker->view.active_requests);
}

void kvr_worker_set_outside_load(kvr_worker *worker, const kvr_load *load) {
    if (load->active_requests < worker->outside_load.active_requests ||
        load->pending_prefill_tokens < worker->outside_load.pending_prefill_tokens) {
        kvr_queue_wake(&worker->router->queue);
    }
    worker->outside_load = *load;
    kvr_worker_sync_load(worker);
}

void kvr_worker_report(kvr_worker *worker, double running, double waiting, double kv_usage) {
    worker->view.engine_running = running;
    worker->view.engine_waiting = waiting;
    worker->view.engine_kv_usage = kv_usage;
    worker->report_s = kvr_router_now(worker->router);
    /* The engine may have counted a request that ended while its figures were on their way. */
    worker->facts.traits.engine_booked = worker->peak_requests;
    worker->peak_requests = worker->view.active_requests;
}

static kvr_status add_metric(kvr_worker_facts *facts, kvr_text name) {
    if (facts->metric_count == MAX_METRICS || name.size > KVR_MAX_NAME_BYTES) {
        return KVR_ELIMIT;
    }
    char *copy = kvr_text_dup(name);
    kvr_engine_metric *metrics =
        copy ? realloc(facts->metrics, (facts->metric_count + 1) * sizeof *metrics) : NULL;
    if (!metrics) {
        free(copy);
        return KVR_ENOMEM;
    }
    facts->metrics = metrics;
    metrics[facts->metric_count++].name = (kvr_text){copy, name.size};
    return KVR_OK;
}

kvr_status kvr_worker_set_metric(kvr_worker *worker, kvr_text name, double value) {
    kvr_worker_facts *facts = &worker->facts;
    uint32_t at = 0;
    while (at < facts->metric_count && !kvr_text_equal(facts->metrics[at].name, name)) {
        at++;
    }
    kvr_status status = at < facts->metric_count ? KVR_OK : add_metric(facts, name);
    if (status == KVR_OK) {
        const kvr_router *router = worker->router;
        facts->metrics[at].value = value;
        facts->metrics[at].expires_s = kvr_router_now(router) + router->options.engine_report_s;
    }
    return status;
}

void kvr_worker_set_role(kvr_worker *worker, kvr_role role) {
    worker->facts.traits.role = role;
}

void kvr_worker_set_max_model_len(kvr_worker *worker, uint64_t tokens) {
    worker->facts.traits.max_model_len = tokens > 0 ? (double)tokens : NAN;
}

void kvr_worker_set_condition(kvr_worker *worker, kvr_worker_condition condition,
                              uint32_t failures) {
    worker->facts.traits.condition = condition;
    worker->facts.traits.failures = failures;
}

void kvr_worker_get_traits(const kvr_worker *worker, kvr_worker_traits *traits) {
    *traits = worker->facts.traits;
    if (!kvr_worker_has_report(worker, worker->router)) {
        traits->engine_booked = NAN;
    }
}

void *kvr_worker_context(const kvr_worker *worker) {
    return worker->context;
}

void kvr_worker_get_info(kvr_worker *worker, kvr_worker_info *info) {
    const kvr_rank *rank = worker->rank;
    *info = (kvr_worker_info){.instance_id = worker->view.instance_id,
                              .dp_rank = worker->view.dp_rank,
                              .state = worker->state,
                              .load = worker->load,
                              .block_size = kvr_rank_block_size(rank),
                              .groups = rank->layout.groups.items,
                              .group_count = (uint32_t)rank->layout.groups.count,
                              .blind = kvr_worker_is_blind(worker),
                              .events_applied = worker->events_applied,
                              .events_filtered = worker->events_filtered,
                              .stores = rank->stores,
                              .orphan_stores = rank->orphan_stores,
                              .bad_messages = worker->bad_messages,
                              .refusals = worker->refusals.items,
                              .refusal_count = (uint32_t)worker->refusals.count,
                              .last_event_s = worker->last_event_s};
    kvr_rank_count_blocks(rank, info->blocks);
    for (kvr_tier tier = KVR_TIER_CPU; tier < KVR_TIER_COUNT; tier++) {
        info->chunk_tokens[tier] = kvr_rank_chunk_tokens(rank, tier);
    }
}

/* ---- The ranks that its stream feeds ---- */

/* Position 0 is the worker itself, and the last is `feeds.count`. NULL if that rank has gone. */
static kvr_worker *fed_at(kvr_worker *worker, size_t at) {
    return at == 0 ? worker : kvr_roster_sibling(worker, worker->feeds.items[at - 1]);
}

static void for_each_fed(kvr_worker *worker, void (*act)(kvr_worker *fed)) {
    for (size_t at = 0; at <= worker->feeds.count; at++) {
        kvr_worker *fed = fed_at(worker, at);
        if (fed) {
            act(fed);
        }
    }
}

void kvr_worker_set_hidden(kvr_worker *worker, bool hidden) {
    if (hidden && !worker->hidden) {
        for_each_fed(worker, kvr_worker_void_guesses);
    }
    worker->hidden = hidden;
    for (size_t at = 1; at <= worker->feeds.count; at++) {
        kvr_worker *fed = fed_at(worker, at);
        if (fed) {
            fed->feeder_hidden = hidden;
        }
    }
}

void kvr_worker_forget_adapter(kvr_worker *worker, kvr_text lora_name) {
    for (size_t at = 0; at <= worker->feeds.count; at++) {
        kvr_worker *fed = fed_at(worker, at);
        if (fed) {
            kvr_rank_forget_adapter(fed->rank, lora_name);
            kvr_worker_void_guesses(fed);
        }
    }
}

void kvr_worker_void_guesses(kvr_worker *worker) {
    if (worker->guesser) {
        worker->guesser->blind = false; /* so that they are not kept for long */
    }
    kvr_guesser_release(worker->guesser);
    worker->guesser = NULL;
}

static void empty_one(kvr_worker *worker) {
    kvr_index_empty(worker->router->index, worker->rank);
}

static void restart_one(kvr_worker *worker) {
    kvr_rank_restart(worker->rank);
    kvr_worker_void_guesses(worker);
}

void kvr_worker_empty(kvr_worker *worker) {
    for_each_fed(worker, empty_one);
}

void kvr_worker_restart(kvr_worker *worker) {
    for_each_fed(worker, restart_one);
}
