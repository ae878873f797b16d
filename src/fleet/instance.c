/* Applies what an engine says about itself to its instance and its ranks. */
#include <math.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/internal.h"
#include "fleet/probe/bootstrap.h"
#include "fleet/probe/probe.h"

enum { CONNECT_GRACE_S = 3, USUAL_BOOTSTRAP_PORT = 8998 };

const kvr_facts *kvr_instance_facts(const kvr_instance *instance) {
    static const kvr_facts none;
    return instance->probe ? kvr_probe_facts(instance->probe) : &none;
}

const kvr_engine_traits *kvr_instance_traits(const kvr_instance *instance) {
    return kvr_traits_of(kvr_instance_facts(instance));
}

const char *kvr_instance_host(const kvr_instance *instance) {
    return instance->probe ? kvr_probe_url(instance->probe)->address.host : NULL;
}

bool kvr_instance_has_adapter(const kvr_instance *instance, const char *name) {
    const kvr_engine_load *load = instance->probe ? kvr_probe_load(instance->probe) : NULL;
    return !load || load->adapter_slots == 0 ||
           kvr_engine_load_has_adapter(load, kvr_text_of(name));
}

/* Naming rank 0 to an engine whose ranks are unknown would leave its other ranks idle. */
bool kvr_fleet_rank_header(const kvr_fleet_rank *rank, uint32_t *value) {
    const kvr_instance *instance = rank->instance;
    *value = kvr_facts_header_rank(kvr_instance_facts(instance), rank->dp_rank);
    return instance->ranks.count > 1 || rank->dp_rank > 0 || rank->spec->has_dp_rank ||
           (rank->source && kvr_instance_traits(instance)->events_list_all_ranks);
}

/* ---- Prefill and decode ---- */

/* A new process has new ids, so they are asked for afresh each time that the engine comes up. */
static void follow_bootstrap(kvr_instance *instance) {
    kvr_bootstrap_free(instance->bootstrap);
    instance->bootstrap = NULL;
    if (instance->health == KVR_HEALTH_UP && instance->role == KVR_ROLE_PREFILL &&
        instance->connector == KVR_CONNECTOR_MOONCAKE) {
        kvr_address address = kvr_probe_url(instance->probe)->address;
        address.port = instance->bootstrap_port;
        instance->bootstrap = kvr_bootstrap_new(instance->fleet->options.base, &address);
    }
}

const char *kvr_fleet_rank_engine_id(const kvr_fleet_rank *rank) {
    const kvr_bootstrap *bootstrap = rank->instance->bootstrap;
    return bootstrap ? kvr_bootstrap_engine_id(bootstrap, rank->dp_rank) : NULL;
}

/* Of several registrations, the last that gives a field decides it. */
void kvr_instance_settle_role(kvr_instance *instance) {
    const kvr_facts *facts = kvr_instance_facts(instance);
    kvr_role role = facts->role;
    kvr_connector connector = kvr_traits_of(facts)->connector;
    uint32_t port = facts->bootstrap_port;
    for (size_t i = 0; i < instance->specs.count; i++) {
        const kvr_spec *spec = instance->specs.items[i];
        role = kvr_spec_role(spec, role);
        connector = kvr_spec_connector(spec, connector);
        port = spec->bootstrap_port ? spec->bootstrap_port : port;
    }
    port = port > 0 && port <= UINT16_MAX ? port : USUAL_BOOTSTRAP_PORT;
    if (role == instance->role && connector == instance->connector &&
        port == instance->bootstrap_port) {
        return;
    }
    if (role != instance->role) {
        kvr_log(KVR_LOG_INFO, "worker %s has the role %s", instance->name,
                kvr_spec_role_name(role));
    }
    instance->role = role;
    instance->connector = connector;
    instance->bootstrap_port = (uint16_t)port;
    instance->fleet->version++;
    follow_bootstrap(instance);
}

/* ---- The start-up line ---- */

static kvr_events_state events_state(const kvr_fleet_rank *rank, double now_s) {
    if (!rank->source) {
        return KVR_EVENTS_NONE;
    }
    kvr_source_status source;
    kvr_source_get_status(rank->source, &source);
    if (source.connected) {
        return KVR_EVENTS_FOLLOWED;
    }
    if (fmin(source.link_age_s, now_s - rank->instance->up_since_s) < CONNECT_GRACE_S) {
        return KVR_EVENTS_CONNECTING;
    }
    return rank->bind ? KVR_EVENTS_AWAITED : KVR_EVENTS_UNREACHED;
}

