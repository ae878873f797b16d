#include "core/router/queue.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/base/sorted.h"
#include "core/router/route.h"

/* Work is counted in candidates scored. A pass or a slice takes a fifth of a millisecond or so. */
enum { PASS_WORK = 3072, SLICE_WORK = 3072, WORK_PER_JOB = 16 };
enum { HTTP_TOO_MANY_REQUESTS = 429 };

static const double SWEEP_S = 0.25;
static const double MOST_RETRY_AFTER_S = 60;

kvr_status kvr_router_set_queue_limits(kvr_router *router, const kvr_queue_limits *limits) {
    if (limits->size < sizeof *limits || !(limits->max_wait_s >= 0)) {
        return KVR_EINVAL;
    }
    router->queue.limits = (kvr_queue_limits){
        .max_requests = limits->max_requests > 0 ? limits->max_requests : 16384,
        .max_bytes = limits->max_bytes > 0 ? limits->max_bytes : UINT64_C(1) << 30,
        .max_wait_s = limits->max_wait_s > 0 ? limits->max_wait_s : 600};
    return KVR_OK;
}

void kvr_queue_free(kvr_queue *queue) {
    free(queue->entries.items);
    free(queue->views.items);
    free(queue->orders.items);
}

/* ---- Joining and leaving ---- */

static void remove_entry(kvr_queue *queue, const kvr_job *job) {
    KVR_LOWER_BOUND(at, queue->entries.count, queue->entries.items[at].arrival < job->arrival);
    queue->untried -= queue->entries.items[at].untried;
    queue->bytes -= job->options.held_bytes;
    KVR_ERASE(queue->entries, at);
    queue->listed = KVR_ROUND_NONE;
    if (queue->entries.count == 0) {
        queue->eased = queue->sweeping = false;
        queue->pass_work = 0;
    }
}

void kvr_job_withdraw(kvr_job *job) {
    kvr_queue *queue = &job->router->queue;
    if (!job->view.held) {
        return;
    }
    if (job->shed) {
        kvr_list_remove(&queue->shed, &job->shed_link);
        job->shed = false;
    } else {
        remove_entry(queue, job);
    }
    job->view.held = false;
    job->view.waited_s += kvr_router_now(job->router) - job->view.held_since_s;
}

/* Whether the job fits beside `count` others of `bytes` in all. */
static bool fits(const kvr_job *job, size_t count, uint64_t bytes) {
    const kvr_queue_limits *limits = &job->router->queue.limits;
    return count < limits->max_requests && bytes <= limits->max_bytes &&
           job->options.held_bytes <= limits->max_bytes - bytes;
}

/* It also reserves what ordering needs, so that a release never lacks memory. */
static bool add(kvr_job *job, bool untried) {
    kvr_router *router = job->router;
    kvr_queue *queue = &router->queue;
    size_t total = queue->entries.count + 1;
    if (!KVR_RESERVE(queue->entries, total) || !KVR_RESERVE(queue->views, total) ||
        !KVR_RESERVE(queue->orders, total)) {
        return false;
    }
    job->arrival = ++queue->last_arrival;
    job->reuses_hashes = true;
    job->view.held = true;
    job->view.held_since_s = kvr_router_now(router);
    if (total == 1) {
        queue->next_sweep_s = job->view.held_since_s + SWEEP_S;
    }
    queue->entries.items[queue->entries.count++] = (kvr_queue_entry){.job = job,
                                                                     .tenant = job->tenant,
                                                                     .priority = job->view.priority,
                                                                     .arrival = job->arrival,
                                                                     .pass = queue->pass - untried,
                                                                     .sweep = queue->sweep,
                                                                     .untried = untried};
    queue->untried += untried;
    queue->bytes += job->options.held_bytes;
    router->job_totals.holds++;
    return true;
}

bool kvr_queue_join_pending(kvr_job *job) {
    kvr_queue *queue = &job->router->queue;
    if ((!queue->eased && queue->pass_work <= 0) ||
        !fits(job, queue->entries.count, queue->bytes) || !add(job, true)) {
        return false;
    }
    kvr_route_measure(job); /* `order` may read its length */
    queue->all_stale = true;
    return true;
}

/* ---- Shedding ---- */

static kvr_job *oldest(const kvr_queue *queue) {
    return queue->entries.count > 0 ? queue->entries.items[0].job : NULL;
}

