/* The registry: instances, and the registrations that make them up. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "fleet/internal.h"

static bool on_departures_due(void *fleet, double now_s) {
    (void)now_s;
    return kvr_fleet_reap_drained(fleet);
}

kvr_fleet *kvr_fleet_new(const kvr_fleet_options *options, kvr_error *error) {
    kvr_fleet *fleet = calloc(1, sizeof *fleet);
    if (fleet) {
        fleet->options = *options;
        fleet->sockets = kvr_sockets_new(options->base);
        fleet->departures =
            (kvr_task){.base = options->base, .work = on_departures_due, .context = fleet};
        kvr_outlier_options_complete(&fleet->options.outliers);
    }
    if (!fleet || !fleet->sockets) {
        kvr_error_set(error, "out of memory or descriptors");
        kvr_fleet_free(fleet);
        return NULL;
    }
    return fleet;
}

void kvr_fleet_free(kvr_fleet *fleet) {
    if (!fleet) {
        return;
    }
    while (fleet->instances.count > 0) {
        kvr_fleet_remove(fleet->instances.items[fleet->instances.count - 1]);
    }
    kvr_task_cancel(&fleet->departures);
    kvr_sockets_free(fleet->sockets);
    free(fleet->instances.items);
    free(fleet);
}

kvr_sockets *kvr_fleet_sockets(const kvr_fleet *fleet) {
    return fleet->sockets;
}

void kvr_fleet_observe(kvr_fleet *fleet, kvr_fleet_observer *observer) {
    kvr_list_append(&fleet->observers, &observer->link);
}

void kvr_fleet_unobserve(kvr_fleet *fleet, kvr_fleet_observer *observer) {
    kvr_list_remove(&fleet->observers, &observer->link);
}

size_t kvr_fleet_count(const kvr_fleet *fleet) {
    return fleet->instances.count;
}

kvr_instance *kvr_fleet_at(const kvr_fleet *fleet, size_t position) {
    return fleet->instances.items[position];
}

uint64_t kvr_fleet_version(const kvr_fleet *fleet) {
    return fleet->version;
}

size_t kvr_fleet_position(const kvr_fleet *fleet, uint64_t id) {
    KVR_LOWER_BOUND(at, fleet->instances.count, fleet->instances.items[at]->id < id);
    return at;
}

kvr_instance *kvr_fleet_find(const kvr_fleet *fleet, uint64_t instance_id) {
    size_t at = kvr_fleet_position(fleet, instance_id);
    kvr_instance *instance = at < fleet->instances.count ? fleet->instances.items[at] : NULL;
    return instance && instance->id == instance_id ? instance : NULL;
}

static kvr_instance *add_instance(kvr_fleet *fleet, const kvr_spec *spec) {
    kvr_instance *instance = calloc(1, sizeof *instance);
    char *group = strdup(kvr_spec_group(spec));
    if (!instance || !group || !KVR_RESERVE(fleet->instances, fleet->instances.count + 1)) {
        free(instance);
        free(group);
        return NULL;
    }
    instance->fleet = fleet;
    instance->id = kvr_spec_instance_id(spec);
    instance->name = instance->id_text;
    instance->routing_group = group;
    snprintf(instance->id_text, sizeof instance->id_text, "%" PRIu64, instance->id);
    KVR_INSERT(fleet->instances, kvr_fleet_position(fleet, instance->id), instance);
    fleet->version++;
    return instance;
}

static void free_registration(kvr_registration *registration) {
    kvr_spec_free(&registration->spec);
    free(registration->dropped.items);
    free(registration);
}

void kvr_instance_forget(kvr_instance *instance, kvr_registration *registration) {
    kvr_fleet_ranks_drop(instance, &registration->spec);
    size_t at = 0;
    while (instance->specs.items[at] != &registration->spec) {
        at++;
    }
    KVR_ERASE(instance->specs, at);
    free_registration(registration);
}

void kvr_fleet_remove(kvr_instance *instance) {
    kvr_fleet *fleet = instance->fleet;
    while (instance->specs.count > 0) {
        kvr_instance_forget(instance, kvr_registration_of(instance->specs.items[0]));
    }
    KVR_NOTIFY(fleet, instance_removing, instance)
    kvr_instance_detach(instance);
    KVR_ERASE(fleet->instances, kvr_fleet_position(fleet, instance->id));
    fleet->version++;
    free(instance->specs.items);
    free(instance->ranks.items);
    free(instance->model);
    free(instance->routing_group);
    free(instance);
}

void kvr_instance_tidy(kvr_instance *instance) {
    if (instance->specs.count == 0) {
        kvr_fleet_remove(instance);
    } else {
        kvr_fleet_ranks_settle(instance, NULL);
    }
}

void kvr_fleet_remove_rank(kvr_fleet_rank *rank) {
    kvr_instance *instance = rank->instance;
    uint32_t dp_rank = rank->dp_rank;
    if (instance->ranks.count == 1) {
        kvr_fleet_remove(instance);
        return;
    }
    /* A registration of the whole engine stays, and must not bring the rank back. */
    for (size_t i = instance->specs.count; i-- > 0;) {
        const kvr_spec *spec = instance->specs.items[i];
        kvr_registration *registration = kvr_registration_of(spec);
        bool whole = spec->url && !spec->has_dp_rank;
        if (whole ? !KVR_PUSH(registration->dropped, dp_rank) : spec->dp_rank == dp_rank) {
            kvr_instance_forget(instance, registration);
        }
    }
    kvr_instance_tidy(instance);
}

