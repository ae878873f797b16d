#include "daemon/loop.h"

#include <signal.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/timer.h"
#include "fleet/warnings.h"
#include "ports/control/handlers.h"

static const double TICK_S = 0.1;

enum { INSPECTED_PER_TICK = 100 };

/* Scratch memory beyond this goes back each second, so that one huge request does not keep it. */
enum { KEPT_SCRATCH_BYTES = 4 << 20 };

/* A timer of no delay lets the sockets have their turn between two slices. */
static void on_tick(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    double now_s = kvr_now_s();
    if (now_s - daemon->inspected_s >= TICK_S / 2) {
        daemon->inspected_s = now_s;
        kvr_fleet_inspect(daemon->fleet, INSPECTED_PER_TICK, now_s);
    }
    kvr_timer_set(daemon->ticker, kvr_router_tick(daemon->router, now_s) ? 0 : TICK_S);
}

static void trim_scratch(kvr_scratch *scratch, size_t kept_bytes) {
    if (scratch->reply.capacity > kept_bytes) {
        kvr_buf_free(&scratch->reply);
    }
    for (size_t i = 0; i < KVR_COUNT(scratch->texts); i++) {
        if (scratch->texts[i].capacity > kept_bytes) {
            kvr_buf_free(&scratch->texts[i]);
        }
    }
    if (scratch->tokens.capacity * sizeof(uint32_t) > kept_bytes) {
        free(scratch->tokens.items);
        scratch->tokens = (kvr_tokens){0};
    }
    if (scratch->hashes.capacity * sizeof(uint64_t) > kept_bytes) {
        free(scratch->hashes.items);
        scratch->hashes = (kvr_hashes){0};
    }
}

static void record_history(kvr_daemon *daemon) {
    kvr_proxy_hits hits = kvr_proxy_get_hits(daemon->proxy, NULL);
    kvr_history_add(&daemon->history, (kvr_sample){.time_s = kvr_now_s(),
                                                   .requests = hits.requests,
                                                   .prompt_tokens = hits.prompt_tokens,
                                                   .best_tokens = hits.best_tokens,
                                                   .predicted_tokens = hits.predicted_tokens,
                                                   .reported_tokens = hits.reported_tokens});
}

static void on_second(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    kvr_senders_sweep(daemon);
    if (daemon->proxy) {
        record_history(daemon);
    }
    trim_scratch(&daemon->scratch, KEPT_SCRATCH_BYTES);
}

static void on_hangup(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    if (daemon->watcher) {
        kvr_watcher_ask(daemon->watcher);
    } else {
        kvr_log(KVR_LOG_INFO, "nothing to reload: there is no --policies, --shadow or --config");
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

static void on_drained(void *context) {
    event_base_loopbreak(((kvr_daemon *)context)->base);
}

static void on_deadline(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    kvr_log(KVR_LOG_WARN,
            "cutting the %u connections that are still busy; --shutdown-timeout gives them longer",
            kvr_http_server_get_stats(kvr_proxy_server(daemon->proxy))->connections);
    on_drained(daemon);
}

/* The control port stays open meanwhile, so that /ready and /metrics can tell what goes on. */
static void on_stop(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_daemon *daemon = context;
    if (daemon->stopping || !daemon->proxy ||
        !add_event(daemon, -1, 0, on_deadline, daemon->config->shutdown_s)) {
        kvr_log(KVR_LOG_INFO, "stopping");
        on_drained(daemon);
        return;
    }
    kvr_log(KVR_LOG_INFO, "stopping once the streams end, within %g s; signal again to stop now",
            daemon->config->shutdown_s);
    daemon->stopping = true;
    kvr_http_server_drain(kvr_proxy_server(daemon->proxy), on_drained, daemon);
}

kvr_status kvr_loop_start(kvr_daemon *daemon, kvr_error *error) {
    const short signal = EV_SIGNAL | EV_PERSIST;
    daemon->ticker = add_event(daemon, -1, 0, on_tick, TICK_S);
    bool ok = daemon->ticker && add_event(daemon, -1, EV_PERSIST, on_second, 1) &&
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
    trim_scratch(&daemon->scratch, 0);
}
