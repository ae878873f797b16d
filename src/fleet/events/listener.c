/* A bound socket, shared by the sources whose engines connect to it. */
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/events/intake.h"

struct kvr_listener {
    kvr_sockets *sockets;
    kvr_link link;
    char *asked; /* the endpoint as it was given */
    char *bound;
    kvr_subscriber subscriber;
    KVR_ARRAY(kvr_source *) sources; /* by topic, then by rank */
    KVR_ARRAY(uint64_t) connections; /* by descriptor: a number for each that is open, or 0 */
    uint64_t accepted;
    kvr_sender_fn on_sender;
    void *context;
    kvr_limiter log;
};

/* ---- Sources by sender --------------------------------------------------------------------- */

static bool comes_before(const kvr_source *source, kvr_text topic, uint32_t dp_rank) {
    size_t size = strlen(source->topic);
    if (size != topic.size) {
        return size < topic.size;
    }
    int order = memcmp(source->topic, topic.data, size);
    return order != 0 ? order < 0 : source->dp_rank < dp_rank;
}

static size_t place_of(const kvr_listener *listener, kvr_text topic, uint32_t dp_rank) {
    KVR_LOWER_BOUND(at, listener->sources.count,
                    comes_before(listener->sources.items[at], topic, dp_rank));
    return at;
}

/* With no rank, the topic's first source. */
static kvr_source *find_source(const kvr_listener *listener, kvr_text topic, bool has_rank,
                               uint32_t dp_rank) {
    size_t at = place_of(listener, topic, has_rank ? dp_rank : 0);
    kvr_source *source = at < listener->sources.count ? listener->sources.items[at] : NULL;
    bool fits = source && kvr_text_is(topic, source->topic);
    return fits && (!has_rank || source->dp_rank == dp_rank) ? source : NULL;
}

static void report_sender(kvr_listener *listener, kvr_text topic, uint32_t dp_rank) {
    char name[KVR_MAX_NAME_BYTES + 1];
    if (listener->on_sender && topic.size < sizeof name && !memchr(topic.data, 0, topic.size)) {
        memcpy(name, topic.data, topic.size);
        name[topic.size] = '\0';
        listener->on_sender(listener->context, name, dp_rank);
    }
}

static kvr_source *find_sender(kvr_listener *listener, kvr_message *message, double now_s) {
    kvr_text topic = kvr_message_frame(message, 2);
    kvr_text payload = kvr_message_frame(message, 0);
    uint32_t rank;
    kvr_source *source =
        kvr_payload_rank_hint(payload, &rank) ? find_source(listener, topic, true, rank) : NULL;
    if (source) {
        return source;
    }
    bool has_rank = kvr_payload_rank(payload, &rank);
    if (!find_source(listener, topic, has_rank, rank)) {
        report_sender(listener, topic, has_rank ? rank : 0);
    }
    source = find_source(listener, topic, has_rank, rank);
    if (!source) {
        topic.size = KVR_MIN(topic.size, 200);
        kvr_log_limited(&listener->log, now_s, KVR_LOG_WARN,
                        "%s: dropped a batch with topic \"%.*s\" and rank %u. Register a worker "
                        "with those to follow it",
                        listener->bound, KVR_TEXT_ARG(topic), rank);
    }
    return source;
}

/* ---- Connections --------------------------------------------------------------------------- */

static void note_accepted(kvr_listener *listener, uint32_t fd) {
    while (listener->connections.count <= fd) {
        if (!KVR_PUSH(listener->connections, 0)) {
            return; /* its senders will show as not connected */
        }
    }
    listener->connections.items[fd] = ++listener->accepted;
}

static uint64_t connection_at(const kvr_listener *listener, uint32_t fd) {
    return fd < listener->connections.count ? listener->connections.items[fd] : 0;
}

static void note_closed(kvr_listener *listener, uint32_t fd, double now_s) {
    uint64_t connection = connection_at(listener, fd);
    if (connection == 0) {
        return;
    }
    listener->connections.items[fd] = 0;
    for (size_t i = 0; i < listener->sources.count; i++) {
        if (listener->sources.items[i]->share.connection == connection) {
            kvr_source_set_connected(listener->sources.items[i], false, now_s);
        }
    }
}

static bool on_report(void *context, double now_s) {
    kvr_listener *listener = context;
    uint32_t fd = 0;
    int report = kvr_subscriber_report(&listener->subscriber, &fd);
    if (report == ZMQ_EVENT_ACCEPTED) {
        note_accepted(listener, fd);
    } else if (report == ZMQ_EVENT_DISCONNECTED) {
        note_closed(listener, fd, now_s);
    }
    return report != 0;
}

/* Only a message says which connection is whose. */
static void note_connection(kvr_source *source, kvr_message *message, double now_s) {
    kvr_listener *listener = source->share.listener;
    uint32_t fd = (uint32_t)zmq_msg_get(&message->parts[2], ZMQ_SRCFD);
    while (connection_at(listener, fd) == 0 && on_report(listener, now_s)) {
        kvr_task_wake(&listener->subscriber.monitor.task);
    }
    uint64_t connection = connection_at(listener, fd);
    if (connection != 0 && connection != source->share.connection) {
        source->share.connection = connection;
        kvr_source_set_connected(source, false, now_s);
        kvr_source_set_connected(source, true, now_s);
    }
}

