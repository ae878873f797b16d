/* await.c: requests for a model that no engine has listed.
 *
 * It may be an adapter that was just loaded, or kvroute may have just started. So the engines are
 * asked again, and such a request waits for their answers before it is refused. */
#include <math.h>

#include "core/base/timer.h"
#include "fleet/probe/probe.h"
#include "ports/proxy/exchange.h"

static const double PATIENCE_S = 2;
static const double POLL_S = 0.02;

/* Returns the time of the oldest list of models. */
static double ask_engines(const kvr_proxy *proxy, double since_s) {
    double oldest_s = INFINITY;
    for (size_t i = 0; i < kvr_fleet_count(proxy->options.fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(proxy->options.fleet, i);
        if (kvr_catalog_covers(&proxy->catalog, instance)) {
            oldest_s = fmin(oldest_s, kvr_probe_refresh(instance->probe, since_s));
        }
    }
    return oldest_s;
}

static kvr_exchange *waiter(kvr_link *link) {
    return KVR_OWNER(link, kvr_exchange, of_waiting);
}

void kvr_await_poll(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_proxy *proxy = context;
    if (!proxy->waiting.last) {
        return;
    }
    double listed_s = ask_engines(proxy, waiter(proxy->waiting.last)->arrived_s);
    double settled_s = fmax(listed_s, kvr_now_s() - PATIENCE_S);
    for (kvr_link *link = proxy->waiting.first, *next; link; link = next) {
        next = link->next;
        kvr_exchange *exchange = waiter(link);
        if (exchange->arrived_s <= settled_s || kvr_place_has_another(exchange)) {
            kvr_await_end(exchange);
            kvr_tokenize(exchange);
        }
    }
    kvr_timer_set(proxy->await_timer, POLL_S);
}

void kvr_await(kvr_exchange *exchange) {
    kvr_proxy *proxy = exchange->proxy;
    exchange->is_waiting = exchange->has_waited = true;
    kvr_list_append(&proxy->waiting, &exchange->of_waiting);
    if (!evtimer_pending(proxy->await_timer, NULL)) {
        kvr_timer_set(proxy->await_timer, 0);
    }
}

void kvr_await_end(kvr_exchange *exchange) {
    if (exchange->is_waiting) {
        exchange->is_waiting = false;
        kvr_list_remove(&exchange->proxy->waiting, &exchange->of_waiting);
    }
}
