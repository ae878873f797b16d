#include "fleet/discovery/kube_target.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/base/cut.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "fleet/discovery/kube_workers.h"

/* A rollout changes many pods at once, and one pass over them all is enough. */
static const double SETTLE_S = 0.02;

kvr_status kvr_kube_target_check(const kvr_spec *spec, kvr_error *error) {
    kvr_kube_url url;
    kvr_status status = kvr_kube_url_parse(spec->url, &url, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_spec example = *spec;
    example.url = url.is_https ? "https://pod" : "http://pod";
    return kvr_spec_check(&example, error);
}

static void on_change(void *owner) {
    kvr_kube_target *target = owner;
    if (!target->is_due) {
        target->is_due = true;
        kvr_timer_set(target->timer, SETTLE_S);
    }
}

static kvr_kube_watch *watch(kvr_kube_target *target, kvr_kube_watch_options options) {
    options.context = target->context;
    options.namespace_name = target->url.namespace_name;
    options.on_change = on_change;
    options.owner = target;
    return kvr_kube_watch_new(&options);
}

static kvr_kube_watch *watch_pods(kvr_kube_target *target, const char *selector) {
    return watch(target, (kvr_kube_watch_options){.api = "/api/v1",
                                                  .resource = "pods",
                                                  .filter = "labelSelector",
                                                  .selector = selector});
}

static void warn(kvr_kube_target *target, const char *message) {
    kvr_log_limited(&target->limiter, kvr_now_s(), KVR_LOG_WARN, "%s %s", target->spec.url,
                    message);
}

/* ---- From objects to workers ---- */

static bool is_active(const kvr_kube_object *pod, uint32_t port) {
    for (kvr_text list = pod->active_ports; list.data;) {
        if (strtoul(kvr_text_cut(&list, ',').data, NULL, 10) == port) {
            return true;
        }
    }
    return !pod->active_ports.data;
}

static void add_pod(kvr_kube_workers *workers, const kvr_kube_target *target,
                    const kvr_kube_object *pool, const kvr_kube_object *pod) {
    for (uint32_t i = 0; i < (pool ? pool->ports.count : 1); i++) {
        uint32_t port = pool ? pool->ports.items[i].number : target->url.port;
        if (is_active(pod, port)) {
            kvr_kube_workers_add(workers, pod, &pod->pod, port, i);
        }
    }
}

/* The one that the URL gives, else the one named "http", else the only one. 0 if there is none. */
static uint32_t port_of_slice(const kvr_kube_url *url, const kvr_kube_object *slice) {
    for (size_t i = 0; url->port == 0 && i < slice->ports.count; i++) {
        if (kvr_text_is(slice->ports.items[i].name, url->port_name[0] ? url->port_name : "http") ||
            (!url->port_name[0] && slice->ports.count == 1)) {
            return slice->ports.items[i].number;
        }
    }
    return url->port;
}

/* A dual-stack pod is in a slice of each family, and is still one engine. */
static void add_slices(kvr_kube_workers *workers, kvr_kube_target *target,
                       const kvr_kube_objects *slices) {
    const char *family = "IPv6";
    for (size_t i = 0; i < slices->count; i++) {
        family = kvr_text_is(slices->items[i]->address_type, "IPv4") ? "IPv4" : family;
    }
    for (size_t i = 0; i < slices->count; i++) {
        const kvr_kube_object *slice = slices->items[i];
        size_t count = kvr_text_is(slice->address_type, family) ? slice->endpoints.count : 0;
        uint32_t port = port_of_slice(&target->url, slice);
        if (count > 0 && port == 0) {
            warn(target, "has no port that fits; name one, as in kubernetes://service:PORT/NAME");
        }
        for (size_t at = 0; port > 0 && at < count; at++) {
            kvr_kube_workers_add(workers, slice, &slice->endpoints.items[at], port, 0);
        }
    }
}

static void sync_workers(kvr_kube_target *target, const kvr_kube_object *pool) {
    static const kvr_kube_objects none;
    const kvr_kube_objects *members =
        target->members ? kvr_kube_watch_objects(target->members) : &none;
    kvr_kube_workers workers = {.fleet = target->context->fleet,
                                .base = &target->spec,
                                .is_https = target->url.is_https,
                                .limiter = &target->limiter};
    if (target->url.kind == KVR_KUBE_SERVICE) {
        add_slices(&workers, target, members);
    } else {
        for (size_t i = 0; i < members->count; i++) {
            add_pod(&workers, target, pool, members->items[i]);
        }
    }
    size_t before = target->worker_count;
    target->worker_count = kvr_kube_workers_apply(&workers, target);
    if (target->worker_count != before) {
        kvr_log(KVR_LOG_INFO, "%s now has %zu workers", target->spec.url, target->worker_count);
    } else if (before == 0) {
        warn(target, target->pool && !pool ? "does not exist; check the name and the namespace"
                                           : "has no ready pod; check its labels and its pods");
    }
}

/* Watches the pods that the pool selects now. False if memory ran out. */
static bool follow_selector(kvr_kube_target *target, const kvr_kube_object *pool) {
    kvr_buf selector = {0};
    for (size_t i = 0; pool && i < pool->selector.count; i++) {
        kvr_pair label = pool->selector.items[i];
        kvr_buf_printf(&selector, "%s%s=%s", i > 0 ? "," : "", label.name.data, label.value.data);
    }
    bool is_same = kvr_text_equal(kvr_buf_text(&selector), kvr_buf_text(&target->selector));
    kvr_kube_watch *pods =
        is_same || selector.size == 0 ? NULL : watch_pods(target, kvr_buf_string(&selector));
    bool ok = !selector.failed && (is_same || selector.size == 0 || pods);
    if (ok && !is_same) {
        kvr_kube_watch_free(target->members);
        target->members = pods;
        kvr_buf_free(&target->selector);
        target->selector = selector;
    } else {
        kvr_kube_watch_free(pods);
        kvr_buf_free(&selector);
    }
    return ok;
}

static kvr_kube_watch_state state_of(const kvr_kube_watch *collection) {
    return collection ? kvr_kube_watch_get_state(collection) : KVR_WATCH_LISTED;
}

/* It also runs unprompted, to try again the workers that the fleet could not add. */
static void on_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_kube_target *target = context;
    target->is_due = false;
    kvr_timer_set(target->timer, target->context->interval_s);
    const kvr_kube_object *pool =
        target->pool ? kvr_kube_watch_find(target->pool, kvr_text_of(target->url.name)) : NULL;
    if (target->pool && !follow_selector(target, pool)) {
        return;
    }
    kvr_kube_watch_state state = KVR_MIN(state_of(target->pool), state_of(target->members));
    target->answered |= state != KVR_WATCH_STARTING;
    if (state == KVR_WATCH_LISTED) {
        sync_workers(target, pool);
    }
}

