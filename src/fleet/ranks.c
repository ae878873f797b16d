/* An instance's ranks: which there should be, and the worker and the source of each. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/internal.h"

enum { ENDPOINT_BYTES = 512 };

/* Where one rank's events are. Its strings are borrowed, or in its own storage. */
typedef struct {
    const char *endpoint;
    const char *replay_endpoint;
    char storage[2][ENDPOINT_BYTES];
} rank_events;

static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    (void)seq;
    kvr_fleet_rank *rank = context;
    bool was_silent = rank->silence.noticed;
    rank->silence = (kvr_silence){.since_s = kvr_now_s()};
    kvr_router_set_time(rank->instance->fleet->options.router, rank->silence.since_s);
    if (was_silent) {
        kvr_fleet_rank_show_state(rank);
    }
    kvr_worker_ingest(rank->worker, payload.data, payload.size);
}

static void on_lost(void *context) {
    kvr_worker_empty(((kvr_fleet_rank *)context)->worker);
}

static void on_restart(void *context) {
    kvr_worker_restart(((kvr_fleet_rank *)context)->worker);
}

static void on_trust(void *context, bool trusted) {
    kvr_worker_set_hidden(((kvr_fleet_rank *)context)->worker, !trusted);
}

static void on_link(void *context) {
    kvr_fleet_rank *rank = context;
    kvr_fleet_rank_show_state(rank);
    kvr_instance_announce(rank->instance, kvr_now_s());
}

static const kvr_engine_rank *engine_rank(const kvr_instance *instance, uint32_t dp_rank) {
    const kvr_facts *facts = kvr_instance_facts(instance);
    for (size_t i = 0; i < facts->ranks.count; i++) {
        if (facts->ranks.items[i].dp_rank == dp_rank) {
            return &facts->ranks.items[i];
        }
    }
    return NULL;
}

/* The ":PORT" of a TCP endpoint, or NULL. */
static const char *port_of(const char *endpoint) {
    return kvr_text_starts(kvr_text_of(endpoint), "tcp://") ? strrchr(endpoint, ':') : NULL;
}

/* Engines add the rank to a TCP port, and SGLang adds "_dpRANK" to an IPC path. */
static const char *shifted(const char *endpoint, uint32_t steps, char storage[ENDPOINT_BYTES]) {
    if (!endpoint || steps == 0) {
        return endpoint;
    }
    const char *port = port_of(endpoint);
    if (port) {
        snprintf(storage, ENDPOINT_BYTES, "%.*s:%lu", (int)(port - endpoint), endpoint,
                 strtoul(port + 1, NULL, 10) + steps);
    } else {
        snprintf(storage, ENDPOINT_BYTES, "%s_dp%" PRIu32, endpoint, steps);
    }
    return storage;
}

static void find_events(const kvr_fleet_rank *rank, rank_events *events) {
    const kvr_spec *spec = rank->spec;
    uint32_t steps = rank->dp_rank - spec->dp_rank;
    events->endpoint = shifted(spec->endpoint, steps, events->storage[0]);
    events->replay_endpoint = shifted(spec->replay_endpoint, steps, events->storage[1]);
    const kvr_engine_rank *told = engine_rank(rank->instance, rank->dp_rank);
    if (!told || !told->endpoint) {
        return;
    }
    events->endpoint = events->endpoint ? events->endpoint : told->endpoint;
    /* Events from another port come through a relay, whose numbers the engine cannot replay. */
    if (!events->replay_endpoint &&
        kvr_same_string(port_of(events->endpoint), port_of(told->endpoint))) {
        events->replay_endpoint = told->replay_endpoint;
    }
}

static void close_source(kvr_fleet_rank *rank) {
    kvr_source_close(rank->source);
    free(rank->endpoint);
    free(rank->replay_endpoint);
    free(rank->topic);
    rank->source = NULL;
    rank->endpoint = rank->replay_endpoint = rank->topic = NULL;
}

static bool keep(char **copy, const char *string) {
    *copy = string ? strdup(string) : NULL;
    return *copy || !string;
}