/* The longest wait so far is the best guess at when the queue will have room. */
static void refuse(kvr_router *router, const char *reason, kvr_placement *placement) {
    kvr_queue *queue = &router->queue;
    double now_s = kvr_router_now(router);
    double wait_s = oldest(queue) ? now_s - oldest(queue)->view.held_since_s : 0;
    *placement = (kvr_placement){
        .status = KVR_EREFUSED,
        .decision = {.refusal = reason, .policy_version = kvr_policy_version(router->policy)},
        .refusal = {.reason = reason,
                    .http_status = HTTP_TOO_MANY_REQUESTS,
                    .retry_after_s = fmin(fmax(wait_s, 1), MOST_RETRY_AFTER_S)}};
    router->job_totals.shed++;
    kvr_log_limited(&queue->shed_warning, now_s, KVR_LOG_WARN,
                    "a request was refused with %s, with %zu requests of %" PRIu64
                    " bytes held; add workers, or raise the queue's limits",
                    reason, queue->entries.count, queue->bytes);
}

/* Whether shedding every job of a lower priority would make room. */
static bool can_make_room(const kvr_job *job) {
    const kvr_queue *queue = &job->router->queue;
    size_t count = queue->entries.count;
    uint64_t bytes = queue->bytes;
    for (size_t i = queue->entries.count; i-- > 0 && !fits(job, count, bytes);) {
        if (queue->entries.items[i].priority < job->view.priority) {
            count--;
            bytes -= queue->entries.items[i].job->options.held_bytes;
        }
    }
    return fits(job, count, bytes);
}

static void shed_least_wanted(kvr_queue *queue) {
    const kvr_queue_entry *least = &queue->entries.items[0];
    for (size_t i = 1; i < queue->entries.count; i++) {
        least =
            queue->entries.items[i].priority <= least->priority ? &queue->entries.items[i] : least;
    }
    kvr_job *job = least->job;
    remove_entry(queue, job);
    job->shed = true;
    kvr_list_append(&queue->shed, &job->shed_link);
}

void kvr_queue_hold(kvr_job *job, kvr_placement *placement) {
    kvr_queue *queue = &job->router->queue;
    if (!can_make_room(job)) {
        refuse(job->router, "queue_full", placement);
        return;
    }
    while (!fits(job, queue->entries.count, queue->bytes)) {
        shed_least_wanted(queue);
    }
    if (!add(job, false)) {
        *placement = (kvr_placement){.status = KVR_ENOMEM};
    }
}

/* ---- Releasing ---- */

static bool is_overdue(const kvr_router *router, const kvr_job *job) {
    return job &&
           kvr_router_now(router) - job->view.held_since_s >= router->queue.limits.max_wait_s;
}

bool kvr_router_release_due(const kvr_router *router) {
    const kvr_queue *queue = &router->queue;
    if (queue->entries.count == 0) {
        return queue->shed.first != NULL;
    }
    return queue->shed.first || queue->eased || queue->pass_work > 0 || queue->untried > 0 ||
           queue->sweeping || kvr_router_now(router) >= queue->next_sweep_s ||
           is_overdue(router, oldest(queue));
}

static bool awaits(const kvr_queue *queue, const kvr_queue_entry *entry, kvr_queue_round round) {
    return round == KVR_ROUND_PASS    ? entry->pass != queue->pass
           : round == KVR_ROUND_SWEEP ? entry->sweep != queue->sweep
                                      : entry->untried;
}

static bool is_stale(const kvr_queue *queue, const kvr_queue_entry *entry) {
    return queue->all_stale || entry->tenant == queue->stale_tenant;
}

static void refresh_orders(kvr_router *router) {
    kvr_queue *queue = &router->queue;
    double now_s = kvr_router_now(router);
    uint32_t count = 0;
    for (size_t i = 0; i < queue->entries.count; i++) {
        const kvr_queue_entry *entry = &queue->entries.items[i];
        if (is_stale(queue, entry)) {
            kvr_tenant_age(entry->tenant, now_s);
            __builtin_prefetch(entry->job, 0, 1);
            queue->views.items[count++] = &entry->job->view;
        }
    }
    /* Serving a tenant moves its jobs only relative to other tenants'. */
    if (queue->all_stale || count < queue->entries.count) {
        kvr_policy_order(router->policy, queue->views.items, queue->orders.items, count);
        const double *order = queue->orders.items;
        for (size_t i = 0; i < queue->entries.count; i++) {
            if (is_stale(queue, &queue->entries.items[i])) {
                queue->entries.items[i].order = *order++;
            }
        }
    }
    queue->all_stale = false;
    queue->stale_tenant = NULL;
    queue->listed = KVR_ROUND_NONE;
}

