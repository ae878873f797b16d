/* Swaps in what the watcher has loaded, and answers those who asked for it. */
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "core/router/swap.h"
#include "ports/control/handlers.h"

static const char *const subject_names[] = {"policy", "shadow policy", "configuration"};

/* A POST /reload that waits for its result. */
typedef struct {
    kvr_link link;
    kvr_exchange exchange;
    uint64_t ticket;
} caller;

/* Returns the policy before, or NULL. */
static kvr_policy *install(kvr_daemon *daemon, kvr_subject subject, kvr_policy *policy) {
    kvr_policy_info info;
    kvr_policy_get_info(policy, &info);
    const char *directory =
        subject == KVR_WATCH_SHADOW ? daemon->config->shadow : daemon->config->policies;
    kvr_log(KVR_LOG_INFO, "loaded the %s %s, %s%s", subject_names[subject], info.version,
            directory ? "from " : "which is built in", directory ? directory : "");
    kvr_router_get_stats(daemon->router, &daemon->trial_start);
    return subject == KVR_WATCH_SHADOW ? kvr_router_swap_shadow(daemon->router, policy)
                                       : kvr_router_swap_policy(daemon->router, policy);
}

kvr_discovery_options kvr_discovery_options_of(const kvr_daemon *daemon, const kvr_config *config) {
    return (kvr_discovery_options){.base = daemon->base,
                                   .fleet = daemon->fleet,
                                   .specs = config->discover.items,
                                   .spec_count = config->discover.count,
                                   .interval_s = config->discover_interval_s,
                                   .resolver = config->resolver};
}

static bool begin_config(kvr_daemon *daemon, const kvr_config *config, kvr_error *error) {
    kvr_discovery_options discovery = kvr_discovery_options_of(daemon, config);
    if (kvr_discovery_update(daemon->discovery, &discovery, error) != KVR_OK) {
        return false;
    }
    kvr_log(KVR_LOG_INFO, "loaded the configuration, from %s", daemon->origin->path);
    daemon->needs_restart = kvr_config_needs_restart(daemon->config, config);
    if (daemon->needs_restart) {
        kvr_log(KVR_LOG_WARN, "%s: the change to `%s` takes effect only after a restart",
                daemon->origin->path, daemon->needs_restart);
    }
    daemon->sync =
        (kvr_sync){.owner = daemon, .specs = config->workers.items, .count = config->workers.count};
    return true;
}

/* Returns true while there are workers left to add. */
static bool apply_config(kvr_daemon *daemon, kvr_loaded *loaded) {
    if (!daemon->sync.owner && !begin_config(daemon, &loaded->config, &loaded->error)) {
        loaded->ok = false;
        return false;
    }
    if (kvr_fleet_sync_slice(daemon->fleet, &daemon->sync)) {
        return true;
    }
    loaded->ok = daemon->sync.status == KVR_OK;
    loaded->error = daemon->sync.error;
    daemon->sync = (kvr_sync){0};
    return false;
}

/* Returns true while more is left. */
static bool apply(kvr_daemon *daemon, kvr_subject subject, kvr_loaded *loaded) {
    if (!loaded->ok) {
        kvr_log(KVR_LOG_ERROR, "%s; the %s that was running stays", loaded->error.message,
                subject_names[subject]);
    } else if (subject != KVR_WATCH_CONFIG) {
        loaded->policy = install(daemon, subject, loaded->policy);
    } else if (apply_config(daemon, loaded)) {
        return true;
    }
    kvr_reloads *reloads = &daemon->reloads[subject];
    reloads->error = loaded->ok ? (kvr_error){0} : loaded->error;
    reloads->successes += loaded->ok;
    reloads->failures += !loaded->ok;
    reloads->loaded_s = loaded->ok ? kvr_now_s() : reloads->loaded_s;
    return false;
}

static int write_result(kvr_exchange *exchange) {
    const char *error = "";
    for (kvr_subject subject = 0; !*error && subject < KVR_WATCH_COUNT; subject++) {
        error = exchange->daemon->reloads[subject].error.message;
    }
    kvr_buf_clear(exchange->out);
    kvr_json_open(exchange->out, '{');
    kvr_json_put_string(kvr_json_key(exchange->out, *error ? "error" : "status"),
                        *error ? error : "ok");
    kvr_write_policy_state(exchange->daemon, kvr_now_s(), exchange->out);
    kvr_json_close(exchange->out, '}');
    return *error ? 422 : 200;
}

static void forget_caller(void *context) {
    caller *waiting = context;
    kvr_list_remove(&waiting->exchange.daemon->reload_callers, &waiting->link);
    free(waiting);
}

static bool on_reload(void *context, kvr_reload *reload) {
    kvr_daemon *daemon = context;
    kvr_router_set_time(daemon->router, kvr_now_s());
    for (kvr_subject subject = 0; subject < KVR_WATCH_COUNT; subject++) {
        kvr_loaded *loaded = &reload->subjects[subject];
        if (loaded->tried && apply(daemon, subject, loaded)) {
            return true;
        }
        loaded->tried = false;
    }
    for (kvr_link *link = daemon->reload_callers.first, *next; link; link = next) {
        caller *waiting = KVR_OWNER(link, caller, link);
        next = link->next;
        if (waiting->ticket <= reload->ticket) {
            kvr_exchange_finish(&waiting->exchange, write_result(&waiting->exchange));
            forget_caller(waiting);
        }
    }
    return false;
}

int kvr_serve_reload(kvr_exchange *exchange) {
    kvr_daemon *daemon = exchange->daemon;
    if (!daemon->watcher) {
        return write_result(exchange);
    }
    caller *waiting = malloc(sizeof *waiting);
    if (!waiting) {
        return kvr_refuse(exchange, 503, "out of memory");
    }
    *waiting = (caller){.exchange = *exchange, .ticket = kvr_watcher_ask(daemon->watcher)};
    kvr_list_append(&daemon->reload_callers, &waiting->link);
    kvr_http_watch(exchange->call,
                   (kvr_http_watcher){.on_gone = forget_caller, .context = waiting});
    return KVR_ANSWERED;
}

kvr_status kvr_reload_start(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_watcher_options options = {
        .base = daemon->base,
        .paths = {config->policies, config->shadow, daemon->origin->path},
        .stamps = {kvr_watcher_stamp(config->policies), kvr_watcher_stamp(config->shadow),
                   daemon->config_stamp},
        .policy = kvr_config_policy_options(config),
        .origin = daemon->origin,
        .on_reload = on_reload,
        .context = daemon};
    /* Replicas with one seed would break ties alike, and send their bursts to the same worker. */
    options.policy.seed = options.policy.seed ? options.policy.seed : daemon->entropy;
    for (kvr_subject subject = 0; subject < KVR_WATCH_COUNT; subject++) {
        daemon->reloads[subject].loaded_s = kvr_now_s();
        if (subject == KVR_WATCH_POLICY || (subject == KVR_WATCH_SHADOW && config->shadow)) {
            kvr_policy *policy = kvr_policy_load(options.paths[subject], &options.policy, error);
            if (!policy) {
                return KVR_EINVAL;
            }
            kvr_policy_free(install(daemon, subject, policy));
        }
    }
    if (!config->policies && !config->shadow && !daemon->origin->path) {
        return KVR_OK;
    }
    daemon->watcher = kvr_watcher_new(&options, error);
    return daemon->watcher ? KVR_OK : KVR_EIO;
}
