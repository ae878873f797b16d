#include "core/router/ledger.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/learn/learn.h"
#include "core/router/route.h"
#include "core/router/shadow.h"
#include "core/router/worker.h"

enum { EXPIRY_SLICE = 32 };

const kvr_job_outcome kvr_success = {sizeof(kvr_job_outcome), KVR_RESULT_OK, 0, NAN, NAN};
static const kvr_job_outcome CANCELLED = {sizeof(kvr_job_outcome), KVR_RESULT_CANCELLED, 0, NAN,
                                          NAN};

typedef struct {
    uint64_t id;
    kvr_job *job;
    kvr_worker *worker;
    kvr_link of_job;
    kvr_link of_worker;
    kvr_link by_age;
    bool expires;
    bool has_adapter;
    bool has_output;
    bool remote_prefill;
    uint32_t try_number;
    uint32_t sequences;
    uint32_t prefill_tokens; /* still to compute */
    kvr_load load;           /* that it adds to its worker's now */
    double booked_s;
    /* Of the policies that ran its `start`. The first is 0 until it is sent. */
    uint64_t generation;
    uint64_t shadow_generation;
    kvr_candidate chosen;                /* for its match, which `start` sees */
    kvr_guess *guesses[KVR_TRAIL_KINDS]; /* until the first output */
    kvr_flight *flight;                  /* NULL without a digest */
    kvr_outcome_view outcome;
} reservation;

void kvr_router_watch_load(kvr_router *router, kvr_load_fn changed, void *context) {
    router->ledger.watcher = changed;
    router->ledger.watcher_context = context;
}

static void announce(kvr_worker *worker) {
    const kvr_ledger *ledger = &worker->router->ledger;
    if (ledger->watcher) {
        ledger->watcher(ledger->watcher_context, worker);
    }
}

/* Makes the worker's load follow a change in the reservation, which with `open` false adds none. */
static void sync_load(reservation *booking, bool open) {
    kvr_load now = {0};
    if (open) {
        now = (kvr_load){booking->sequences, booking->outcome.prompt_tokens,
                         booking->remote_prefill ? 0 : booking->prefill_tokens};
    }
    kvr_worker *worker = booking->worker;
    const kvr_load *before = &booking->load;
    worker->load.active_requests += now.active_requests - before->active_requests;
    worker->load.active_tokens += now.active_tokens - before->active_tokens;
    worker->load.pending_prefill_tokens +=
        now.pending_prefill_tokens - before->pending_prefill_tokens;
    if (!open || now.pending_prefill_tokens < before->pending_prefill_tokens) {
        kvr_queue_wake(&worker->router->queue);
    }
    booking->load = now;
    kvr_worker_sync_load(worker);
}

static reservation *find(const kvr_router *router, uint64_t id) {
    return kvr_table_get(&router->ledger.open, id);
}

/* ---- Booking ---- */

static void leave_guesses(reservation *booking) {
    kvr_worker *worker = booking->worker;
    worker->guesser = worker->guesser ? worker->guesser : kvr_guesser_new();
    kvr_worker_sync_blindness(worker);
    for (kvr_trail_kind kind = 0; worker->guesser && kind < KVR_TRAIL_KINDS; kind++) {
        booking->guesses[kind] =
            kvr_guess_new(&worker->router->guesses, worker->guesser, &booking->job->trails, kind);
    }
}

static void join_worker(reservation *booking, const kvr_candidate *chosen) {
    double uncached = booking->outcome.prompt_tokens - KVR_MAX(chosen->credit_tokens, 0);
    booking->worker = chosen->worker;
    booking->chosen = *chosen;
    booking->has_adapter = chosen->worker->facts.has_adapter;
    booking->outcome.predicted_tokens = (uint32_t)(chosen->cached_tokens + chosen->guessed_tokens);
    booking->job->predicted_tokens = booking->outcome.predicted_tokens;
    if (!booking->has_output) {
        booking->prefill_tokens = uncached > 1 ? (uint32_t)uncached : 1;
        leave_guesses(booking);
        kvr_job *job = booking->job;
        booking->flight = job->digest ? kvr_learn_sent(job->router, job->digest, &job->view.request,
                                                       chosen, booking->id)
                                      : NULL;
    }
    kvr_list_append(&booking->worker->reservations, &booking->of_worker);
    sync_load(booking, true);
    announce(booking->worker);
}

static void charge_tenant(const kvr_job *job, double tokens) {
    kvr_tenant_age(job->tenant, kvr_router_now(job->router));
    job->tenant->load.tokens += tokens;
}

