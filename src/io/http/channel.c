#include "io/http/channel.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/timer.h"

enum { KEEPALIVE_IDLE_S = 30, KEEPALIVE_GAP_S = 10, KEEPALIVE_PROBES = 3 };
enum { MAX_UNSENT_BYTES = 128 << 10 };

bool kvr_channel_open(kvr_channel *channel, struct event_base *base, int fd,
                      event_callback_fn on_readable, event_callback_fn on_writable, void *context) {
    *channel = (kvr_channel){.fd = fd};
    channel->readable = event_new(base, fd, EV_READ | EV_PERSIST, on_readable, context);
    if (!channel->readable) {
        close(fd);
        return false;
    }
    channel->writable = event_new(base, fd, EV_WRITE | EV_PERSIST, on_writable, context);
    if (!channel->writable || event_add(channel->readable, NULL) != 0) {
        kvr_channel_close(channel);
        return false;
    }
    return true;
}

void kvr_channel_close(kvr_channel *channel) {
    kvr_event_free(channel->writable);
    if (channel->readable) {
        event_free(channel->readable);
        close(channel->fd);
    }
    kvr_buf_free(&channel->backlog);
    *channel = (kvr_channel){0};
}

static void drop_backlog(kvr_channel *channel) {
    kvr_buf_free(&channel->backlog);
    channel->sent = 0;
    event_del(channel->writable);
}

static size_t send_parts(kvr_channel *channel, const kvr_text *parts, size_t count) {
    struct iovec vectors[KVR_MAX_WRITE_PARTS];
    struct msghdr message = {.msg_iov = vectors};
    for (size_t i = 0; i < count; i++) {
        if (parts[i].size > 0) {
            vectors[message.msg_iovlen++] = (struct iovec){(void *)parts[i].data, parts[i].size};
        }
    }
    if (message.msg_iovlen == 0 || channel->broken) {
        return 0;
    }
    ssize_t sent = message.msg_iovlen == 1
                       ? send(channel->fd, vectors[0].iov_base, vectors[0].iov_len, MSG_NOSIGNAL)
                       : sendmsg(channel->fd, &message, MSG_NOSIGNAL);
    channel->broken = sent < 0 && errno != EAGAIN && errno != EINTR;
    return sent < 0 ? 0 : (size_t)sent;
}

void kvr_channel_write(kvr_channel *channel, const kvr_text *parts, size_t count) {
    bool was_behind = kvr_channel_is_behind(channel);
    size_t skip = was_behind ? 0 : send_parts(channel, parts, count);
    for (size_t i = 0; i < count && !channel->broken; i++) {
        if (skip < parts[i].size) {
            kvr_buf_add(&channel->backlog, parts[i].data + skip, parts[i].size - skip);
        }
        skip -= skip < parts[i].size ? skip : parts[i].size;
    }
    if (channel->backlog.failed || (!was_behind && kvr_channel_is_behind(channel) &&
                                    event_add(channel->writable, NULL) != 0)) {
        channel->broken = true;
        drop_backlog(channel);
        shutdown(channel->fd, SHUT_RDWR); /* so that its reader learns of it too */
    }
}

bool kvr_channel_flush(kvr_channel *channel) {
    kvr_text all = kvr_buf_text(&channel->backlog);
    kvr_text rest = {all.data + channel->sent, all.size - channel->sent};
    size_t sent = send_parts(channel, &rest, 1);
    channel->sent += sent;
    if (channel->broken || sent == rest.size) {
        drop_backlog(channel);
    }
    return sent > 0;
}

ssize_t kvr_channel_read(kvr_channel *channel, char *room, size_t size) {
    ssize_t count = recv(channel->fd, room, size, 0);
    if (count == 0) {
        errno = 0;
        return -1;
    }
    return count < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : count;
}

size_t kvr_channel_unread(const kvr_channel *channel) {
    int count = 0;
    return ioctl(channel->fd, FIONREAD, &count) == 0 ? (size_t)count : 0;
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

bool kvr_descriptor_is_reserved(int fd) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           (rlim_t)fd + 8 + limit.rlim_cur / 32 >= limit.rlim_cur;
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
