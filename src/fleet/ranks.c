/* An instance's ranks: which there should be, and the worker and the source of each. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/internal.h"
#include "fleet/probe/probe.h"

enum { ENDPOINT_BYTES = 512 };

/* Where one rank's events are. Its strings are borrowed, or in its own storage. */
typedef struct {
    const char *endpoint;
    const char *replay_endpoint;
    char storage[2][ENDPOINT_BYTES];
} rank_events;

static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    (void)seq;
    kvr_member *member = context;
    kvr_router_set_time(member->instance->fleet->options.router, kvr_now_s());
    kvr_worker_ingest(member->worker, payload.data, payload.size);
}

static void on_lost(void *context) {
    kvr_worker_empty(((kvr_member *)context)->worker);
}

static void on_restart(void *context) {
    kvr_worker_restart(((kvr_member *)context)->worker);
}

static void on_trust(void *context, bool trusted) {
    kvr_worker_set_hidden(((kvr_member *)context)->worker, !trusted);
}

static const kvr_engine_rank *engine_rank(const kvr_instance *instance, uint32_t dp_rank) {
    const kvr_facts *facts = instance->probe ? kvr_probe_facts(instance->probe) : NULL;
    for (size_t i = 0; facts && i < facts->ranks.count; i++) {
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

static void find_events(const kvr_member *member, rank_events *events) {
    const kvr_spec *spec = member->spec;
    uint32_t steps = member->dp_rank - spec->dp_rank;
    events->endpoint = shifted(spec->endpoint, steps, events->storage[0]);
    events->replay_endpoint = shifted(spec->replay_endpoint, steps, events->storage[1]);
    const kvr_engine_rank *told = engine_rank(member->instance, member->dp_rank);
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

static void close_source(kvr_member *member) {
    kvr_source_close(member->source);
    free(member->endpoint);
    free(member->replay_endpoint);
    free(member->topic);
    member->source = NULL;
    member->endpoint = member->replay_endpoint = member->topic = NULL;
}

static bool keep(char **copy, const char *string) {
    *copy = string ? strdup(string) : NULL;
    return *copy || !string;
}

static kvr_status open_source(kvr_member *member, const rank_events *events, kvr_error *error) {
    char name[ENDPOINT_BYTES];
    snprintf(name, sizeof name, "worker %s rank %" PRIu32, member->instance->name, member->dp_rank);
    kvr_source_config config = {
        .name = name,
        .endpoint = events->endpoint,
        .replay_endpoint = events->replay_endpoint,
        .bind = member->spec->bind,
        .topic = member->spec->topic,
        .dp_rank = member->dp_rank,
        .handler = {.batch = on_batch, .lost = on_lost, .restart = on_restart, .trust = on_trust},
        .context = member};
    member->bind = config.bind;
    member->since_s = kvr_now_s();
    bool copied = keep(&member->endpoint, config.endpoint) &&
                  keep(&member->replay_endpoint, config.replay_endpoint) &&
                  keep(&member->topic, config.topic);
    kvr_sockets *sockets = member->instance->fleet->sockets;
    kvr_status status = copied ? kvr_source_open(sockets, &config, &member->source, error)
                               : kvr_fail(error, KVR_ENOMEM, "out of memory");
    if (status != KVR_OK) {
        member->source = NULL;
        close_source(member);
    }
    return status;
}

/* A stream whose replay endpoint alone has changed goes on from where it was. */
static kvr_status settle_source(kvr_member *member, kvr_error *error) {
    rank_events events;
    find_events(member, &events);
    bool same_stream = kvr_same_string(events.endpoint, member->endpoint);
    if (same_stream &&
        (!events.endpoint || kvr_same_string(events.replay_endpoint, member->replay_endpoint))) {
        return KVR_OK;
    }
    bool had_source = member->source != NULL;
    kvr_position position = same_stream ? *kvr_source_position(member->source) : (kvr_position){0};
    close_source(member);
    kvr_status status = events.endpoint ? open_source(member, &events, error) : KVR_OK;
    kvr_worker_set_eventless(member->worker, !member->source);
    if (member->source && position.next_seq > 0) {
        kvr_source_resume(member->source, &position);
        return status;
    }
    if (had_source) {
        kvr_worker_set_hidden(member->worker, false);
        kvr_worker_restart(member->worker);
    }
    if (member->source) {
        KVR_NOTIFY(member->instance->fleet, source_opened, member)
    }
    return status;
}

static size_t member_position(const kvr_instance *instance, uint32_t dp_rank) {
    size_t at = 0;
    while (at < instance->members.count && instance->members.items[at]->dp_rank < dp_rank) {
        at++;
    }
    return at;
}

kvr_member *kvr_instance_member(const kvr_instance *instance, uint32_t dp_rank) {
    size_t at = member_position(instance, dp_rank);
    kvr_member *member = at < instance->members.count ? instance->members.items[at] : NULL;
    return member && member->dp_rank == dp_rank ? member : NULL;
}

static kvr_worker_config worker_config(kvr_member *member) {
    const kvr_spec *spec = member->spec;
    kvr_worker_config config = {.instance_id = member->instance->id,
                                .dp_rank = member->dp_rank,
                                .eventless = true,
                                .model = kvr_text_of(member->instance->model),
                                .routing_group = kvr_text_of(member->instance->routing_group),
                                .labels = spec->labels.items,
                                .label_count = (uint32_t)spec->labels.count,
                                .capacity_tokens = spec->capacity_tokens,
                                .options = spec->options,
                                .context = member};
    for (size_t tier = 0; tier < KVR_TIER_COUNT; tier++) {
        if (config.options.expiry_s[tier] == 0) {
            config.options.expiry_s[tier] = member->instance->fleet->options.expiry_s[tier];
        }
    }
    return config;
}

static kvr_status add_member(kvr_instance *instance, const kvr_spec *spec, uint32_t dp_rank,
                             kvr_error *error) {
    kvr_member *member = malloc(sizeof *member);
    if (!member || !KVR_RESERVE(instance->members, instance->members.count + 1)) {
        free(member);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    *member = (kvr_member){.instance = instance, .spec = spec, .dp_rank = dp_rank};
    snprintf(member->rank_text, sizeof member->rank_text, "%" PRIu32, dp_rank);
    kvr_worker_config config = worker_config(member);
    kvr_status status =
        kvr_router_add_worker(instance->fleet->options.router, &config, &member->worker, error);
    if (status != KVR_OK) {
        free(member);
        return status;
    }
    KVR_INSERT(instance->members, member_position(instance, dp_rank), member);
    instance->fleet->version++;
    return settle_source(member, error);
}

void kvr_member_drop(kvr_member *member) {
    kvr_instance *instance = member->instance;
    KVR_NOTIFY(instance->fleet, member_removing, member)
    kvr_member_set_warned(member, 0);
    close_source(member);
    kvr_router_remove_worker(instance->fleet->options.router, member->worker);
    KVR_ERASE(instance->members, member_position(instance, member->dp_rank));
    instance->fleet->version++;
    free(member);
}

void kvr_members_drop(kvr_instance *instance, const kvr_spec *spec) {
    for (size_t i = instance->members.count; i-- > 0;) {
        if (!spec || instance->members.items[i]->spec == spec) {
            kvr_member_drop(instance->members.items[i]);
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
    return spec->url && !spec->has_dp_rank && !spec->endpoint && instance->probe &&
           kvr_probe_facts(instance->probe)->ranks.count > 0 && !engine_rank(instance, 0);
}

/* The registration that a rank should come from, or NULL if there should be no such member. */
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
    kvr_member *member = kvr_instance_member(instance, dp_rank);
    kvr_error *first = *status == KVR_OK ? error : NULL;
    kvr_status result = member ? settle_source(member, first)
                        : spec ? add_member(instance, spec, dp_rank, first)
                               : KVR_OK;
    *status = *status == KVR_OK ? result : *status;
}

kvr_status kvr_members_settle(kvr_instance *instance, kvr_error *error) {
    for (size_t i = instance->members.count; i-- > 0;) {
        kvr_member *member = instance->members.items[i];
        if (member->spec != spec_for(instance, member->dp_rank)) {
            kvr_member_drop(member);
        }
    }
    kvr_status status = KVR_OK;
    const kvr_facts *facts = instance->probe ? kvr_probe_facts(instance->probe) : NULL;
    for (size_t i = 0; instance->model && i < instance->specs.count; i++) {
        settle_rank(instance, instance->specs.items[i]->dp_rank, &status, error);
    }
    for (size_t i = 0; instance->model && facts && i < facts->ranks.count; i++) {
        settle_rank(instance, facts->ranks.items[i].dp_rank, &status, error);
    }
    kvr_members_show_state(instance);
    return status;
}

kvr_worker_state kvr_member_state(const kvr_member *member) {
    if (member->instance->health == KVR_HEALTH_DOWN) {
        return KVR_WORKER_DOWN;
    }
    bool draining = member->instance->draining || kvr_registration_of(member->spec)->leaving;
    return draining ? KVR_WORKER_DRAINING : KVR_WORKER_UP;
}

void kvr_members_show_state(const kvr_instance *instance) {
    for (size_t i = 0; i < instance->members.count; i++) {
        const kvr_member *member = instance->members.items[i];
        kvr_worker_set_state(member->worker, kvr_member_state(member));
    }
}
