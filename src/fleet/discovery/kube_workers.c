#include "fleet/discovery/kube_workers.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/discovery/context.h"

/* NULL for llm-d's encoders, which serve no client. Absent or unknown, the spec's own role holds.
 */
static const char *role_of(const kvr_kube_object *object) {
    static const char *const roles[][2] = {
        {"prefill", "prefill"}, {"encode-prefill", "prefill"}, {"decode", "decode"},
        {"both", "both"},       {"prefill-decode", "both"},    {"encode-prefill-decode", "both"},
        {"encode", NULL}};
    for (size_t i = 0; i < object->labels.count; i++) {
        kvr_pair label = object->labels.items[i];
        for (size_t at = 0; kvr_text_is(label.name, "llm-d.ai/role") && at < KVR_COUNT(roles);
             at++) {
            if (kvr_text_is(label.value, roles[at][0])) {
                return roles[at][1];
            }
        }
    }
    return "";
}

/* The spec's own labels win. A pod with too many keeps the first. */
static void add_label(kvr_kube_workers *workers, kvr_spec *spec, kvr_text name, kvr_text value) {
    for (size_t i = 0; i < spec->labels.count; i++) {
        if (kvr_text_equal(spec->labels.items[i].name, name)) {
            return;
        }
    }
    const kvr_field *field = kvr_fields_find(kvr_spec_fields, kvr_text_of("labels"), NULL);
    kvr_error error;
    if (value.size > 0 && kvr_spec_assign(spec, field, name, (kvr_value){KVR_VALUE_STRING, value},
                                          &error) != KVR_OK) {
        kvr_log_limited(workers->limiter, kvr_now_s(), KVR_LOG_WARN,
                        "worker %s goes without its label %.*s: %s", spec->url, KVR_TEXT_ARG(name),
                        error.message);
    }
}

/* The id comes from the pod's uid, so a pod that reuses an address is a new worker. */
static bool set_address(kvr_spec *spec, const kvr_kube_pod *pod, bool is_https, uint32_t port,
                        uint32_t index) {
    kvr_buf text = {0};
    kvr_buf_printf(&text, strchr(pod->ip.data, ':') ? "%s://[%s]:%u" : "%s://%s:%u",
                   is_https ? "https" : "http", pod->ip.data, port);
    bool ok = kvr_spec_set(spec, "url", kvr_buf_text(&text), NULL) == KVR_OK;
    kvr_buf_add(&text, pod->uid.data, pod->uid.size);
    spec->instance_id = kvr_derive_instance_id(kvr_buf_string(&text));
    spec->has_instance_id = true;
    ok = ok && !text.failed;
    kvr_buf_free(&text);
    return ok && kvr_replace_host(&spec->endpoint, "pod", pod->ip.data, index) &&
           kvr_replace_host(&spec->replay_endpoint, "pod", pod->ip.data, index);
}

/* Two pods claim one address while a lost node's pod lingers, and the newer one really has it.
 * Takes `spec` over. */
static bool keep_newest(kvr_kube_workers *workers, kvr_spec *spec, kvr_text created) {
    size_t count = workers->specs.count;
    bool has_room =
        KVR_RESERVE(workers->specs, count + 1) && KVR_RESERVE(workers->created, count + 1);
    uint64_t key = kvr_text_hash(kvr_text_of(spec->url), 0);
    const kvr_slot *slot =
        has_room ? kvr_table_insert(&workers->by_url, key, (uint32_t)count) : NULL;
    size_t at = slot ? slot->value : 0;
    if (slot && at == count) {
        workers->specs.items[workers->specs.count++] = (kvr_spec){0};
        workers->created.items[workers->created.count++] = (kvr_text){0};
    }
    kvr_text other = slot ? workers->created.items[at] : (kvr_text){0};
    if (!slot || (other.data && created.data && strcmp(other.data, created.data) > 0)) {
        kvr_spec_free(spec);
        return slot;
    }
    kvr_spec_free(&workers->specs.items[at]);
    workers->specs.items[at] = *spec;
    workers->created.items[at] = created;
    return true;
}

/* A terminating pod is left out, so it drains and goes. One that only stops being ready is drained
 * too, but stays, since its cache will be there when it is ready again. */
void kvr_kube_workers_add(kvr_kube_workers *workers, const kvr_kube_object *object,
                          const kvr_kube_pod *pod, uint32_t port, uint32_t index) {
    bool has_labels = pod == &object->pod;
    const char *role = has_labels ? role_of(object) : "";
    if (pod->ip.size == 0 || pod->is_terminating || !role) {
        return;
    }
    kvr_spec spec = {0};
    bool ok = kvr_spec_copy(&spec, workers->base) &&
              set_address(&spec, pod, workers->is_https, port, index) &&
              (!*role || kvr_spec_set(&spec, "role", kvr_text_of(role), NULL) == KVR_OK);
    if (!ok || (!pod->is_ready && !kvr_fleet_find(workers->fleet, spec.instance_id))) {
        workers->failed |= !ok;
        kvr_spec_free(&spec);
        return;
    }
    spec.origin = KVR_ORIGIN_KUBERNETES;
    spec.drain |= !pod->is_ready;
    add_label(workers, &spec, kvr_text_of("pod"), pod->name);
    add_label(workers, &spec, kvr_text_of("zone"), pod->zone);
    for (size_t i = 0; has_labels && i < object->labels.count; i++) {
        add_label(workers, &spec, object->labels.items[i].name, object->labels.items[i].value);
    }
    workers->failed |= !keep_newest(workers, &spec, object->created);
}

/* A worker whose address has gone to another pod has nothing left to drain. */
static void remove_replaced(const kvr_kube_workers *workers) {
    for (size_t i = kvr_fleet_count(workers->fleet); i-- > 0;) {
        kvr_instance *instance = kvr_fleet_at(workers->fleet, i);
        const kvr_slot *slot =
            kvr_table_find(&workers->by_url, kvr_text_hash(kvr_text_of(instance->url), 0));
        if (slot && instance->specs.items[0]->origin == KVR_ORIGIN_KUBERNETES &&
            instance->id != workers->specs.items[slot->value].instance_id) {
            kvr_log(KVR_LOG_INFO, "worker %s is now another pod", instance->name);
            kvr_fleet_remove(instance);
        }
    }
}

size_t kvr_kube_workers_apply(kvr_kube_workers *workers, const void *owner) {
    size_t count = workers->specs.count;
    if (workers->failed) {
        kvr_log_limited(workers->limiter, kvr_now_s(), KVR_LOG_ERROR,
                        "out of memory for the pods, so the workers stay as they are");
    } else {
        remove_replaced(workers);
        kvr_fleet_sync(workers->fleet, owner, workers->specs.items, count, NULL);
    }
    kvr_specs_free(&workers->specs);
    free(workers->created.items);
    kvr_table_free(&workers->by_url);
    return count;
}
