#include "ha/shared_load/redis_link.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/base/status.h"

static const double HANDSHAKE_S = 2;

static void fail(kvr_redis_link *link, const char *reason) {
    link->failed = true;
    if (link->conn.readable) {
        kvr_conn_pause(&link->conn, true);
    }
    link->on_failure(link->context, reason);
}

static void on_writable(evutil_socket_t fd, short what, void *link) {
    (void)fd, (void)what;
    kvr_conn_flush(&((kvr_redis_link *)link)->conn);
}

static void on_readable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_redis_link *link = context;
    char bytes[16 << 10];
    ssize_t size = link->failed ? 0 : kvr_conn_read(&link->conn, bytes, sizeof bytes);
    if (size < 0) {
        kvr_error error;
        kvr_error_set(&error, "%s%s", link->conn.handshaking ? "the TLS handshake failed: " : "",
                      kvr_conn_failure(&link->conn));
        fail(link, error.message);
        return;
    }
    void *reply = NULL;
    int status = redisReaderFeed(link->reader, bytes, (size_t)size);
    while (status == REDIS_OK && !link->failed &&
           (status = redisReaderGetReply(link->reader, &reply)) == REDIS_OK && reply) {
        link->on_reply(link->context, reply);
        freeReplyObject(reply);
    }
    if (link->failed) {
        return;
    }
    if (status != REDIS_OK) {
        fail(link, link->reader->errstr);
    } else if (link->reader->len > KVR_MAX_REDIS_REPLY_BYTES) {
        fail(link, "a message is too large to be a load report");
    }
}

/* A socket that is still connecting takes nothing, and one that is refused becomes readable. */
void kvr_redis_link_open(kvr_redis_link *link, struct event_base *base, const kvr_store_url *url,
                         const kvr_sockaddr *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (connect(fd, &address->any, sizeof *address) != 0 && errno != EINPROGRESS)) {
        fail(link, strerror(errno));
        if (fd >= 0) {
            close(fd);
        }
        return;
    }
    kvr_socket_tune(fd);
    link->reader = redisReaderCreate();
    kvr_error error = {"out of memory"};
    if (!kvr_conn_open(&link->conn, base, fd, on_readable, on_writable, link) || !link->reader ||
        (url->tls && !kvr_conn_connect_tls(&link->conn, url->address.host, url->ca_file,
                                           HANDSHAKE_S, &error))) {
        fail(link, error.message);
    }
}

void kvr_redis_link_send(kvr_redis_link *link, const char *format, ...) {
    if (link->failed) {
        return;
    }
    char *command = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = redisvFormatCommand(&command, format, arguments);
    va_end(arguments);
    if (size < 0) {
        fail(link, "out of memory");
        return;
    }
    kvr_conn_write(&link->conn, &(kvr_text){command, (size_t)size}, 1);
    redisFreeCommand(command);
}

void kvr_redis_link_close(kvr_redis_link *link) {
    kvr_conn_close(&link->conn);
    if (link->reader) {
        redisReaderFree(link->reader);
    }
    *link = (kvr_redis_link){link->on_reply, link->on_failure, .context = link->context};
}
