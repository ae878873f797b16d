/* GET /health, which says that the loop runs, and GET /ready, which says to send traffic here. */
#include "ports/control/handlers.h"

/* A stream or an engine that never answers must not keep a whole replica out of service. */
enum { PATIENCE_S = 10 };

int kvr_serve_health(kvr_exchange *exchange) {
    exchange->content_type = NULL;
    return 200;
}

static const char *instance_awaits(const kvr_instance *instance) {
    if (instance->probe && instance->health == KVR_HEALTH_UNKNOWN) {
        return "the engines' first answers";
    }
    for (size_t i = 0; i < instance->members.count; i++) {
        kvr_source_status source = {.caught_up = true};
        if (instance->members.items[i]->source) {
            kvr_source_get_status(instance->members.items[i]->source, &source);
        }
        if (!source.caught_up) {
            return "the engines' events";
        }
    }
    return NULL;
}

static const char *awaited(const kvr_daemon *daemon, double now_s) {
    const char *what = kvr_replica_waiting_for(daemon->replica);
    if (!what && !kvr_discovery_ready(daemon->discovery)) {
        return "the first DNS answers";
    }
    bool patient = now_s - daemon->started_s < PATIENCE_S;
    for (size_t i = 0; !what && patient && i < kvr_fleet_count(daemon->fleet); i++) {
        what = instance_awaits(kvr_fleet_at(daemon->fleet, i));
    }
    return what;
}

/* Once ready it stays so, since every replica sees a new worker at the same time. */
int kvr_serve_ready(kvr_exchange *exchange) {
    kvr_daemon *daemon = exchange->daemon;
    if (daemon->stopping) {
        return kvr_refuse(exchange, 503, "shutting down");
    }
    const char *what = daemon->ready ? NULL : awaited(daemon, exchange->now_s);
    daemon->ready = !what;
    return what ? kvr_refuse(exchange, 503, "waiting for %s", what) : kvr_accept(exchange, 200);
}