/* The line speaks of the rank that is worst off. */
void kvr_instance_announce(kvr_instance *instance, double now_s) {
    if (instance->health != KVR_HEALTH_UP || instance->ranks.count == 0) {
        return;
    }
    kvr_events_state worst = KVR_EVENTS_FOLLOWED;
    const char *endpoint = NULL;
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_events_state state = events_state(instance->ranks.items[i], now_s);
        endpoint = state < worst ? instance->ranks.items[i]->endpoint : endpoint;
        worst = KVR_MIN(worst, state);
    }
    if (worst == KVR_EVENTS_CONNECTING || worst == instance->announced_events) {
        return;
    }
    kvr_buf advice = {0};
    kvr_advice_write(&advice, kvr_instance_facts(instance), worst, endpoint,
                     instance->fleet->options.token_use);
    uint64_t digest = kvr_text_hash(kvr_buf_text(&advice), 0);
    if (digest != instance->announced) {
        kvr_log(KVR_LOG_INFO, "%s: routing is %s", instance->url, kvr_buf_string(&advice));
    }
    instance->announced = digest;
    instance->announced_events = worst;
    kvr_buf_free(&advice);
}

/* ---- The probe's callbacks ---- */

static bool model_was_given(const kvr_instance *instance) {
    for (size_t i = 0; i < instance->specs.count; i++) {
        if (instance->specs.items[i]->model_name) {
            return true;
        }
    }
    return false;
}

/* A new name costs the ranks their caches, so the old one stays while it is listed anywhere. */
static void learn_model(kvr_instance *instance, const kvr_facts *facts) {
    const char *model = kvr_facts_model(facts);
    const kvr_served_model *kept = kvr_facts_find_model(facts, kvr_text_of(instance->model));
    if (!model || model_was_given(instance) || (kept && !kept->parent)) {
        return;
    }
    kvr_fleet_ranks_drop(instance, NULL);
    free(instance->model);
    instance->model = strdup(model);
}

/* An engine hashes an adapter's path, and publishes only its name. One that was unloaded is
 * forgotten too, since it may come back from another path. */
static void forget_stale_adapters(kvr_instance *instance, const kvr_facts *before,
                                  const kvr_facts *facts) {
    for (size_t i = 0; i < before->models.count; i++) {
        const kvr_served_model *old = &before->models.items[i];
        kvr_text name = kvr_text_of(old->name);
        const kvr_served_model *now = old->parent ? kvr_facts_find_model(facts, name) : old;
        if (now && kvr_same_string(now->root, old->root)) {
            continue;
        }
        for (size_t at = 0; at < instance->ranks.count; at++) {
            kvr_worker_forget_adapter(instance->ranks.items[at]->worker, name);
        }
        instance->fleet->adapters_forgotten++;
        kvr_log_limited(&instance->fleet->adapter_log, kvr_now_s(), KVR_LOG_INFO,
                        "worker %s has %s the adapter '%s', whose blocks lose their credit",
                        instance->name, now ? "replaced" : "unloaded", old->name);
    }
}

static void on_facts(void *context, const kvr_facts *before, const kvr_facts *facts) {
    kvr_instance *instance = context;
    kvr_error error;
    forget_stale_adapters(instance, before, facts);
    learn_model(instance, facts);
    if (kvr_fleet_ranks_settle(instance, &error) != KVR_OK) {
        kvr_log(KVR_LOG_ERROR, "worker %s: %s", instance->name, error.message);
    }
    instance->fleet->version++;
    instance->announced_events = KVR_EVENTS_CONNECTING;
    kvr_instance_announce(instance, kvr_now_s());
}

static void on_health(void *context, bool up) {
    kvr_instance *instance = context;
    instance->health = up ? KVR_HEALTH_UP : KVR_HEALTH_DOWN;
    if (up) {
        instance->up_since_s = kvr_now_s();
        follow_bootstrap(instance);
        kvr_instance_announce(instance, instance->up_since_s);
    } else if (!kvr_probe_may_serve(instance->probe)) {
        follow_bootstrap(instance);
    }
    kvr_fleet_ranks_show_state(instance);
}

/* The sums of the series that `engine_metrics` names, by rank and then by selector. */
typedef struct {
    const kvr_instance *instance;
    size_t selector_count;
    double *values;
} metric_sums;

