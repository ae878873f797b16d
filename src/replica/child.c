#include "replica/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "base/status.h"
#include "base/timer.h"

enum { READ_BYTES = 64 << 10, NICENESS = 10 };

struct kvr_child {
    kvr_child_task task;
    pid_t pid;
    int fd;
    struct event *readable;
    bool cancelled;
};

bool kvr_write_to_fd(void *fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(*(int *)fd, (const char *)data + done, size - done);
        if (written < 0 && errno != EINTR) {
            return false;
        }
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

/* An inherited socket would keep a connection or a port open after the parent had closed it.
 * Standard error stays, for a sanitizer's report. */
static void close_all_but(int one, int other) {
    int last = KVR_MAX(one, other);
    for (int fd = 0; fd < last; fd++) {
        if (fd != one && fd != other && fd != STDERR_FILENO) {
            close(fd);
        }
    }
    closefrom(KVR_MAX(last, STDERR_FILENO) + 1);
}

static void arm_deadline(void) {
    sigset_t only_alarm;
    sigemptyset(&only_alarm);
    sigaddset(&only_alarm, SIGALRM);
    signal(SIGALRM, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only_alarm, NULL);
    alarm(KVR_CHILD_DEADLINE_S);
}

static _Noreturn void run(const kvr_child_task *task, pid_t parent, int out_fd) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) {
        _exit(EXIT_FAILURE);
    }
    close_all_but(out_fd, task->kept_fd > 0 ? task->kept_fd : out_fd);
    arm_deadline();
    setpriority(PRIO_PROCESS, 0, KVR_MAX(NICENESS, getpriority(PRIO_PROCESS, 0)));
    _exit(task->work(task->context, out_fd) ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* Signals stay blocked in the child: the parent's handlers would tell the parent's loop of them. */
static pid_t spawn(const kvr_child_task *task, int out_fd) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0) {
        run(task, parent, out_fd);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pid;
}

/* Frees the child, and returns whether it succeeded. */
static bool reap(kvr_child *child) {
    int status = -1;
    while (child->pid > 0 && waitpid(child->pid, &status, 0) < 0 && errno == EINTR) {
    }
    kvr_event_free(child->readable);
    close(child->fd);
    free(child);
    return status == 0;
}

/* The kernel closes an exiting process's files after it has freed its memory, so at the pipe's end
 * the wait is short. */
static void on_readable(evutil_socket_t fd, short what, void *context) {
    (void)what;
    kvr_child *child = context;
    kvr_child_task task = child->task;
    char piece[READ_BYTES];
    ssize_t size = read(fd, piece, sizeof piece);
    if (size == 0) {
        task.on_exit(task.context, reap(child));
    } else if (size > 0 && !child->cancelled) {
        task.on_output(task.context, (kvr_text){piece, (size_t)size});
    }
}

kvr_child *kvr_child_start(struct event_base *base, const kvr_child_task *task, kvr_error *error) {
    int fds[2];
    kvr_child *child = calloc(1, sizeof *child);
    if (!child || pipe2(fds, O_CLOEXEC) != 0) {
        kvr_error_set(error, "cannot open a pipe: %s", strerror(errno));
        free(child);
        return NULL;
    }
    *child = (kvr_child){.task = *task, .fd = fds[0]};
    child->readable = event_new(base, fds[0], EV_READ | EV_PERSIST, on_readable, child);
    if (child->readable && evutil_make_socket_nonblocking(fds[0]) == 0 &&
        event_add(child->readable, NULL) == 0) {
        child->pid = spawn(task, fds[1]);
    }
    int cause = errno;
    close(fds[1]);
    if (child->pid <= 0) {
        kvr_error_set(error, "cannot fork: %s", strerror(cause));
        reap(child);
        return NULL;
    }
    return child;
}

void kvr_child_pause(kvr_child *child, bool paused) {
    if (paused) {
        event_del(child->readable);
    } else {
        event_add(child->readable, NULL);
    }
}

void kvr_child_cancel(kvr_child *child) {
    kill(child->pid, SIGKILL);
    child->cancelled = true;
    kvr_child_pause(child, false);
}

void kvr_child_free(kvr_child *child) {
    if (child) {
        kill(child->pid, SIGKILL);
        reap(child);
    }
}
