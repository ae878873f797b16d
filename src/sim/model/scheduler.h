/* scheduler.h: a model of an engine's time: continuous batching, first come first served.
 *
 * Each step prefills a bounded number of tokens and gives every decoding request one more. The step
 * that ends a request's prefill also yields its first token. Times are the caller's, in seconds. */
#ifndef KVR_ENGINE_SCHEDULER_H
#define KVR_ENGINE_SCHEDULER_H

#include "core/base/heap.h"
#include "sim/model/cache.h"

typedef struct {
    double step_s;        /* what every step takes */
    double context_s;     /* more, for each prompt token of the requests that are decoding */
    double prefill_s;     /* more, for each token that it prefills */
    double attention_s;   /* more, for each such token and each position before it */
    double host_load_s;   /* more, for each token that it fetches from the host tier */
    uint32_t step_tokens; /* the most that a step prefills; at least 1 */
} kvr_engine_speed;

/* An 8B model on one H100, by arithmetic. */
extern const kvr_engine_speed kvr_default_speed;

/* The caller owns it, and keeps it in place until it has finished. */
typedef struct kvr_job {
    uint32_t prompt_tokens; /* at least 1, as is the next */
    uint32_t output_tokens;
    uint32_t cached_tokens; /* set when its prefill starts */
    uint32_t computed_tokens;
    struct kvr_job *next;
} kvr_job;

/* What happens to a job, in this order. Each returns false if memory ran out. */
typedef struct {
    bool (*started)(void *context, kvr_job *job, double time_s, kvr_cache_hit *hit);
    bool (*first_token)(void *context, kvr_job *job, double time_s);
    bool (*finished)(void *context, kvr_job *job, double time_s);
} kvr_job_hooks;

/* Set the first three fields and zero the rest. Callers may read the next four. */
typedef struct {
    const kvr_engine_speed *speed;
    const kvr_job_hooks *hooks;
    void *context;

    uint32_t waiting;       /* jobs that have no token yet */
    uint32_t running;       /* jobs that are decoding */
    uint64_t prompt_tokens; /* of both */
    double prefill_s;       /* all the time spent on prefills so far */

    kvr_job *first; /* of the waiting jobs */
    kvr_job *last;
    kvr_heap decoding; /* by the step that will finish them */
    uint64_t context_tokens;
    uint64_t steps;
    bool stepping;
    double time_s; /* when the step under way ends, or else the next may begin */
} kvr_scheduler;

void kvr_scheduler_free(kvr_scheduler *scheduler);

/* Begins the steps that are due before `time_s`, and ends those that are over by then. So jobs that
 * are submitted at one time share a step. An infinite time finishes every job. False if memory ran
 * out. */
bool kvr_scheduler_advance(kvr_scheduler *scheduler, double time_s);

/* Queues a job at the time that the scheduler was last advanced to. */
void kvr_scheduler_submit(kvr_scheduler *scheduler, kvr_job *job);

#endif
