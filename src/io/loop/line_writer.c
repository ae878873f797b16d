#include "io/loop/line_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/buf.h"
#include "core/base/clock.h"
#include "core/base/status.h"
#include "io/loop/thread.h"

enum { DEFAULT_MAX_BYTES = 4 << 20, KEPT_BYTES = 256 << 10 };

/* A pause after each write gathers a busy loop's lines, and spares it a wake-up call for each. */
enum { GATHER_US = 2000 };

struct kvr_line_writer {
    char *path;
    mode_t mode;
    size_t max_bytes;
    pthread_t thread;
    int fd; /* the thread's; -1 while a named pipe has no reader */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    kvr_buf queue;
    size_t writing_bytes;
    kvr_line_writer_stats stats;
    bool reopen;
    bool closing;
    bool finished;
    bool abandoned; /* closing gave up on the thread, which must free the writer itself */
};

static void destroy(kvr_line_writer *writer) {
    if (writer->path && writer->fd >= 0) {
        close(writer->fd);
    }
    pthread_cond_destroy(&writer->changed);
    pthread_mutex_destroy(&writer->lock);
    kvr_buf_free(&writer->queue);
    free(writer->path);
    free(writer);
}

/* Returns 0 or an errno. */
static int open_path(kvr_line_writer *writer, int flags) {
    int fd = open(writer->path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | flags, writer->mode);
    if (fd < 0) {
        return errno;
    }
    if (writer->fd >= 0) {
        close(writer->fd);
    }
    writer->fd = fd;
    return 0;
}

/* Returns how many bytes went, and sets `error` if that was not all. */
static size_t write_all(int fd, kvr_text bytes, int *error) {
    size_t done = 0;
    while (done < bytes.size) {
        ssize_t count = write(fd, bytes.data + done, bytes.size - done);
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            *error = errno;
            break;
        }
    }
    return done;
}

static uint64_t count_lines(const char *bytes, size_t size) {
    uint64_t count = 0;
    for (const char *end = bytes + size; (bytes = memchr(bytes, '\n', (size_t)(end - bytes)));) {
        bytes++;
        count++;
    }
    return count;
}

/* Takes the queue and writes it. The lock is held on entry and on return, but not between. */
static void write_batch(kvr_line_writer *writer, kvr_buf *batch) {
    kvr_buf empty = *batch;
    *batch = writer->queue;
    writer->queue = empty;
    writer->writing_bytes = batch->size;
    bool reopen = writer->reopen;
    writer->reopen = false;
    pthread_mutex_unlock(&writer->lock);

    int error = writer->path && (reopen || writer->fd < 0) ? open_path(writer, 0) : 0;
    kvr_text bytes = kvr_buf_text(batch);
    size_t done = writer->fd >= 0 ? write_all(writer->fd, bytes, &error) : 0;
    uint64_t written = count_lines(bytes.data, done);
    uint64_t dropped = count_lines(bytes.data + done, bytes.size - done);
    kvr_buf_reset(batch, KEPT_BYTES);
    usleep(GATHER_US);

    pthread_mutex_lock(&writer->lock);
    writer->writing_bytes = 0;
    writer->stats.written += written;
    writer->stats.dropped += dropped;
    writer->stats.error = error;
}

static void *run(void *argument) {
    kvr_line_writer *writer = argument;
    kvr_buf batch = {0};
    pthread_mutex_lock(&writer->lock);
    while (writer->queue.size > 0 || !writer->closing) {
        if (writer->queue.size > 0 || writer->reopen) {
            write_batch(writer, &batch);
        } else {
            pthread_cond_wait(&writer->changed, &writer->lock);
        }
    }
    writer->finished = true;
    bool abandoned = writer->abandoned;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    kvr_buf_free(&batch);
    if (abandoned) {
        destroy(writer);
    }
    return NULL;
}

kvr_line_writer *kvr_line_writer_open(const kvr_line_writer_options *options, kvr_error *error) {
    kvr_line_writer *writer = malloc(sizeof *writer);
    if (!writer) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    *writer =
        (kvr_line_writer){.path = options->path ? strdup(options->path) : NULL,
                          .mode = options->mode ? options->mode : 0600,
                          .max_bytes = options->max_bytes ? options->max_bytes : DEFAULT_MAX_BYTES,
                          .fd = options->path ? -1 : options->fd,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    int cause = !options->path ? 0 : writer->path ? open_path(writer, O_NONBLOCK) : ENOMEM;
    if (cause != 0 && cause != ENXIO) { /* the thread can wait for a named pipe's reader */
        kvr_error_set(error, "cannot open %s: %s", options->path, strerror(cause));
    } else if (!kvr_thread_start(&writer->thread, "kvr-writer", run, writer)) {
        kvr_error_set(error, "cannot start a thread");
    } else {
        return writer;
    }
    destroy(writer);
    return NULL;
}

bool kvr_line_writer_put(kvr_line_writer *writer, kvr_text line) {
    pthread_mutex_lock(&writer->lock);
    bool fits = writer->writing_bytes + writer->queue.size + line.size <= writer->max_bytes;
    if (fits) {
        kvr_buf_add(&writer->queue, line.data, line.size);
        fits = !writer->queue.failed;
        writer->queue.failed = false;
    }
    writer->stats.dropped += !fits;
    pthread_cond_signal(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    return fits;
}

void kvr_line_writer_reopen(kvr_line_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    writer->reopen = true;
    pthread_cond_signal(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}

kvr_line_writer_stats kvr_line_writer_get_stats(kvr_line_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    kvr_line_writer_stats stats = writer->stats;
    pthread_mutex_unlock(&writer->lock);
    return stats;
}

void kvr_line_writer_close(kvr_line_writer *writer, double wait_s) {
    if (!writer) {
        return;
    }
    struct timeval end = kvr_timeval(kvr_clock_s(CLOCK_REALTIME) + wait_s);
    struct timespec deadline = {end.tv_sec, end.tv_usec * 1000};
    pthread_t thread = writer->thread;
    pthread_mutex_lock(&writer->lock);
    writer->closing = true;
    pthread_cond_signal(&writer->changed);
    while (!writer->finished &&
           pthread_cond_timedwait(&writer->changed, &writer->lock, &deadline) == 0) {
    }
    bool finished = writer->finished;
    writer->abandoned = !finished;
    pthread_mutex_unlock(&writer->lock);
    if (finished) {
        pthread_join(thread, NULL);
        destroy(writer);
    } else {
        pthread_detach(thread);
    }
}
