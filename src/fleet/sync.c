/* Keeps the fleet in step with a declared list, such as the configuration's or a DNS name's. */
#include "core/base/clock.h"
#include "core/base/status.h"
#include "fleet/internal.h"

static const double DEPARTURE_POLL_S = 0.1;

/* How many workers come or go in one turn of the loop. Their sockets take most of the time. */
enum { SLICE = 8, UNCHANGED_SLICE = 256 };

static bool is_idle(const kvr_instance *instance, const kvr_spec *spec) {
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_worker_info info;
        kvr_worker_get_info(instance->ranks.items[i]->worker, &info);
        if (instance->ranks.items[i]->spec == spec && info.load.active_requests > 0) {
            return false;
        }
    }
    return true;
}

/* One round of departures. */
typedef struct {
    size_t removed;
    bool waiting; /* for a request to end */
} departures;

static void reap_drained(kvr_instance *instance, departures *done) {
    size_t before = instance->specs.count;
    for (size_t i = before; i-- > 0 && done->removed < SLICE;) {
        kvr_registration *registration = kvr_registration_of(instance->specs.items[i]);
        if (!registration->leaving) {
            continue;
        }
        if (is_idle(instance, &registration->spec)) {
            kvr_log(KVR_LOG_INFO, "worker %s has left", instance->name);
            kvr_instance_forget(instance, registration);
            done->removed++;
        } else {
            done->waiting = true;
        }
    }
    if (instance->specs.count < before) {
        kvr_instance_tidy(instance);
    }
}

bool kvr_fleet_reap_drained(kvr_fleet *fleet) {
    departures done = {0};
    for (size_t i = fleet->instances.count; i-- > 0 && done.removed < SLICE;) {
        reap_drained(fleet->instances.items[i], &done);
    }
    if (done.waiting) {
        kvr_task_wake_in(&fleet->departures, DEPARTURE_POLL_S);
    }
    return done.removed >= SLICE;
}

static bool keeps_ranks(const kvr_spec *old, const kvr_spec *spec) {
    kvr_spec edited = *old;
    edited.labels = spec->labels;
    edited.role = spec->role;
    edited.connector = spec->connector;
    edited.bootstrap_port = spec->bootstrap_port;
    edited.store = spec->store;
    edited.store_tier = spec->store_tier;
    edited.drain = spec->drain;
    edited.block_size = spec->block_size;
    edited.capacity_tokens = spec->capacity_tokens;
    return kvr_spec_equal(&edited, spec);
}

static kvr_status edit_in_place(kvr_instance *instance, kvr_spec *old, const kvr_spec *spec,
                                kvr_error *error) {
    kvr_spec copy = {0};
    kvr_status status = kvr_spec_copy(&copy, spec) ? KVR_OK : KVR_ENOMEM;
    for (size_t i = 0; status == KVR_OK && i < instance->ranks.count; i++) {
        if (instance->ranks.items[i]->spec == old) {
            status = kvr_fleet_rank_apply(instance->ranks.items[i], spec);
        }
    }
    if (status != KVR_OK) {
        kvr_spec_free(&copy);
        return kvr_fail(error, status, "out of memory");
    }
    kvr_spec_free(old);
    *old = copy;
    kvr_instance_settle_role(instance);
    kvr_fleet_ranks_show_state(instance);
    return KVR_OK;
}

static kvr_status sync_one(kvr_fleet *fleet, const void *owner, const kvr_spec *spec,
                           kvr_error *error) {
    kvr_instance *instance = kvr_fleet_find(fleet, kvr_spec_instance_id(spec));
    kvr_registration *old = instance ? kvr_instance_claim(instance, spec->dp_rank) : NULL;
    if (!old || old->owner != owner) {
        return kvr_fleet_add_owned(fleet, spec, owner, error);
    }
    old->spec.origin = spec->origin;
    if (kvr_spec_equal(&old->spec, spec)) {
        return KVR_OK;
    }
    if (old->spec.drain != spec->drain) {
        kvr_instance_drain(instance, spec->drain);
    }
    if (keeps_ranks(&old->spec, spec)) {
        return edit_in_place(instance, &old->spec, spec, error);
    }
    /* The instance stays, and with it the connections to its engine. */
    kvr_instance_forget(instance, old);
    return kvr_fleet_add_owned(fleet, spec, owner, error);
}

