/* await.c: requests for a model that no engine has listed.
 *
 * It may be an adapter that was just loaded, or kvroute may have just started. So the engines are
 * asked again, and such a request waits for their answers before it is refused. */
#include <math.h>

#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "fleet/probe/probe.h"

static const double PATIENCE_S = 2;
static const double POLL_S = 0.02;

/* Returns the time of the oldest list of models. */
static double ask_engines(const kvr_dispatch *dispatch, double since_s) {
    double oldest_s = INFINITY;
    for (size_t i = 0; i < kvr_fleet_count(dispatch->options.fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(dispatch->options.fleet, i);
        if (kvr_catalog_covers(&dispatch->catalog, instance)) {
            oldest_s = fmin(oldest_s, kvr_probe_refresh(instance->probe, since_s));
        }
    }
    return oldest_s;
}

static kvr_ticket *waiter(kvr_link *link) {
    return KVR_OWNER(link, kvr_ticket, of_awaiting);
}

bool kvr_await_poll(void *context, double now_s) {
    kvr_dispatch *dispatch = context;
    if (!dispatch->awaiting.last) {
        return false;
    }
    double listed_s = ask_engines(dispatch, waiter(dispatch->awaiting.last)->arrived_s);
    double settled_s = fmax(listed_s, now_s - PATIENCE_S);
    for (kvr_link *link = dispatch->awaiting.first, *next; link; link = next) {
        next = link->next;
        kvr_ticket *ticket = waiter(link);
        if (ticket->arrived_s <= settled_s || kvr_ticket_has_another(ticket, &ticket->main)) {
            ticket->has_awaited = true;
            kvr_await_cancel(ticket);
            kvr_ticket_wake(ticket);
        }
    }
    kvr_task_wake_in(&dispatch->model_poll, POLL_S);
    return false;
}

void kvr_await_model(kvr_ticket *ticket) {
    kvr_dispatch *dispatch = ticket->dispatch;
    if (ticket->is_awaiting) {
        return;
    }
    if (ticket->has_awaited || kvr_ticket_pool(ticket, &(kvr_text){0})) {
        ticket->state = KVR_TICKET_TOKENIZING;
        return;
    }
    if (!dispatch->awaiting.first) {
        kvr_task_wake(&dispatch->model_poll);
    }
    ticket->is_awaiting = true;
    kvr_list_append(&dispatch->awaiting, &ticket->of_awaiting);
}

void kvr_await_cancel(kvr_ticket *ticket) {
    if (ticket->is_awaiting) {
        ticket->is_awaiting = false;
        kvr_list_remove(&ticket->dispatch->awaiting, &ticket->of_awaiting);
    }
}