static kvr_status check_fit(const kvr_instance *instance, const kvr_spec *spec, kvr_error *error) {
    const char *field = NULL;
    const char *value = NULL;
    if (spec->model_name && instance->model && strcmp(spec->model_name, instance->model) != 0) {
        field = "model_name", value = instance->model;
    } else if (strcmp(kvr_spec_group(spec), instance->routing_group) != 0) {
        field = "routing_group", value = instance->routing_group;
    } else if (spec->url && instance->url && strcmp(spec->url, instance->url) != 0) {
        field = "url", value = instance->url;
    }
    if (field) {
        return kvr_fail(error, KVR_EEXIST, "instance %s is already registered, with the %s '%s'",
                        instance->id_text, field, value);
    }
    if (kvr_instance_claim(instance, spec->dp_rank)) {
        return kvr_fail(error, KVR_EEXIST, "instance %s already has dp_rank %" PRIu32,
                        instance->name, spec->dp_rank);
    }
    if (instance->specs.count >= KVR_MAX_INSTANCE_RANKS) {
        return kvr_fail(error, KVR_ELIMIT, "instance %s has the limit of %d ranks", instance->name,
                        KVR_MAX_INSTANCE_RANKS);
    }
    return KVR_OK;
}

static kvr_registration *add_registration(kvr_instance *instance, const kvr_spec *spec,
                                          const void *owner) {
    kvr_registration *registration = calloc(1, sizeof *registration);
    if (!registration) {
        return NULL;
    }
    registration->owner = owner;
    if (!kvr_spec_copy(&registration->spec, spec) ||
        !KVR_PUSH(instance->specs, &registration->spec)) {
        free_registration(registration);
        return NULL;
    }
    return registration;
}

static kvr_status join(kvr_instance *instance, const kvr_spec *spec, const void *owner,
                       kvr_error *error) {
    bool brings_url = spec->url && !instance->url;
    if (spec->model_name && !instance->model) {
        instance->model = strdup(spec->model_name);
    }
    kvr_registration *registration =
        spec->model_name && !instance->model ? NULL : add_registration(instance, spec, owner);
    if (!registration) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_status status = brings_url ? kvr_instance_attach(instance, spec, error) : KVR_OK;
    if (status == KVR_OK) {
        status = kvr_fleet_ranks_settle(instance, error);
    }
    if (status != KVR_OK) {
        kvr_instance_forget(instance, registration);
    }
    if (status != KVR_OK && brings_url) {
        kvr_instance_detach(instance);
    }
    return status;
}

kvr_status kvr_fleet_add_owned(kvr_fleet *fleet, const kvr_spec *spec, const void *owner,
                               kvr_error *error) {
    kvr_instance *instance = kvr_fleet_find(fleet, kvr_spec_instance_id(spec));
    kvr_status status = kvr_spec_check(spec, error);
    if (status == KVR_OK && instance) {
        status = check_fit(instance, spec, error);
    }
    if (status == KVR_OK && !instance && fleet->instances.count >= KVR_MAX_WORKERS) {
        status = kvr_fail(error, KVR_ELIMIT, "more than the limit of %d workers", KVR_MAX_WORKERS);
    }
    if (status == KVR_OK) {
        instance = instance ? instance : add_instance(fleet, spec);
        status = instance ? join(instance, spec, owner, error)
                          : kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (instance && status != KVR_OK) {
        kvr_instance_tidy(instance);
    } else if (instance && spec->drain) {
        kvr_instance_drain(instance, true);
    }
    return status;
}

kvr_status kvr_fleet_add(kvr_fleet *fleet, const kvr_spec *spec, kvr_error *error) {
    return kvr_fleet_add_owned(fleet, spec, NULL, error);
}

void kvr_instance_drain(kvr_instance *instance, bool draining) {
    instance->draining = draining;
    kvr_fleet_ranks_show_state(instance);
}
