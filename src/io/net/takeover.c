#include "io/net/takeover.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "io/net/acceptor.h"
#include "io/zmq/sockets.h"

enum { PATIENCE_S = 5 };

/* The whole protocol: OFFER, with the sockets, and later READY in the other direction. */
enum { OFFER = 'S', READY = 'R' };

struct kvr_takeover {
    struct event_base *base;
    struct sockaddr_un address;
    void (*on_replaced)(void *context);
    void *context;
    int predecessor;         /* or -1 */
    struct event *entrance;  /* the Unix socket, from completion until replacement */
    struct event *successor; /* one at a time */
};

typedef struct {
    char kind;
    struct iovec part;
    struct msghdr header;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int) * KVR_MAX_ACCEPTORS)];
} offer;

static void prepare(offer *message, size_t socket_count) {
    *message = (offer){.kind = OFFER, .part = {&message->kind, 1}};
    message->header = (struct msghdr){.msg_iov = &message->part,
                                      .msg_iovlen = 1,
                                      .msg_control = message->control,
                                      .msg_controllen = CMSG_SPACE(sizeof(int) * socket_count)};
}

static void close_event(struct event **event) {
    if (*event) {
        int fd = event_get_fd(*event);
        event_free(*event);
        close(fd);
        *event = NULL;
    }
}

/* Takes `fd` over. */
static struct event *watch(kvr_takeover *takeover, int fd, event_callback_fn callback) {
    struct event *event = event_new(takeover->base, fd, EV_READ | EV_PERSIST, callback, takeover);
    if (!event) {
        close(fd);
    } else if (event_add(event, NULL) != 0) {
        close_event(&event);
    }
    return event;
}

static bool is_same_user(int fd) {
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

/* ---- The old process ---- */

static void on_successor_spoke(int fd, short what, void *context) {
    (void)what;
    kvr_takeover *takeover = context;
    char kind = 0;
    bool is_ready = recv(fd, &kind, 1, 0) == 1 && kind == READY;
    close_event(&takeover->successor);
    if (!is_ready) {
        kvr_log(KVR_LOG_WARN, "the new process left before it took over; this one goes on");
        return;
    }
    kvr_log(KVR_LOG_INFO, "a new process has taken over the ports");
    close_event(&takeover->entrance);
    kvr_acceptors_hand_over();
    kvr_sockets_unbind_all();
    takeover->on_replaced(takeover->context);
}

static bool send_sockets(int fd) {
    kvr_acceptor_sockets sockets = kvr_acceptors_sockets();
    offer message;
    prepare(&message, sockets.count);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int) * sockets.count);
    memcpy(CMSG_DATA(rights), sockets.fds, sizeof(int) * sockets.count);
    return sendmsg(fd, &message.header, MSG_NOSIGNAL) == 1;
}

static void on_successor(int entrance, short what, void *context) {
    (void)what;
    kvr_takeover *takeover = context;
    int fd = accept4(entrance, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && !takeover->successor && is_same_user(fd) && send_sockets(fd)) {
        takeover->successor = watch(takeover, fd, on_successor_spoke);
    } else if (fd >= 0) {
        close(fd);
    }
}

/* ---- The new process ---- */

/* Returns NULL, or the cause. */
static const char *receive_sockets(int fd) {
    struct timeval patience = {PATIENCE_S, 0};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    offer message;
    prepare(&message, KVR_MAX_ACCEPTORS);
    if (!is_same_user(fd)) {
        return "the process there runs as another user";
    }
    ssize_t count = recvmsg(fd, &message.header, MSG_CMSG_CLOEXEC);
    if (count != 1 || message.kind != OFFER) {
        return count == 0 ? "another process is already taking over"
                          : "the process there did not offer its ports";
    }
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        kvr_acceptor_sockets sockets = {.count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int)};
        memcpy(sockets.fds, CMSG_DATA(rights), sizeof(int) * sockets.count);
        kvr_acceptors_inherit(&sockets);
    }
    return NULL;
}

static const char *meet_predecessor(kvr_takeover *takeover, const char *path) {
    struct stat found;
    if (path[0] == '\0' || strlen(path) >= sizeof takeover->address.sun_path) {
        return "a socket's path has from 1 to 107 bytes";
    }
    if (lstat(path, &found) == 0 && !S_ISSOCK(found.st_mode)) {
        return "a file is in the way";
    }
    memcpy(takeover->address.sun_path, path, strlen(path));
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return strerror(errno);
    }
    if (connect(fd, (struct sockaddr *)&takeover->address, sizeof takeover->address) != 0) {
        int cause = errno;
        close(fd);
        return cause == ENOENT || cause == ECONNREFUSED ? NULL : strerror(cause);
    }
    takeover->predecessor = fd;
    kvr_sockets_defer_binds();
    return receive_sockets(fd);
}

kvr_takeover *kvr_takeover_open(struct event_base *base, const char *path,
                                void (*on_replaced)(void *context), void *context,
                                kvr_error *error) {
    kvr_takeover *takeover = malloc(sizeof *takeover);
    if (!takeover) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    *takeover = (kvr_takeover){base, {AF_UNIX, ""}, on_replaced, context, .predecessor = -1};
    const char *cause = meet_predecessor(takeover, path);
    if (cause) {
        kvr_error_set(error, "cannot take over at %s: %s", path, cause);
        kvr_takeover_free(takeover);
        return NULL;
    }
    return takeover;
}

bool kvr_takeover_has_predecessor(const kvr_takeover *takeover) {
    return takeover->predecessor >= 0;
}

static kvr_status open_entrance(kvr_takeover *takeover, kvr_error *error) {
    const char *path = takeover->address.sun_path;
    unlink(path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&takeover->address, sizeof takeover->address) != 0 ||
        listen(fd, 1) != 0) {
        kvr_error_set(error, "cannot listen on %s: %s", path, strerror(errno));
        if (fd >= 0) {
            close(fd);
        }
        return KVR_EIO;
    }
    takeover->entrance = watch(takeover, fd, on_successor);
    return takeover->entrance ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "out of memory");
}

kvr_status kvr_takeover_complete(kvr_takeover *takeover, kvr_error *error) {
    kvr_acceptors_activate();
    kvr_status status = open_entrance(takeover, error);
    if (takeover->predecessor >= 0) {
        send(takeover->predecessor, &(char){READY}, 1, MSG_NOSIGNAL);
        close(takeover->predecessor);
        takeover->predecessor = -1;
        kvr_sockets_resume_binds();
    }
    return status;
}

/* The path stays: a successor may have bound it anew. */
void kvr_takeover_free(kvr_takeover *takeover) {
    if (!takeover) {
        return;
    }
    if (takeover->predecessor >= 0) {
        close(takeover->predecessor);
    }
    close_event(&takeover->entrance);
    close_event(&takeover->successor);
    free(takeover);
}
