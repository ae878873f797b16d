#include "fleet/events/publisher.h"

#include <endian.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/events/sequencer.h"
#include "io/zmq/zsocket.h"

enum {
    DEFAULT_BUFFER_BATCHES = 10000,
    DEFAULT_BUFFER_BYTES = 256 << 20,
    MAX_QUEUED_BATCHES = 100000, /* for one subscriber, as in vLLM. Past it, that one sees a gap */
    MAX_READERS = 64,            /* of the buffer at one time. Past it, the oldest is dropped */
    MAX_REQUEST_BYTES = 8192,
    MAX_IDENTITY_BYTES = 255
};

static const double RETRY_S = 0.01;
static const double STALL_S = 30; /* a reader that takes nothing for this long is dropped */

/* One replay under way. */
typedef struct {
    kvr_link link;
    uint64_t next_seq;
    uint64_t end_seq;
    double served_s;
    size_t identity_size;
    char identity[MAX_IDENTITY_BYTES];
} reader;

struct kvr_publisher {
    kvr_zsocket live;
    kvr_zsocket replay;
    char *endpoint;
    char *replay_endpoint;
    char *topic;
    bool replay_without_topic;
    kvr_backlog buffer;
    kvr_list readers;
    size_t reader_count;
    uint64_t next_seq;
    uint64_t replays;
    uint32_t subscribers;
};

static bool on_subscription(void *context, double now_s) {
    (void)now_s;
    kvr_publisher *publisher = context;
    kvr_message message;
    if (!kvr_zsocket_receive(&publisher->live, &message)) {
        return false;
    }
    kvr_text change = kvr_message_frame(&message, 0);
    if (change.size > 0 && change.data[0] == 1) {
        publisher->subscribers++;
    } else if (change.size > 0 && change.data[0] == 0 && publisher->subscribers > 0) {
        publisher->subscribers--;
    }
    kvr_message_release(&message);
    return true;
}

/* ---- Replay -------------------------------------------------------------------------------- */

static void drop_reader(kvr_publisher *publisher, kvr_link *link) {
    kvr_list_remove(&publisher->readers, link);
    publisher->reader_count--;
    free(KVR_OWNER(link, reader, link));
}

/* As in the engines, a request of any other shape gets no answer. */
static void take_request(kvr_publisher *publisher, kvr_message *request, double now_s) {
    kvr_text identity = kvr_message_frame(request, 2);
    uint64_t from;
    if (request->count != 3 || identity.size > MAX_IDENTITY_BYTES ||
        !kvr_message_seq(request, 0, &from)) {
        return;
    }
    reader *added = malloc(sizeof *added);
    if (!added) {
        return;
    }
    if (publisher->reader_count == MAX_READERS) {
        drop_reader(publisher, publisher->readers.first);
    }
    *added = (reader){.next_seq = from,
                      .end_seq = publisher->next_seq,
                      .served_s = now_s,
                      .identity_size = identity.size};
    memcpy(added->identity, identity.data, identity.size);
    kvr_list_append(&publisher->readers, &added->link);
    publisher->reader_count++;
    publisher->replays++;
}

/* With no batch, it sends the end marker. Returns 0 or an errno. */
static int send_reply(kvr_publisher *publisher, const reader *to, const kvr_kept *batch) {
    uint64_t seq = htobe64(batch ? batch->seq : KVR_REPLAY_END);
    kvr_text frames[5] = {{to->identity, to->identity_size}};
    size_t count = 2;
    if (!publisher->replay_without_topic) {
        frames[count++] = kvr_text_of(batch ? publisher->topic : NULL);
    }
    frames[count++] = (kvr_text){(const char *)&seq, sizeof seq};
    frames[count++] = batch ? kvr_kept_payload(batch) : (kvr_text){0};
    return kvr_zsocket_send(&publisher->replay, frames, count);
}

/* Sends the reader its next reply. False if it has no room for one. */
static bool serve(kvr_publisher *publisher, reader *to, double now_s) {
    const kvr_kept *batch = kvr_backlog_from(&publisher->buffer, to->next_seq);
    batch = batch && batch->seq < to->end_seq ? batch : NULL;
    int failure = send_reply(publisher, to, batch);
    if (failure == EAGAIN && now_s < to->served_s + STALL_S) {
        return false;
    }
    if (failure != 0 || !batch) {
        drop_reader(publisher, &to->link);
    } else {
        to->next_seq = batch->seq + 1;
        to->served_s = now_s;
    }
    return true;
}

static bool on_replay(void *context, double now_s) {
    kvr_publisher *publisher = context;
    kvr_message request;
    bool busy = kvr_zsocket_receive(&publisher->replay, &request);
    if (busy) {
        take_request(publisher, &request, now_s);
        kvr_message_release(&request);
    }
    for (kvr_link *link = publisher->readers.first, *next; link; link = next) {
        next = link->next;
        busy = serve(publisher, KVR_OWNER(link, reader, link), now_s) || busy;
    }
    if (!busy && publisher->readers.first) { /* a send may have taken the signal that room came */
        kvr_task_wake_in(&publisher->replay.task, RETRY_S);
    }
    return busy;
}

/* ---- Opening and sending ------------------------------------------------------------------- */

