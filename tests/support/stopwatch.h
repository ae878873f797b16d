/* stopwatch.h: the calling thread's CPU time, which other programs disturb less than wall time. */
#ifndef KVR_SUPPORT_STOPWATCH_H
#define KVR_SUPPORT_STOPWATCH_H

#include <time.h>

static inline double cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

#endif
