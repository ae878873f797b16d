#include "fleet/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "fleet/internal.h"

enum { FRESH_S = 5, MAX_EXPORTED_MODELS = 256 };

#define RANK_LABELS(rank)                                                                          \
    "worker", (rank)->instance->name, "instance_id", (rank)->instance->id_text, "dp_rank",         \
        (rank)->rank_text

static kvr_worker_info info_of(const kvr_fleet_rank *rank) {
    kvr_worker_info info;
    kvr_worker_get_info(rank->worker, &info);
    return info;
}

static double is_connected(const kvr_fleet_rank *rank) {
    if (!rank->source) {
        return NAN;
    }
    return kvr_source_is_connected(rank->source);
}

/* Defines a family's `write` from its figure, which is an expression of `rank`. */
#define BY_RANK(name, figure)                                                                      \
    static void name(kvr_prom *prom, const kvr_instance *instance) {                               \
        for (size_t i = 0; i < instance->ranks.count; i++) {                                       \
            const kvr_fleet_rank *rank = instance->ranks.items[i];                                 \
            kvr_prom_sample(prom, KVR_LABELS(RANK_LABELS(rank)), (double)(figure));                \
        }                                                                                          \
    }

BY_RANK(write_up, kvr_fleet_rank_state(rank) == KVR_WORKER_UP)
BY_RANK(write_resting, rank->outlier.probing)
BY_RANK(write_connected, is_connected(rank))
BY_RANK(write_exact, !info_of(rank).blind)
BY_RANK(write_requests, info_of(rank).load.active_requests)
BY_RANK(write_prefill, info_of(rank).load.pending_prefill_tokens)
BY_RANK(write_event_age, floor(kvr_now_s() - info_of(rank).last_event_s))

static void write_blocks(kvr_prom *prom, const kvr_instance *instance) {
    for (size_t i = 0; i < instance->ranks.count; i++) {
        const kvr_fleet_rank *rank = instance->ranks.items[i];
        kvr_worker_info info = info_of(rank);
        for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
            if (tier == KVR_TIER_GPU || info.blocks[tier] > 0) {
                kvr_prom_sample(prom, KVR_LABELS(RANK_LABELS(rank), "tier", kvr_tier_name(tier)),
                                (double)info.blocks[tier]);
            }
        }
    }
}

static const kvr_instance_family families[] = {
    {"kvroute_worker_up", KVR_GAUGE, write_up,
     "1 if the rank takes requests, and 0 if it is down, resting or draining."},
    {"kvroute_worker_resting", KVR_GAUGE, write_resting,
     "1 from when its failed requests have it rested until one succeeds."},
    {"kvroute_worker_connected", KVR_GAUGE, write_connected, "1 if its event stream is connected."},
    {"kvroute_worker_exact", KVR_GAUGE, write_exact,
     "1 if its cache is known from events, and 0 if it is guessed."},
    {"kvroute_worker_active_requests", KVR_GAUGE, write_requests,
     "Requests in flight through this replica."},
    {"kvroute_worker_pending_prefill_tokens", KVR_GAUGE, write_prefill,
     "Their uncached tokens that await prefill."},
    {"kvroute_worker_last_event_age_seconds", KVR_GAUGE, write_event_age,
     "Time since its last event."},
    {"kvroute_worker_blocks", KVR_GAUGE, write_blocks,
     "Its indexed blocks by tier. An empty tier below the GPU has no series."},
};

const kvr_instance_families kvr_fleet_families = {families, KVR_COUNT(families)};

/* The engines' own figures, over the ranks of one model and role that have fresh ones. */
typedef struct {
    const kvr_instance *first;
    double sums[3]; /* by kvr_load_figure */
    double counts[3];
} model_load;

typedef KVR_ARRAY(model_load) model_loads;

