/* Swaps in what the watcher has loaded. */
#include <event2/util.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "daemon/state.h"

static const char *const target_names[] = {"policy", "shadow policy", "configuration", "key file"};

/* Returns the policy before, or NULL. A NULL `policy` ends the shadow's trial. */
static kvr_policy *install(kvr_daemon *daemon, kvr_reload_target target, kvr_policy *policy,
                           const char *directory) {
    kvr_buf *path = &daemon->policy_paths[target == KVR_RELOAD_SHADOW];
    kvr_buf_clear(path);
    kvr_buf_puts(path, directory ? directory : "");
    daemon->control.reloads[target].path = directory ? kvr_buf_string(path) : NULL;
    if (policy) {
        kvr_policy_info info;
        kvr_policy_get_info(policy, &info);
        kvr_log(KVR_LOG_INFO, "loaded the %s %s, %s%s", target_names[target], info.version,
                directory ? "from " : "which is built in", directory ? directory : "");
    } else {
        kvr_log(KVR_LOG_INFO, "the shadow policy's trial has ended");
    }
    kvr_router_get_stats(daemon->router, &daemon->control.trial_start);
    return target == KVR_RELOAD_SHADOW ? kvr_router_swap_shadow(daemon->router, policy)
                                       : kvr_router_swap_policy(daemon->router, policy);
}

static void announce_keys(const kvr_daemon *daemon) {
    size_t count = kvr_keys_count(daemon->keys);
    kvr_log(count > 0 ? KVR_LOG_INFO : KVR_LOG_WARN, "loaded %zu API keys, from %s%s", count,
            daemon->config->keys, count > 0 ? "" : ", so every client gets 401");
}

kvr_discovery_options kvr_discovery_options_of(const kvr_daemon *daemon, const kvr_config *config) {
    return (kvr_discovery_options){.base = daemon->base,
                                   .fleet = daemon->fleet,
                                   .specs = config->discover.items,
                                   .spec_count = config->discover.count,
                                   .interval_s = config->discover_interval_s,
                                   .resolver = config->resolver,
                                   .kubernetes_account = daemon->config->kubernetes_account};
}

static bool begin_config(kvr_daemon *daemon, const kvr_config *config, kvr_error *error) {
    kvr_discovery_options discovery = kvr_discovery_options_of(daemon, config);
    if (kvr_discovery_update(daemon->discovery, &discovery, error) != KVR_OK) {
        return false;
    }
    kvr_log(KVR_LOG_INFO, "loaded the configuration, from %s", daemon->origin->path);
    daemon->control.needs_restart = kvr_config_needs_restart(daemon->config, config);
    if (daemon->control.needs_restart) {
        kvr_log(KVR_LOG_WARN, "%s: the change to `%s` takes effect only after a restart",
                daemon->origin->path, daemon->control.needs_restart);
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
static bool apply(kvr_daemon *daemon, kvr_reload_target target, kvr_loaded *loaded) {
    if (!loaded->ok) {
        kvr_log(KVR_LOG_ERROR, "%s; the %s that was running stays", loaded->error.message,
                target_names[target]);
    } else if (target == KVR_RELOAD_KEYS) {
        kvr_keys_swap(daemon->keys, loaded->keys);
        announce_keys(daemon);
    } else if (target != KVR_RELOAD_CONFIG) {
        loaded->policy = install(daemon, target, loaded->policy, loaded->path);
    } else if (apply_config(daemon, loaded)) {
        return true;
    }
    kvr_reloads *reloads = &daemon->control.reloads[target];
    reloads->error = loaded->ok ? (kvr_error){0} : loaded->error;
    reloads->successes += loaded->ok;
    reloads->failures += !loaded->ok;
    reloads->loaded_s = loaded->ok ? kvr_now_s() : reloads->loaded_s;
    return false;
}

static bool on_reload(void *context, kvr_reload *reload) {
    kvr_daemon *daemon = context;
    kvr_router_set_time(daemon->router, kvr_now_s());
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        kvr_loaded *loaded = &reload->targets[target];
        if (loaded->tried && apply(daemon, target, loaded)) {
            return true;
        }
        loaded->tried = false;
    }
    kvr_control_reloaded(&daemon->control, reload->serial);
    return false;
}

kvr_status kvr_reload_start(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_watcher_options options = {
        .base = daemon->base,
        .paths = {config->policies, config->shadow, daemon->origin->path, config->keys},
        .stamps = {kvr_watcher_stamp(config->policies), kvr_watcher_stamp(config->shadow),
                   daemon->config_stamp, kvr_watcher_stamp(config->keys)},
        .policy = kvr_config_policy_options(config),
        .origin = daemon->origin,
        .on_reload = on_reload,
        .context = daemon};
    /* Replicas with one seed would break ties alike, and send their bursts to the same worker. */
    if (options.policy.seed == 0) {
        evutil_secure_rng_get_bytes(&options.policy.seed, sizeof options.policy.seed);
    }
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        daemon->control.reloads[target] =
            (kvr_reloads){.path = options.paths[target], .loaded_s = kvr_now_s()};
        if (target == KVR_RELOAD_POLICY || (target == KVR_RELOAD_SHADOW && config->shadow)) {
            kvr_policy *policy = kvr_policy_load(options.paths[target], &options.policy, error);
            if (!policy) {
                return KVR_EINVAL;
            }
            kvr_policy_free(install(daemon, target, policy, options.paths[target]));
        }
    }
    if (config->keys) {
        daemon->keys = kvr_keys_load(config->keys, error);
        if (!daemon->keys) {
            return KVR_EINVAL;
        }
        announce_keys(daemon);
    }
    if (!config->policies && !config->shadow && !daemon->origin->path && !config->keys) {
        return KVR_OK;
    }
    daemon->watcher = kvr_watcher_new(&options, error);
    return daemon->watcher ? KVR_OK : KVR_EIO;
}