/* Lists the first of the jobs that the round has yet to try. Ties stay in arrival order. */
static void fill_shortlist(kvr_queue *queue, kvr_queue_round round) {
    const kvr_queue_entry *entries = queue->entries.items;
    uint32_t *list = queue->shortlist;
    uint32_t count = 0;
    for (uint32_t i = 0; i < queue->entries.count; i++) {
        bool is_full = count == KVR_QUEUE_SHORTLIST;
        if ((is_full && entries[i].order >= entries[list[count - 1]].order) ||
            !awaits(queue, &entries[i], round)) {
            continue;
        }
        count -= is_full;
        KVR_LOWER_BOUND(at, count, entries[list[at]].order <= entries[i].order);
        memmove(&list[at + 1], &list[at], (count++ - at) * sizeof *list);
        list[at] = i;
    }
    queue->listed = round;
    queue->shortlist_count = count;
    queue->shortlist_at = 0;
}

/* NULL if the round has tried every job. */
static kvr_queue_entry *next_of(kvr_router *router, kvr_queue_round round) {
    kvr_queue *queue = &router->queue;
    if (queue->all_stale || queue->stale_tenant) {
        refresh_orders(router);
    }
    if (queue->listed != round || queue->shortlist_at == queue->shortlist_count) {
        fill_shortlist(queue, round);
    }
    return queue->shortlist_count > 0
               ? &queue->entries.items[queue->shortlist[queue->shortlist_at++]]
               : NULL;
}

/* Tries the round's jobs until one leaves, or `*work` is spent. Sets `*ended` if none is left. */
static kvr_job *advance(kvr_router *router, kvr_queue_round round, int64_t *work, bool *ended,
                        kvr_placement *placement) {
    kvr_queue *queue = &router->queue;
    for (; *work > 0; *work -= WORK_PER_JOB + placement->decision.candidate_count) {
        kvr_queue_entry *entry = next_of(router, round);
        if (!entry) {
            *ended = true;
            return NULL;
        }
        kvr_job *job = entry->job;
        bool first = entry->untried;
        queue->untried -= first;
        entry->untried = false;
        entry->pass = queue->pass;
        entry->sweep = queue->sweep;
        kvr_route_job(job, first, placement);
        if (!placement->held) {
            queue->stale_tenant = placement->status == KVR_OK ? job->tenant : NULL;
            kvr_job_withdraw(job);
            return job;
        }
    }
    return NULL;
}

static kvr_job *continue_pass(kvr_router *router, kvr_placement *placement) {
    kvr_queue *queue = &router->queue;
    if (queue->eased) {
        queue->eased = false;
        queue->pass++;
        queue->pass_work = PASS_WORK;
        queue->all_stale = true;
    }
    if (queue->pass_work <= 0) {
        return NULL;
    }
    bool ended = false;
    kvr_job *job = advance(router, KVR_ROUND_PASS, &queue->pass_work, &ended, placement);
    queue->pass_work = ended ? 0 : queue->pass_work;
    return job;
}

static kvr_job *continue_sweep(kvr_router *router, kvr_placement *placement) {
    kvr_queue *queue = &router->queue;
    int64_t work = SLICE_WORK;
    bool ended = false;
    if (queue->untried > 0) {
        return advance(router, KVR_ROUND_UNTRIED, &work, &ended, placement);
    }
    if (!queue->sweeping && queue->entries.count > 0 &&
        kvr_router_now(router) >= queue->next_sweep_s) {
        queue->sweeping = true;
        queue->sweep++;
        queue->next_sweep_s = kvr_router_now(router) + SWEEP_S;
        queue->all_stale = true;
    }
    if (!queue->sweeping) {
        return NULL;
    }
    kvr_job *job = advance(router, KVR_ROUND_SWEEP, &work, &ended, placement);
    queue->sweeping &= !ended;
    return job;
}

kvr_job *kvr_router_release(kvr_router *router, kvr_placement *placement) {
    kvr_queue *queue = &router->queue;
    kvr_job *job =
        queue->shed.first ? KVR_OWNER(queue->shed.first, kvr_job, shed_link) : oldest(queue);
    if (queue->shed.first || is_overdue(router, job)) {
        refuse(router, job->shed ? "queue_full" : "queue_timeout", placement);
        kvr_job_withdraw(job);
        return job;
    }
    /* The sweep follows in the same call, or a steady stream of passes would starve it. */
    job = continue_pass(router, placement);
    return job ? job : continue_sweep(router, placement);
}
