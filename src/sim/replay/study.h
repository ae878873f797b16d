/* study.h: the replays that answer one question: which policy is best, how many workers a target
 * needs, or how many of them should prefill. */
#ifndef KVR_SIM_REPLAY_STUDY_H
#define KVR_SIM_REPLAY_STUDY_H

#include "sim/replay/replay.h"

enum { KVR_MAX_SWEPT_WORKERS = 1024 };

typedef struct {
    const kvr_figure *figure; /* one for which more or less is better */
    double limit;
} kvr_sim_target;

/* The caller fills all but `results`, and frees the arrays' items by kvr_study_free. */
typedef struct {
    const kvr_trace *trace;
    kvr_sim_options options; /* with no groups, the next two shape the fleet */
    uint32_t workers;
    KVR_ARRAY(uint32_t) prefill_workers; /* each is tried; each is less than `workers` */
    KVR_ARRAY(kvr_sim_target) targets;   /* if there are any, `workers` only starts the search */
    KVR_ARRAY(char *) policies;
    kvr_policy *(*load)(void *context, const char *name, kvr_error *error); /* options.context */
    KVR_ARRAY(kvr_sim_result) results; /* by policy, then by the count that was varied */
} kvr_study;

kvr_status kvr_study_run(kvr_study *study, kvr_error *error);
void kvr_study_free(kvr_study *study);

/* Whether it meets every target, and refused nothing that it could have served. */
bool kvr_study_meets(const kvr_study *study, const kvr_sim_result *result);

/* Whether it meets them, and its policy does so on no smaller fleet that was tried. */
bool kvr_study_is_smallest(const kvr_study *study, const kvr_sim_result *result);

#endif
