/* fit.h: finding the engine speed that explains the times in a recorded trace. */
#ifndef KVR_SIM_REPLAY_FIT_H
#define KVR_SIM_REPLAY_FIT_H

#include "sim/model/scheduler.h"
#include "sim/workload/trace.h"

typedef struct {
    kvr_engine_speed speed;
    uint32_t requests; /* that it used */
    /* Their mean time from sending to the last token: as recorded, and on the fitted engine. */
    double observed_s;
    double fitted_s;
    double typical_error; /* of one request's time: the root mean square of the log of the ratio */
} kvr_fit;

/* The least of the capacities that the trace recorded, or 0. */
uint32_t kvr_fit_capacity(const kvr_trace *trace);

/* Sends the recorded requests to model engines as they were sent, with the hits that they had, and
 * searches for the speed that gives their times. It starts from `engine`, and keeps its proportions
 * where the trace says nothing. KVR_EINVAL if too few requests have times. */
kvr_status kvr_fit_engine(const kvr_trace *trace, const kvr_engine_model *engine, kvr_fit *fit,
                          kvr_error *error);

#endif
