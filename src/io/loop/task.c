#include "io/loop/task.h"

#include <assert.h>
#include <event2/event_struct.h>
#include <math.h>

#include "core/base/array.h"
#include "core/base/timer.h"

static const double SLICE_S = 250e-6;

/* The runner is on a loop only while tasks are queued, so a loop has nothing to set up or free. */
static _Thread_local struct {
    kvr_list tasks;
    struct event runner;
    bool running;
} queue;

static kvr_task *first_task(void) {
    return KVR_OWNER(queue.tasks.first, kvr_task, link);
}

static void run_tasks(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what, (void)context;
    queue.running = true;
    double now_s = kvr_now_s();
    for (double end_s = now_s + SLICE_S; queue.tasks.first && now_s < end_s;) {
        kvr_task *task = first_task();
        kvr_list_remove(&queue.tasks, &task->link);
        task->queued = false;
        if (task->work(task->context, now_s)) {
            kvr_task_wake(task);
        }
        now_s = kvr_now_s();
    }
    queue.running = false;
    /* Unlike event_active, a timer lets the loop look at its sockets first. */
    if (queue.tasks.first && evtimer_add(&queue.runner, &(struct timeval){0}) != 0) {
        event_active(&queue.runner, EV_TIMEOUT, 0);
    }
}

void kvr_task_wake(kvr_task *task) {
    if (task->queued) {
        return;
    }
    if (!queue.tasks.first && !queue.running) {
        evtimer_assign(&queue.runner, task->base, run_tasks, NULL);
        event_active(&queue.runner, EV_TIMEOUT, 0);
    }
    assert(event_get_base(&queue.runner) == task->base);
    task->queued = true;
    kvr_list_append(&queue.tasks, &task->link);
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
    task->timer = task->timer ? task->timer : evtimer_new(task->base, on_time, task);
    /* The loop's clock is coarser than ours, and a task that wakes early would only ask again. */
    struct timeval delay = kvr_timeval(KVR_MAX(delay_s, 0) + 0.005);
    if (!task->timer || evtimer_add(task->timer, &delay) != 0) {
        kvr_task_wake(task);
    }
}

void kvr_task_cancel(kvr_task *task) {
    if (task->queued) {
        kvr_list_remove(&queue.tasks, &task->link);
        task->queued = false;
        if (!queue.tasks.first) {
            event_del(&queue.runner);
        }
    }
    kvr_event_free(task->timer);
    task->timer = NULL;
}