/* A sample that names no rank counts for all. */
static void add_sample(void *context, size_t selector, const uint64_t *dp_rank, double value) {
    const metric_sums *sums = context;
    for (size_t i = 0; i < sums->instance->ranks.count; i++) {
        double *sum = &sums->values[i * sums->selector_count + selector];
        if (!dp_rank || *dp_rank == sums->instance->ranks.items[i]->dp_rank) {
            *sum = isnan(*sum) ? value : *sum + value;
        }
    }
}

static void report_metrics(const kvr_instance *instance, kvr_text metrics) {
    const kvr_metric_selectors *selectors = &instance->fleet->options.engine_metrics;
    size_t count = instance->ranks.count * selectors->count;
    metric_sums sums = {instance, selectors->count, count ? malloc(count * sizeof(double)) : NULL};
    if (!sums.values) {
        return;
    }
    for (size_t i = 0; i < count; i++) {
        sums.values[i] = NAN;
    }
    kvr_metrics_select(metrics, selectors, add_sample, &sums);
    for (size_t i = 0; i < count; i++) {
        kvr_worker_set_metric(instance->ranks.items[i / selectors->count]->worker,
                              kvr_text_of(selectors->items[i % selectors->count]), sums.values[i]);
    }
    free(sums.values);
}

static void report_load(kvr_fleet_rank *rank, const kvr_rank_load *load) {
    rank->load = *load;
    kvr_worker_report(rank->worker, load->running, load->waiting, load->kv_usage);
    if (rank->spec->capacity_tokens == 0 && load->capacity_tokens > 0 &&
        load->capacity_tokens < 0x1p53) {
        kvr_worker_set_capacity(rank->worker, (uint64_t)load->capacity_tokens);
    }
}

static void on_load(void *context, const kvr_engine_load *load, kvr_text metrics) {
    kvr_instance *instance = context;
    double now_s = kvr_now_s();
    kvr_router_set_time(instance->fleet->options.router, now_s);
    for (size_t i = 0; i < load->ranks.count; i++) {
        kvr_fleet_rank *rank = kvr_instance_rank(instance, load->ranks.items[i].dp_rank);
        if (rank) {
            instance->polled_s = now_s;
            report_load(rank, &load->ranks.items[i]);
        }
    }
    report_metrics(instance, metrics);
}

static bool is_busy(void *context) {
    const kvr_instance *instance = context;
    kvr_worker_info info = {0};
    for (size_t i = 0; i < instance->ranks.count && info.load.active_requests == 0; i++) {
        kvr_worker_get_info(instance->ranks.items[i]->worker, &info);
    }
    return info.load.active_requests > 0;
}

/* A rank that has had events hears of the restart from its source, in order with them. But the
 * source may not know yet: it trusts a stream through a brief disconnection, and a connection to a
 * host that died can look open for long. Only one that was made since the engine went is sound. */
static void note_restart(kvr_fleet_rank *rank, double gone_s) {
    kvr_source_status source = {0};
    if (rank->source) {
        kvr_source_get_status(rank->source, &source);
    }
    if (!source.has_seq && !source.connected) {
        kvr_worker_restart(rank->worker);
    } else if (source.has_seq && source.trusted &&
               (!source.connected || kvr_now_s() - source.link_age_s < gone_s)) {
        kvr_worker_set_hidden(rank->worker, true);
        kvr_source_suspect(rank->source);
    }
}

static void on_restart(void *context, double gone_s) {
    kvr_instance *instance = context;
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_fleet_rank *rank = instance->ranks.items[i];
        note_restart(rank, gone_s);
        kvr_outlier_clear(&rank->outlier, kvr_now_s());
        kvr_fleet_rank_show_state(rank);
    }
    follow_bootstrap(instance);
}

kvr_status kvr_instance_attach(kvr_instance *instance, const kvr_spec *spec, kvr_error *error) {
    kvr_probe_options options = {.url = spec->url,
                                 .key_file = spec->key_file,
                                 .ca_file = spec->ca_file,
                                 .wants_metrics = instance->fleet->options.engine_metrics.count > 0,
                                 .context = instance,
                                 .on_facts = on_facts,
                                 .on_health = on_health,
                                 .on_load = on_load,
                                 .is_busy = is_busy,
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
    instance->ca_file = spec->ca_file ? kvr_probe_url(instance->probe)->ca_file : NULL;
    return KVR_OK;
}

void kvr_instance_detach(kvr_instance *instance) {
    kvr_bootstrap_free(instance->bootstrap);
    kvr_probe_free(instance->probe);
    free(instance->url);
    instance->bootstrap = NULL;
    instance->probe = NULL;
    instance->url = NULL;
    instance->ca_file = NULL;
    instance->name = instance->id_text;
}
