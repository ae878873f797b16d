#include "io/zmq/zsocket.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"

enum { MAX_RECONNECT_MS = 1000, REBIND_TRIES = 50, MAX_ENDPOINT_BYTES = 512 };

static const double REBIND_S = 0.02;

static kvr_list bound_sockets;
static bool defers_binds;
static double resumed_s;

static kvr_status fail_to_open(kvr_error *error) {
    if (errno == ENOMEM) {
        return kvr_fail(error, KVR_ENOMEM, "no memory for a ZMQ socket");
    }
    return kvr_fail(
        error, KVR_ELIMIT,
        "cannot open a ZMQ socket: %s. Each source takes 4 descriptors; raise ulimit -n",
        zmq_strerror(errno));
}

static void on_readable(evutil_socket_t fd, short what, void *task) {
    (void)fd, (void)what;
    kvr_task_wake(task);
}

void kvr_zsocket_set(kvr_zsocket *zsocket, int option, int value) {
    zmq_setsockopt(zsocket->socket, option, &value, sizeof value);
}

/* ZMTP's own heartbeats stay off: libzmq 4.3 can abort if one is due while a queue is full. */
static void set_options(kvr_zsocket *zsocket) {
    int64_t max_bytes = KVR_MAX_MESSAGE_BYTES;
    zmq_setsockopt(zsocket->socket, ZMQ_MAXMSGSIZE, &max_bytes, sizeof max_bytes);
    kvr_zsocket_set(zsocket, ZMQ_LINGER, 0);
    kvr_zsocket_set(zsocket, ZMQ_RECONNECT_IVL_MAX, MAX_RECONNECT_MS);
    kvr_zsocket_set(zsocket, ZMQ_TCP_KEEPALIVE, 1);
    kvr_zsocket_set(zsocket, ZMQ_TCP_KEEPALIVE_IDLE, 10);
    kvr_zsocket_set(zsocket, ZMQ_TCP_KEEPALIVE_INTVL, 5);
    kvr_zsocket_set(zsocket, ZMQ_TCP_KEEPALIVE_CNT, 3);
}

kvr_status kvr_zsocket_init(kvr_zsocket *zsocket, kvr_sockets *sockets, int type, kvr_work_fn work,
                            void *context, kvr_error *error) {
    *zsocket = (kvr_zsocket){.sockets = sockets,
                             .task = {.base = sockets->base, .work = work, .context = context},
                             .socket = zmq_socket(sockets->context, type)};
    int fd;
    if (!zsocket->socket || zmq_getsockopt(zsocket->socket, ZMQ_FD, &fd, &(size_t){sizeof fd})) {
        return fail_to_open(error);
    }
    set_options(zsocket);
    /* By its edge, so that a socket that waits for its turn does not wake the loop again. */
    zsocket->readable =
        event_new(sockets->base, fd, EV_READ | EV_PERSIST | EV_ET, on_readable, &zsocket->task);
    if (!zsocket->readable || event_add(zsocket->readable, NULL) != 0) {
        return fail_to_open(error);
    }
    kvr_task_wake(&zsocket->task);
    return KVR_OK;
}

void kvr_zsocket_close(kvr_zsocket *zsocket) {
    kvr_task_cancel(&zsocket->task);
    if (zsocket->readable) {
        event_free(zsocket->readable);
    }
    if (zsocket->socket) {
        zmq_close(zsocket->socket);
    }
    if (zsocket->endpoint) {
        kvr_task_cancel(&zsocket->binder);
        kvr_list_remove(&bound_sockets, &zsocket->link);
        free(zsocket->endpoint);
        zsocket->sockets->unbound_s = kvr_now_s();
    }
    *zsocket = (kvr_zsocket){0};
}

/* With IPv6 on, libzmq would not try a name's IPv4 address. */
static void choose_family(kvr_zsocket *zsocket, const char *endpoint) {
    kvr_zsocket_set(zsocket, ZMQ_IPV6, strchr(endpoint, '[') != NULL);
}

kvr_status kvr_zsocket_connect(kvr_zsocket *zsocket, const char *endpoint, kvr_error *error) {
    choose_family(zsocket, endpoint);
    kvr_task_wake(&zsocket->task);
    while (zmq_connect(zsocket->socket, endpoint) != 0) {
        if (errno != EINTR) {
            return kvr_fail(error, KVR_EINVAL, "cannot connect to %s: %s", endpoint,
                            zmq_strerror(errno));
        }
    }
    return KVR_OK;
}

