/* clock.h: the executable's clock, which never goes back. The library itself reads no clock. */
#ifndef KVR_CORE_BASE_CLOCK_H
#define KVR_CORE_BASE_CLOCK_H

#include <sys/time.h>
#include <time.h>

static inline double kvr_clock_s(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline double kvr_now_s(void) {
    return kvr_clock_s(CLOCK_MONOTONIC);
}

/* The calling thread's CPU time. It costs a system call. */
static inline double kvr_cpu_s(void) {
    return kvr_clock_s(CLOCK_THREAD_CPUTIME_ID);
}

/* A delay, as libevent takes it. */
static inline struct timeval kvr_timeval(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timeval){whole, (suseconds_t)((seconds - (double)whole) * 1e6)};
}

#endif
