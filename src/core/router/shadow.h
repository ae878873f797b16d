/* shadow.h: runs the shadow policy beside the live one, and counts how they differ. Each function
 * does nothing without a shadow. The shadow keeps its own `request.state`, tenant, priority and
 * session, and sees the model and salt that the live policy chose. */
#ifndef KVR_CORE_ROUTER_SHADOW_H
#define KVR_CORE_ROUTER_SHADOW_H

#include "core/router/job.h"

void kvr_shadow_accept(kvr_job *job);

/* Chooses among the router's `candidates`, from which the live policy chose `live`. */
void kvr_shadow_choose(const kvr_job *job, kvr_choice live);

void kvr_shadow_split(const kvr_job *job, const kvr_candidate *decoder, bool live);

/* Returns the generation that kvr_shadow_finish needs for the same try. */
uint64_t kvr_shadow_start(const kvr_job *job, const kvr_candidate *worker);
void kvr_shadow_finish(const kvr_job *job, uint64_t generation, const kvr_candidate *worker,
                       const kvr_outcome_view *outcome);

void kvr_shadow_done(const kvr_job *job, const kvr_outcome_view *outcome);

/* Frees the job's shadow state. */
void kvr_shadow_forget(kvr_job *job);

#endif
