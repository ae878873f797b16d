/* worker.h: one worker's state, and how a policy sees it. */
#ifndef KVR_CORE_ROUTER_WORKER_H
#define KVR_CORE_ROUTER_WORKER_H

#include <math.h>

#include "core/router/router.h"

static inline bool kvr_worker_is_hidden(const kvr_worker *worker) {
    return worker->hidden || worker->feeder_hidden;
}

/* Whether the index tells too little of its cache. */
static inline bool kvr_worker_is_blind(const kvr_worker *worker) {
    return worker->eventless || kvr_rank_is_blind(worker->rank);
}

/* Whether the engine's own figures are recent enough to show. */
static inline bool kvr_worker_has_report(const kvr_worker *worker, const kvr_router *router) {
    return kvr_router_now(router) - worker->report_s <= router->options.engine_report_s;
}

/* Fills in all but what depends on a request. */
static inline void kvr_worker_view(const kvr_worker *worker, const kvr_router *router,
                                   kvr_candidate *view) {
    *view = worker->view;
    view->resident_tokens = (double)(int64_t)worker->rank->resident_tokens;
    view->evicted_age_s = worker->rank->evicted_age_s;
    view->engine_age_s = kvr_router_now(router) - worker->report_s;
    if (!kvr_worker_has_report(worker, router)) {
        view->engine_running = view->engine_waiting = view->engine_kv_usage = NAN;
        view->engine_age_s = NAN;
    }
}

bool kvr_labels_fit(const kvr_pair *labels, uint32_t count);

/* Call these after changing its load, and after anything that could change its blindness. */
void kvr_worker_sync_load(kvr_worker *worker);
void kvr_worker_sync_blindness(kvr_worker *worker);

/* Its cache is gone, so its guesses are wrong. */
void kvr_worker_void_guesses(kvr_worker *worker);

#endif
