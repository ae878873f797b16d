/* Starts the daemon's parts in order, runs the loop, and stops them in reverse. */
#include "daemon/daemon.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/random.h>

#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/watchdog.h"
#include "daemon/logging.h"
#include "daemon/loop.h"
#include "ports/control/handlers.h"

static uint64_t random_id(void) {
    uint64_t id;
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id) {
        id = kvr_mix((uint64_t)(kvr_now_s() * 1e9));
    }
    return id;
}

static kvr_http_server_options port_options(const kvr_config *config, const char *address) {
    kvr_http_server_options options = {.max_body_bytes = config->max_body_mb << 20,
                                       .max_connections = config->max_connections,
                                       .idle_s = config->idle_s,
                                       .slow_s = config->slow_s};
    kvr_address_parse(kvr_text_of(address), &options.address, NULL); /* checked when it was set */
    return options;
}

static kvr_status start_router(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_router_options options = config->router;
    daemon->entropy = random_id();
    options.reservation_base = random_id() >> 12;
    daemon->base = event_base_new();
    daemon->router = kvr_router_new(&options);
    daemon->decisions = kvr_decisions_new(random_id(), config->kept_decisions);
    if (!daemon->base || !daemon->router || !daemon->decisions) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory or descriptors");
    }
    kvr_router_set_time(daemon->router, kvr_now_s());
    kvr_status status = KVR_OK;
    for (size_t i = 0; status == KVR_OK && i < config->media.count; i++) {
        kvr_medium medium = config->media.items[i];
        status =
            kvr_router_map_medium(daemon->router, kvr_text_of(medium.name), medium.tier, error);
    }
    return status;
}

static kvr_status start_fleet(kvr_daemon *daemon, kvr_error *error) {
    kvr_fleet_options options = {.base = daemon->base, .router = daemon->router};
    memcpy(options.expiry_s, daemon->config->expiry_s, sizeof options.expiry_s);
    daemon->fleet = kvr_fleet_new(&options, error);
    return daemon->fleet ? KVR_OK : KVR_EIO;
}

static kvr_status start_control(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    kvr_http_server_options options = port_options(config, kvr_config_listen(config));
    options.handler = kvr_control_handle;
    options.context = daemon;
    kvr_status status = kvr_access_start(daemon, &options.address, error);
    if (status != KVR_OK) {
        return status;
    }
    daemon->control = kvr_http_server_new(daemon->base, &options, error);
    return daemon->control ? KVR_OK : KVR_EIO;
}

static kvr_status start_proxy(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    if (!config->proxy) {
        return config->trace_out ? kvr_fail(error, KVR_EINVAL, "--trace-out needs --proxy")
                                 : KVR_OK;
    }
    kvr_proxy_options options = {.base = daemon->base,
                                 .router = daemon->router,
                                 .fleet = daemon->fleet,
                                 .decisions = daemon->decisions,
                                 .http = port_options(config, config->proxy),
                                 .routing_group = config->proxy_group,
                                 .trace_path = config->trace_out,
                                 .tokenize_s = config->tokenize_s};
    daemon->proxy = kvr_proxy_new(&options, error);
    return daemon->proxy ? KVR_OK : KVR_EIO;
}

static kvr_status start_replica(kvr_daemon *daemon, kvr_error *error) {
    const kvr_config *config = daemon->config;
    const char *variable = getenv("KVROUTE_LOAD_STORE");
    kvr_replica_options options = {.base = daemon->base,
                                   .router = daemon->router,
                                   .fleet = daemon->fleet,
                                   .state_path = config->state,
                                   .state_interval_s = config->state_interval_s,
                                   .peers = (const char *const *)config->peers.items,
                                   .peer_count = config->peers.count,
                                   .token = daemon->token,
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

static void announce(const char *what, const kvr_http_server *server, const char *use) {
    kvr_buf address = {0};
    kvr_address_write(&address, kvr_http_server_address(server));
    kvr_log(KVR_LOG_INFO, "%s at http://%s (%s)", what, kvr_buf_string(&address), use);
    kvr_buf_free(&address);
}

/* The ports are taken before the state file is read, so that a second daemon started by mistake
 * stops without touching it. */
static kvr_status start(kvr_daemon *daemon, kvr_error *error) {
    static kvr_status (*const steps[])(kvr_daemon *, kvr_error *) = {
        start_router, kvr_loop_start, kvr_reload_start,  start_fleet,   start_control,
        start_proxy,  start_replica,  kvr_senders_start, start_workers,
    };
    for (size_t i = 0; i < KVR_COUNT(steps); i++) {
        kvr_status status = steps[i](daemon, error);
        if (status != KVR_OK) {
            return status;
        }
    }
    if (daemon->proxy) {
        announce("proxy", kvr_proxy_server(daemon->proxy), "for OpenAI clients");
    }
    announce("control port", daemon->control, "the API and the status page");
    return KVR_OK;
}

static void close_ports(kvr_daemon *daemon) {
    kvr_http_server_free(daemon->control);
    kvr_proxy_free(daemon->proxy);
}

static void release(kvr_daemon *daemon) {
    kvr_watcher_free(daemon->watcher);
    kvr_replica_free(daemon->replica);
    kvr_discovery_free(daemon->discovery);
    kvr_listener_close(daemon->senders);
    kvr_fleet_free(daemon->fleet);
    kvr_decisions_free(daemon->decisions);
    kvr_router_free(daemon->router);
    kvr_loop_free(daemon);
    if (daemon->base) {
        event_base_free(daemon->base);
    }
    free(daemon->token);
}

bool kvr_daemon_run(const kvr_config *config, const kvr_config_origin *origin,
                    uint64_t config_stamp) {
    kvr_daemon daemon = {
        .config = config, .origin = origin, .config_stamp = config_stamp, .started_s = kvr_now_s()};
    kvr_error error;
    kvr_logging_start(config->json_logs);
    kvr_watchdog_arm();
    bool ok = start(&daemon, &error) == KVR_OK;
    if (ok) {
        ok = kvr_loop_run(&daemon);
    } else {
        kvr_log(KVR_LOG_ERROR, "%s", error.message);
    }
    close_ports(&daemon);
    ok = ok && kvr_replica_save(daemon.replica);
    release(&daemon);
    return ok;
}
