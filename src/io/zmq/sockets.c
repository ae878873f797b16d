#include "io/zmq/sockets.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "io/net/descriptors.h"
#include "io/zmq/zsocket.h"

/* A source has a SUB, the two ends of its monitor, and at times a DEALER. */
enum { MAX_SOCKETS = 4 * KVR_MAX_WORKERS - 1 };

#ifdef __SANITIZE_THREAD__
/* libzmq is not instrumented, so the atomics by which it passes a message go unseen. Nothing else
 * here uses C++. */
// NOLINTBEGIN(bugprone-reserved-identifier)
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void) {
    return "race:libzmq.so\nrace:libstdc++.so\n";
}

/* To match those rules it would load symbols, which stops the process for seconds on a busy
 * machine. TSAN_OPTIONS=symbolize=1 puts names in a report. */
__attribute__((visibility("default"))) const char *__tsan_default_options(void);
const char *__tsan_default_options(void) {
    return "symbolize=0";
}
// NOLINTEND(bugprone-reserved-identifier)
#endif

/* libzmq starts its threads with the first socket, and aborts if descriptors have run out then. */
static bool start_context(void *context) {
    void *first = zmq_ctx_set(context, ZMQ_MAX_SOCKETS, MAX_SOCKETS) == 0
                      ? zmq_socket(context, ZMQ_PAIR)
                      : NULL;
    return first && zmq_close(first) == 0;
}

kvr_sockets *kvr_sockets_new(struct event_base *base) {
    kvr_descriptors_raise_limit();
    kvr_sockets *sockets = calloc(1, sizeof *sockets);
    if (!sockets) {
        return NULL;
    }
    sockets->base = base;
    sockets->unbound_s = -INFINITY;
    sockets->context = zmq_ctx_new();
    if (!sockets->context || !start_context(sockets->context)) {
        kvr_sockets_free(sockets);
        return NULL;
    }
    return sockets;
}

void kvr_sockets_free(kvr_sockets *sockets) {
    if (!sockets) {
        return;
    }
    while (sockets->context && zmq_ctx_term(sockets->context) != 0 && zmq_errno() == EINTR) {
    }
    free(sockets);
}
