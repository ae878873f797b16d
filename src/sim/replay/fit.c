#include "sim/replay/fit.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/status.h"

enum { FEWEST_REQUESTS = 10, MOST_REQUESTS = 1500, TERMS = 6, SEARCH_STEPS = 150, RESTARTS = 3 };

static const double BIAS_WEIGHT = 4;        /* of the error in the mean, beside one request's */
static const double PRIOR_WEIGHT = 2e-4;    /* of a term's leaving the others' proportions */
static const double FIRST_REQUEST_S = 2e-3; /* where the search starts */
static const double SHORTEST_S = 1e-4;

typedef struct {
    kvr_sequence sequence;
    const kvr_trace_request *request;
    uint64_t *hashes;
    uint32_t *blocks;
    double sent_s;
    double first_token_s;
    double end_s;
} sample;

typedef struct {
    kvr_engine_model engine;
    KVR_ARRAY(sample) samples; /* by worker, then by time */
    kvr_fit *fit;
    bool out_of_memory;
} fitting;

/* A speed, as the logs of its terms' ratios to where the search started. */
typedef struct {
    double logs[TERMS];
    double loss;
} point;

uint32_t kvr_fit_capacity(const kvr_trace *trace) {
    double least = NAN;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_observed_times *observed = trace->requests.items[i].observed;
        least = observed && observed->capacity_tokens > 0 ? fmin(least, observed->capacity_tokens)
                                                          : least;
    }
    return isnan(least) ? 0 : (uint32_t)least;
}

/* ---- One replay ---- */

static void on_first_token(void *scheduler, kvr_sequence *sequence) {
    KVR_OWNER(sequence, sample, sequence)->first_token_s = ((kvr_scheduler *)scheduler)->due_s;
}

static void on_finished(void *scheduler, kvr_sequence *sequence) {
    KVR_OWNER(sequence, sample, sequence)->end_s = ((kvr_scheduler *)scheduler)->due_s;
}

static void run_until(kvr_scheduler *scheduler, double time_s) {
    while (scheduler->due_s < time_s && !scheduler->out_of_memory) {
        kvr_scheduler_run(scheduler);
    }
}

/* Replays the samples of the first one's worker, and returns the next worker's first. */
static sample *replay_worker(fitting *work, const kvr_engine_model *engine, sample *first) {
    static const kvr_sequence_hooks hooks = {.first_token = on_first_token,
                                             .finished = on_finished};
    kvr_scheduler scheduler;
    kvr_scheduler_init(&scheduler, engine, &hooks, &scheduler);
    sample *at = first, *end = work->samples.items + work->samples.count;
    for (; at < end && at->request->observed->worker == first->request->observed->worker; at++) {
        double hit = at->request->observed->cached_tokens;
        double queued_s = at->sent_s + engine->speed.request_s;
        at->sequence = (kvr_sequence){.prompt_tokens = at->request->prompt_tokens,
                                      .output_tokens = at->request->output_tokens,
                                      .hashes = at->hashes,
                                      .blocks = at->blocks,
                                      .given_tokens = isnan(hit) ? 0 : (uint32_t)hit};
        run_until(&scheduler, queued_s);
        kvr_scheduler_submit(&scheduler, &at->sequence, queued_s);
    }
    run_until(&scheduler, INFINITY);
    work->out_of_memory |= scheduler.out_of_memory;
    kvr_scheduler_free(&scheduler);
    return at;
}

static double log_error(double modelled_s, double observed_s) {
    return log(fmax(modelled_s, SHORTEST_S) / fmax(observed_s, SHORTEST_S));
}

/* Fills the fit for one speed, and returns its loss. */
static double try_speed(fitting *work, kvr_engine_speed speed) {
    kvr_engine_model engine = work->engine;
    engine.speed = speed;
    sample *end = work->samples.items + work->samples.count;
    for (sample *at = work->samples.items; at < end;) {
        at = replay_worker(work, &engine, at);
    }
    double observed_s = 0, fitted_s = 0, squares = 0, ttft_squares = 0;
    for (const sample *at = work->samples.items; at < end; at++) {
        const kvr_observed_times *observed = at->request->observed;
        double queue_s = at->sent_s - at->request->time_s;
        observed_s += observed->latency_s - queue_s;
        fitted_s += at->end_s - at->sent_s;
        squares += pow(log_error(at->end_s - at->sent_s, observed->latency_s - queue_s), 2);
        if (!isnan(observed->ttft_s)) {
            ttft_squares +=
                pow(log_error(at->first_token_s - at->sent_s, observed->ttft_s - queue_s), 2);
        }
    }
    double count = (double)work->samples.count;
    *work->fit = (kvr_fit){speed, (uint32_t)count, observed_s / count, fitted_s / count,
                           sqrt(squares / count)};
    return (squares + ttft_squares / 2) / count +
           BIAS_WEIGHT * pow(log_error(fitted_s, observed_s), 2);
}

/* ---- The search ---- */

static point evaluate(fitting *work, point at) {
    kvr_engine_speed speed = work->engine.speed;
    double *terms[TERMS] = {&speed.step_s,      &speed.weights_s, &speed.token_s,
                            &speed.attention_s, &speed.context_s, &speed.request_s};
    double mean = 0, spread = 0;
    for (size_t i = 0; i < TERMS; i++) {
        *terms[i] *= exp(fmax(-20, fmin(20, at.logs[i])));
        mean += at.logs[i] / TERMS;
    }
    for (size_t i = 0; i < TERMS; i++) {
        spread += pow(at.logs[i] - mean, 2);
    }
    at.loss = try_speed(work, speed) + PRIOR_WEIGHT * spread;
    return at;
}

