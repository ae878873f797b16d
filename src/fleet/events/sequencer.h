/* sequencer.h: puts one sender's batches in order, and decides what a gap or a repeat means.
 *
 * It has no socket and no clock. Its caller reports what arrives, calls kvr_sequencer_step until
 * that returns false, and then makes the request that `replay` describes, if that has changed. */
#ifndef KVR_FLEET_EVENTS_SEQUENCER_H
#define KVR_FLEET_EVENTS_SEQUENCER_H

#include "core/base/log.h"
#include "fleet/events/backlog.h"
#include "io/zmq/stream.h"

enum {
    KVR_REPLAY_DEADLINE_MS = 2500,
    KVR_OUTAGE_MS = 1000, /* a sender that is gone for longer is not trusted */
    KVR_MAX_HELD_BATCHES = 16384,
    KVR_MAX_HELD_BYTES = 16 << 20
};

#define KVR_REPLAY_END UINT64_MAX /* the number on a replay's end marker */

/* Whether the process that sent the last batch is known to be the one that sends now. Either doubt
 * withholds trust. They differ in what a replay that proves nothing leads to. */
typedef enum {
    KVR_DOUBT_NONE,
    KVR_DOUBT_SLIGHT, /* a brief reconnect: assume the same process, unless disproved */
    KVR_DOUBT_GRAVE   /* an outage or a saved position: assume a restart, unless disproved */
} kvr_doubt;

typedef struct {
    bool active;
    uint64_t serial; /* new with each request. Replies to earlier ones must be dropped */
    uint64_t from;
    bool anchored;      /* `from` is the last batch seen, whose bytes show who answers */
    uint64_t reply_seq; /* the least that the next reply can have */
    uint64_t recovered; /* by this request */
    double deadline_s;
    double retry_s; /* when a request that has gone quiet is made again */
} kvr_replay;

typedef struct {
    /* The caller sets these, and zeroes the rest. */
    const char *name;
    kvr_stream_handler handler;
    void *context;
    bool has_replay;

    kvr_position position;
    kvr_stream_counts counts;
    kvr_replay replay;
    kvr_backlog held;
    uint64_t live_end;    /* one past the newest live batch */
    uint64_t abandon_end; /* no batch before this one is asked for again */
    kvr_doubt doubt;
    bool distrusted; /* as the handler was last told */
    bool trust_due;  /* a saved position is new, so the handler is told either way */
    bool paused;
    bool probe_due;       /* ask even with no gap, as an idle engine shows nothing by itself */
    bool replay_is_wrong; /* it contradicted the live stream, so it is off until a reconnect */
    bool is_down;
    double down_since_s;
    double now_s;
    kvr_limiter loss_log;
    kvr_limiter restart_log;
    kvr_limiter replay_log;
} kvr_sequencer;

/* Frees what it holds. */
void kvr_sequencer_close(kvr_sequencer *sequencer);

void kvr_sequencer_live(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload, double now_s);

/* A reply to the current request, or with KVR_REPLAY_END its end. */
void kvr_sequencer_replayed(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload, double now_s);

/* A live message had no number. It may have held a removal. */
void kvr_sequencer_garbled(kvr_sequencer *sequencer, double now_s);

/* These five call no handler. */
void kvr_sequencer_connected(kvr_sequencer *sequencer, double now_s);
void kvr_sequencer_disconnected(kvr_sequencer *sequencer, double now_s);
void kvr_sequencer_pause(kvr_sequencer *sequencer);
void kvr_sequencer_resume(kvr_sequencer *sequencer, const kvr_position *position);
void kvr_sequencer_vouch(kvr_sequencer *sequencer);

/* Does one thing that is due, such as delivering a held batch. Returns false if nothing was. A
 * replay is only late if `replies_read` says that none of it waits on the caller's side. */
bool kvr_sequencer_step(kvr_sequencer *sequencer, double now_s, bool replies_read);

/* When a step will next be due though nothing arrives. INFINITY if never. */
double kvr_sequencer_due_s(const kvr_sequencer *sequencer);

/* No replay is under way or due, and no batch waits. */
bool kvr_sequencer_caught_up(const kvr_sequencer *sequencer);

#endif