kvr_status kvr_ledger_book(kvr_job *job, kvr_decision *decision) {
    kvr_ledger *ledger = &job->router->ledger;
    uint64_t id = ledger->last_id + 1;
    reservation *booking = malloc(sizeof *booking);
    if (!booking || !kvr_table_put(&ledger->open, id, booking)) {
        free(booking);
        return KVR_ENOMEM;
    }
    *booking = (reservation){.id = id,
                             .job = job,
                             .expires = !job->options.no_expiry,
                             .try_number = job->view.try_number,
                             .sequences = job->sequences,
                             .booked_s = kvr_router_now(job->router),
                             .outcome = {.view = &job->view,
                                         .phase = job->view.phase,
                                         .prompt_tokens = decision->prompt_tokens,
                                         .ttft_s = NAN}};
    if (booking->expires) {
        kvr_list_append(&ledger->expiring, &booking->by_age);
    }
    job->tenant->load.requests += !job->reservations.first;
    kvr_list_append(&job->reservations, &booking->of_job);
    if (!job->charged) { /* a retry is not the tenant's doing */
        job->charged = true;
        charge_tenant(job, KVR_MAX(decision->prompt_tokens, 1));
    }
    decision->reservation_id = ledger->last_id = id;
    join_worker(booking, decision->chosen);
    return KVR_OK;
}

/* ---- In flight ---- */

/* The worker with its load of now, and the match that it had when it was chosen. */
static kvr_candidate view_with_match(const reservation *booking) {
    kvr_candidate view;
    kvr_worker_view(booking->worker, booking->worker->router, &view);
    const kvr_candidate *chosen = &booking->chosen;
    view.gpu_tokens = chosen->gpu_tokens;
    view.cpu_tokens = chosen->cpu_tokens;
    view.disk_tokens = chosen->disk_tokens;
    view.external_tokens = chosen->external_tokens;
    view.cached_tokens = chosen->cached_tokens;
    view.guessed_tokens = chosen->guessed_tokens;
    view.credit_tokens = chosen->credit_tokens;
    view.score = chosen->score;
    return view;
}

static void run_start(reservation *booking) {
    kvr_job *job = booking->job;
    kvr_policy *policy = job->router->policy;
    kvr_candidate worker = view_with_match(booking);
    booking->worker->facts.has_adapter = booking->has_adapter;
    kvr_phase latest_phase = job->view.phase; /* a pair's other leg may have been placed since */
    uint32_t latest_try = job->view.try_number;
    job->view.phase = booking->outcome.phase;
    job->view.try_number = booking->try_number;
    booking->generation = kvr_policy_generation(policy);
    kvr_policy_start(policy, &worker, kvr_job_view(job));
    booking->shadow_generation = kvr_shadow_start(job, &worker);
    job->view.phase = latest_phase;
    job->view.try_number = latest_try;
}

kvr_status kvr_router_start(kvr_router *router, uint64_t reservation_id) {
    reservation *booking = find(router, reservation_id);
    if (booking && booking->generation == 0) {
        run_start(booking);
    }
    return booking ? KVR_OK : KVR_ENOTFOUND;
}

/* `computed` tells whether the engine has cached the prompt. Repeating it does nothing. */
static void end_prefill(reservation *booking, bool computed) {
    kvr_router *router = booking->job->router;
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
    reservation *booking = find(router, reservation_id);
    if (booking && !booking->has_output) {
        booking->has_output = true;
        booking->outcome.ttft_s = kvr_router_now(router) - booking->booked_s;
        if (booking->outcome.phase != KVR_PHASE_PREFILL) {
            booking->job->ttft_s = kvr_router_now(router) - booking->job->begun_s;
        }
        end_prefill(booking, true);
        sync_load(booking, true);
        announce(booking->worker);
    }
    return booking ? KVR_OK : KVR_ENOTFOUND;
}

void kvr_ledger_set_prefill(kvr_router *router, uint64_t reservation_id, uint32_t tokens_left) {
    reservation *booking = find(router, reservation_id);
    if (booking && tokens_left < booking->prefill_tokens) {
        booking->prefill_tokens = tokens_left;
        sync_load(booking, true);
        announce(booking->worker);
    }
}

kvr_status kvr_router_set_remote_prefill(kvr_router *router, uint64_t reservation_id, bool remote) {
    reservation *booking = find(router, reservation_id);
    if (booking && remote != booking->remote_prefill) {
        booking->remote_prefill = remote;
        sync_load(booking, true);
        announce(booking->worker);
    }
    return booking ? KVR_OK : KVR_ENOTFOUND;
}

