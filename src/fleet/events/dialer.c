#include "core/base/bounds.h"
#include "fleet/events/intake.h"

static const double REDIAL_S = 0.5;

/* libzmq reports no disconnection that it was asked for. */
void kvr_dialer_reconnect(kvr_source *source, double now_s) {
    kvr_dialer *dialer = &source->dialer;
    dialer->redial_s = 0;
    zmq_disconnect(dialer->subscriber.messages.socket, source->endpoint);
    kvr_source_set_connected(source, false, now_s);
    kvr_zsocket_connect(&dialer->subscriber.messages, source->endpoint, NULL);
}

/* libzmq drops a peer that breaks the protocol or sends too large a frame, and never retries. */
static void redial(kvr_source *source, double now_s) {
    kvr_dialer *dialer = &source->dialer;
    kvr_log_limited(&dialer->log, now_s, KVR_LOG_WARN,
                    "%s: %s is no ZMQ publisher, or sent a message of over %d MiB", source->name,
                    source->endpoint, KVR_MAX_MESSAGE_BYTES >> 20);
    source->sequencer.counts.bad_frames++;
    kvr_dialer_reconnect(source, now_s);
}

static bool on_report(void *context, double now_s) {
    kvr_source *source = context;
    kvr_dialer *dialer = &source->dialer;
    uint32_t unused;
    int report = kvr_subscriber_report(&dialer->subscriber, &unused);
    if (report != 0) {
        dialer->redial_s = report == ZMQ_EVENT_DISCONNECTED ? now_s + REDIAL_S : 0;
        kvr_source_set_connected(source, report == ZMQ_EVENT_HANDSHAKE_SUCCEEDED, now_s);
    } else if (dialer->redial_s > now_s) {
        kvr_task_wake_in(&dialer->subscriber.monitor.task, dialer->redial_s - now_s);
    } else if (dialer->redial_s > 0) {
        redial(source, now_s);
    }
    return report != 0;
}

/* libzmq's reading side tells the receiving thread of its progress only every half a queue. So a
 * queue may be shortened only while a message waits, whose reading makes that report, and may never
 * be lengthened: otherwise each side would wait for the other. */
static void shorten_queue(kvr_dialer *dialer) {
    kvr_zsocket *messages = &dialer->subscriber.messages;
    int events = 0;
    zmq_getsockopt(messages->socket, ZMQ_EVENTS, &events, &(size_t){sizeof events});
    if (events & ZMQ_POLLIN) {
        dialer->has_short_queue = true;
        kvr_zsocket_set(messages, ZMQ_RCVHWM, KVR_QUEUED_LARGE_BATCHES);
    }
}

static bool on_message(void *context, double now_s) {
    kvr_source *source = context;
    kvr_message message;
    if (source->largest_bytes > KVR_QUEUED_BYTES / KVR_QUEUED_BATCHES &&
        !source->dialer.has_short_queue) {
        shorten_queue(&source->dialer);
    }
    if (!kvr_zsocket_receive(&source->dialer.subscriber.messages, &message)) {
        return false;
    }
    /* If it came over a new connection, the report of that was sent first, and must count first. */
    while (!source->connected && on_report(source, now_s)) {
        kvr_task_wake(&source->dialer.subscriber.monitor.task);
    }
    kvr_source_take(source, &message, now_s);
    kvr_message_release(&message);
    return true;
}

kvr_status kvr_dialer_open(kvr_source *source, kvr_error *error) {
    kvr_subscriber *subscriber = &source->dialer.subscriber;
    kvr_subscriber_config config = {.on_message = on_message,
                                    .on_report = on_report,
                                    .context = source,
                                    .reports = ZMQ_EVENT_HANDSHAKE_SUCCEEDED |
                                               ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED,
                                    .topic = source->topic};
    kvr_status status = kvr_subscriber_open(subscriber, source->sockets, &config, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_zsocket_set(&subscriber->messages, ZMQ_RCVHWM, KVR_QUEUED_BATCHES);
    return kvr_zsocket_connect(&subscriber->messages, source->endpoint, error);
}

void kvr_dialer_close(kvr_source *source) {
    kvr_subscriber_close(&source->dialer.subscriber);
}
