/* queue.h: the jobs that `hold` made wait.
 *
 * A held job blocks nobody, so any of them may be the one that can go. Trying them all whenever a
 * request ends would not scale, so there are two kinds of round, both in the policy's order:
 *
 * - a pass, whenever load eases, which stops once a fixed amount of work has found only holds;
 * - a sweep, four times a second, which reaches every job, a slice at a time. */
#ifndef KVR_CORE_ROUTER_QUEUE_H
#define KVR_CORE_ROUTER_QUEUE_H

#include "core/base/array.h"
#include "core/base/log.h"
#include "core/router/tenants.h"

enum { KVR_QUEUE_SHORTLIST = 48 };

/* It repeats what scans of the queue need, so that they do not touch the jobs. */
typedef struct {
    kvr_job *job;
    kvr_tenant *tenant;
    double priority;
    double order;
    uint64_t arrival;
    uint32_t pass; /* the latest of each round that tried it */
    uint32_t sweep;
    bool untried; /* it joined while a pass was due, without being asked about */
} kvr_queue_entry;

typedef enum { KVR_ROUND_NONE, KVR_ROUND_PASS, KVR_ROUND_UNTRIED, KVR_ROUND_SWEEP } kvr_queue_round;

/* Zero it, and set `limits`. */
typedef struct {
    kvr_queue_limits limits;
    KVR_ARRAY(kvr_queue_entry) entries; /* by arrival */
    uint64_t last_arrival;
    uint64_t bytes;
    size_t untried;
    kvr_list shed; /* pushed out by other jobs, and not yet handed back */
    kvr_limiter shed_warning;

    bool eased; /* since the latest pass began */
    uint32_t pass;
    int64_t pass_work; /* that it may still spend */
    uint32_t sweep;
    bool sweeping;
    double next_sweep_s;

    /* Whose `order` must be asked again: everyone's, or that of one tenant's jobs. */
    bool all_stale;
    const kvr_tenant *stale_tenant;

    /* The next jobs of the round `listed`, as positions in `entries`. A round seldom gets far, so
     * this is cheaper than sorting them all. */
    kvr_queue_round listed;
    uint32_t shortlist[KVR_QUEUE_SHORTLIST];
    uint32_t shortlist_count;
    uint32_t shortlist_at;

    /* Memory that ordering reuses. */
    KVR_ARRAY(const kvr_request_view *) views;
    KVR_ARRAY(double) orders;
} kvr_queue;

/* Call it when something has changed that may let a held job go. */
static inline void kvr_queue_wake(kvr_queue *queue) {
    queue->eased = queue->entries.count > 0;
}

/* Adds the job, whose `placement` says "held". Past a bound it sheds others, or else turns the
 * placement into a refusal. */
void kvr_queue_hold(kvr_job *job, kvr_placement *placement);

/* While a pass is due, a new job could take the room that was freed for those that wait. So this
 * adds it for the pass to decide, and returns true. Otherwise it does nothing. */
bool kvr_queue_join_pending(kvr_job *job);

void kvr_queue_free(kvr_queue *queue);

#endif
