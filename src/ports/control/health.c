/* GET /health, which says that the loop runs, and GET /ready, which says to send traffic here. */
#include "core/base/clock.h"
#include "fleet/events/source.h"
#include "ports/control/handlers.h"

/* A stream or an engine that never answers must not keep a whole replica out of service. */
enum { PATIENCE_S = 10 };

int kvr_serve_health(kvr_control_call *call) {
    call->content_type = NULL;
    return 200;
}

static const char *instance_awaits(const kvr_instance *instance) {
    if (instance->probe && instance->health == KVR_HEALTH_UNKNOWN) {
        return "the engines' first answers";
    }
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_source_status source = {.caught_up = true};
        if (instance->ranks.items[i]->source) {
            kvr_source_get_status(instance->ranks.items[i]->source, &source);
        }
        if (!source.caught_up) {
            return "the engines' events";
        }
    }
    return NULL;
}

static const char *awaited(const kvr_control *control, double now_s) {
    const char *what = kvr_replica_waiting_for(control->replica);
    if (!what && !kvr_discovery_ready(control->discovery)) {
        return "the first DNS answers or lists of pods";
    }
    bool patient = now_s - control->started_s < PATIENCE_S;
    for (size_t i = 0; !what && patient && i < kvr_fleet_count(control->fleet); i++) {
        what = instance_awaits(kvr_fleet_at(control->fleet, i));
    }
    return what;
}

/* NULL once it is ready. It then stays so, since every replica sees a new worker at once. */
static const char *update_readiness(kvr_control *control) {
    const char *what = control->ready ? NULL : awaited(control, kvr_now_s());
    control->ready = !what;
    return what;
}

bool kvr_control_is_ready(void *control) {
    return !((kvr_control *)control)->stopping && !update_readiness(control);
}

int kvr_serve_ready(kvr_control_call *call) {
    if (call->control->stopping) {
        return kvr_refuse(call, 503, "shutting down");
    }
    const char *what = update_readiness(call->control);
    return what ? kvr_refuse(call, 503, "waiting for %s", what) : kvr_accept(call, 200);
}
