#include "sim/model/scheduler.h"

#include <math.h>
#include <stdlib.h>

const kvr_engine_speed kvr_default_speed = {.step_s = 8e-3,
                                            .context_s = 40e-9,
                                            .prefill_s = 32e-6,
                                            .attention_s = 1e-9,
                                            .host_load_s = 4e-6,
                                            .step_tokens = 8192};

void kvr_scheduler_free(kvr_scheduler *scheduler) {
    free(scheduler->decoding.entries.items);
}

void kvr_scheduler_submit(kvr_scheduler *scheduler, kvr_job *job) {
    job->computed_tokens = 0;
    job->next = NULL;
    *(scheduler->first ? &scheduler->last->next : &scheduler->first) = job;
    scheduler->last = job;
    scheduler->waiting++;
    scheduler->prompt_tokens += job->prompt_tokens;
}

static bool start(kvr_scheduler *scheduler, kvr_job *job, double *spent_s) {
    kvr_cache_hit hit = {0};
    if (!scheduler->hooks->started(scheduler->context, job, scheduler->time_s, &hit)) {
        return false;
    }
    /* The last token is always computed, because it yields the first output. */
    job->cached_tokens = job->computed_tokens = KVR_MIN(hit.tokens, job->prompt_tokens - 1);
    *spent_s += scheduler->speed->host_load_s * (hit.tokens - hit.gpu_tokens);
    return true;
}

static bool prefill(kvr_scheduler *scheduler, double *spent_s) {
    const kvr_engine_speed *speed = scheduler->speed;
    uint32_t budget = speed->step_tokens;
    for (kvr_job *job = scheduler->first; job && budget > 0; job = job->next) {
        if (job->computed_tokens == 0 && !start(scheduler, job, spent_s)) {
            return false;
        }
        uint32_t chunk = KVR_MIN(budget, job->prompt_tokens - job->computed_tokens);
        double mean_position = job->computed_tokens + (chunk - 1) / 2.0;
        *spent_s += chunk * (speed->prefill_s + speed->attention_s * mean_position);
        job->computed_tokens += chunk;
        budget -= chunk;
    }
    return true;
}

/* With nothing to prefill, steps are all alike until a job finishes, so they are taken together. */
static bool begin_steps(kvr_scheduler *scheduler, double until_s) {
    const kvr_engine_speed *speed = scheduler->speed;
    double step_s = speed->step_s + speed->context_s * (double)scheduler->context_tokens;
    double steps = 1;
    double prefill_s = 0;
    if (!scheduler->first) {
        steps = fmin(kvr_heap_least(&scheduler->decoding) - (double)scheduler->steps,
                     fmax(1, ceil((until_s - scheduler->time_s) / step_s)));
    } else if (!prefill(scheduler, &prefill_s)) {
        return false;
    }
    scheduler->steps += (uint64_t)steps;
    scheduler->time_s += steps * step_s + prefill_s;
    scheduler->prefill_s += prefill_s;
    scheduler->stepping = true;
    return true;
}

static bool end_steps(kvr_scheduler *scheduler) {
    const kvr_job_hooks *hooks = scheduler->hooks;
    scheduler->stepping = false;
    while (scheduler->first &&
           scheduler->first->computed_tokens == scheduler->first->prompt_tokens) {
        kvr_job *job = scheduler->first;
        scheduler->first = job->next;
        scheduler->waiting--;
        scheduler->running++;
        scheduler->context_tokens += job->prompt_tokens;
        double last_step = (double)(scheduler->steps + job->output_tokens - 1);
        if (!kvr_heap_push(&scheduler->decoding, last_step, job) ||
            !hooks->first_token(scheduler->context, job, scheduler->time_s)) {
            return false;
        }
    }
    for (kvr_heap_entry due; kvr_heap_pop(&scheduler->decoding, (double)scheduler->steps, &due);) {
        kvr_job *job = due.value;
        scheduler->context_tokens -= job->prompt_tokens;
        scheduler->prompt_tokens -= job->prompt_tokens;
        scheduler->running--;
        if (!hooks->finished(scheduler->context, job, scheduler->time_s)) {
            return false;
        }
    }
    return true;
}

bool kvr_scheduler_advance(kvr_scheduler *scheduler, double time_s) {
    while (scheduler->time_s < time_s || (scheduler->stepping && scheduler->time_s == time_s)) {
        if (scheduler->waiting + scheduler->running == 0) {
            scheduler->time_s = time_s;
        } else if (!(scheduler->stepping ? end_steps(scheduler) : begin_steps(scheduler, time_s))) {
            return false;
        }
    }
    return true;
}