/* libzmq deletes whatever is at an ipc path before it binds there. */
static bool would_delete_file(const char *endpoint) {
    struct stat found;
    return kvr_text_starts(kvr_text_of(endpoint), "ipc://") &&
           lstat(endpoint + strlen("ipc://"), &found) == 0 && !S_ISSOCK(found.st_mode);
}

static bool bind_late(void *context, double now_s) {
    static kvr_limiter limiter;
    kvr_zsocket *zsocket = context;
    kvr_task_wake(&zsocket->task);
    if (zmq_bind(zsocket->socket, zsocket->endpoint) != 0) {
        if (now_s > resumed_s + 1) {
            kvr_log_limited(&limiter, now_s, KVR_LOG_WARN, "cannot bind %s yet: %s",
                            zsocket->endpoint, zmq_strerror(errno));
        }
        kvr_task_wake_in(&zsocket->binder, REBIND_S);
    }
    return false;
}

void kvr_sockets_defer_binds(void) {
    defers_binds = true;
}

void kvr_sockets_resume_binds(void) {
    defers_binds = false;
    resumed_s = kvr_now_s();
    for (kvr_link *link = bound_sockets.first; link; link = link->next) {
        kvr_zsocket *zsocket = KVR_OWNER(link, kvr_zsocket, link);
        if (zsocket->binder.work) {
            kvr_task_wake(&zsocket->binder);
        }
    }
}

void kvr_sockets_unbind_all(void) {
    for (kvr_link *link = bound_sockets.first; link; link = link->next) {
        kvr_zsocket *zsocket = KVR_OWNER(link, kvr_zsocket, link);
        kvr_task_cancel(&zsocket->binder);
        kvr_task_wake(&zsocket->task);
        char name[MAX_ENDPOINT_BYTES] = "";
        zmq_getsockopt(zsocket->socket, ZMQ_LAST_ENDPOINT, name, &(size_t){sizeof name});
        zmq_unbind(zsocket->socket, name);
    }
}

static bool has_fixed_port(const char *endpoint) {
    const char *port = strrchr(endpoint, ':');
    return strcmp(port, ":*") != 0 && strcmp(port, ":0") != 0;
}

static kvr_status keep_endpoint(kvr_zsocket *zsocket, const char *endpoint, char **bound,
                                kvr_error *error) {
    zsocket->endpoint = strdup(endpoint);
    if (zsocket->endpoint) {
        kvr_list_append(&bound_sockets, &zsocket->link);
    }
    *bound = zsocket->endpoint ? strdup(endpoint) : NULL;
    return *bound ? KVR_OK : kvr_fail(error, KVR_ENOMEM, "no memory to bind %s", endpoint);
}

kvr_status kvr_zsocket_bind(kvr_zsocket *zsocket, const char *endpoint, char **bound,
                            kvr_error *error) {
    if (would_delete_file(endpoint)) {
        return kvr_fail(error, KVR_EIO, "cannot bind %s: a file is in the way", endpoint);
    }
    choose_family(zsocket, endpoint);
    kvr_task_wake(&zsocket->task);
    if (defers_binds && has_fixed_port(endpoint)) {
        zsocket->binder =
            (kvr_task){.base = zsocket->sockets->base, .work = bind_late, .context = zsocket};
        return keep_endpoint(zsocket, endpoint, bound, error);
    }
    /* libzmq closes sockets in the background, so the port may be ours for a moment yet. */
    int tries = kvr_now_s() < zsocket->sockets->unbound_s + 1 ? REBIND_TRIES : 0;
    while (zmq_bind(zsocket->socket, endpoint) != 0) {
        if (errno != EINTR && (errno != EADDRINUSE || tries-- == 0)) {
            return kvr_fail(error, KVR_EIO, "cannot bind %s: %s", endpoint, zmq_strerror(errno));
        }
        usleep(1000);
    }
    char name[MAX_ENDPOINT_BYTES] = "";
    zmq_getsockopt(zsocket->socket, ZMQ_LAST_ENDPOINT, name, &(size_t){sizeof name});
    return keep_endpoint(zsocket, name, bound, error);
}

/* ---- Messages ------------------------------------------------------------------------------ */

