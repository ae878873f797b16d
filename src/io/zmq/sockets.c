#include "io/zmq/sockets.h"

#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/clock.h"
#include "io/zmq/zsocket.h"

/* A source has a SUB, the two ends of its monitor, and at times a DEALER. */
enum { MAX_SOCKETS = 4 * KVR_MAX_WORKERS - 1 };

static const double SLICE_S = 250e-6;

static void run_tasks(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_sockets *sockets = context;
    double now_s = kvr_now_s();
    for (double end_s = now_s + SLICE_S; sockets->tasks.first && now_s < end_s;) {
        kvr_task *task = KVR_OWNER(sockets->tasks.first, kvr_task, link);
        kvr_list_remove(&sockets->tasks, &task->link);
        task->queued = false;
        if (task->work(task->context, now_s)) {
            kvr_task_wake(task);
        }
        now_s = kvr_now_s();
    }
    /* Unlike event_active, a timer lets the loop look at its other sockets first. */
    sockets->scheduled =
        sockets->tasks.first && evtimer_add(sockets->runner, &(struct timeval){0}) == 0;
}

void kvr_task_wake(kvr_task *task) {
    kvr_sockets *sockets = task->sockets;
    if (!task->queued) {
        task->queued = true;
        kvr_list_append(&sockets->tasks, &task->link);
    }
    if (!sockets->scheduled) {
        sockets->scheduled = true;
        event_active(sockets->runner, EV_TIMEOUT, 0);
    }
}

static void on_time(evutil_socket_t fd, short what, void *task) {
    (void)fd, (void)what;
    kvr_task_wake(task);
}

void kvr_task_wake_in(kvr_task *task, double delay_s) {
    if (isinf(delay_s)) {
        if (task->timer) {
            evtimer_del(task->timer);
        }
        return;
    }
    task->timer = task->timer ? task->timer : evtimer_new(task->sockets->base, on_time, task);
    /* The loop's clock is coarser than ours, and a task that wakes early would only ask again. */
    struct timeval delay = kvr_timeval(KVR_MAX(delay_s, 0) + 0.005);
    if (!task->timer || evtimer_add(task->timer, &delay) != 0) {
        kvr_task_wake(task);
    }
}

void kvr_task_cancel(kvr_task *task) {
    if (task->queued) {
        kvr_list_remove(&task->sockets->tasks, &task->link);
        task->queued = false;
    }
    if (task->timer) {
        event_free(task->timer);
        task->timer = NULL;
    }
}

static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* libzmq starts its threads with the first socket, and aborts if descriptors have run out then. */
static bool start_context(void *context) {
    void *first = zmq_ctx_set(context, ZMQ_MAX_SOCKETS, MAX_SOCKETS) == 0
                      ? zmq_socket(context, ZMQ_PAIR)
                      : NULL;
    return first && zmq_close(first) == 0;
}

kvr_sockets *kvr_sockets_new(struct event_base *base) {
    raise_descriptor_limit();
    kvr_sockets *sockets = calloc(1, sizeof *sockets);
    if (!sockets) {
        return NULL;
    }
    sockets->base = base;
    sockets->unbound_s = -INFINITY;
    sockets->runner = evtimer_new(base, run_tasks, sockets);
    sockets->context = zmq_ctx_new();
    if (!sockets->runner || !sockets->context || !start_context(sockets->context)) {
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
    if (sockets->runner) {
        event_free(sockets->runner);
    }
    free(sockets);
}
