/* replay.h: a workload, replayed in virtual time against model engines and the real router.
 * The same inputs always give the same result. */
#ifndef KVR_SIM_REPLAY_REPLAY_H
#define KVR_SIM_REPLAY_REPLAY_H

#include "core/base/bounds.h"
#include "sim/model/scheduler.h"
#include "sim/replay/result.h"
#include "sim/workload/trace.h"

/* Workers that are alike. */
typedef struct {
    uint32_t count;
    double slowdown;
    uint32_t cache_tokens; /* 0 is the engine's */
    kvr_role role;
    kvr_text model; /* absent serves any */
    kvr_pair labels[KVR_MAX_LABELS];
    uint32_t label_count;
} kvr_sim_group;

typedef struct {
    kvr_engine_model engine; /* but for its block size, which is the trace's */
    const kvr_sim_group *groups;
    size_t group_count;
    double speedup; /* divides arrival times and think times */
    double max_think_s;
    uint32_t agents; /* each runs one of the trace's agent sessions after another */
    /* Requests that arrive between these times are measured. With agents the end is finite. */
    double warmup_s;
    double duration_s;
    double event_delay_s;
    double poll_s;     /* how often the router gets the engines' load; 0 is before each decision */
    double transfer_s; /* from a prefill worker to a decoder, which pulls one at a time */
    double transfer_token_s; /* more, for each token that the decoder lacks */
    /* NULL, or called now and then with the share of the work that is done. */
    void (*progress)(void *context, double done);
    void *context;
} kvr_sim_options;

/* Takes `policy` over. It leaves the result's `policy` as it is. Whatever the status, free the
 * result. */
kvr_status kvr_sim(const kvr_trace *trace, const kvr_sim_options *options, kvr_policy *policy,
                   kvr_sim_result *result, kvr_error *error);

#endif