static void mark_leaving(const kvr_fleet *fleet, const void *owner) {
    for (size_t i = 0; i < fleet->instances.count; i++) {
        const kvr_instance *instance = fleet->instances.items[i];
        for (size_t at = 0; at < instance->specs.count; at++) {
            kvr_registration *registration = kvr_registration_of(instance->specs.items[at]);
            registration->leaving = registration->leaving || registration->owner == owner;
        }
    }
}

/* Takes back the departure of the registration that `spec` continues, if there is one. */
static void confirm(kvr_fleet *fleet, const void *owner, const kvr_spec *spec) {
    kvr_instance *instance = kvr_fleet_find(fleet, kvr_spec_instance_id(spec));
    kvr_registration *old = instance ? kvr_instance_claim(instance, spec->dp_rank) : NULL;
    if (!old || !old->leaving) {
        return;
    }
    old->owner = owner;
    old->leaving = false;
    if (!kvr_same_string(old->spec.url, spec->url) ||
        !kvr_same_string(old->spec.key_file, spec->key_file) ||
        !kvr_same_string(old->spec.ca_file, spec->ca_file) ||
        !kvr_same_string(old->spec.model_name, spec->model_name) ||
        strcmp(instance->routing_group, kvr_spec_group(spec)) != 0) {
        kvr_fleet_remove(instance); /* its id now stands for another engine */
    }
}

static void begin(kvr_fleet *fleet, kvr_sync *sync) {
    sync->begun = true;
    mark_leaving(fleet, sync->owner);
    for (size_t i = 0; i < sync->count; i++) {
        confirm(fleet, sync->owner, &sync->specs[i]);
    }
    for (size_t i = 0; i < fleet->instances.count; i++) {
        kvr_fleet_ranks_show_state(fleet->instances.items[i]);
    }
}

static void sync_next(kvr_fleet *fleet, kvr_sync *sync) {
    const kvr_spec *spec = &sync->specs[sync->done++];
    kvr_error cause;
    kvr_status status = sync_one(fleet, sync->owner, spec, &cause);
    if (status == KVR_OK) {
        return;
    }
    kvr_error_set(&cause, "worker %s: %s", spec->url ? spec->url : spec->endpoint, cause.message);
    kvr_log_limited(&fleet->failures, kvr_now_s(), KVR_LOG_ERROR, "%s", cause.message);
    if (sync->status == KVR_OK) {
        sync->status = status;
        sync->error = cause;
    }
}

/* Those that leave go first, since a new one may need an address that they have bound. A new
 * worker moves the version twice, for its instance and for its rank. */
bool kvr_fleet_sync_slice(kvr_fleet *fleet, kvr_sync *sync) {
    if (!sync->begun) {
        begin(fleet, sync);
    }
    if (sync->done == 0 && kvr_fleet_reap_drained(fleet)) {
        kvr_task_wake(&fleet->departures); /* in case the caller gives this sync up */
        return true;
    }
    size_t end = KVR_MIN(sync->count, sync->done + UNCHANGED_SLICE);
    for (uint64_t start = fleet->version;
         sync->done < end && (fleet->version - start) / 2 < SLICE;) {
        sync_next(fleet, sync);
    }
    return sync->done < sync->count;
}

kvr_status kvr_fleet_sync(kvr_fleet *fleet, const void *owner, const kvr_spec *specs, size_t count,
                          kvr_error *error) {
    kvr_sync sync = {.owner = owner, .specs = specs, .count = count};
    while (kvr_fleet_sync_slice(fleet, &sync)) {
    }
    return sync.status == KVR_OK ? KVR_OK : kvr_fail(error, sync.status, "%s", sync.error.message);
}
