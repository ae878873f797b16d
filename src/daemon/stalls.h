/* stalls.h: how long the event loop's turns take. A request that arrives during one waits for it.
 *
 * They are measured in the thread's CPU time, which leaves out both the wait for work and the time
 * that other processes take. */
#ifndef KVR_DAEMON_STALLS_H
#define KVR_DAEMON_STALLS_H

#include "core/base/prom.h"

typedef struct {
    double turn_end_s;
    double reading_s; /* when `cpu_s` was read */
    double cpu_s;
    double longest_s;
    kvr_histogram histogram;
} kvr_stalls;

/* Call these two on the loop's thread: before its first turn, and after each. */
void kvr_stalls_start(kvr_stalls *stalls);
void kvr_stalls_end_turn(kvr_stalls *stalls);

void kvr_stalls_write_metrics(const kvr_stalls *stalls, kvr_prom *prom);

#endif
