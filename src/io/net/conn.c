#include "io/net/conn.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/timer.h"
#include "io/net/conn_tls.h"

enum { KEEPALIVE_IDLE_S = 30, KEEPALIVE_GAP_S = 10, KEEPALIVE_PROBES = 3 };
enum { MAX_UNSENT_BYTES = 128 << 10 };

bool kvr_conn_open(kvr_conn *conn, struct event_base *base, int fd, event_callback_fn on_readable,
                   event_callback_fn on_writable, void *context) {
    *conn = (kvr_conn){.fd = fd};
    conn->readable = event_new(base, fd, EV_READ | EV_PERSIST, on_readable, context);
    if (!conn->readable) {
        close(fd);
        return false;
    }
    conn->writable = event_new(base, fd, EV_WRITE | EV_PERSIST, on_writable, context);
    if (!conn->writable || event_add(conn->readable, NULL) != 0) {
        kvr_conn_close(conn);
        return false;
    }
    return true;
}

void kvr_conn_close(kvr_conn *conn) {
    kvr_conn_tls_free(conn);
    kvr_event_free(conn->writable);
    if (conn->readable) {
        event_free(conn->readable);
        close(conn->fd);
    }
    kvr_buf_free(&conn->backlog);
    *conn = (kvr_conn){0};
}

static void drop_backlog(kvr_conn *conn) {
    kvr_buf_free(&conn->backlog);
    conn->sent = 0;
    event_del(conn->writable);
}

static size_t send_parts(kvr_conn *conn, const kvr_text *parts, size_t count) {
    struct iovec vectors[KVR_MAX_WRITE_PARTS];
    struct msghdr message = {.msg_iov = vectors};
    for (size_t i = 0; i < count; i++) {
        if (parts[i].size > 0) {
            vectors[message.msg_iovlen++] = (struct iovec){(void *)parts[i].data, parts[i].size};
        }
    }
    if (message.msg_iovlen == 0 || conn->broken) {
        return 0;
    }
    ssize_t sent = message.msg_iovlen == 1
                       ? send(conn->fd, vectors[0].iov_base, vectors[0].iov_len, MSG_NOSIGNAL)
                       : sendmsg(conn->fd, &message, MSG_NOSIGNAL);
    conn->broken = sent < 0 && errno != EAGAIN && errno != EINTR;
    sent = sent < 0 ? 0 : sent;
    conn->wire_bytes += (size_t)sent;
    return (size_t)sent;
}

void kvr_conn_break(kvr_conn *conn) {
    conn->broken = true;
    drop_backlog(conn);
    shutdown(conn->fd, SHUT_RDWR);
}

void kvr_conn_write_wire(kvr_conn *conn, const kvr_text *parts, size_t count) {
    bool was_behind = kvr_conn_is_behind(conn);
    size_t skip = was_behind ? 0 : send_parts(conn, parts, count);
    for (size_t i = 0; i < count && !conn->broken; i++) {
        if (skip < parts[i].size) {
            kvr_buf_add(&conn->backlog, parts[i].data + skip, parts[i].size - skip);
        }
        skip -= skip < parts[i].size ? skip : parts[i].size;
    }
    if (conn->backlog.failed ||
        (!was_behind && kvr_conn_is_behind(conn) && event_add(conn->writable, NULL) != 0)) {
        kvr_conn_break(conn);
    }
}

void kvr_conn_write(kvr_conn *conn, const kvr_text *parts, size_t count) {
    if (conn->tls) {
        kvr_conn_tls_write(conn, parts, count, false);
    } else {
        kvr_conn_write_wire(conn, parts, count);
    }
}

size_t kvr_conn_offer(kvr_conn *conn, const kvr_text *parts, size_t count) {
    if (kvr_conn_is_behind(conn)) {
        return 0;
    }
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        size += parts[i].size;
    }
    size_t sent =
        conn->tls ? kvr_conn_tls_write(conn, parts, count, true) : send_parts(conn, parts, count);
    if (sent < size && !conn->broken && event_add(conn->writable, NULL) != 0) {
        kvr_conn_break(conn);
    }
    return sent;
}

bool kvr_conn_flush(kvr_conn *conn) {
    kvr_text all = kvr_buf_text(&conn->backlog);
    kvr_text rest = {all.data + conn->sent, all.size - conn->sent};
    size_t sent = send_parts(conn, &rest, 1);
    conn->sent += sent;
    if (conn->broken || sent == rest.size) {
        drop_backlog(conn);
    }
    return sent > 0;
}

ssize_t kvr_conn_read(kvr_conn *conn, char *room, size_t size) {
    if (conn->tls) {
        return kvr_conn_tls_read(conn, room, size);
    }
    ssize_t count = recv(conn->fd, room, size, 0);
    if (count == 0) {
        errno = 0;
        return -1;
    }
    return count < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : count;
}

const char *kvr_conn_failure(const kvr_conn *conn) {
    const char *failure = conn->tls ? kvr_conn_tls_failure(conn) : NULL;
    return failure ? failure : strerror(errno);
}

bool kvr_conn_was_only_probed(const kvr_conn *conn) {
    return conn->wire_bytes == 0 && (errno == 0 || errno == ECONNRESET);
}

void kvr_conn_pause(kvr_conn *conn, bool paused) {
    if (paused) {
        event_del(conn->readable);
        return;
    }
    event_add(conn->readable, NULL);
    if (conn->tls && kvr_conn_tls_unread(conn) > 0) {
        event_active(conn->readable, EV_READ, 0);
    }
}

void kvr_conn_shutdown(kvr_conn *conn) {
    if (conn->tls) {
        kvr_conn_tls_shutdown(conn);
        drop_backlog(conn); /* the alert is a courtesy, and not worth a wait */
    }
    shutdown(conn->fd, SHUT_WR);
}

static size_t queued_bytes(const kvr_conn *conn, unsigned long queue) {
    int count = 0;
    return ioctl(conn->fd, queue, &count) == 0 ? (size_t)count : 0;
}

size_t kvr_conn_unread(const kvr_conn *conn) {
    return queued_bytes(conn, SIOCINQ) + (conn->tls ? kvr_conn_tls_unread(conn) : 0);
}

size_t kvr_conn_unacknowledged(const kvr_conn *conn) {
    return queued_bytes(conn, SIOCOUTQ);
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

void kvr_socket_tune(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_GAP_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
}

void kvr_socket_limit_unsent(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES);
}
