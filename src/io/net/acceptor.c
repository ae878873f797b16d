#include "io/net/acceptor.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/list.h"
#include "core/base/status.h"
#include "core/base/timer.h"
#include "io/net/conn.h"
#include "io/net/resolver.h"

enum { ACCEPTS_PER_TURN = 64, BACKLOG = 4096 };

static const double RETRY_S = 0.25;

struct kvr_acceptor {
    kvr_link link;
    kvr_acceptor_options options;
    int fd; /* -1 once closed */
    bool handed_over;
    struct event *readable;
    struct event *retry;
};

static kvr_list open_acceptors;
static kvr_acceptor_sockets inherited;

/* The kernel gives out the lowest free descriptor, so a copy shows which one would come next. */
static int accept_within_budget(const kvr_acceptor *acceptor) {
    int next = fcntl(acceptor->fd, F_DUPFD_CLOEXEC, 0);
    if (next < 0) {
        return -1;
    }
    close(next);
    if (!kvr_descriptor_is_allowed(next, acceptor->options.descriptors)) {
        errno = EMFILE;
        return -1;
    }
    return accept4(acceptor->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

/* Returns false once nobody is waiting, or nobody can be taken. */
static bool accept_one(kvr_acceptor *acceptor) {
    int fd = accept_within_budget(acceptor);
    if (fd >= 0) {
        acceptor->options.on_accept(acceptor->options.context, fd);
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        event_del(acceptor->readable); /* it would stay readable, and spin the loop */
        kvr_timer_set(acceptor->retry, RETRY_S);
        acceptor->options.on_exhausted(acceptor->options.context);
    }
    return fd >= 0;
}

static void on_readable(int fd, short what, void *acceptor) {
    (void)fd, (void)what;
    for (int i = 0; i < ACCEPTS_PER_TURN && accept_one(acceptor); i++) {
    }
}

static void on_retry(int fd, short what, void *acceptor) {
    (void)fd, (void)what;
    event_add(((kvr_acceptor *)acceptor)->readable, NULL);
}

/* -1 unless an inherited socket is bound to `wanted`. */
static int adopt(const struct addrinfo *wanted) {
    for (size_t i = 0; i < inherited.count; i++) {
        int fd = inherited.fds[i];
        kvr_sockaddr bound = {0};
        socklen_t size = sizeof bound;
        if (getsockname(fd, &bound.any, &size) == 0 && size == wanted->ai_addrlen &&
            memcmp(&bound, wanted->ai_addr, size) == 0) {
            inherited.fds[i] = inherited.fds[--inherited.count];
            return fd;
        }
    }
    return -1;
}

static int listen_at(const struct addrinfo *wanted, uint16_t *port) {
    int fd = socket(wanted->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return -1;
    }
    evutil_make_listen_socket_reuseable(fd);
    kvr_socket_tune(fd);
    kvr_socket_limit_unsent(fd);
    kvr_sockaddr bound = {0};
    socklen_t size = sizeof bound;
    if (bind(fd, wanted->ai_addr, wanted->ai_addrlen) != 0 || listen(fd, BACKLOG) != 0 ||
        getsockname(fd, &bound.any, &size) != 0) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    *port = ntohs(wanted->ai_family == AF_INET ? bound.four.sin_port : bound.six.sin6_port);
    return fd;
}

static int open_socket(kvr_address *address, bool *is_adopted, kvr_error *error) {
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    int failure = getaddrinfo(address->host, port, &hints, &found);
    if (failure) {
        kvr_error_set(error, "cannot listen on %s: %s", address->host, gai_strerror(failure));
        return -1;
    }
    /* Clients of "localhost" all try 127.0.0.1, but not all try ::1. */
    const struct addrinfo *wanted = found;
    while (wanted->ai_family != AF_INET && wanted->ai_next) {
        wanted = wanted->ai_next;
    }
    wanted = wanted->ai_family == AF_INET ? wanted : found;
    int fd = adopt(wanted);
    *is_adopted = fd >= 0;
    fd = *is_adopted ? fd : listen_at(wanted, &address->port);
    if (fd < 0) {
        kvr_error_set(error, "cannot listen on %s:%s: %s", address->host, port, strerror(errno));
    }
    freeaddrinfo(found);
    return fd;
}

kvr_acceptor *kvr_acceptor_new(struct event_base *base, const kvr_acceptor_options *options,
                               kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_acceptor *acceptor = calloc(1, sizeof *acceptor);
    if (!acceptor) {
        return NULL;
    }
    bool is_adopted = false;
    acceptor->options = *options;
    acceptor->fd = open_socket(&acceptor->options.address, &is_adopted, error);
    if (acceptor->fd < 0) {
        free(acceptor);
        return NULL;
    }
    kvr_list_append(&open_acceptors, &acceptor->link);
    acceptor->readable = event_new(base, acceptor->fd, EV_READ | EV_PERSIST, on_readable, acceptor);
    acceptor->retry = evtimer_new(base, on_retry, acceptor);
    if (!acceptor->readable || !acceptor->retry ||
        (!is_adopted && event_add(acceptor->readable, NULL) != 0)) {
        kvr_acceptor_free(acceptor);
        return NULL;
    }
    return acceptor;
}

static void close_socket(kvr_acceptor *acceptor) {
    if (acceptor->fd >= 0) {
        kvr_list_remove(&open_acceptors, &acceptor->link);
        kvr_event_free(acceptor->readable);
        kvr_event_free(acceptor->retry);
        close(acceptor->fd);
        acceptor->fd = -1;
    }
}

void kvr_acceptor_free(kvr_acceptor *acceptor) {
    if (acceptor) {
        close_socket(acceptor);
        free(acceptor);
    }
}

const kvr_address *kvr_acceptor_address(const kvr_acceptor *acceptor) {
    return &acceptor->options.address;
}

/* One that is not accepting may share its queue with a process that still is. */
void kvr_acceptor_stop(kvr_acceptor *acceptor) {
    bool is_accepting = acceptor->fd >= 0 && event_pending(acceptor->readable, EV_READ, NULL);
    for (int i = 0; is_accepting && i < BACKLOG && accept_one(acceptor); i++) {
    }
    close_socket(acceptor);
}

bool kvr_acceptor_was_handed_over(const kvr_acceptor *acceptor) {
    return acceptor->handed_over;
}

kvr_acceptor_sockets kvr_acceptors_sockets(void) {
    kvr_acceptor_sockets sockets = {0};
    for (kvr_link *link = open_acceptors.first; link && sockets.count < KVR_MAX_ACCEPTORS;
         link = link->next) {
        sockets.fds[sockets.count++] = KVR_OWNER(link, kvr_acceptor, link)->fd;
    }
    return sockets;
}

void kvr_acceptors_hand_over(void) {
    while (open_acceptors.first) {
        kvr_acceptor *acceptor = KVR_OWNER(open_acceptors.first, kvr_acceptor, link);
        acceptor->handed_over = true;
        close_socket(acceptor);
    }
}

void kvr_acceptors_inherit(const kvr_acceptor_sockets *sockets) {
    inherited = *sockets;
}

void kvr_acceptors_activate(void) {
    for (kvr_link *link = open_acceptors.first; link; link = link->next) {
        event_add(KVR_OWNER(link, kvr_acceptor, link)->readable, NULL);
    }
    while (inherited.count > 0) {
        close(inherited.fds[--inherited.count]);
    }
}