static kvr_status open_socket(kvr_zsocket *zsocket, kvr_sockets *sockets, int type,
                              kvr_work_fn work, kvr_publisher *publisher, kvr_error *error) {
    kvr_status status = kvr_zsocket_init(zsocket, sockets, type, work, publisher, error);
    if (status == KVR_OK) {
        int64_t max_bytes = MAX_REQUEST_BYTES;
        zmq_setsockopt(zsocket->socket, ZMQ_MAXMSGSIZE, &max_bytes, sizeof max_bytes);
    }
    return status;
}

static kvr_status open_live(kvr_publisher *publisher, kvr_sockets *sockets,
                            const kvr_publisher_config *config, kvr_error *error) {
    kvr_status status = kvr_endpoint_check(config->endpoint, !config->connect, error);
    status = status != KVR_OK ? status
                              : open_socket(&publisher->live, sockets, ZMQ_XPUB, on_subscription,
                                            publisher, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_zsocket_set(&publisher->live, ZMQ_SNDHWM, MAX_QUEUED_BATCHES);
    kvr_zsocket_set(&publisher->live, ZMQ_LINGER, config->linger_ms);
    kvr_zsocket_set(&publisher->live, ZMQ_XPUB_VERBOSER, 1);
    if (!config->connect) {
        return kvr_zsocket_bind(&publisher->live, config->endpoint, &publisher->endpoint, error);
    }
    publisher->endpoint = kvr_text_dup(kvr_text_of(config->endpoint));
    return publisher->endpoint ? kvr_zsocket_connect(&publisher->live, config->endpoint, error)
                               : kvr_fail(error, KVR_ENOMEM, "no memory for a publisher");
}

static kvr_status open_replay(kvr_publisher *publisher, kvr_sockets *sockets, const char *endpoint,
                              kvr_error *error) {
    kvr_status status = kvr_endpoint_check(endpoint, true, error);
    status = status != KVR_OK ? status
                              : open_socket(&publisher->replay, sockets, ZMQ_ROUTER, on_replay,
                                            publisher, error);
    if (status != KVR_OK) {
        return status;
    }
    kvr_zsocket_set(&publisher->replay, ZMQ_ROUTER_MANDATORY, 1); /* wait for a slow reader */
    return kvr_zsocket_bind(&publisher->replay, endpoint, &publisher->replay_endpoint, error);
}

kvr_status kvr_publisher_open(kvr_sockets *sockets, const kvr_publisher_config *config,
                              kvr_publisher **publisher, kvr_error *error) {
    *publisher = NULL;
    kvr_publisher *opened = calloc(1, sizeof *opened);
    char *topic = kvr_text_dup(kvr_text_of(config->topic));
    if (!opened || !topic) {
        free(opened);
        free(topic);
        return kvr_fail(error, KVR_ENOMEM, "no memory for a publisher");
    }
    opened->topic = topic;
    opened->replay_without_topic = config->replay_without_topic;
    opened->buffer.max_count =
        config->buffer_batches ? config->buffer_batches : DEFAULT_BUFFER_BATCHES;
    opened->buffer.max_bytes = config->buffer_bytes ? config->buffer_bytes : DEFAULT_BUFFER_BYTES;
    kvr_status status = open_live(opened, sockets, config, error);
    if (status == KVR_OK && config->replay_endpoint) {
        status = open_replay(opened, sockets, config->replay_endpoint, error);
    }
    if (status != KVR_OK) {
        kvr_publisher_close(opened);
        return status;
    }
    *publisher = opened;
    return KVR_OK;
}

void kvr_publisher_close(kvr_publisher *publisher) {
    if (!publisher) {
        return;
    }
    while (publisher->readers.first) {
        drop_reader(publisher, publisher->readers.first);
    }
    kvr_zsocket_close(&publisher->live);
    kvr_zsocket_close(&publisher->replay);
    kvr_backlog_clear(&publisher->buffer);
    free(publisher->endpoint);
    free(publisher->replay_endpoint);
    free(publisher->topic);
    free(publisher);
}

void kvr_publisher_skip(kvr_publisher *publisher) {
    publisher->next_seq++;
}

kvr_status kvr_publisher_withhold(kvr_publisher *publisher, kvr_text payload) {
    uint64_t seq = publisher->next_seq++;
    bool kept = !publisher->replay.socket || kvr_backlog_add(&publisher->buffer, seq, payload);
    return kept ? KVR_OK : KVR_ENOMEM;
}

kvr_status kvr_publisher_send(kvr_publisher *publisher, kvr_text payload) {
    uint64_t seq = htobe64(publisher->next_seq);
    kvr_status status = kvr_publisher_withhold(publisher, payload);
    kvr_text frames[] = {kvr_text_of(publisher->topic), {(const char *)&seq, sizeof seq}, payload};
    int failure = kvr_zsocket_send(&publisher->live, frames, 3);
    kvr_task_wake(&publisher->live.task);
    return failure != 0 ? KVR_EIO : status;
}

void kvr_publisher_get_status(const kvr_publisher *publisher, kvr_publisher_status *status) {
    *status = (kvr_publisher_status){.endpoint = publisher->endpoint,
                                     .replay_endpoint = publisher->replay_endpoint,
                                     .next_seq = publisher->next_seq,
                                     .replays = publisher->replays,
                                     .subscribers = publisher->subscribers};
}
