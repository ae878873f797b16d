/* Engines that connect out, as llm-d deploys them. Each names itself in its topic: kv@POD@MODEL. */
#include <inttypes.h>

#include "core/base/clock.h"
#include "core/base/cut.h"
#include "core/base/status.h"
#include "daemon/state.h"

/* Pods come and go under new names, and nothing else says that one has gone. */
enum { GONE_S = 60 };

static kvr_status describe(kvr_spec *spec, const char *endpoint, const char *topic,
                           kvr_error *error) {
    kvr_text model = kvr_text_of(topic);
    bool tagged = kvr_text_is(kvr_text_cut(&model, '@'), "kv");
    kvr_text pod = kvr_text_cut(&model, '@');
    if (!tagged || pod.size == 0 || model.size == 0) {
        return kvr_fail(error, KVR_EINVAL,
                        "it is not kv@POD@MODEL; change it, or register the sender with bind and "
                        "this topic");
    }
    spec->instance_id = kvr_derive_instance_id(topic);
    const kvr_pair fields[] = {{kvr_text_of("endpoint"), kvr_text_of(endpoint)},
                               {kvr_text_of("topic"), kvr_text_of(topic)},
                               {kvr_text_of("model_name"), model},
                               {kvr_text_of("labels.pod"), pod}};
    kvr_status status = KVR_OK;
    for (size_t i = 0; status == KVR_OK && i < KVR_COUNT(fields); i++) {
        status = kvr_spec_set(spec, fields[i].name.data, fields[i].value, error);
    }
    return status;
}

static void on_sender(void *context, const char *topic, uint32_t dp_rank) {
    kvr_daemon *daemon = context;
    kvr_spec spec = {.origin = KVR_ORIGIN_TOPIC,
                     .has_instance_id = true,
                     .has_dp_rank = true,
                     .bind = true,
                     .dp_rank = dp_rank};
    kvr_error error;
    if (describe(&spec, daemon->config->accept_events, topic, &error) == KVR_OK &&
        kvr_fleet_add(daemon->fleet, &spec, &error) == KVR_OK) {
        kvr_log(KVR_LOG_INFO, "worker %" PRIu64 " rank %" PRIu32 " has connected, as %s",
                spec.instance_id, dp_rank, topic);
    } else {
        daemon->control.unknown_sender_batches++;
        kvr_log_limited(&daemon->unknown_senders, kvr_now_s(), KVR_LOG_WARN,
                        "dropped a batch with the topic '%.200s': %s", topic, error.message);
    }
    kvr_spec_free(&spec);
}

kvr_status kvr_senders_start(kvr_daemon *daemon, kvr_error *error) {
    const char *endpoint = daemon->config->accept_events;
    if (!endpoint) {
        return KVR_OK;
    }
    kvr_status status = kvr_listener_open(kvr_fleet_sockets(daemon->fleet), endpoint, on_sender,
                                          daemon, &daemon->senders, error);
    if (status == KVR_OK) {
        kvr_log(KVR_LOG_INFO, "accepting events at %s", kvr_listener_endpoint(daemon->senders));
    }
    return status;
}

static bool has_gone(const kvr_instance *instance) {
    bool gone = instance->ranks.count > 0;
    for (size_t i = 0; gone && i < instance->ranks.count; i++) {
        const kvr_fleet_rank *rank = instance->ranks.items[i];
        kvr_source_status source = {.connected = true};
        if (rank->spec->origin == KVR_ORIGIN_TOPIC && rank->source) {
            kvr_source_get_status(rank->source, &source);
        }
        gone = !source.connected && source.link_age_s > GONE_S;
    }
    return gone;
}

void kvr_senders_sweep(kvr_daemon *daemon) {
    for (size_t i = daemon->senders ? kvr_fleet_count(daemon->fleet) : 0; i-- > 0;) {
        kvr_instance *instance = kvr_fleet_at(daemon->fleet, i);
        if (has_gone(instance)) {
            kvr_log(KVR_LOG_INFO, "worker %s has left", instance->name);
            kvr_fleet_remove(instance);
        }
    }
}
