/* task.h: long work in small steps, between the loop's other events.
 *
 * A loop has one queue of tasks, which take turns. Each turn of the loop gives the whole queue a
 * fixed time, however many tasks are busy, so no amount of background work holds up a request.
 * A thread may have tasks queued on only one loop at a time. */
#ifndef KVR_IO_LOOP_TASK_H
#define KVR_IO_LOOP_TASK_H

#include <stdbool.h>

#include "core/base/list.h"

struct event;
struct event_base;

/* Does one step, and returns true if there may be more. One that frees its task returns false. */
typedef bool (*kvr_work_fn)(void *context, double now_s);

/* Set the first three fields and zero the rest. It must not move once it has been woken. */
typedef struct {
    struct event_base *base;
    kvr_work_fn work;
    void *context;
    kvr_link link;
    bool queued;
    struct event *timer;
} kvr_task;

/* Queues it, unless it is queued. It never runs before this returns. */
void kvr_task_wake(kvr_task *task);

/* Replaces any earlier time, and with INFINITY sets none. Without memory for a timer, it wakes the
 * task at once. */
void kvr_task_wake_in(kvr_task *task, double delay_s);

/* Required before the task or its loop is freed. Accepts a zeroed task. */
void kvr_task_cancel(kvr_task *task);

#endif
