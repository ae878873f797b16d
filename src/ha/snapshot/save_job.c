#include "ha/snapshot/save_job.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/timer.h"
#include "ha/snapshot/capture.h"
#include "io/loop/task.h"
#include "io/loop/thread_job.h"

/* Each packet to the thread is a kvr_capture_result in one byte, and then a piece. */
struct kvr_save_job {
    kvr_capture *capture;
    kvr_capture_result result;
    kvr_text piece;
    bool unsent; /* those two */
    int fd;
    kvr_task task;
    struct event *writable; /* pending while the thread is behind */
    kvr_thread_job *thread;
    kvr_save_fn done;
    void *context;
};

/* The thread's own copy. */
typedef struct {
    kvr_state_file file;
    int fd;
    kvr_status status;
    kvr_error error;
} disk_work;

/* Sets errno, unless it returns true. */
static bool write_piece(int fd, kvr_capture_result result, kvr_text piece) {
    if (result == KVR_CAPTURE_NO_MEMORY) {
        errno = ENOMEM;
        return false;
    }
    for (size_t done = 0; done < piece.size;) {
        ssize_t written = write(fd, piece.data + done, piece.size - done);
        if (written < 0 && errno != EINTR) {
            return false;
        }
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

/* ---- On the thread ---- */

static bool fill_from_loop(void *context, int fd) {
    const disk_work *work = context;
    char packet[1 + KVR_MAX_CAPTURE_PIECE_BYTES];
    do {
        ssize_t size = recv(work->fd, packet, sizeof packet, 0);
        errno = size == 0 ? ECANCELED : errno;
        if (size <= 0 || !write_piece(fd, (kvr_capture_result)packet[0],
                                      (kvr_text){packet + 1, (size_t)size - 1})) {
            return false;
        }
    } while (packet[0] == KVR_CAPTURE_MORE);
    return true;
}

static void write_file(void *data) {
    disk_work *work = data;
    work->status = kvr_state_file_replace(&work->file, fill_from_loop, work, &work->error);
    close(work->fd);
}

/* ---- On the loop ---- */

static void job_free(kvr_save_job *job) {
    kvr_task_cancel(&job->task);
    kvr_event_free(job->writable);
    kvr_capture_free(job->capture);
    close(job->fd);
    free(job);
}

static void on_written(void *context, const void *data) {
    kvr_save_job job = *(kvr_save_job *)context;
    const disk_work *work = data;
    const char *failure = work ? work->error.message : "its thread gave no answer";
    job_free(context);
    job.done(job.context, work && work->status == KVR_OK ? NULL : failure);
}

/* Returns true if the thread should get more. */
static bool send_piece(kvr_save_job *job) {
    char result = (char)job->result;
    struct iovec parts[] = {{&result, 1}, {(void *)job->piece.data, job->piece.size}};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = KVR_COUNT(parts)};
    job->unsent = sendmsg(job->fd, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) < 0;
    return job->unsent ? errno == EAGAIN || errno == EINTR : job->result == KVR_CAPTURE_MORE;
}

static bool step(void *context, double now_s) {
    (void)now_s;
    kvr_save_job *job = context;
    if (!job->unsent) {
        job->result = kvr_capture_step(job->capture, &job->piece);
    }
    bool more = (job->piece.size == 0 && job->result == KVR_CAPTURE_MORE) || send_piece(job);
    if (!more || (job->unsent && event_add(job->writable, NULL) != 0)) {
        shutdown(job->fd, SHUT_WR);
    }
    return more && !job->unsent;
}

static void on_writable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_task_wake(&((kvr_save_job *)context)->task);
}

kvr_save_job *kvr_save_job_start(const kvr_snapshot_context *host, const kvr_state_file *file,
                                 kvr_save_fn done, void *context) {
    int ends[2];
    kvr_save_job *job = malloc(sizeof *job);
    if (!job || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        free(job);
        return NULL;
    }
    *job = (kvr_save_job){kvr_capture_new(host, true), .fd = ends[0], .done = done,
                          .context = context};
    job->writable = event_new(host->base, job->fd, EV_WRITE, on_writable, job);
    job->task = (kvr_task){host->base, step, .context = job};
    if (job->capture && job->writable) {
        kvr_task_wake(&job->task);
        disk_work work = {*file, .fd = ends[1]};
        job->thread = kvr_thread_job_start(
            host->base, &(kvr_thread_job_task){&work, sizeof work, write_file, on_written, job});
    }
    if (!job->thread) {
        close(ends[1]);
        job_free(job);
        return NULL;
    }
    return job;
}

void kvr_save_job_cancel(kvr_save_job *job) {
    if (job) {
        char nothing;
        shutdown(job->fd, SHUT_WR);
        while (recv(job->fd, &nothing, 1, 0) < 0 && errno == EINTR) {
        }
        kvr_thread_job_cancel(job->thread);
        job_free(job);
    }
}

static bool fill_from_capture(void *capture, int fd) {
    kvr_capture_result result = KVR_CAPTURE_MORE;
    bool ok = true;
    while (ok && result == KVR_CAPTURE_MORE) {
        kvr_text piece = {0};
        result = capture ? kvr_capture_step(capture, &piece) : KVR_CAPTURE_NO_MEMORY;
        ok = write_piece(fd, result, piece);
    }
    return ok;
}

kvr_status kvr_save_now(const kvr_snapshot_context *host, const kvr_state_file *file,
                        kvr_error *error) {
    kvr_capture *capture = kvr_capture_new(host, true);
    kvr_status status = kvr_state_file_replace(file, fill_from_capture, capture, error);
    kvr_capture_free(capture);
    return status;
}
