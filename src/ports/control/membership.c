/* Adding, draining and removing workers through the API. */
#include <inttypes.h>

#include "ports/control/handlers.h"

/* Reads a body that has a registration's fields. Returns 0, or the status of the refusal. */
static int read_spec(kvr_control_call *call, kvr_spec *spec) {
    kvr_error error;
    kvr_status status = kvr_spec_read_json(spec, call->request->body, &error);
    if (status == KVR_OK) {
        return 0;
    }
    int code = status == KVR_EIO ? 400 : status == KVR_ENOMEM ? 503 : 422;
    return kvr_refuse(call, code, "%s", error.message);
}

static int with_spec(kvr_control_call *call, int (*serve)(kvr_control_call *, const kvr_spec *)) {
    kvr_spec spec = {.origin = KVR_ORIGIN_API};
    int status = read_spec(call, &spec);
    status = status ? status : serve(call, &spec);
    kvr_spec_free(&spec);
    return status;
}

static int failure_code(kvr_status status) {
    switch (status) {
    case KVR_ENOTFOUND:
        return 422;
    case KVR_EEXIST:
        return 409;
    case KVR_ELIMIT:
        return 429;
    case KVR_ENOMEM:
        return 503;
    default:
        return 400;
    }
}

static int add(kvr_control_call *call, const kvr_spec *spec) {
    if (spec->key_file) { /* or a caller could have any file sent to any address */
        return kvr_refuse(call, 400, "key_file: only a flag or the configuration may name one");
    }
    kvr_error error;
    kvr_status status = kvr_fleet_add(call->control->fleet, spec, &error);
    if (status != KVR_OK) {
        return kvr_refuse(call, failure_code(status), "%s", error.message);
    }
    const kvr_instance *instance = kvr_fleet_find(call->control->fleet, kvr_spec_instance_id(spec));
    kvr_log(KVR_LOG_INFO, "worker %s rank %" PRIu32 " was registered", instance->name,
            spec->dp_rank);
    kvr_buf *out = call->out;
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "status"), "ok");
    if (!spec->has_instance_id) {
        kvr_json_put_u64(kvr_json_key(out, "instance_id"), instance->id);
    }
    if (kvr_spec_find_typo(call->request->body, &error)) {
        kvr_log(KVR_LOG_WARN, "worker %s: %s", instance->name, error.message);
        kvr_json_put_string(kvr_json_key(out, "warning"), error.message);
    }
    kvr_json_close(out, '}');
    return 201;
}

int kvr_serve_register(kvr_control_call *call) {
    return with_spec(call, add);
}

static kvr_instance *find_by_url(const kvr_fleet *fleet, const char *url) {
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        if (kvr_same_string(kvr_fleet_at(fleet, i)->url, url)) {
            return kvr_fleet_at(fleet, i);
        }
    }
    return NULL;
}

/* The instance that a body names, by id or by URL. If there is none, it writes the refusal. */
static kvr_instance *find_target(kvr_control_call *call, const kvr_spec *named, int *refusal) {
    const kvr_fleet *fleet = call->control->fleet;
    if (!named->has_instance_id && !named->url) {
        *refusal = kvr_refuse(call, 422, "instance_id: missing, and there is no url instead");
        return NULL;
    }
    kvr_instance *instance = named->has_instance_id ? kvr_fleet_find(fleet, named->instance_id)
                                                    : find_by_url(fleet, named->url);
    const char *field = NULL;
    if (!instance) {
        field = named->has_instance_id ? "instance_id" : "url";
    } else if (named->model_name && !kvr_same_string(named->model_name, instance->model)) {
        field = "instance_id and model_name";
    } else if (named->routing_group &&
               strcmp(kvr_spec_group(named), instance->routing_group) != 0) {
        field = "instance_id and routing_group";
    }
    *refusal = field ? kvr_refuse(call, 404, "no worker has that %s", field) : 0;
    return field ? NULL : instance;
}

static int take_away(kvr_control_call *call, const kvr_spec *named) {
    int refusal;
    kvr_instance *instance = find_target(call, named, &refusal);
    if (!instance) {
        return refusal;
    }
    if (!named->has_dp_rank) {
        kvr_log(KVR_LOG_INFO, "worker %s was unregistered", instance->name);
        kvr_fleet_remove(instance);
        return kvr_accept(call, 200);
    }
    kvr_fleet_rank *rank = kvr_instance_rank(instance, named->dp_rank);
    if (!rank) {
        return kvr_refuse(call, 404, "the worker has no dp_rank %" PRIu32, named->dp_rank);
    }
    kvr_log(KVR_LOG_INFO, "worker %s rank %" PRIu32 " was unregistered", instance->name,
            rank->dp_rank);
    kvr_fleet_remove_rank(rank);
    return kvr_accept(call, 200);
}

int kvr_serve_unregister(kvr_control_call *call) {
    return with_spec(call, take_away);
}

static int set_draining(kvr_control_call *call, const kvr_spec *named, bool draining) {
    if (named->has_dp_rank) {
        return kvr_refuse(call, 422, "dp_rank: an engine is drained whole; leave it out");
    }
    int refusal;
    kvr_instance *instance = find_target(call, named, &refusal);
    if (!instance) {
        return refusal;
    }
    if (instance->draining != draining) {
        kvr_log(KVR_LOG_INFO, "worker %s %s", instance->name,
                draining ? "is draining" : "takes requests again");
    }
    kvr_instance_drain(instance, draining);
    uint64_t active = 0;
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_worker_info info;
        kvr_worker_get_info(instance->ranks.items[i]->worker, &info);
        active += info.load.active_requests;
    }
    kvr_buf_printf(call->out, "{\"status\":\"ok\",\"active_requests\":%" PRIu64 "}", active);
    return 200;
}

static int drain(kvr_control_call *call, const kvr_spec *named) {
    return set_draining(call, named, true);
}

static int undrain(kvr_control_call *call, const kvr_spec *named) {
    return set_draining(call, named, false);
}

int kvr_serve_drain(kvr_control_call *call) {
    return with_spec(call, drain);
}

int kvr_serve_undrain(kvr_control_call *call) {
    return with_spec(call, undrain);
}
