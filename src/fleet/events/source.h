/* source.h: one engine rank's event stream, received over ZMQ and put in order.
 *
 * A source skips repeats, fills gaps by replay and notices restarts. It logs each error itself,
 * with what to do. Its callbacks run from the event loop, a bounded slice at a time, and never
 * from inside a function of this file, except `on_link` from kvr_source_suspect. */
#ifndef KVR_FLEET_EVENTS_SOURCE_H
#define KVR_FLEET_EVENTS_SOURCE_H

#include "io/zmq/sockets.h"
#include "io/zmq/stream.h"

typedef struct kvr_source kvr_source;

typedef struct {
    const char *name;            /* for the log, such as "worker 3/0"; NULL is the endpoint */
    const char *endpoint;        /* where the engine publishes */
    const char *replay_endpoint; /* or NULL */
    /* For an engine that connects out. Sources that bind the same endpoint share its socket, and
     * each takes the batches that have its `topic` and `dp_rank`. */
    bool bind;
    const char *topic; /* NULL is the empty topic if it binds, and every topic if it connects */
    uint32_t dp_rank;
    kvr_stream_handler handler;
    void (*on_link)(void *context); /* NULL, or runs when `connected` has changed */
    void *context;
} kvr_source_config;

typedef struct {
    const char *endpoint; /* with the port that a bind to * or 0 got; lasts as long as the source */
    bool connected;       /* if it binds: the connection that last brought a batch is still open */
    bool replaying;
    /* No replay is under way or due. One that cannot connect counts as caught up after 3 s. */
    bool caught_up;
    bool trusted; /* as the handler's `trust` says */
    bool has_seq;
    uint64_t last_seq;    /* if `has_seq`: the last that was delivered, or given up */
    double message_age_s; /* NaN before any */
    double link_age_s;    /* since `connected` last changed, or the source opened */
    uint64_t held_bytes;  /* waiting behind a gap */
    kvr_stream_counts counts;
} kvr_source_status;

/* Copies `config`. Nothing has to listen yet: it keeps trying. Fails with KVR_EINVAL for a bad
 * address, KVR_EEXIST if a source has that bound endpoint, topic and rank, KVR_ELIMIT if sockets
 * or descriptors ran out, and KVR_EIO if it cannot bind. */
kvr_status kvr_source_open(kvr_sockets *sockets, const kvr_source_config *config,
                           kvr_source **source, kvr_error *error);

/* Accepts NULL. */
void kvr_source_close(kvr_source *source);

void kvr_source_get_status(const kvr_source *source, kvr_source_status *status);

/* The sum over every source that `sockets` has ever had. */
void kvr_source_get_totals(const kvr_sockets *sockets, kvr_stream_counts *totals);

/* What the callbacks have been given so far. It lasts as long as the source, and moves with it. */
const kvr_position *kvr_source_position(const kvr_source *source);

/* Stops the callbacks until kvr_source_resume. What arrives meanwhile waits in a bounded queue. */
void kvr_source_pause(kvr_source *source);

/* Goes on, from `position` unless that is NULL; the source need not be paused. It is then not
 * trusted until it proves that the same process still sends and nothing is missing: within 3 s by a
 * replay whose first batch is the last one seen, or without a replay endpoint by its first live
 * batch, whenever that comes. If that fails, it calls `lost` or `restart`. */
void kvr_source_resume(kvr_source *source, const kvr_position *position);

/* Call it after kvr_source_resume if `position` was current at some moment since the source last
 * connected. A source with no replay endpoint then needs no batch to be trusted. */
void kvr_source_vouch(kvr_source *source);

/* Batches seem to be going missing. It withholds trust as kvr_source_resume does, and connects
 * again if it is the side that connects. */
void kvr_source_suspect(kvr_source *source);

bool kvr_source_is_connected(const kvr_source *source);

/* Keeps an endpoint bound, and reports the senders that no source has claimed. */
typedef struct kvr_listener kvr_listener;

/* Runs for each unclaimed batch. If it opens a source for the sender, that source gets the batch.
 * `topic` is the sender's own text, of at most KVR_MAX_NAME_BYTES and with no zero byte. */
typedef void (*kvr_sender_fn)(void *context, const char *topic, uint32_t dp_rank);

/* Fails as kvr_source_open does, and with KVR_EEXIST if the endpoint has a listener. */
kvr_status kvr_listener_open(kvr_sockets *sockets, const char *endpoint, kvr_sender_fn on_sender,
                             void *context, kvr_listener **listener, kvr_error *error);

/* Its sources go on. Accepts NULL. */
void kvr_listener_close(kvr_listener *listener);

/* With the port that it got. A source may name the endpoint either way. */
const char *kvr_listener_endpoint(const kvr_listener *listener);

#endif
