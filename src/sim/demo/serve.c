#include "sim/demo/serve.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/base/status.h"

static void on_output(evutil_socket_t fd, short what, void *context) {
    (void)what;
    kvr_served *served = context;
    char piece[4096];
    ssize_t size = read(fd, piece, sizeof piece);
    if (size > 0 && served->echo) {
        fwrite(piece, 1, (size_t)size, stderr);
    } else if (size > 0) {
        kvr_buf_add(&served->log, piece, (size_t)size);
    } else if (size == 0 || errno != EINTR) {
        served->ended = true;
        event_del(served->reader);
    }
}

/* libzmq's threads are running, so only calls that are safe in a signal handler are safe here. */
static _Noreturn void become_child(const char *program, const char *const *argv, int output) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    setpgid(0, 0); /* Ctrl-C is for the demo, which then stops things in order */
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execv(program, (char *const *)argv);
    _exit(127);
}

kvr_status kvr_served_start(kvr_served *served, struct event_base *base, const char *const *argv,
                            kvr_error *error) {
    char program[4096] = {0};
    int ends[2];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0 || pipe2(ends, O_CLOEXEC) < 0) {
        return kvr_fail(error, KVR_EIO, "cannot start the router: %s", strerror(errno));
    }
    served->reader = event_new(base, ends[0], EV_READ | EV_PERSIST, on_output, served);
    served->pid = served->reader ? fork() : -1;
    if (served->pid == 0) {
        become_child(program, argv, ends[1]);
    }
    close(ends[1]);
    if (!served->reader) {
        close(ends[0]);
    }
    if (served->pid < 0 || event_add(served->reader, NULL) != 0) {
        return kvr_fail(error, KVR_EIO, "cannot start the router: %s", strerror(errno));
    }
    return KVR_OK;
}

kvr_text kvr_served_find(kvr_served *served, const char *words) {
    const char *start = strstr(kvr_buf_string(&served->log), words);
    const char *end = start ? strchr(start, '\n') : NULL;
    return end ? (kvr_text){start, (size_t)(end - start)} : (kvr_text){0};
}

bool kvr_served_stop(kvr_served *served) {
    int status = 0;
    if (served->pid > 0) {
        kill(served->pid, SIGTERM);
        /* The engines must run on, or its last requests would never end. */
        while (!served->ended && event_pending(served->reader, EV_READ, NULL)) {
            event_base_loop(event_get_base(served->reader), EVLOOP_ONCE);
        }
        waitpid(served->pid, &status, 0);
    }
    if (served->reader) {
        int fd = event_get_fd(served->reader);
        event_free(served->reader);
        close(fd);
    }
    return status == 0;
}