const kvr_kube_object *kvr_kube_target_objective(const kvr_kube_target *target, kvr_text name) {
    for (size_t i = 0; target->pool && i < KVR_COUNT(target->objectives); i++) {
        const kvr_kube_object *objective = kvr_kube_watch_find(target->objectives[i], name);
        if (objective && kvr_text_is(objective->pool, target->url.name)) {
            return objective;
        }
    }
    return NULL;
}

/* ---- Life ---- */

static bool start_watches(kvr_kube_target *target) {
    static const char *const objective_apis[] = {"/apis/llm-d.ai/v1alpha2",
                                                 "/apis/inference.networking.x-k8s.io/v1alpha2"};
    const kvr_kube_url *url = &target->url;
    char selector[sizeof url->name + 32];
    if (url->kind == KVR_KUBE_PODS) {
        target->members = watch_pods(target, url->name);
        return target->members;
    }
    if (url->kind == KVR_KUBE_SERVICE) {
        snprintf(selector, sizeof selector, "kubernetes.io/service-name=%s", url->name);
        target->members = watch(target, (kvr_kube_watch_options){.api = "/apis/discovery.k8s.io/v1",
                                                                 .resource = "endpointslices",
                                                                 .filter = "labelSelector",
                                                                 .selector = selector});
        return target->members;
    }
    snprintf(selector, sizeof selector, "metadata.name=%s", url->name);
    target->pool =
        watch(target, (kvr_kube_watch_options){.api = "/apis/inference.networking.k8s.io/v1",
                                               .resource = "inferencepools",
                                               .filter = "fieldSelector",
                                               .selector = selector});
    for (size_t i = 0; i < KVR_COUNT(objective_apis); i++) {
        target->objectives[i] =
            watch(target, (kvr_kube_watch_options){.api = objective_apis[i],
                                                   .resource = "inferenceobjectives",
                                                   .is_optional = true});
    }
    return target->pool && target->objectives[0] && target->objectives[1];
}

static kvr_status find_namespace(kvr_kube_target *target, kvr_error *error) {
    kvr_kube_url *url = &target->url;
    if (url->namespace_name[0]) {
        return KVR_OK;
    }
    kvr_buf name = {0};
    kvr_status status = kvr_kube_read_account(target->context, "namespace", &name, error);
    snprintf(url->namespace_name, sizeof url->namespace_name, "%s", kvr_buf_string(&name));
    kvr_buf_free(&name);
    return status;
}

kvr_kube_target *kvr_kube_target_new(kvr_discovery_context *context, const kvr_spec *spec,
                                     kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_kube_target *target = calloc(1, sizeof *target);
    if (!target) {
        return NULL;
    }
    target->context = context;
    target->timer = evtimer_new(context->base, on_timer, target);
    if (!target->timer || !kvr_spec_copy(&target->spec, spec) ||
        kvr_kube_url_parse(spec->url, &target->url, error) != KVR_OK ||
        find_namespace(target, error) != KVR_OK || !start_watches(target)) {
        kvr_kube_target_free(target, false);
        return NULL;
    }
    return target;
}

bool kvr_kube_target_edit(kvr_kube_target *target, const kvr_spec *spec) {
    on_change(target);
    return kvr_replace_spec(&target->spec, spec);
}

void kvr_kube_target_free(kvr_kube_target *target, bool remove_workers) {
    if (remove_workers) {
        kvr_fleet_sync(target->context->fleet, target, NULL, 0, NULL);
    }
    kvr_kube_watch_free(target->pool);
    kvr_kube_watch_free(target->members);
    for (size_t i = 0; i < KVR_COUNT(target->objectives); i++) {
        kvr_kube_watch_free(target->objectives[i]);
    }
    kvr_event_free(target->timer);
    kvr_buf_free(&target->selector);
    kvr_spec_free(&target->spec);
    free(target);
}
