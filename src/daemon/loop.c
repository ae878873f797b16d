#include "daemon/loop.h"

#include <signal.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/timer.h"
#include "daemon/ports.h"
#include "fleet/warnings.h"

static const double TICK_S = 0.1;

enum { INSPECTED_PER_TICK = 100 };

static bool tick(void *context, double now_s) {
    kvr_daemon *daemon = context;
    if (now_s - daemon->inspected_s >= TICK_S / 2) {
        daemon->inspected_s = now_s;
        kvr_fleet_inspect(daemon->fleet, INSPECTED_PER_TICK, now_s);
    }
    bool more = kvr_router_tick(daemon->router, now_s);
    if (!more) {
        kvr_task_wake_in(&daemon->ticker, TICK_S);
    }
    return more;
}

static void on_second(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    kvr_senders_sweep(daemon);
    kvr_outputs_check(&daemon->outputs, kvr_now_s());
    kvr_control_tick(&daemon->control, kvr_now_s());
}

static void on_hangup(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    kvr_outputs_reopen(&daemon->outputs);
    if (daemon->watcher) {
        kvr_watcher_ask(daemon->watcher);
    } else if (!daemon->config->access_log && !daemon->config->trace_out) {
        kvr_log(KVR_LOG_INFO,
                "nothing to reload: there is no --policies, --shadow, --keys or --config");
    }
}

/* Returns the event, which the daemon owns, or NULL. A negative delay is none. */
static struct event *add_event(kvr_daemon *daemon, int signal, short what, event_callback_fn run,
                               double delay_s) {
    struct event *event = KVR_RESERVE(daemon->events, daemon->events.count + 1)
                              ? event_new(daemon->base, signal, what, run, daemon)
                              : NULL;
    if (!event) {
        return NULL;
    }
    daemon->events.items[daemon->events.count++] = event;
    struct timeval delay = kvr_timeval(delay_s);
    return event_add(event, delay_s < 0 ? NULL : &delay) == 0 ? event : NULL;
}

static void on_deadline(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    kvr_log(KVR_LOG_WARN,
            "cutting the %u connections that are still busy; --shutdown-timeout gives them longer",
            kvr_ports_busy(daemon));
    event_base_loopbreak(daemon->base);
}

static void stop(kvr_daemon *daemon) {
    bool is_first = !daemon->control.stopping;
    daemon->control.stopping = true;
    if (is_first && kvr_ports_drain(daemon) &&
        add_event(daemon, -1, 0, on_deadline, daemon->config->shutdown_s)) {
        kvr_log(KVR_LOG_INFO,
                "stopping once the streams end, within %g s; signal again to stop now",
                daemon->config->shutdown_s);
    } else {
        kvr_log(KVR_LOG_INFO, "stopping");
        event_base_loopbreak(daemon->base);
    }
}

static void on_stop(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    stop(context);
}

static void on_replaced(void *context) {
    kvr_daemon *daemon = context;
    daemon->was_replaced = true;
    kvr_replica_leave_state(daemon->replica);
    if (!daemon->control.stopping) {
        stop(daemon);
    }
}

static bool take_over_when_ready(void *context, double now_s) {
    (void)now_s;
    kvr_daemon *daemon = context;
    kvr_error error;
    if (kvr_takeover_has_predecessor(daemon->takeover) && !kvr_control_is_ready(&daemon->control)) {
        kvr_task_wake_in(&daemon->taking_over, TICK_S / 4);
    } else if (kvr_takeover_complete(daemon->takeover, &error) != KVR_OK) {
        kvr_log(KVR_LOG_ERROR, "%s; the next restart cannot take over the ports", error.message);
    }
    return false;
}

kvr_status kvr_loop_meet_predecessor(kvr_daemon *daemon, kvr_error *error) {
    const char *path = daemon->config->takeover;
    if (!path) {
        return KVR_OK;
    }
    daemon->takeover = kvr_takeover_open(daemon->base, path, on_replaced, daemon, error);
    if (!daemon->takeover) {
        return KVR_EIO;
    }
    daemon->taking_over =
        (kvr_task){.base = daemon->base, .work = take_over_when_ready, .context = daemon};
    kvr_task_wake(&daemon->taking_over);
    return KVR_OK;
}

kvr_status kvr_loop_start(kvr_daemon *daemon, kvr_error *error) {
    const short signal = EV_SIGNAL | EV_PERSIST;
    daemon->ticker = (kvr_task){.base = daemon->base, .work = tick, .context = daemon};
    kvr_task_wake_in(&daemon->ticker, TICK_S);
    bool ok = add_event(daemon, -1, EV_PERSIST, on_second, 1) &&
              add_event(daemon, SIGHUP, signal, on_hangup, -1) &&
              add_event(daemon, SIGTERM, signal, on_stop, -1) &&
              add_event(daemon, SIGINT, signal, on_stop, -1);
    return ok ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory or descriptors");
}

bool kvr_loop_run(kvr_daemon *daemon) {
    kvr_stalls_start(&daemon->stalls);
    while (event_base_loop(daemon->base, EVLOOP_ONCE) == 0) {
        if (event_base_got_break(daemon->base)) {
            return true;
        }
        kvr_stalls_end_turn(&daemon->stalls);
    }
    return false;
}

void kvr_loop_free(kvr_daemon *daemon) {
    for (size_t i = 0; i < daemon->events.count; i++) {
        event_free(daemon->events.items[i]);
    }
    free(daemon->events.items);
    kvr_task_cancel(&daemon->ticker);
    kvr_task_cancel(&daemon->taking_over);
}