static bool on_message(void *context, double now_s) {
    kvr_listener *listener = context;
    kvr_message message;
    if (!kvr_zsocket_receive(&listener->subscriber.messages, &message)) {
        return false;
    }
    if (message.count != 3) { /* whoever sent it will show a gap, if it took a number */
        listener->sockets->closed_counts.bad_frames++;
        kvr_log_limited(&listener->log, now_s, KVR_LOG_WARN,
                        "%s: dropped a message of %zu frames. An engine's events have 3",
                        listener->bound, message.count);
    }
    kvr_source *source = message.count == 3 ? find_sender(listener, &message, now_s) : NULL;
    if (source) {
        note_connection(source, &message, now_s);
        kvr_source_take(source, &message, now_s);
    }
    kvr_message_release(&message);
    return true;
}

/* ---- Sharing ------------------------------------------------------------------------------- */

static void close_if_unused(kvr_listener *listener) {
    if (listener->on_sender || listener->sources.count > 0) {
        return;
    }
    kvr_list_remove(&listener->sockets->listeners, &listener->link);
    kvr_subscriber_close(&listener->subscriber);
    free(listener->sources.items);
    free(listener->connections.items);
    free(listener->asked);
    free(listener->bound);
    free(listener);
}

static kvr_status bind_socket(kvr_listener *listener, kvr_error *error) {
    kvr_subscriber_config config = {.on_message = on_message,
                                    .on_report = on_report,
                                    .context = listener,
                                    .reports = ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED};
    kvr_status status =
        kvr_subscriber_open(&listener->subscriber, listener->sockets, &config, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_zsocket_set(&listener->subscriber.messages, ZMQ_RCVHWM, KVR_QUEUED_BATCHES);
    kvr_zsocket_set(&listener->subscriber.messages, ZMQ_BACKLOG, 4096); /* a fleet comes at once */
    return kvr_zsocket_bind(&listener->subscriber.messages, listener->asked, &listener->bound,
                            error);
}

static kvr_status find_or_bind(kvr_sockets *sockets, const char *endpoint, kvr_listener **out,
                               kvr_error *error) {
    for (kvr_link *link = sockets->listeners.first; link; link = link->next) {
        *out = KVR_OWNER(link, kvr_listener, link);
        if (strcmp((*out)->asked, endpoint) == 0 || strcmp((*out)->bound, endpoint) == 0) {
            return KVR_OK;
        }
    }
    kvr_listener *listener = calloc(1, sizeof *listener);
    char *asked = kvr_text_dup(kvr_text_of(endpoint));
    if (!listener || !asked) {
        free(listener);
        free(asked);
        return kvr_fail(error, KVR_ENOMEM, "no memory to bind %s", endpoint);
    }
    listener->sockets = sockets;
    listener->asked = asked;
    kvr_list_append(&sockets->listeners, &listener->link);
    kvr_status status = bind_socket(listener, error);
    if (status != KVR_OK) {
        close_if_unused(listener);
        return status;
    }
    *out = listener;
    return KVR_OK;
}

kvr_status kvr_share_open(kvr_source *source, kvr_error *error) {
    kvr_listener *listener;
    kvr_status status = find_or_bind(source->sockets, source->endpoint, &listener, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_text topic = kvr_text_of(source->topic);
    if (find_source(listener, topic, true, source->dp_rank)) {
        return kvr_fail(error, KVR_EEXIST, "%s already has a source with topic \"%s\" and rank %u",
                        listener->bound, source->topic, source->dp_rank);
    }
    if (!KVR_RESERVE(listener->sources, listener->sources.count + 1)) {
        close_if_unused(listener);
        return kvr_fail(error, KVR_ENOMEM, "no memory for a source");
    }
    size_t at = place_of(listener, topic, source->dp_rank);
    KVR_INSERT(listener->sources, at, source);
    source->share.listener = listener;
    return KVR_OK;
}

void kvr_share_close(kvr_source *source) {
    kvr_listener *listener = source->share.listener;
    if (listener) {
        size_t at = place_of(listener, kvr_text_of(source->topic), source->dp_rank);
        KVR_ERASE(listener->sources, at);
        close_if_unused(listener);
    }
}

kvr_status kvr_listener_open(kvr_sockets *sockets, const char *endpoint, kvr_sender_fn on_sender,
                             void *context, kvr_listener **listener, kvr_error *error) {
    *listener = NULL;
    kvr_listener *found = NULL;
    kvr_status status = kvr_endpoint_check(endpoint, true, error);
    status = status != KVR_OK ? status : find_or_bind(sockets, endpoint, &found, error);
    if (status != KVR_OK) {
        return status;
    }
    if (found->on_sender) {
        return kvr_fail(error, KVR_EEXIST, "%s is given twice", endpoint);
    }
    found->on_sender = on_sender;
    found->context = context;
    *listener = found;
    return KVR_OK;
}

void kvr_listener_close(kvr_listener *listener) {
    if (listener) {
        listener->on_sender = NULL;
        close_if_unused(listener);
    }
}

const char *kvr_listener_endpoint(const kvr_listener *listener) {
    return listener->bound;
}
