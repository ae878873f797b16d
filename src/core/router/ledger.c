#include "core/router/ledger.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "core/router/worker.h"

enum { EXPIRY_SLICE = 32 };

typedef struct {
    uint64_t id;
    kvr_worker *worker;
    kvr_link of_worker;
    kvr_link by_age;
    bool expires;
    bool has_output;
    uint32_t prefill_tokens; /* still pending */
    double booked_s;
    kvr_guess *guesses[KVR_TRAIL_KINDS]; /* until the first output */
    kvr_ending ending;
} reservation;

void kvr_router_watch_load(kvr_router *router, kvr_load_fn changed, void *context) {
    router->ledger.watcher = changed;
    router->ledger.watcher_context = context;
}

static void announce(kvr_worker *worker) {
    const kvr_ledger *ledger = &worker->router->ledger;
    kvr_worker_show_load(worker);
    if (ledger->watcher) {
        ledger->watcher(ledger->watcher_context, worker);
    }
}

/* ---- Booking ---- */

static void leave_guesses(kvr_router *router, reservation *booking) {
    kvr_worker *worker = booking->worker;
    worker->guesser = worker->guesser ? worker->guesser : kvr_guesser_new();
    kvr_worker_show_sight(worker);
    for (kvr_trail_kind kind = 0; worker->guesser && kind < KVR_TRAIL_KINDS; kind++) {
        booking->guesses[kind] = kvr_guess_add(&router->guesses, worker->guesser, kind);
    }
}

kvr_status kvr_ledger_book(kvr_router *router, const kvr_request *request, kvr_decision *decision) {
    kvr_ledger *ledger = &router->ledger;
    uint64_t id = ledger->last_id + 1;
    kvr_text session = {request->session.data, KVR_MIN(request->session.size, KVR_MAX_NAME_BYTES)};
    reservation *booking = malloc(sizeof *booking + session.size);
    if (!booking || !kvr_table_put(&ledger->open, id, booking)) {
        free(booking);
        return KVR_ENOMEM;
    }
    const kvr_candidate *chosen = decision->chosen;
    double uncached = decision->prompt_tokens - KVR_MAX(chosen->credit_tokens, 0);
    char *room = (char *)(booking + 1);
    *booking = (reservation){
        .id = id,
        .worker = chosen->worker,
        .expires = !request->no_expiry,
        .prefill_tokens = uncached > 1 ? (uint32_t)uncached : 1,
        .booked_s = kvr_router_now(router),
        .ending = {.prompt_tokens = decision->prompt_tokens,
                   .predicted_tokens = (uint32_t)(chosen->cached_tokens + chosen->guessed_tokens),
                   .ttft_s = NAN,
                   .session = kvr_text_copy(session, &room)}};
    kvr_worker *worker = booking->worker;
    kvr_list_append(&worker->reservations, &booking->of_worker);
    if (booking->expires) {
        kvr_list_append(&ledger->expiring, &booking->by_age);
    }
    leave_guesses(router, booking);
    worker->load.active_requests++;
    worker->load.active_tokens += decision->prompt_tokens;
    worker->load.pending_prefill_tokens += booking->prefill_tokens;
    decision->reservation_id = ledger->last_id = id;
    announce(worker);
    return KVR_OK;
}

/* ---- Releasing ---- */

/* `computed` tells whether the engine has cached the prompt. Repeating it does nothing. */
static void end_prefill(kvr_router *router, reservation *booking, bool computed) {
    booking->worker->load.pending_prefill_tokens -= booking->prefill_tokens;
    booking->prefill_tokens = 0;
    for (int kind = 0; kind < KVR_TRAIL_KINDS; kind++) {
        if (computed) {
            kvr_guess_keep(&router->guesses, booking->guesses[kind], kvr_router_now(router));
        } else {
            kvr_guess_drop(&router->guesses, booking->guesses[kind]);
        }
        booking->guesses[kind] = NULL;
    }
}

kvr_status kvr_router_prefill_complete(kvr_router *router, uint64_t reservation_id) {
    reservation *booking = kvr_table_get(&router->ledger.open, reservation_id);
    if (booking && !booking->has_output) {
        booking->has_output = true;
        booking->ending.ttft_s = kvr_router_now(router) - booking->booked_s;
        end_prefill(router, booking, true);
        announce(booking->worker);
    }
    return booking ? KVR_OK : KVR_ENOTFOUND;
}

/* The caller frees it. */
static void unbook(kvr_router *router, reservation *booking, bool computed) {
    kvr_worker *worker = booking->worker;
    end_prefill(router, booking, computed);
    worker->load.active_requests--;
    worker->load.active_tokens -= booking->ending.prompt_tokens;
    kvr_list_remove(&worker->reservations, &booking->of_worker);
    if (booking->expires) {
        kvr_list_remove(&router->ledger.expiring, &booking->by_age);
    }
    kvr_table_delete(&router->ledger.open, booking->id);
}

static void finish(kvr_router *router, reservation *booking, kvr_outcome outcome) {
    unbook(router, booking, outcome.ok);
    announce(booking->worker);
    booking->ending.outcome = outcome;
    booking->ending.latency_s = kvr_router_now(router) - booking->booked_s;
    kvr_candidate view;
    kvr_worker_look(booking->worker, router, &view);
    kvr_policy_finish(router->policy, &view, &booking->ending);
    if (router->shadow) {
        kvr_policy_finish(router->shadow, &view, &booking->ending);
    }
    free(booking);
}

kvr_status kvr_router_finish(kvr_router *router, uint64_t reservation_id,
                             const kvr_outcome *outcome) {
    reservation *booking = kvr_table_get(&router->ledger.open, reservation_id);
    if (!booking) {
        return KVR_ENOTFOUND;
    }
    finish(router, booking, outcome ? *outcome : (kvr_outcome){true, NAN, NAN});
    return KVR_OK;
}

bool kvr_ledger_expire(kvr_router *router) {
    kvr_ledger *ledger = &router->ledger;
    double now_s = kvr_router_now(router);
    for (int i = 0; i < EXPIRY_SLICE; i++) {
        kvr_link *link = ledger->expiring.first;
        reservation *booking = link ? KVR_OWNER(link, reservation, by_age) : NULL;
        if (!booking || now_s < booking->booked_s + router->options.reservation_s) {
            return false;
        }
        router->totals.reservations_expired++;
        kvr_log_limited(&ledger->expiry_warning, now_s, KVR_LOG_WARN,
                        "reservation %" PRIu64 " expired after %g s; release each one when its "
                        "request ends, or the worker looks busier than it is",
                        booking->id, router->options.reservation_s);
        finish(router, booking, (kvr_outcome){false, NAN, NAN});
    }
    return true;
}

void kvr_ledger_drop_worker(kvr_worker *worker) {
    for (kvr_link *link = worker->reservations.first, *next; link; link = next) {
        next = link->next;
        reservation *booking = KVR_OWNER(link, reservation, of_worker);
        unbook(worker->router, booking, false);
        free(booking);
    }
}
