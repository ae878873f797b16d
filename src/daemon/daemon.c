/* Starts the daemon's parts in order, runs the loop, and stops them in reverse. */
#include "daemon/daemon.h"

#include <event2/event.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/vm_arena.h"
#include "daemon/loop.h"
#include "daemon/ports.h"
#include "daemon/state.h"

static uint64_t random_id(void) {
    uint64_t id;
    evutil_secure_rng_get_bytes(&id, sizeof id);
    return id;
}

static kvr_status check_config(kvr_daemon *daemon, kvr_error *error) {
    const char *conflict = kvr_config_conflict(daemon->config);
    return conflict ? kvr_fail(error, KVR_EINVAL, "%s", conflict) : KVR_OK;
}

static kvr_status start_router(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_router_options options = config->router;
    options.reservation_base = random_id() >> 12;
    daemon->base = event_base_new();
    daemon->router = kvr_router_new(&options);
    if (!daemon->base || !daemon->router) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory or descriptors");
    }
    kvr_router_set_time(daemon->router, kvr_now_s());
    kvr_status status = kvr_router_set_queue_limits(daemon->router, &config->queue);
    kvr_error_set(error, "a limit of the queue is out of range");
    for (size_t i = 0; status == KVR_OK && i < config->media.count; i++) {
        kvr_medium medium = config->media.items[i];
        status =
            kvr_router_map_medium(daemon->router, kvr_text_of(medium.name), medium.tier, error);
    }
    return status;
}

static kvr_status start_fleet(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_token_mode mode = config->token_options.mode;
    kvr_fleet_options options = {
        .base = daemon->base,
        .router = daemon->router,
        .outliers = config->outliers,
        .token_use = {.learns = mode != KVR_TOKENS_ASK, .never_asks = mode == KVR_TOKENS_NEVER},
        .engine_metrics = {.items = config->engine_metrics.items,
                           .count = config->engine_metrics.count}};
    memcpy(options.expiry_s, config->expiry_s, sizeof options.expiry_s);
    daemon->fleet = kvr_fleet_new(&options, error);
    return daemon->fleet ? KVR_OK : KVR_EIO;
}

static kvr_status open_outputs(kvr_daemon *daemon, kvr_error *error) {
    return kvr_outputs_open(&daemon->outputs, daemon->config, error);
}

static kvr_status start_records(kvr_daemon *daemon, kvr_error *error) {
    daemon->decisions = kvr_decisions_new(random_id(), daemon->config->kept_decisions);
    daemon->request_metrics = kvr_request_metrics_new(daemon->fleet);
    if (!daemon->decisions || !daemon->request_metrics) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_record_outputs outputs = {
        .metrics = daemon->request_metrics,
        .access_log = daemon->outputs.writers[KVR_OUTPUT_ACCESS_LOG],
        .trace = daemon->outputs.writers[KVR_OUTPUT_TRACE],
        .trace_options = {.key = random_id(),
                          .by_text = daemon->config->token_options.mode != KVR_TOKENS_ASK},
        .ended = kvr_control_count_request,
        .context = &daemon->control};
    kvr_decisions_set_outputs(daemon->decisions, outputs);
    return KVR_OK;
}

