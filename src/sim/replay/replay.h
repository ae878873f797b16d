/* replay.h: a trace, replayed in virtual time against model engines and the real router.
 * The same inputs always give the same result. */
#ifndef KVR_SIM_REPLAY_H
#define KVR_SIM_REPLAY_H

#include "sim/model/scheduler.h"
#include "sim/replay/result.h"
#include "sim/workload/trace.h"

typedef struct {
    uint32_t workers;
    double speedup; /* divides the arrival times */
    kvr_engine_speed speed;
    uint32_t cache_tokens; /* below 2^31, as is the next */
    uint32_t host_tokens;
    double event_delay_s;
    double poll_s; /* how often the router gets the engines' load; 0 is before each request */
    /* NULL, or called now and then with the share of the trace that is done. */
    void (*progress)(void *context, double done);
    void *context;
} kvr_replay_options;

/* Takes `policy` over. It leaves the result's `policy` as it is. Whatever the status, free the
 * result. */
kvr_status kvr_replay(const kvr_trace *trace, const kvr_replay_options *options, kvr_policy *policy,
                      kvr_result *result, kvr_error *error);

#endif