/* The point `share` of the way from one to the other. */
static point between(fitting *work, point from, point to, double share) {
    for (size_t i = 0; i < TERMS; i++) {
        from.logs[i] += share * (to.logs[i] - from.logs[i]);
    }
    return evaluate(work, from);
}

static int by_loss(const void *left, const void *right) {
    const point *a = left, *b = right;
    return (a->loss > b->loss) - (a->loss < b->loss);
}

/* One step of Nelder and Mead's method, on corners that are sorted by loss. */
static void move_simplex(fitting *work, point *corners) {
    point centre = {0}, *worst = &corners[TERMS];
    for (size_t corner = 0; corner < TERMS; corner++) {
        for (size_t i = 0; i < TERMS; i++) {
            centre.logs[i] += corners[corner].logs[i] / TERMS;
        }
    }
    point next = between(work, *worst, centre, 2);
    if (next.loss < corners[0].loss) {
        point further = between(work, *worst, centre, 3);
        next = further.loss < next.loss ? further : next;
    } else if (next.loss >= corners[TERMS - 1].loss) {
        next = between(work, *worst, centre, 0.5);
    }
    if (next.loss < worst->loss) {
        *worst = next;
        return;
    }
    for (size_t corner = 1; corner <= TERMS; corner++) {
        corners[corner] = between(work, corners[0], corners[corner], 0.5);
    }
}

static point refine(fitting *work, point start, double reach) {
    point corners[TERMS + 1] = {[TERMS] = start};
    for (size_t i = 0; i < TERMS; i++) {
        corners[i] = start;
        corners[i].logs[i] += reach;
        corners[i] = evaluate(work, corners[i]);
    }
    for (int step = 0;; step++) {
        qsort(corners, TERMS + 1, sizeof *corners, by_loss);
        if (step == SEARCH_STEPS) {
            return corners[0];
        }
        move_simplex(work, corners);
    }
}

/* It first slows all terms alike, from an eighth of the time to 8,000 times as long. */
static void search(fitting *work) {
    point best = {.loss = INFINITY};
    for (int step = -4; step <= 18; step++) {
        point at;
        for (size_t i = 0; i < TERMS; i++) {
            at.logs[i] = step / 2.0;
        }
        at = evaluate(work, at);
        best = at.loss < best.loss ? at : best;
    }
    for (int round = 0; round < RESTARTS; round++) {
        best = refine(work, best, round % 2 ? -1.5 : 1.5);
    }
    evaluate(work, best);
}

/* ---- The samples ---- */

static int by_time(const void *left, const void *right) {
    const sample *a = left, *b = right;
    return a->sent_s != b->sent_s ? (a->sent_s > b->sent_s) - (a->sent_s < b->sent_s)
                                  : (a->request > b->request) - (a->request < b->request);
}

static int by_worker(const void *left, const void *right) {
    uint32_t a = ((const sample *)left)->request->observed->worker;
    uint32_t b = ((const sample *)right)->request->observed->worker;
    return a != b ? (a > b) - (a < b) : by_time(left, right);
}

static bool collect(fitting *work, const kvr_trace *trace) {
    uint32_t room = work->engine.cache_tokens / trace->block_size * trace->block_size;
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_trace_request *request = &trace->requests.items[i];
        const kvr_observed_times *observed = request->observed;
        if (observed && observed->worker > 0 && !isnan(observed->latency_s) &&
            request->prompt_tokens + request->output_tokens <= room &&
            !KVR_PUSH(work->samples,
                      (sample){.request = request,
                               .sent_s = request->time_s + fmax(0, observed->queue_s)})) {
            return false;
        }
    }
    if (work->samples.count == 0) {
        return true;
    }
    qsort(work->samples.items, work->samples.count, sizeof(sample), by_time);
    work->samples.count = KVR_MIN(work->samples.count, MOST_REQUESTS);
    qsort(work->samples.items, work->samples.count, sizeof(sample), by_worker);
    for (size_t i = 0; i < work->samples.count; i++) {
        sample *at = &work->samples.items[i];
        size_t blocks =
            (at->request->prompt_tokens + at->request->output_tokens) / trace->block_size;
        at->hashes = malloc((blocks + 1) * sizeof *at->hashes);
        at->blocks = malloc((blocks + 1) * sizeof *at->blocks);
        if (!at->hashes || !at->blocks) {
            return false;
        }
        kvr_trace_hashes(trace, at->request, 0, i, at->hashes);
    }
    return true;
}

kvr_status kvr_fit_engine(const kvr_trace *trace, const kvr_engine_model *engine, kvr_fit *fit,
                          kvr_error *error) {
    fitting work = {.engine = *engine, .fit = fit};
    work.engine.block_size = trace->block_size;
    work.engine.speed.request_s = FIRST_REQUEST_S;
    work.out_of_memory = !collect(&work, trace);
    if (!work.out_of_memory && work.samples.count >= FEWEST_REQUESTS) {
        search(&work);
    }
    for (size_t i = 0; i < work.samples.count; i++) {
        free(work.samples.items[i].hashes);
        free(work.samples.items[i].blocks);
    }
    free(work.samples.items);
    if (work.out_of_memory) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    if (work.samples.count < FEWEST_REQUESTS) {
        return kvr_fail(error, KVR_EINVAL,
                        "a fit needs %d requests that have a worker and a latency_ms and fit the "
                        "cache, and the trace has %zu; kvroute serve --trace-out records them",
                        FEWEST_REQUESTS, work.samples.count);
    }
    return KVR_OK;
}
