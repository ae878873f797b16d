/* loopback.h: plain sockets for talking to code that runs on the test's own event loop. */
#ifndef KVR_SUPPORT_LOOPBACK_H
#define KVR_SUPPORT_LOOPBACK_H

#include <event2/event.h>

#include "core/base/buf.h"
#include "core/base/clock.h"
#include "support/unit.h"

/* Runs the loop until `condition` holds, and fails the test if that takes too long. */
#define RUN_UNTIL(base, condition)                                                                 \
    for (double give_up_s = kvr_now_s() + 30; !(condition); loop_turn(base)) {                     \
        if (kvr_now_s() > give_up_s) {                                                             \
            fail_msg("never true: %s", #condition);                                                \
        }                                                                                          \
    }

/* Runs what is ready, or waits up to a millisecond. */
void loop_turn(struct event_base *base);

/* These return descriptors that never block. */
int loopback_listen(uint16_t *port);
int loopback_connect(uint16_t port);
int loopback_accept(struct event_base *base, int listener);

/* Sends all of it, and runs the loop meanwhile. */
void loopback_send(struct event_base *base, int fd, const char *bytes);

/* Appends what has come. Returns false once the peer has closed, with errno 0 unless it reset. */
bool loopback_read(int fd, kvr_buf *into);

/* Runs the loop until `into` holds `wanted`, or with NULL until the peer closes. */
void loopback_expect(struct event_base *base, int fd, kvr_buf *into, const char *wanted);

#endif
