/* stopwatch.h: the calling thread's CPU time, which other programs disturb less than wall time. */
#ifndef KVR_SUPPORT_STOPWATCH_H
#define KVR_SUPPORT_STOPWATCH_H

#include "core/base/clock.h"

static inline double cpu_ns(void) {
    return kvr_cpu_s() * 1e9;
}

#endif