static kvr_status start_dispatch(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    daemon->dispatch = kvr_dispatch_new(
        &(kvr_dispatch_options){.base = daemon->base,
                                .router = daemon->router,
                                .fleet = daemon->fleet,
                                .decisions = daemon->decisions,
                                .keys = daemon->keys,
                                .routing_group = config->proxy_group,
                                .first_output_s = config->first_output_s,
                                .strips_transfer_fields = config->strip_transfer_fields,
                                .tokens = config->token_options});
    return daemon->dispatch ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

static bool has_predecessor(const kvr_daemon *daemon) {
    return daemon->takeover && kvr_takeover_has_predecessor(daemon->takeover);
}

/* A process whose ports this one takes over still answers there, so it is the first peer. */
static bool list_peers(kvr_daemon *daemon) {
    bool ok = true;
    if (has_predecessor(daemon)) {
        ok = KVR_PUSH(daemon->peers, kvr_ports_control_url(daemon, &daemon->own_url));
    }
    for (size_t i = 0; ok && i < daemon->config->peers.count; i++) {
        ok = KVR_PUSH(daemon->peers, daemon->config->peers.items[i]);
    }
    return ok;
}

static kvr_status start_replica(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    const char *variable = getenv("KVROUTE_LOAD_STORE");
    if (!list_peers(daemon)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_replica_options options = {.base = daemon->base,
                                   .router = daemon->router,
                                   .fleet = daemon->fleet,
                                   .state_path = config->state,
                                   .state_interval_s = config->state_interval_s,
                                   .peers = daemon->peers.items,
                                   .peer_count = daemon->peers.count,
                                   .has_predecessor = has_predecessor(daemon),
                                   .peer_ca_file = config->peer_ca_file,
                                   .token = daemon->control.token,
                                   .load_store = config->load_store || !variable || !*variable
                                                     ? config->load_store
                                                     : variable};
    daemon->replica = kvr_replica_new(&options, error);
    return daemon->replica ? KVR_OK : KVR_EIO;
}

static kvr_status start_workers(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_status status =
        kvr_fleet_sync(daemon->fleet, daemon, config->workers.items, config->workers.count, NULL);
    if (status != KVR_OK) {
        return kvr_fail(error, status, "cannot start without every worker that was named");
    }
    kvr_discovery_options options = kvr_discovery_options_of(daemon, config);
    daemon->discovery = kvr_discovery_new(&options, error);
    if (!daemon->discovery) {
        return KVR_EIO;
    }
    bool has_workers = config->workers.count + config->discover.count > 0 || config->accept_events;
    kvr_replica_start(daemon->replica, has_workers);
    return KVR_OK;
}

static uint64_t ask_for_reload(void *context) {
    kvr_daemon *daemon = context;
    return daemon->watcher ? kvr_watcher_ask(daemon->watcher) : 0;
}

static void write_metrics(void *context, kvr_prom *prom) {
    kvr_daemon *daemon = context;
    kvr_stalls_write_metrics(&daemon->stalls, prom);
    kvr_outputs_write_metrics(&daemon->outputs, prom);
    kvr_ports_write_metrics(daemon, prom);
}

static void show_parts(kvr_daemon *daemon) {
    kvr_control *control = &daemon->control;
    control->router = daemon->router;
    control->fleet = daemon->fleet;
    control->decisions = daemon->decisions;
    control->request_metrics = daemon->request_metrics;
    control->replica = daemon->replica;
    control->discovery = daemon->discovery;
    control->dispatch = daemon->dispatch;
    control->owner = daemon;
    control->reload = ask_for_reload;
    control->write_metrics = write_metrics;
}

/* The ports are taken before the state file is read, so that a second daemon started by mistake
 * stops without touching it. */
static kvr_status start(kvr_daemon *daemon, kvr_error *error) {
    static kvr_status (*const steps[])(kvr_daemon *, kvr_error *) = {
        open_outputs,   check_config,     start_router,
        kvr_loop_start, kvr_reload_start, start_fleet,
        start_records,  start_dispatch,   kvr_loop_meet_predecessor,
        kvr_ports_open, start_replica,    kvr_senders_start,
        start_workers,
    };
    for (size_t i = 0; i < KVR_COUNT(steps); i++) {
        kvr_status status = steps[i](daemon, error);
        if (status != KVR_OK) {
            return status;
        }
    }
    show_parts(daemon);
    kvr_ports_announce(daemon);
    return KVR_OK;
}

static void release(kvr_daemon *daemon) {
    kvr_watcher_free(daemon->watcher);
    kvr_buf_free(&daemon->policy_paths[0]);
    kvr_buf_free(&daemon->policy_paths[1]);
    kvr_takeover_free(daemon->takeover);
    kvr_replica_free(daemon->replica);
    free(daemon->peers.items);
    kvr_buf_free(&daemon->own_url);
    kvr_discovery_free(daemon->discovery);
    kvr_listener_close(daemon->senders);
    kvr_fleet_free(daemon->fleet);
    kvr_control_free(&daemon->control);
    kvr_decisions_free(daemon->decisions);
    kvr_request_metrics_free(daemon->request_metrics);
    kvr_keys_free(daemon->keys);
    kvr_router_free(daemon->router);
    kvr_loop_free(daemon);
    if (daemon->base) {
        event_base_free(daemon->base);
    }
}

static void warn_of_old_luajit(void) {
    if (!kvr_vm_arena_is_supported()) {
        kvr_log(KVR_LOG_WARN, "this LuaJIT cannot cap a policy's memory exactly, so policies run "
                              "slowly, with the JIT off; use a build of 2020 or later");
    }
}

bool kvr_daemon_run(const kvr_config *config, const kvr_config_origin *origin,
                    uint64_t config_stamp) {
    kvr_daemon daemon = {.config = config, .origin = origin, .config_stamp = config_stamp};
    kvr_error error;
    kvr_watchdog_arm();
    bool ok = start(&daemon, &error) == KVR_OK;
    if (ok) {
        warn_of_old_luajit();
        ok = kvr_loop_run(&daemon);
    } else {
        kvr_log(KVR_LOG_ERROR, "%s", error.message);
    }
    kvr_ports_close(&daemon);
    kvr_dispatch_free(daemon.dispatch);
    /* While two processes share the ports, the state file belongs to the one that goes on. */
    ok = ok && (has_predecessor(&daemon) || kvr_replica_save(daemon.replica));
    release(&daemon);
    kvr_outputs_close(&daemon.outputs);
    return ok;
}