/* ---- Releasing ---- */

static void leave_worker(reservation *booking, bool computed) {
    kvr_learn_ended(booking->job->router, booking->flight, computed || booking->has_output);
    booking->flight = NULL;
    end_prefill(booking, computed);
    sync_load(booking, false);
    kvr_list_remove(&booking->worker->reservations, &booking->of_worker);
}

static void run_finish(reservation *booking, const kvr_job_outcome *outcome) {
    kvr_router *router = booking->job->router;
    booking->outcome.outcome = *outcome;
    booking->outcome.latency_s = kvr_router_now(router) - booking->booked_s;
    kvr_candidate worker;
    kvr_worker_view(booking->worker, router, &worker);
    if (booking->generation == kvr_policy_generation(router->policy)) {
        kvr_policy_finish(router->policy, &worker, &booking->outcome);
    }
    kvr_shadow_finish(booking->job, booking->shadow_generation, &worker, &booking->outcome);
}

/* Call it after leave_worker. */
static void destroy(reservation *booking) {
    kvr_job *job = booking->job;
    kvr_ledger *ledger = &job->router->ledger;
    kvr_list_remove(&job->reservations, &booking->of_job);
    job->tenant->load.requests -= !job->reservations.first;
    if (booking->expires) {
        kvr_list_remove(&ledger->expiring, &booking->by_age);
    }
    kvr_table_delete(&ledger->open, booking->id);
    free(booking);
}

static void finish(reservation *booking, const kvr_job_outcome *outcome, bool announced) {
    kvr_job *job = booking->job;
    leave_worker(booking, booking->generation != 0 && outcome->result == KVR_RESULT_OK);
    if (announced) {
        announce(booking->worker);
    }
    if (booking->outcome.phase != KVR_PHASE_PREFILL && outcome->output_tokens > 0) {
        charge_tenant(job, KVR_MIN(outcome->output_tokens, UINT32_MAX));
    }
    run_finish(booking, outcome);
    destroy(booking);
    if (job->detached && !job->reservations.first) {
        kvr_job_end(job, outcome);
    }
}

kvr_status kvr_router_finish_try(kvr_router *router, uint64_t reservation_id,
                                 const kvr_job_outcome *outcome) {
    reservation *booking = find(router, reservation_id);
    if (!booking) {
        return KVR_ENOTFOUND;
    }
    finish(booking, outcome ? outcome : &kvr_success, true);
    return KVR_OK;
}

kvr_status kvr_router_finish(kvr_router *router, uint64_t reservation_id,
                             const kvr_outcome *outcome) {
    kvr_job_outcome full = kvr_success;
    if (outcome) {
        full.result = outcome->ok ? KVR_RESULT_OK : KVR_RESULT_ENGINE_ERROR;
        full.cached_tokens = outcome->cached_tokens;
        full.output_tokens = outcome->output_tokens;
    }
    return kvr_router_finish_try(router, reservation_id, &full);
}

kvr_status kvr_router_move(kvr_router *router, uint64_t reservation_id, kvr_worker *worker) {
    reservation *booking = find(router, reservation_id);
    if (!booking || booking->worker == worker) {
        return booking ? KVR_OK : KVR_ENOTFOUND;
    }
    kvr_candidate chosen;
    kvr_status status = kvr_route_describe(booking->job, worker, &chosen);
    if (status != KVR_OK) {
        return status;
    }
    leave_worker(booking, false);
    announce(booking->worker);
    run_finish(booking, &CANCELLED);
    worker->facts.has_adapter = booking->has_adapter;
    join_worker(booking, &chosen);
    if (booking->generation != 0) {
        run_start(booking);
    }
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
        finish(booking, &CANCELLED, true);
    }
    return true;
}

void kvr_ledger_finish_job(kvr_job *job, const kvr_job_outcome *outcome) {
    for (kvr_link *link = job->reservations.first, *next; link; link = next) {
        next = link->next;
        finish(KVR_OWNER(link, reservation, of_job), outcome, true);
    }
}

void kvr_ledger_finish_worker(kvr_worker *worker) {
    for (kvr_link *link = worker->reservations.first, *next; link; link = next) {
        next = link->next;
        finish(KVR_OWNER(link, reservation, of_worker), &CANCELLED, false);
    }
}

void kvr_ledger_drop_job(kvr_job *job) {
    for (kvr_link *link = job->reservations.first, *next; link; link = next) {
        next = link->next;
        reservation *booking = KVR_OWNER(link, reservation, of_job);
        leave_worker(booking, false);
        destroy(booking);
    }
}
