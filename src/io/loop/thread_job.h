/* thread_job.h: runs a blocking call, such as a name lookup, on a short-lived thread. The thread
 * and the loop share only a socket pair, so either can go first. */
#ifndef KVR_IO_LOOP_THREAD_JOB_H
#define KVR_IO_LOOP_THREAD_JOB_H

#include <stddef.h>

enum { KVR_MAX_THREAD_JOB_BYTES = 128 << 10 }; /* within a socket's default buffer */

struct event_base;
typedef struct kvr_thread_job kvr_thread_job;

typedef struct {
    const void *data; /* plain data, with the question and room for the answer */
    size_t size;
    void (*work)(void *data); /* runs on the thread, with a copy */
    /* Runs on the loop, with that copy, or NULL if it was lost. The job is then freed. */
    void (*done)(void *context, const void *data);
    void *context;
} kvr_thread_job_task;

/* NULL if resources ran out. */
kvr_thread_job *kvr_thread_job_start(struct event_base *base, const kvr_thread_job_task *task);

/* The thread runs to its end, but `done` does not. Accepts NULL. */
void kvr_thread_job_cancel(kvr_thread_job *job);

#endif
