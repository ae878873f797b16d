/* conn.h: a socket on the loop, plain or TLS, and the output that it has not yet taken.
 *
 * Its read event stays armed, and writes go straight to the socket, so a request that never has to
 * wait makes no call to epoll_ctl. */
#ifndef KVR_IO_NET_CONN_H
#define KVR_IO_NET_CONN_H

#include <event2/event.h>

#include "core/base/buf.h"
#include "io/net/tls.h"

enum { KVR_MAX_WRITE_PARTS = 4 };

/* Zeroed, it is closed. It must not move while it is open. */
typedef struct {
    int fd;
    bool broken;      /* a write failed, so later ones are dropped */
    bool handshaking; /* still true after a handshake has failed */
    struct event *readable;
    struct event *writable;
    struct kvr_conn_tls *tls;
    kvr_buf backlog;     /* as it goes on the wire */
    size_t sent;         /* of the backlog */
    uint64_t wire_bytes; /* that the socket has ever taken */
} kvr_conn;

/* Takes `fd` over, and starts reading. False if memory ran out, which closes it. */
bool kvr_conn_open(kvr_conn *conn, struct event_base *base, int fd, event_callback_fn on_readable,
                   event_callback_fn on_writable, void *context);
void kvr_conn_close(kvr_conn *conn);

/* Writes what the socket takes, and keeps a copy of the rest for kvr_conn_flush. */
void kvr_conn_write(kvr_conn *conn, const kvr_text *parts, size_t count);

/* Likewise, but copies little or nothing. Returns how many bytes it took; if that is not all, and
 * the connection is not broken, `on_writable` follows. */
size_t kvr_conn_offer(kvr_conn *conn, const kvr_text *parts, size_t count);

/* For `on_writable`. Returns whether any of the backlog went. */
bool kvr_conn_flush(kvr_conn *conn);

static inline bool kvr_conn_is_behind(const kvr_conn *conn) {
    return conn->backlog.size > 0;
}

/* Returns how many bytes came, 0 if none has yet, or -1 at the end, with errno 0 unless it failed.
 */
ssize_t kvr_conn_read(kvr_conn *conn, char *room, size_t size);

/* Why a read has just failed, in static words. */
const char *kvr_conn_failure(const kvr_conn *conn);

/* Whether a handshake has just failed because the client closed without a word, as a port scan or a
 * TCP health check does. */
bool kvr_conn_was_only_probed(const kvr_conn *conn);

/* Stops or resumes the calls of `on_readable`. */
void kvr_conn_pause(kvr_conn *conn, bool paused);

/* Ends the output. Call it when the connection is not behind. */
void kvr_conn_shutdown(kvr_conn *conn);

/* About how many bytes a read would bring now. */
size_t kvr_conn_unread(const kvr_conn *conn);

/* How many of `wire_bytes` the peer's host has not acknowledged. */
size_t kvr_conn_unacknowledged(const kvr_conn *conn);

/* ---- TLS ----
 *
 * Start it on a connection that has just opened. Reads drive the handshake, and writes wait for it.
 * If it fails, or takes longer than `patience_s`, a read fails while `handshaking` is true. */

/* `alpn` is the one protocol on offer, and static. False if memory ran out. */
bool kvr_conn_accept_tls(kvr_conn *conn, kvr_certificate *certificate, const char *alpn,
                         double patience_s);

/* An empty `ca_file` means the system's authorities. */
bool kvr_conn_connect_tls(kvr_conn *conn, const char *host, const char *ca_file, double patience_s,
                          kvr_error *error);

/* In place of a read, for an owner that has no room at hand. Returns 0, or -1 as a read does. */
int kvr_conn_shake_hands(kvr_conn *conn);

/* After a failed handshake: if the client spoke plain HTTP, drops TLS so that it can be told. */
bool kvr_conn_fall_back_to_plain(kvr_conn *conn);

/* ---- Sockets ---- */

/* Turns Nagle's delay off, and finds a peer whose host has vanished within about a minute. A
 * listener's connections inherit both. */
void kvr_socket_tune(int fd);

/* Keeps the kernel from queueing megabytes for a slow reader, which would also make one that reads
 * steadily look stuck. A listener's connections inherit it. */
void kvr_socket_limit_unsent(int fd);

#endif