static void add_load(model_loads *loads, const kvr_instance *instance) {
    size_t at = 0;
    while (at < loads->count && (loads->items[at].first->role != instance->role ||
                                 strcmp(loads->items[at].first->model, instance->model) != 0)) {
        at++;
    }
    if (at == loads->count &&
        (at == MAX_EXPORTED_MODELS || !KVR_PUSH(*loads, (model_load){.first = instance}))) {
        return;
    }
    model_load *total = &loads->items[at];
    for (size_t i = 0; i < instance->ranks.count; i++) {
        const kvr_rank_load *load = &instance->ranks.items[i]->load;
        double figures[] = {load->running, load->waiting, load->kv_usage};
        for (size_t figure = 0; figure < KVR_COUNT(figures); figure++) {
            total->sums[figure] += isnan(figures[figure]) ? 0 : figures[figure];
            total->counts[figure] += !isnan(figures[figure]);
        }
    }
}

static void write_engine_loads(const kvr_fleet *fleet, kvr_prom *prom) {
    static const char *const names[][2] = {
        {"kvroute_engine_running_requests", "Requests that a model's engines say they run."},
        {"kvroute_engine_waiting_requests", "Requests that wait in a model's engines."},
        {"kvroute_engine_kv_usage", "The mean share of KV memory in use on a model's ranks."}};
    model_loads loads = {0};
    double now_s = kvr_now_s();
    for (size_t i = 0; i < fleet->instances.count; i++) {
        const kvr_instance *instance = fleet->instances.items[i];
        if (instance->ranks.count > 0 && now_s < instance->polled_s + FRESH_S) {
            add_load(&loads, instance);
        }
    }
    for (kvr_load_figure figure = 0; figure < KVR_COUNT(names); figure++) {
        kvr_prom_family(prom, names[figure][0], KVR_GAUGE, names[figure][1]);
        for (size_t i = 0; i < loads.count; i++) {
            const model_load *load = &loads.items[i];
            if (load->counts[figure] > 0) {
                double divisor = figure == KVR_FIGURE_KV_USAGE ? load->counts[figure] : 1;
                kvr_prom_sample(prom,
                                KVR_LABELS("model", load->first->model, "role",
                                           kvr_spec_role_name(load->first->role)),
                                load->sums[figure] / divisor);
            }
        }
    }
    free(loads.items);
}

static void write_counters(const kvr_fleet *fleet, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_worker_rests_total", KVR_COUNTER,
                    "Times that a rank was rested for its requests' outcomes, by cause.");
    for (kvr_rest_cause cause = 0; cause < KVR_REST_CAUSE_COUNT; cause++) {
        kvr_prom_sample(prom, KVR_LABELS("cause", kvr_rest_cause_name(cause)),
                        (double)fleet->rests[cause]);
    }
    kvr_prom_single(prom, "kvroute_worker_rests_refused_total", KVR_COUNTER,
                    "Times that a failing rank was not rested, as too few others would be left.",
                    (double)fleet->rests_refused);
    kvr_prom_single(prom, "kvroute_adapters_forgotten_total", KVR_COUNTER,
                    "Adapters that lost their credit on an engine that unloaded or replaced them.",
                    (double)fleet->adapters_forgotten);
}

void kvr_fleet_write_metrics(const kvr_fleet *fleet, kvr_prom *prom) {
    size_t ranks = 0;
    size_t pending = 0;
    for (size_t i = 0; i < fleet->instances.count; i++) {
        ranks += fleet->instances.items[i]->ranks.count;
        pending += fleet->instances.items[i]->ranks.count == 0;
    }
    kvr_prom_single(prom, "kvroute_workers", KVR_GAUGE, "Registered ranks.", (double)ranks);
    kvr_prom_single(prom, "kvroute_workers_pending", KVR_GAUGE,
                    "Engines that have not yet said which model they serve.", (double)pending);
    kvr_prom_family(prom, "kvroute_worker_warnings", KVR_GAUGE,
                    "Ranks that have each warning. GET /workers says which, and what to do.");
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        kvr_prom_sample(prom, KVR_LABELS("reason", kvr_warning_of(reason).reason),
                        fleet->warned_ranks[reason]);
    }
    write_counters(fleet, prom);
    write_engine_loads(fleet, prom);
}
