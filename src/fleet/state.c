/* Whether a rank may be used, and whether its events can be believed. */
#include "fleet/internal.h"
#include "fleet/probe/probe.h"

/* A rank is silent after this many requests, over this long, that should each have stored a block.
 */
enum { SILENT_REQUESTS = 5, SILENT_S = 5, LEAST_NEW_TOKENS = 64 };

static bool is_draining(const kvr_fleet_rank *rank) {
    return rank->instance->draining || kvr_registration_of(rank->spec)->leaving;
}

static bool is_dead(const kvr_instance *instance) {
    return instance->health == KVR_HEALTH_DOWN && !kvr_probe_may_serve(instance->probe);
}

kvr_worker_state kvr_fleet_rank_state(const kvr_fleet_rank *rank) {
    if (rank->instance->health == KVR_HEALTH_DOWN) {
        return KVR_WORKER_DOWN;
    }
    return is_draining(rank)       ? KVR_WORKER_DRAINING
           : rank->outlier.resting ? KVR_WORKER_DOWN
                                   : KVR_WORKER_UP;
}

bool kvr_fleet_rank_is_usable(const kvr_fleet_rank *rank) {
    return !is_draining(rank) && !is_dead(rank->instance);
}

kvr_worker_condition kvr_fleet_rank_condition(const kvr_fleet_rank *rank) {
    return rank->instance->health == KVR_HEALTH_DOWN ? KVR_CONDITION_UNRESPONSIVE
           : rank->outlier.resting                   ? KVR_CONDITION_RESTING
           : rank->outlier.probing                   ? KVR_CONDITION_PROBING
                                                     : KVR_CONDITION_HEALTHY;
}

bool kvr_fleet_rank_has_events(const kvr_fleet_rank *rank) {
    return rank->source && kvr_source_is_connected(rank->source) && !rank->silence.noticed;
}

/* The router's workers that are up but not healthy are its last resort. */
void kvr_fleet_rank_show_state(const kvr_fleet_rank *rank) {
    const kvr_facts *facts = kvr_instance_facts(rank->instance);
    kvr_worker *worker = rank->worker;
    kvr_worker_set_state(worker, kvr_fleet_rank_is_usable(rank) ? KVR_WORKER_UP
                                                                : kvr_fleet_rank_state(rank));
    kvr_worker_set_condition(worker, kvr_fleet_rank_condition(rank), rank->outlier.failures);
    kvr_worker_set_role(worker, rank->instance->role);
    kvr_worker_set_max_model_len(worker, facts->max_model_len);
    /* That an engine with no prefix cache holds nothing is known without events. */
    kvr_worker_set_eventless(worker, !kvr_fleet_rank_has_events(rank) && !facts->caches_nothing);
}

void kvr_fleet_ranks_show_state(const kvr_instance *instance) {
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_fleet_rank_show_state(instance->ranks.items[i]);
    }
}

/* An engine publishes a prompt's stores before that prompt's first output. Every batch clears the
 * count, and leaves its time in `since_s`. */
void kvr_fleet_rank_served(kvr_fleet_rank *rank, double new_tokens, double sent_s, double now_s) {
    kvr_silence *silence = &rank->silence;
    if (!kvr_fleet_rank_has_events(rank) || new_tokens < LEAST_NEW_TOKENS ||
        (silence->requests == 0 && silence->since_s >= sent_s) ||
        kvr_instance_facts(rank->instance)->caches_nothing) {
        return;
    }
    kvr_worker_info info;
    kvr_worker_get_info(rank->worker, &info);
    if (new_tokens < 2.0 * info.block_size) {
        return;
    }
    silence->since_s = silence->requests++ == 0 ? now_s : silence->since_s;
    if (silence->requests >= SILENT_REQUESTS && now_s >= silence->since_s + SILENT_S) {
        silence->noticed = true;
        kvr_source_suspect(rank->source);
        kvr_fleet_rank_show_state(rank);
    }
}
