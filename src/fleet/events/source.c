#include <endian.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/events/intake.h"
#include "io/net/descriptors.h"

enum { MAX_QUEUED_REPLIES = 2048, ASSUMED_BATCH_BYTES = 256 << 10 };

static const double CONNECT_GRACE_S = 3;

static bool on_reply(void *context, double now_s);

/* Past this many replies in libzmq an older engine drops some, and they are asked for again. */
static int replay_queue_length(const kvr_source *source) {
    size_t fit =
        KVR_QUEUED_BYTES / (source->largest_bytes ? source->largest_bytes : ASSUMED_BATCH_BYTES);
    return (int)KVR_MAX(KVR_MIN(fit, (size_t)MAX_QUEUED_REPLIES), (size_t)KVR_QUEUED_LARGE_BATCHES);
}

static kvr_text payload_of(kvr_source *source, kvr_message *message) {
    kvr_text payload = kvr_message_frame(message, 0);
    source->largest_bytes = KVR_MAX(source->largest_bytes, payload.size);
    return payload;
}

/* Each request has its own socket, so no reply to an earlier one can pass for its own. If the
 * request cannot be made, its deadline settles the matter. */
static void request_replay(kvr_source *source, double now_s) {
    kvr_error error;
    kvr_status status =
        kvr_zsocket_init(&source->replay, source->sockets, ZMQ_DEALER, on_reply, source, &error);
    if (status == KVR_OK) {
        kvr_zsocket_set(&source->replay, ZMQ_RCVHWM, replay_queue_length(source));
        status = kvr_zsocket_connect(&source->replay, source->replay_endpoint, &error);
    }
    if (status != KVR_OK) {
        kvr_log_limited(&source->link_log, now_s, KVR_LOG_WARN, "%s: %s", source->name,
                        error.message);
        kvr_zsocket_close(&source->replay);
        return;
    }
    uint64_t from = htobe64(source->sequencer.replay.from);
    kvr_zsocket_send(&source->replay, (kvr_text[]){{0}, {(const char *)&from, sizeof from}}, 2);
}

/* Brings the replay socket and the timer in line with the sequencer. */
static void follow(kvr_source *source, double now_s) {
    const kvr_replay *replay = &source->sequencer.replay;
    bool is_new = replay->serial != source->replay_serial;
    if (source->replay.socket && (is_new || !replay->active)) {
        kvr_zsocket_close(&source->replay);
    }
    source->replay_serial = replay->serial;
    if (is_new && replay->active) {
        request_replay(source, now_s);
    }
    double due_s = kvr_sequencer_due_s(&source->sequencer);
    if (due_s < source->timer_s) { /* a timer that is early does no harm */
        source->timer_s = due_s;
        kvr_task_wake_in(&source->stepper, due_s - now_s);
    }
}

/* Returns true if it may have more to do. */
static bool step(kvr_source *source, double now_s) {
    bool stepped = kvr_sequencer_step(&source->sequencer, now_s, !source->replay.task.queued);
    follow(source, now_s);
    return stepped;
}

static bool on_step(void *context, double now_s) {
    kvr_source *source = context;
    source->timer_s = INFINITY;
    return step(source, now_s);
}

static void after_input(kvr_source *source, double now_s) {
    if (step(source, now_s)) {
        kvr_task_wake(&source->stepper);
    }
}

static bool on_reply(void *context, double now_s) {
    kvr_source *source = context;
    kvr_message message;
    if (kvr_zsocket_receive(&source->replay, &message)) {
        uint64_t seq;
        /* Releases differ in what comes before these two frames. */
        seq = kvr_message_seq(&message, 1, &seq) ? seq : KVR_REPLAY_END;
        kvr_sequencer_replayed(&source->sequencer, seq, payload_of(source, &message), now_s);
        kvr_message_release(&message);
        kvr_task_wake(&source->replay.task);
    }
    after_input(source, now_s);
    return false; /* it has woken itself, unless the replay is over */
}

void kvr_source_take(kvr_source *source, kvr_message *message, double now_s) {
    uint64_t seq;
    source->message_s = now_s;
    if (message->count == 3 && kvr_message_seq(message, 1, &seq) && seq != KVR_REPLAY_END) {
        kvr_sequencer_live(&source->sequencer, seq, payload_of(source, message), now_s);
    } else {
        kvr_sequencer_garbled(&source->sequencer, now_s);
    }
    after_input(source, now_s);
}

void kvr_source_set_connected(kvr_source *source, bool connected, double now_s) {
    if (connected == source->connected) {
        return;
    }
    if (connected) {
        kvr_sequencer_connected(&source->sequencer, now_s);
    } else {
        kvr_sequencer_disconnected(&source->sequencer, now_s);
        kvr_log_limited(&source->link_log, now_s, KVR_LOG_WARN,
                        "%s: the connection for its events closed; waiting for it at %s",
                        source->name, source->endpoint);
    }
    source->connected = connected;
    source->ever_connected = true;
    source->link_changed_s = now_s;
    follow(source, now_s);
    kvr_task_wake(&source->stepper);
    if (source->on_link) {
        source->on_link(source->sequencer.context);
    }
}

/* ---- Opening and closing ------------------------------------------------------------------- */

static bool copy_names(kvr_source *source, const kvr_source_config *config) {
    source->name = kvr_text_dup(kvr_text_of(config->name ? config->name : config->endpoint));
    source->endpoint = kvr_text_dup(kvr_text_of(config->endpoint));
    source->replay_endpoint = kvr_text_dup(kvr_text_of(config->replay_endpoint));
    source->topic = kvr_text_dup(kvr_text_of(config->topic));
    source->sequencer.name = source->name;
    return source->name && source->endpoint && source->replay_endpoint && source->topic;
}

