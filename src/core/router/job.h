/* job.h: one request's state, shared by the files that place, queue and book it. */
#ifndef KVR_CORE_ROUTER_JOB_H
#define KVR_CORE_ROUTER_JOB_H

#include "core/index/match.h"
#include "core/router/router.h"

/* What the shadow policy made of a job. */
typedef struct {
    uint64_t generation;        /* of the shadow that accepted it, or 0 */
    bool refused;               /* so the shadow hears no more of it */
    kvr_request_view *accepted; /* with the shadow's own edits, if it has an `accept` */
} kvr_job_shadow;

struct kvr_job {
    kvr_request_view view; /* it must come first */
    kvr_router *router;
    kvr_link link; /* in the router's `jobs` */
    kvr_targets_fn targets;
    kvr_count_fn count_workers;
    kvr_tenant *tenant;
    uint64_t generation; /* of the policy that accepted it; 0 if no `done` is due */
    kvr_job_shadow shadow;

    /* As `accept` left them. The view shows the prompt's, once there is one. */
    kvr_text model;
    kvr_text cache_salt;
    bool model_changed;
    bool salt_changed;

    kvr_digest *digest; /* borrowed with the prompt, or NULL */
    uint32_t other_tokens;
    uint32_t sequences;
    bool has_trails;
    bool reuses_hashes; /* it was held, so it will be matched many times */
    kvr_trails trails;
    kvr_hash_memo hashes;

    kvr_place_options options; /* of its latest placement */
    uint64_t arrival;          /* while held: finds its entry in the queue */
    bool shed;                 /* it is in the queue's `shed`, and still counts as held */
    kvr_link shed_link;

    kvr_list reservations;
    bool charged; /* its tenant has been charged for its prompt */
    uint32_t predicted_tokens;
    double begun_s;
    double ttft_s;
    bool detached;
    void *copies; /* of what it had borrowed, once detached */
};

/* The job's view, with its tenant's figures brought up to date. */
static inline const kvr_request_view *kvr_job_view(const kvr_job *job) {
    kvr_tenant_age(job->tenant, kvr_router_now(job->router));
    return &job->view;
}

/* Frees every job and what it has booked, and runs no hook. */
void kvr_jobs_free(kvr_router *router);

#endif