static kvr_status open_source(kvr_fleet_rank *rank, const rank_events *events, kvr_error *error) {
    char name[ENDPOINT_BYTES];
    snprintf(name, sizeof name, "worker %s rank %" PRIu32, rank->instance->name, rank->dp_rank);
    kvr_source_config config = {
        .name = name,
        .endpoint = events->endpoint,
        .replay_endpoint = events->replay_endpoint,
        .bind = rank->spec->bind,
        .topic = rank->spec->topic,
        .dp_rank = rank->dp_rank,
        .handler = {.batch = on_batch, .lost = on_lost, .restart = on_restart, .trust = on_trust},
        .on_link = on_link,
        .context = rank};
    rank->bind = config.bind;
    rank->since_s = kvr_now_s();
    rank->silence = (kvr_silence){0};
    bool copied = keep(&rank->endpoint, config.endpoint) &&
                  keep(&rank->replay_endpoint, config.replay_endpoint) &&
                  keep(&rank->topic, config.topic);
    kvr_sockets *sockets = rank->instance->fleet->sockets;
    kvr_status status = copied ? kvr_source_open(sockets, &config, &rank->source, error)
                               : kvr_fail(error, KVR_ENOMEM, "out of memory");
    if (status != KVR_OK) {
        rank->source = NULL;
        close_source(rank);
    }
    return status;
}

/* A stream whose replay endpoint alone has changed goes on from where it was. */
static kvr_status settle_source(kvr_fleet_rank *rank, kvr_error *error) {
    rank_events events;
    find_events(rank, &events);
    bool same_stream = kvr_same_string(events.endpoint, rank->endpoint);
    if (same_stream &&
        (!events.endpoint || kvr_same_string(events.replay_endpoint, rank->replay_endpoint))) {
        return KVR_OK;
    }
    bool had_source = rank->source != NULL;
    kvr_position position = same_stream ? *kvr_source_position(rank->source) : (kvr_position){0};
    close_source(rank);
    kvr_status status = events.endpoint ? open_source(rank, &events, error) : KVR_OK;
    if (rank->source && position.next_seq > 0) {
        kvr_source_resume(rank->source, &position);
        return status;
    }
    if (had_source) {
        kvr_worker_set_hidden(rank->worker, false);
        kvr_worker_restart(rank->worker);
    }
    if (rank->source) {
        KVR_NOTIFY(rank->instance->fleet, source_opened, rank)
    }
    return status;
}

static size_t rank_position(const kvr_instance *instance, uint32_t dp_rank) {
    size_t at = 0;
    while (at < instance->ranks.count && instance->ranks.items[at]->dp_rank < dp_rank) {
        at++;
    }
    return at;
}

kvr_fleet_rank *kvr_instance_rank(const kvr_instance *instance, uint32_t dp_rank) {
    size_t at = rank_position(instance, dp_rank);
    kvr_fleet_rank *rank = at < instance->ranks.count ? instance->ranks.items[at] : NULL;
    return rank && rank->dp_rank == dp_rank ? rank : NULL;
}

static kvr_worker_config worker_config(kvr_fleet_rank *rank) {
    const kvr_spec *spec = rank->spec;
    kvr_worker_config config = {.instance_id = rank->instance->id,
                                .dp_rank = rank->dp_rank,
                                .eventless = true,
                                .model = kvr_text_of(rank->instance->model),
                                .routing_group = kvr_text_of(rank->instance->routing_group),
                                .options = spec->options,
                                .context = rank};
    for (size_t tier = 0; tier < KVR_TIER_COUNT; tier++) {
        if (config.options.expiry_s[tier] == 0) {
            config.options.expiry_s[tier] = rank->instance->fleet->options.expiry_s[tier];
        }
    }
    return config;
}

kvr_status kvr_fleet_rank_apply(const kvr_fleet_rank *rank, const kvr_spec *spec) {
    kvr_worker_set_capacity(rank->worker, spec->capacity_tokens);
    kvr_status status =
        kvr_worker_set_labels(rank->worker, spec->labels.items, (uint32_t)spec->labels.count);
    return status != KVR_OK ? status
                            : kvr_worker_set_store(rank->worker, kvr_text_of(spec->store),
                                                   kvr_spec_store_tier(spec, KVR_TIER_EXTERNAL));
}

