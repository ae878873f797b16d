#include <math.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "sim/replay/state.h"

enum { PROGRESS_EVENTS = 4096 };

static const double TICK_S = 0.1;
static const double QUEUE_RETRY_S = 0.25;

bool kvr_sim_check(kvr_sim_run *run, kvr_status status) {
    run->status = run->status == KVR_OK ? status : run->status;
    return status == KVR_OK;
}

void kvr_sim_at(kvr_sim_run *run, double time_s, kvr_sim_timer *timer,
                void (*fire)(kvr_sim_run *, kvr_sim_timer *)) {
    timer->fire = fire;
    kvr_sim_allocated(run, kvr_heap_push(&run->timers, time_s, timer));
}

/* Nothing changes between two events, so of the polls between them only the latest matters. */
static void set_time(kvr_sim_run *run, double time_s) {
    double period_s = run->options->poll_s;
    if (period_s > 0 && time_s >= run->polled_s + period_s) {
        run->polled_s = fmax(run->now_s, time_s - fmod(time_s, period_s));
        kvr_router_set_time(run->router, run->polled_s);
        kvr_sim_report_load(run);
    }
    run->now_s = time_s;
    kvr_router_set_time(run->router, time_s);
    if (time_s >= run->tick_s) {
        run->tick_s = time_s + TICK_S;
        while (kvr_router_tick(run->router, time_s)) {
        }
    }
}

static void on_queue_timer(kvr_sim_run *run, kvr_sim_timer *timer) {
    (void)timer;
    run->queue_timer_is_set = false;
}

/* Held requests are reconsidered by the clock too, so it must not jump over those times. */
static void serve_queue(kvr_sim_run *run) {
    kvr_sim_release_held(run);
    if (run->held > 0 && !run->queue_timer_is_set) {
        run->queue_timer_is_set = true;
        kvr_sim_at(run, run->now_s + QUEUE_RETRY_S, &run->queue_timer, on_queue_timer);
    }
}

static void show_progress(const kvr_sim_run *run) {
    const kvr_sim_options *options = run->options;
    double done = isfinite(options->duration_s)
                      ? run->now_s / options->duration_s
                      : (double)run->arrived / (double)run->trace->requests.count;
    options->progress(options->context, fmin(done, 0.99));
}

/* The load goes on past the end until every measured request has its answer. So one that is held
 * for long counts in full, and gains nothing from an emptying fleet. */
static void run_clock(kvr_sim_run *run) {
    const kvr_trace *trace = run->trace;
    const kvr_sim_options *options = run->options;
    size_t sent = 0;
    for (uint64_t events = 0; run->status == KVR_OK; events++) {
        double next_s = kvr_heap_least(&run->timers);
        for (; sent < trace->arrivals.count; sent++) {
            uint32_t number = trace->arrivals.items[sent];
            double arrival_s = kvr_trace_at(trace, number)->time_s / options->speedup;
            if (arrival_s > next_s) {
                break;
            }
            kvr_sim_send(run, number, NULL, next_s = arrival_s);
        }
        kvr_heap_entry due;
        if ((next_s >= options->duration_s && run->measured_open == 0) ||
            !kvr_heap_pop(&run->timers, INFINITY, &due)) {
            return;
        }
        if (options->progress && events % PROGRESS_EVENTS == 0) {
            show_progress(run);
        }
        set_time(run, due.key);
        kvr_sim_timer *timer = due.value;
        timer->fire(run, timer);
        serve_queue(run);
    }
}

static void summarize(kvr_sim_run *run) {
    kvr_sim_result *result = run->result;
    const kvr_sim_options *options = run->options;
    result->start_s = options->warmup_s;
    if (options->agents > 0 || run->now_s > options->duration_s) {
        result->duration_s = options->duration_s - options->warmup_s;
    }
    for (uint32_t i = 0; i < run->worker_count; i++) {
        result->workers[i].prefill_share =
            run->now_s > 0 ? run->workers[i].scheduler.prefill_s / run->now_s : 0;
        result->preemptions += run->workers[i].scheduler.preemptions;
    }
    kvr_hook_info hook;
    for (uint32_t i = 0; kvr_policy_get_hook(kvr_router_policy(run->router), i, &hook); i++) {
        result->policy_errors += kvr_router_hook_errors(run->router, i);
    }
    kvr_sim_allocated(run, kvr_result_summarize(result, run->samples.items, run->samples.count));
}

static void release(kvr_sim_run *run) {
    kvr_router_free(run->router);
    while (run->flights.first) {
        kvr_sim_flight_free(KVR_OWNER(run->flights.first, kvr_sim_flight, link));
    }
    kvr_sim_free_workers(run);
    free(run->timers.entries.items);
    free(run->agents);
    free(run->samples.items);
    for (size_t size = 0; size < KVR_SIM_TOKEN_SIZES; size++) {
        while (run->spare_tokens[size].count > 0) {
            free(run->spare_tokens[size].items[--run->spare_tokens[size].count]);
        }
        free((void *)run->spare_tokens[size].items);
    }
    kvr_buf_free(&run->field);
}

kvr_status kvr_sim(const kvr_trace *trace, const kvr_sim_options *options, kvr_policy *policy,
                   kvr_sim_result *result, kvr_error *error) {
    *result = (kvr_sim_result){.policy = result->policy};
    kvr_sim_run run = {.trace = trace, .options = options, .result = result, .polled_s = -INFINITY};
    run.router = kvr_router_new(NULL);
    if (!run.router) {
        kvr_policy_free(policy);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_router_set_policy(run.router, policy);
    kvr_sim_add_workers(&run);
    kvr_sim_start_agents(&run);
    run_clock(&run);
    if (run.status == KVR_OK) {
        summarize(&run);
    }
    release(&run);
    if (run.status == KVR_ELIMIT) {
        return kvr_fail(error, run.status,
                        "more than %d requests were in flight; add workers or slow the trace",
                        KVR_MAX_RESERVATIONS);
    }
    return run.status == KVR_OK
               ? KVR_OK
               : kvr_fail(error, run.status, "the replay failed: %s", kvr_status_name(run.status));
}
