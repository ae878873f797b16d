/* Turns what an engine says about itself into the state of its members. */
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "fleet/internal.h"
#include "fleet/probe/probe.h"

static bool model_was_given(const kvr_instance *instance) {
    for (size_t i = 0; i < instance->specs.count; i++) {
        if (instance->specs.items[i]->model_name) {
            return true;
        }
    }
    return false;
}

static void learn_model(kvr_instance *instance, const char *model) {
    if (!model || model_was_given(instance) || kvr_same_string(model, instance->model)) {
        return;
    }
    kvr_members_drop(instance, NULL);
    free(instance->model);
    instance->model = strdup(model);
}

static void on_facts(void *context, const kvr_facts *facts) {
    kvr_instance *instance = context;
    kvr_error error;
    learn_model(instance, kvr_facts_model(facts));
    if (kvr_members_settle(instance, &error) != KVR_OK) {
        kvr_log(KVR_LOG_ERROR, "worker %s: %s", instance->name, error.message);
    }
    instance->fleet->version++;
    bool has_events = true;
    for (size_t i = 0; i < instance->members.count; i++) {
        has_events = has_events && instance->members.items[i]->source;
    }
    if (instance->members.count > 0) {
        kvr_probe_announce(instance->probe, has_events);
    }
}

static void on_health(void *context, bool up) {
    kvr_instance *instance = context;
    instance->health = up ? KVR_HEALTH_UP : KVR_HEALTH_DOWN;
    kvr_members_show_state(instance);
}

static void on_load(void *context, const kvr_rank_load *load) {
    kvr_instance *instance = context;
    const kvr_member *member = kvr_instance_member(instance, load->dp_rank);
    if (!member) {
        return;
    }
    kvr_router_set_time(instance->fleet->options.router, kvr_now_s());
    kvr_worker_report(member->worker, load->running, load->waiting, load->kv_usage);
    if (member->spec->capacity_tokens == 0 && load->capacity_tokens > 0 &&
        load->capacity_tokens < 0x1p53) {
        kvr_worker_set_capacity(member->worker, (uint64_t)load->capacity_tokens);
    }
}

/* A member with a source hears of the restart from there, in order with its events. */
static void on_restart(void *context) {
    const kvr_instance *instance = context;
    for (size_t i = 0; i < instance->members.count; i++) {
        if (!instance->members.items[i]->source) {
            kvr_worker_restart(instance->members.items[i]->worker);
        }
    }
}

kvr_status kvr_engine_attach(kvr_instance *instance, const kvr_spec *spec, kvr_error *error) {
    kvr_probe_options options = {.url = spec->url,
                                 .key_file = spec->key_file,
                                 .context = instance,
                                 .on_facts = on_facts,
                                 .on_health = on_health,
                                 .on_load = on_load,
                                 .on_restart = on_restart};
    char *url = strdup(spec->url);
    if (!url) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    instance->probe = kvr_probe_new(instance->fleet->options.base, &options, error);
    if (!instance->probe) {
        free(url);
        return KVR_EINVAL;
    }
    instance->name = instance->url = url;
    return KVR_OK;
}

void kvr_engine_detach(kvr_instance *instance) {
    kvr_probe_free(instance->probe);
    free(instance->url);
    instance->probe = NULL;
    instance->url = NULL;
    instance->name = instance->id_text;
}