/* libzmq takes a connection's descriptor later, and again whenever one is free. Sources that had
 * them all would leave no way to ask for one of them to be closed. */
static kvr_status book_descriptors(kvr_source *source, const kvr_source_config *config,
                                   kvr_error *error) {
    uint32_t wanted = (config->bind ? 1U : 4U) + (config->replay_endpoint ? 2U : 0U);
    kvr_status status = kvr_descriptors_book(wanted, error);
    source->booked_descriptors = status == KVR_OK ? wanted : 0;
    return status;
}

static kvr_status start(kvr_source *source, const kvr_source_config *config, kvr_error *error) {
    source->dp_rank = config->dp_rank;
    source->on_link = config->on_link;
    source->link_changed_s = kvr_now_s();
    source->message_s = NAN;
    source->timer_s = INFINITY;
    source->stepper = (kvr_task){.base = source->sockets->base, .work = on_step, .context = source};
    source->sequencer.handler = config->handler;
    source->sequencer.context = config->context;
    source->sequencer.has_replay = config->replay_endpoint != NULL;
    if (!copy_names(source, config)) {
        return kvr_fail(error, KVR_ENOMEM, "no memory for a source");
    }
    return config->bind ? kvr_share_open(source, error) : kvr_dialer_open(source, error);
}

kvr_status kvr_source_open(kvr_sockets *sockets, const kvr_source_config *config,
                           kvr_source **source, kvr_error *error) {
    *source = NULL;
    kvr_status status = kvr_endpoint_check(config->endpoint, config->bind, error);
    if (status == KVR_OK && config->replay_endpoint) {
        status = kvr_endpoint_check(config->replay_endpoint, false, error);
    }
    if (status != KVR_OK) {
        return status;
    }
    kvr_source *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return kvr_fail(error, KVR_ENOMEM, "no memory for a source");
    }
    opened->sockets = sockets;
    kvr_list_append(&sockets->sources, &opened->link);
    status = book_descriptors(opened, config, error);
    status = status != KVR_OK ? status : start(opened, config, error);
    if (status != KVR_OK) {
        kvr_source_close(opened);
        return status;
    }
    *source = opened;
    return KVR_OK;
}

static void add_counts(kvr_stream_counts *sum, const kvr_stream_counts *counts) {
    sum->batches += counts->batches;
    sum->replayed += counts->replayed;
    sum->missed += counts->missed;
    sum->repeated += counts->repeated;
    sum->restarts += counts->restarts;
    sum->losses += counts->losses;
    sum->failed_replays += counts->failed_replays;
    sum->bad_frames += counts->bad_frames;
    sum->disconnects += counts->disconnects;
}

void kvr_source_close(kvr_source *source) {
    if (!source) {
        return;
    }
    add_counts(&source->sockets->closed_counts, &source->sequencer.counts);
    kvr_list_remove(&source->sockets->sources, &source->link);
    kvr_descriptors_release(source->booked_descriptors);
    kvr_dialer_close(source);
    kvr_share_close(source);
    kvr_zsocket_close(&source->replay);
    kvr_task_cancel(&source->stepper);
    kvr_sequencer_close(&source->sequencer);
    free(source->name);
    free(source->endpoint);
    free(source->replay_endpoint);
    free(source->topic);
    free(source);
}

/* ---- Status and position ------------------------------------------------------------------- */

void kvr_source_get_status(const kvr_source *source, kvr_source_status *status) {
    const kvr_sequencer *sequencer = &source->sequencer;
    const kvr_listener *listener = source->share.listener;
    double now_s = kvr_now_s();
    double link_age_s = now_s - source->link_changed_s;
    *status = (kvr_source_status){
        .endpoint = listener ? kvr_listener_endpoint(listener) : source->endpoint,
        .connected = source->connected,
        .replaying = sequencer->replay.active,
        .caught_up = kvr_sequencer_caught_up(sequencer) &&
                     (source->ever_connected || link_age_s >= CONNECT_GRACE_S),
        .trusted =
            !sequencer->distrusted && !sequencer->trust_due && sequencer->doubt == KVR_DOUBT_NONE,
        .has_seq = sequencer->position.next_seq > 0,
        .last_seq = sequencer->position.next_seq - 1,
        .message_age_s = now_s - source->message_s,
        .link_age_s = link_age_s,
        .held_bytes = sequencer->held.bytes,
        .counts = sequencer->counts,
    };
}

void kvr_source_get_totals(const kvr_sockets *sockets, kvr_stream_counts *totals) {
    *totals = sockets->closed_counts;
    for (kvr_link *link = sockets->sources.first; link; link = link->next) {
        add_counts(totals, &KVR_OWNER(link, kvr_source, link)->sequencer.counts);
    }
}

const kvr_position *kvr_source_position(const kvr_source *source) {
    return &source->sequencer.position;
}

void kvr_source_pause(kvr_source *source) {
    kvr_sequencer_pause(&source->sequencer);
    follow(source, kvr_now_s());
}

void kvr_source_resume(kvr_source *source, const kvr_position *position) {
    kvr_sequencer_resume(&source->sequencer, position);
    follow(source, kvr_now_s());
    kvr_task_wake(&source->stepper);
}

void kvr_source_suspect(kvr_source *source) {
    if (source->sequencer.paused) {
        return;
    }
    kvr_position position = source->sequencer.position;
    kvr_source_resume(source, &position);
    if (!source->share.listener) {
        kvr_dialer_reconnect(source, kvr_now_s());
    }
}

bool kvr_source_is_connected(const kvr_source *source) {
    return source->connected;
}

void kvr_source_vouch(kvr_source *source) {
    kvr_sequencer_vouch(&source->sequencer);
    kvr_task_wake(&source->stepper);
}
