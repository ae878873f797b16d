#include "core/router/shadow.h"

#include <stdlib.h>

/* The shadow, if it takes part in the job. */
static kvr_policy *shadow_of(const kvr_job *job) {
    return job->shadow.refused ? NULL : job->router->shadow;
}

static kvr_request_view view_of(const kvr_job *job) {
    kvr_request_view view = job->view;
    const kvr_request_view *accepted = job->shadow.accepted;
    if (accepted) {
        view.priority = accepted->priority;
        view.tenant = accepted->edits[KVR_EDIT_TENANT] ? accepted->tenant : view.tenant;
        if (accepted->edits[KVR_EDIT_SESSION]) {
            view.request.session = accepted->request.session;
        }
    }
    return view;
}

void kvr_shadow_accept(kvr_job *job) {
    kvr_router *router = job->router;
    if (!router->shadow) {
        return;
    }
    if (kvr_policy_has(router->shadow, KVR_HOOK_ACCEPT)) {
        job->shadow.accepted = malloc(sizeof job->view);
        if (!job->shadow.accepted) {
            job->shadow.refused = true;
            return;
        }
        *job->shadow.accepted = job->view;
        kvr_choice choice = kvr_policy_accept(router->shadow, job->shadow.accepted);
        if (choice.refused) {
            job->shadow.refused = true;
            kvr_tally_add(&router->shadow_refusals, choice.refusal.reason);
        }
    }
    job->shadow.generation = job->view.dry_run ? 0 : kvr_policy_generation(router->shadow);
}

static uint64_t expected_tokens(const kvr_candidate *candidates, kvr_choice choice) {
    const kvr_candidate *chosen = &candidates[choice.index];
    return choice.refused ? 0 : (uint64_t)(chosen->cached_tokens + chosen->guessed_tokens);
}

static bool agrees(const kvr_policy *shadow, const kvr_candidate *candidates, kvr_choice own,
                   kvr_choice live) {
    if (own.refused || own.held || live.refused || live.held) {
        return own.refused == live.refused && own.held == live.held;
    }
    kvr_hook_info pick;
    kvr_policy_get_hook(shadow, KVR_HOOK_PICK, &pick);
    return own.index == live.index || /* breaking a tie the other way is no disagreement */
           (!pick.defined && candidates[own.index].score == candidates[live.index].score);
}

void kvr_shadow_choose(const kvr_job *job, kvr_choice live) {
    kvr_router *router = job->router;
    kvr_policy *shadow = shadow_of(job);
    size_t count = router->candidates.count;
    if (!shadow || !KVR_RESERVE(router->shadow_candidates, count)) {
        return;
    }
    kvr_candidate *copies = router->shadow_candidates.items;
    memcpy(copies, router->candidates.items, count * sizeof *copies);
    kvr_request_view view = view_of(job);
    kvr_choice own =
        kvr_policy_choose(shadow, &view, copies, (uint32_t)count, !job->options.no_hold);
    if (own.refused) {
        kvr_tally_add(&router->shadow_refusals, own.refusal.reason);
    } else if (own.held) { /* it has no queue, but an error in its `order` should show */
        router->job_totals.shadow_holds++;
        kvr_policy_order(shadow, (const kvr_request_view *[]){&view}, &(double){0}, 1);
    }
    router->totals.shadow_decisions++;
    router->totals.shadow_disagreements += !agrees(shadow, copies, own, live);
    router->totals.shadow_cached_tokens += expected_tokens(copies, own);
    router->totals.shadow_live_cached_tokens += expected_tokens(copies, live);
}

void kvr_shadow_split(const kvr_job *job, const kvr_candidate *decoder, bool live) {
    kvr_policy *shadow = shadow_of(job);
    if (shadow) {
        kvr_request_view view = view_of(job);
        job->router->totals.shadow_decisions++;
        job->router->totals.shadow_disagreements +=
            kvr_policy_split(shadow, decoder, &view) != live;
    }
}

uint64_t kvr_shadow_start(const kvr_job *job, const kvr_candidate *worker) {
    kvr_policy *shadow = shadow_of(job);
    if (!shadow) {
        return 0;
    }
    uint64_t generation = kvr_policy_generation(shadow);
    kvr_request_view view = view_of(job);
    kvr_policy_start(shadow, worker, &view);
    return generation;
}

/* Runs `finish` on the worker, or with NULL `done`, if the shadow is still that generation. */
static void report(const kvr_job *job, uint64_t generation, const kvr_candidate *worker,
                   const kvr_outcome_view *outcome) {
    kvr_policy *shadow = shadow_of(job);
    if (!shadow || generation != kvr_policy_generation(shadow)) {
        return;
    }
    kvr_request_view view = view_of(job);
    kvr_outcome_view own = *outcome;
    own.view = &view;
    if (worker) {
        kvr_policy_finish(shadow, worker, &own);
    } else {
        kvr_policy_done(shadow, &own);
    }
}

void kvr_shadow_finish(const kvr_job *job, uint64_t generation, const kvr_candidate *worker,
                       const kvr_outcome_view *outcome) {
    report(job, generation, worker, outcome);
}

void kvr_shadow_done(const kvr_job *job, const kvr_outcome_view *outcome) {
    report(job, job->shadow.generation, NULL, outcome);
}

void kvr_shadow_forget(kvr_job *job) {
    if (job->shadow.accepted) {
        kvr_request_view_free(job->shadow.accepted);
        free(job->shadow.accepted);
    }
}