static kvr_status add_rank(kvr_instance *instance, const kvr_spec *spec, uint32_t dp_rank,
                           kvr_error *error) {
    kvr_fleet_rank *rank = malloc(sizeof *rank);
    if (!rank || !KVR_RESERVE(instance->ranks, instance->ranks.count + 1)) {
        free(rank);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    *rank = (kvr_fleet_rank){.instance = instance, .spec = spec, .dp_rank = dp_rank};
    rank->load = (kvr_rank_load){dp_rank, NAN, NAN, NAN, NAN};
    snprintf(rank->rank_text, sizeof rank->rank_text, "%" PRIu32, dp_rank);
    kvr_worker_config config = worker_config(rank);
    kvr_status status =
        kvr_router_add_worker(instance->fleet->options.router, &config, &rank->worker, error);
    if (status == KVR_OK && kvr_fleet_rank_apply(rank, spec) != KVR_OK) {
        kvr_router_remove_worker(instance->fleet->options.router, rank->worker);
        status = kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (status != KVR_OK) {
        free(rank);
        return status;
    }
    KVR_INSERT(instance->ranks, rank_position(instance, dp_rank), rank);
    instance->fleet->version++;
    return settle_source(rank, error);
}

void kvr_fleet_rank_drop(kvr_fleet_rank *rank) {
    kvr_instance *instance = rank->instance;
    KVR_NOTIFY(instance->fleet, rank_removing, rank)
    kvr_fleet_rank_set_warned(rank, 0);
    kvr_outlier_clear(&rank->outlier, 0);
    close_source(rank);
    kvr_router_remove_worker(instance->fleet->options.router, rank->worker);
    KVR_ERASE(instance->ranks, rank_position(instance, rank->dp_rank));
    instance->fleet->version++;
    free(rank);
}

void kvr_fleet_ranks_drop(kvr_instance *instance, const kvr_spec *spec) {
    for (size_t i = instance->ranks.count; i-- > 0;) {
        if (!spec || instance->ranks.items[i]->spec == spec) {
            kvr_fleet_rank_drop(instance->ranks.items[i]);
        }
    }
}

static bool was_dropped(const kvr_registration *registration, uint32_t dp_rank) {
    for (size_t i = 0; i < registration->dropped.count; i++) {
        if (registration->dropped.items[i] == dp_rank) {
            return true;
        }
    }
    return false;
}

kvr_registration *kvr_instance_claim(const kvr_instance *instance, uint32_t dp_rank) {
    for (size_t i = 0; i < instance->specs.count; i++) {
        kvr_registration *registration = kvr_registration_of(instance->specs.items[i]);
        if (registration->spec.dp_rank == dp_rank && !was_dropped(registration, dp_rank)) {
            return registration;
        }
    }
    return NULL;
}

/* A bare URL starts out as rank 0, but under vLLM's external load balancing it serves others. */
static bool is_disowned(const kvr_instance *instance, const kvr_spec *spec) {
    return spec->url && !spec->has_dp_rank && !spec->endpoint &&
           kvr_instance_facts(instance)->ranks.count > 0 && !engine_rank(instance, 0);
}

/* The registration that a rank should come from, or NULL if there should be no such rank. */
static const kvr_spec *spec_for(const kvr_instance *instance, uint32_t dp_rank) {
    const kvr_registration *claim = kvr_instance_claim(instance, dp_rank);
    if (claim || !engine_rank(instance, dp_rank)) {
        return claim && !is_disowned(instance, &claim->spec) ? &claim->spec : NULL;
    }
    for (size_t i = 0; i < instance->specs.count; i++) {
        const kvr_spec *spec = instance->specs.items[i];
        if (spec->url && !spec->has_dp_rank && !was_dropped(kvr_registration_of(spec), dp_rank)) {
            return spec;
        }
    }
    return NULL;
}

/* Keeps the first failure in `status` and `error`. */
static void settle_rank(kvr_instance *instance, uint32_t dp_rank, kvr_status *status,
                        kvr_error *error) {
    const kvr_spec *spec = spec_for(instance, dp_rank);
    kvr_fleet_rank *rank = kvr_instance_rank(instance, dp_rank);
    kvr_error *first = *status == KVR_OK ? error : NULL;
    kvr_status result = rank   ? settle_source(rank, first)
                        : spec ? add_rank(instance, spec, dp_rank, first)
                               : KVR_OK;
    *status = *status == KVR_OK ? result : *status;
}

kvr_status kvr_fleet_ranks_settle(kvr_instance *instance, kvr_error *error) {
    for (size_t i = instance->ranks.count; i-- > 0;) {
        kvr_fleet_rank *rank = instance->ranks.items[i];
        if (rank->spec != spec_for(instance, rank->dp_rank)) {
            kvr_fleet_rank_drop(rank);
        }
    }
    kvr_status status = KVR_OK;
    const kvr_facts *facts = kvr_instance_facts(instance);
    kvr_instance_settle_role(instance);
    for (size_t i = 0; instance->model && i < instance->specs.count; i++) {
        settle_rank(instance, instance->specs.items[i]->dp_rank, &status, error);
    }
    for (size_t i = 0; instance->model && i < facts->ranks.count; i++) {
        settle_rank(instance, facts->ranks.items[i].dp_rank, &status, error);
    }
    kvr_fleet_ranks_show_state(instance);
    return status;
}
