/* channel.h: a socket on the loop, and the output that it has not yet taken.
 *
 * Its read event stays armed, and writes go straight to the socket, so an exchange that never has
 * to wait makes no call to epoll_ctl. */
#ifndef KVR_HTTP_CHANNEL_H
#define KVR_HTTP_CHANNEL_H

#include <event2/event.h>

#include "core/base/buf.h"

enum { KVR_MAX_WRITE_PARTS = 4 };

/* Zeroed, it is closed. */
typedef struct {
    int fd;
    bool broken; /* a write failed, so later ones are dropped */
    struct event *readable;
    struct event *writable;
    kvr_buf backlog;
    size_t sent; /* of the backlog */
} kvr_channel;

/* Takes `fd` over, and starts reading. False if memory ran out, which closes it. */
bool kvr_channel_open(kvr_channel *channel, struct event_base *base, int fd,
                      event_callback_fn on_readable, event_callback_fn on_writable, void *context);
void kvr_channel_close(kvr_channel *channel);

/* Writes what the socket takes, and keeps the rest for kvr_channel_flush. */
void kvr_channel_write(kvr_channel *channel, const kvr_text *parts, size_t count);

/* For `on_writable`. Returns whether any of the backlog went. */
bool kvr_channel_flush(kvr_channel *channel);

static inline bool kvr_channel_is_behind(const kvr_channel *channel) {
    return channel->backlog.size > 0;
}

/* Returns how many bytes came, 0 if none has yet, or -1 at the end, with errno 0 unless it failed.
 */
ssize_t kvr_channel_read(kvr_channel *channel, char *room, size_t size);

/* How many bytes a read would bring now. */
size_t kvr_channel_unread(const kvr_channel *channel);

/* Whether it is among the last few that the process may open. HTTP leaves those to the rest: libzmq
 * spins, or on ipc:// aborts, when it cannot accept an engine's connection. */
bool kvr_descriptor_is_reserved(int fd);

/* Turns Nagle's delay off, and finds a peer whose host has vanished within about a minute. A
 * listener's connections inherit both. */
void kvr_socket_tune(int fd);

/* Keeps the kernel from queueing megabytes for a slow reader, which would also make one that reads
 * steadily look stuck. A listener's connections inherit it. */
void kvr_socket_limit_unsent(int fd);

#endif