int kvr_zsocket_send(kvr_zsocket *zsocket, const kvr_text *frames, size_t count) {
    int failure = 0;
    for (size_t i = 0; i < count; i++) {
        int flags = ZMQ_DONTWAIT | (i + 1 < count ? ZMQ_SNDMORE : 0);
        size_t size = frames[i].size;
        while (zmq_send(zsocket->socket, size > 0 ? frames[i].data : "", size, flags) < 0) {
            if (errno == EINTR) {
                continue;
            }
            if (i == 0 || size == 0) {
                return errno;
            }
            failure = errno;
            size = 0; /* a message that has begun must end, or the next would join it */
        }
    }
    return failure;
}

static bool receive_frame(kvr_zsocket *zsocket, zmq_msg_t *frame) {
    while (zmq_msg_recv(frame, zsocket->socket, ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

bool kvr_zsocket_receive(kvr_zsocket *zsocket, kvr_message *message) {
    message->count = 0;
    for (bool more = true; more;) {
        zmq_msg_t *frame = &message->parts[message->count % KVR_MAX_FRAMES];
        if (message->count++ < KVR_MAX_FRAMES) {
            zmq_msg_init(frame);
        }
        if (!receive_frame(zsocket, frame)) {
            kvr_message_release(message);
            return false;
        }
        more = zmq_msg_more(frame);
    }
    return true;
}

void kvr_message_release(kvr_message *message) {
    for (size_t i = 0; i < KVR_MIN(message->count, (size_t)KVR_MAX_FRAMES); i++) {
        zmq_msg_close(&message->parts[i]);
    }
}

kvr_text kvr_message_frame(kvr_message *message, size_t from_end) {
    if (from_end >= KVR_MIN(message->count, (size_t)KVR_MAX_FRAMES)) {
        return (kvr_text){0};
    }
    zmq_msg_t *frame = &message->parts[(message->count - 1 - from_end) % KVR_MAX_FRAMES];
    return (kvr_text){zmq_msg_data(frame), zmq_msg_size(frame)};
}

bool kvr_message_seq(kvr_message *message, size_t from_end, uint64_t *seq) {
    kvr_text frame = kvr_message_frame(message, from_end);
    if (frame.size != sizeof *seq) {
        return false;
    }
    memcpy(seq, frame.data, sizeof *seq);
    *seq = be64toh(*seq);
    return true;
}

/* ---- Subscribers --------------------------------------------------------------------------- */

kvr_status kvr_subscriber_open(kvr_subscriber *subscriber, kvr_sockets *sockets,
                               const kvr_subscriber_config *config, kvr_error *error) {
    kvr_status status = kvr_zsocket_init(&subscriber->messages, sockets, ZMQ_SUB,
                                         config->on_message, config->context, error);
    if (status != KVR_OK) {
        return status;
    }
    char address[48];
    snprintf(address, sizeof address, "inproc://monitor-%" PRIu64, sockets->monitors++);
    const char *topic = config->topic ? config->topic : "";
    if (zmq_setsockopt(subscriber->messages.socket, ZMQ_SUBSCRIBE, topic, strlen(topic)) != 0 ||
        zmq_socket_monitor(subscriber->messages.socket, address, config->reports) != 0) {
        return fail_to_open(error);
    }
    status = kvr_zsocket_init(&subscriber->monitor, sockets, ZMQ_PAIR, config->on_report,
                              config->context, error);
    if (status != KVR_OK) {
        return status;
    }
    /* A full queue of reports would block libzmq's one thread, and so every socket. */
    kvr_zsocket_set(&subscriber->monitor, ZMQ_RCVHWM, 0);
    return kvr_zsocket_connect(&subscriber->monitor, address, error);
}

void kvr_subscriber_close(kvr_subscriber *subscriber) {
    if (subscriber->messages.socket) { /* and so would a report that has no reader */
        zmq_socket_monitor(subscriber->messages.socket, NULL, 0);
    }
    kvr_zsocket_close(&subscriber->monitor);
    kvr_zsocket_close(&subscriber->messages);
}

int kvr_subscriber_report(kvr_subscriber *subscriber, uint32_t *value) {
    kvr_message message;
    if (!kvr_zsocket_receive(&subscriber->monitor, &message)) {
        return 0;
    }
    uint16_t event = 0;
    kvr_text report = kvr_message_frame(&message, 1);
    if (report.size == sizeof event + sizeof *value) {
        memcpy(&event, report.data, sizeof event);
        memcpy(value, report.data + sizeof event, sizeof *value);
    }
    kvr_message_release(&message);
    return event;
}
