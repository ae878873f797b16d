#include "io/loop/thread_job.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/timer.h"
#include "io/loop/thread.h"

/* The loop has one and the thread another, each with its end of the socket pair. */
struct kvr_thread_job {
    kvr_thread_job_task task;
    int fd;
    struct event *answered;
    max_align_t data[];
};

static kvr_thread_job *make_half(const kvr_thread_job_task *task, int fd) {
    kvr_thread_job *half = malloc(sizeof *half + task->size);
    if (!half) {
        close(fd);
        return NULL;
    }
    *half = (kvr_thread_job){.task = *task, .fd = fd};
    memcpy(half->data, task->data, task->size);
    return half;
}

static void *run(void *argument) {
    kvr_thread_job *half = argument;
    half->task.work(half->data);
    send(half->fd, half->data, half->task.size, MSG_NOSIGNAL);
    kvr_thread_job_cancel(half);
    return NULL;
}

static bool spawn(kvr_thread_job *half) {
    pthread_t thread;
    bool started = kvr_thread_start(&thread, "kvr-job", run, half);
    if (started) {
        pthread_detach(thread);
    }
    return started;
}

static void on_answered(evutil_socket_t fd, short what, void *context) {
    (void)what;
    kvr_thread_job *job = context;
    bool whole = recv(fd, job->data, job->task.size, 0) == (ssize_t)job->task.size;
    job->task.done(job->task.context, whole ? job->data : NULL);
    kvr_thread_job_cancel(job);
}

kvr_thread_job *kvr_thread_job_start(struct event_base *base, const kvr_thread_job_task *task) {
    int ends[2];
    if (task->size > KVR_MAX_THREAD_JOB_BYTES ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0) {
        return NULL;
    }
    kvr_thread_job *job = make_half(task, ends[0]);
    kvr_thread_job *far = make_half(task, ends[1]);
    if (job && far) {
        job->answered = event_new(base, job->fd, EV_READ, on_answered, job);
        if (job->answered && event_add(job->answered, NULL) == 0 && spawn(far)) {
            return job;
        }
    }
    kvr_thread_job_cancel(far);
    kvr_thread_job_cancel(job);
    return NULL;
}

void kvr_thread_job_cancel(kvr_thread_job *job) {
    if (job) {
        kvr_event_free(job->answered);
        close(job->fd);
        free(job);
    }
}
