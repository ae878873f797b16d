/* timer.h: libevent's timers, in seconds. Only the executable uses it, as it does clock.h. */
#ifndef KVR_CORE_BASE_TIMER_H
#define KVR_CORE_BASE_TIMER_H

#include <event2/event.h>

#include "core/base/clock.h"

/* Replaces any earlier deadline. With 0 it fires once the loop has polled again. */
static inline void kvr_timer_set(struct event *timer, double delay_s) {
    struct timeval delay = kvr_timeval(delay_s);
    event_add(timer, &delay);
}

/* Accepts NULL, as event_free does not. */
static inline void kvr_event_free(struct event *event) {
    if (event) {
        event_free(event);
    }
}

#endif
