#include "io/loop/thread_job.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/timer.h"

/* The loop has one and the thread another, each with its end of the socket pair. */
struct kvr_errand {
    kvr_errand_task task;
    int fd;
    struct event *answered;
    max_align_t data[];
};

static kvr_errand *make_half(const kvr_errand_task *task, int fd) {
    kvr_errand *half = malloc(sizeof *half + task->size);
    if (!half) {
        close(fd);
        return NULL;
    }
    *half = (kvr_errand){.task = *task, .fd = fd};
    memcpy(half->data, task->data, task->size);
    return half;
}

static void *run(void *argument) {
    kvr_errand *half = argument;
    half->task.work(half->data);
    send(half->fd, half->data, half->task.size, MSG_NOSIGNAL);
    kvr_errand_cancel(half);
    return NULL;
}

/* The thread starts with every signal blocked, as they are all meant for the loop's. */
static bool spawn(kvr_errand *half) {
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&thread, NULL, run, half) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
    }
    return started;
}

static void on_answered(evutil_socket_t fd, short what, void *context) {
    (void)what;
    kvr_errand *errand = context;
    bool whole = recv(fd, errand->data, errand->task.size, 0) == (ssize_t)errand->task.size;
    errand->task.done(errand->task.context, whole ? errand->data : NULL);
    kvr_errand_cancel(errand);
}

kvr_errand *kvr_errand_start(struct event_base *base, const kvr_errand_task *task) {
    int ends[2];
    if (task->size > KVR_MAX_ERRAND_BYTES ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0) {
        return NULL;
    }
    kvr_errand *errand = make_half(task, ends[0]);
    kvr_errand *far = make_half(task, ends[1]);
    if (errand && far) {
        errand->answered = event_new(base, errand->fd, EV_READ, on_answered, errand);
        if (errand->answered && event_add(errand->answered, NULL) == 0 && spawn(far)) {
            return errand;
        }
    }
    kvr_errand_cancel(far);
    kvr_errand_cancel(errand);
    return NULL;
}

void kvr_errand_cancel(kvr_errand *errand) {
    if (errand) {
        kvr_event_free(errand->answered);
        close(errand->fd);
        free(errand);
    }
}
