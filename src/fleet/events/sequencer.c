#include "fleet/events/sequencer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "core/base/array.h"
#include "core/base/text.h"

static const double DEADLINE_S = KVR_REPLAY_DEADLINE_MS / 1000.0;
static const double OUTAGE_S = KVR_OUTAGE_MS / 1000.0;
static const double QUIET_S = 0.5;
/* Each replayed batch extends the deadline by this, so a long replay that keeps pace can finish. */
static const double CREDIT_S = 0.005;

typedef enum { FORGOTTEN, SAME, DIFFERENT } likeness;

/* The same hash with the processor's widest vectors, in the builds of libxxhash that have it. */
__attribute__((weak)) XXH64_hash_t XXH3_64bits_dispatch(const void *data, size_t size);

/* Snapshots store it, so it must never change. */
static uint32_t digest_of(kvr_text payload) {
    return (uint32_t)(XXH3_64bits_dispatch ? XXH3_64bits_dispatch : XXH3_64bits)(payload.data,
                                                                                 payload.size);
}

/* Compares a batch with the one that was delivered earlier under the same `seq`. */
static likeness compare(const kvr_position *position, uint64_t seq, kvr_text payload) {
    if (position->next_seq - seq > position->digest_count) {
        return FORGOTTEN;
    }
    return position->digests[seq % KVR_POSITION_DIGESTS] == digest_of(payload) ? SAME : DIFFERENT;
}

static bool can_replay(const kvr_sequencer *sequencer) {
    return sequencer->has_replay && !sequencer->replay_is_wrong;
}

static bool has_gap(const kvr_sequencer *sequencer) {
    return sequencer->position.next_seq < sequencer->live_end;
}

/* While a replay can settle a doubt, live batches wait for it. */
static bool awaits_proof(const kvr_sequencer *sequencer) {
    return sequencer->doubt != KVR_DOUBT_NONE && can_replay(sequencer);
}

/* Without a replay endpoint, unbroken numbering is the only evidence of the same process. */
void kvr_sequencer_vouch(kvr_sequencer *sequencer) {
    if (!can_replay(sequencer) && !sequencer->is_down) {
        sequencer->doubt = KVR_DOUBT_NONE;
    }
}

/* ---- What the handler is told -------------------------------------------------------------- */

static void deliver(kvr_sequencer *sequencer, kvr_text payload) {
    kvr_position *position = &sequencer->position;
    uint64_t seq = position->next_seq++;
    position->digests[seq % KVR_POSITION_DIGESTS] = digest_of(payload);
    position->digest_count += position->digest_count < KVR_POSITION_DIGESTS;
    sequencer->counts.batches++;
    kvr_sequencer_vouch(sequencer);
    sequencer->handler.batch(sequencer->context, seq, payload);
}

static void lose(kvr_sequencer *sequencer, const char *why) {
    kvr_log_limited(&sequencer->loss_log, sequencer->now_s, KVR_LOG_WARN,
                    "%s: forgetting its cache, as %s", sequencer->name, why);
    sequencer->doubt = KVR_DOUBT_NONE;
    sequencer->counts.losses++;
    sequencer->handler.lost(sequencer->context);
}

/* Gives up on every batch before `seq`. */
static void skip_to(kvr_sequencer *sequencer, uint64_t seq) {
    char why[256];
    snprintf(why, sizeof why, "batches %" PRIu64 " to %" PRIu64 " never came. %s",
             sequencer->position.next_seq, seq - 1,
             sequencer->has_replay
                 ? "Replay did not bring them back: check its endpoint, or raise buffer_steps"
                 : "A replay_endpoint, on the engine and here, would bring them back");
    sequencer->counts.missed += seq - sequencer->position.next_seq;
    sequencer->position.next_seq = seq;
    sequencer->position.digest_count = 0;
    lose(sequencer, why);
}

static void skip_gap(kvr_sequencer *sequencer) {
    const kvr_kept *first = kvr_backlog_from(&sequencer->held, 0);
    skip_to(sequencer, first ? first->seq : sequencer->live_end);
}

static void restart(kvr_sequencer *sequencer) {
    kvr_log_limited(&sequencer->restart_log, sequencer->now_s, KVR_LOG_WARN,
                    "%s: the engine has restarted, so its cache is forgotten. If it has not, two "
                    "engines share this endpoint or topic",
                    sequencer->name);
    sequencer->position.next_seq = 0;
    sequencer->position.digest_count = 0;
    sequencer->live_end = sequencer->held.count > 0 ? sequencer->live_end : 0;
    sequencer->abandon_end = 0;
    sequencer->replay.active = false;
    sequencer->doubt = KVR_DOUBT_NONE;
    sequencer->counts.restarts++;
    sequencer->handler.restart(sequencer->context);
}

/* ---- Live batches -------------------------------------------------------------------------- */

static bool is_repeat(const kvr_sequencer *sequencer, uint64_t seq, kvr_text payload) {
    if (seq >= sequencer->position.next_seq || sequencer->paused) {
        const kvr_kept *held = kvr_backlog_from(&sequencer->held, seq);
        return held && held->seq == seq && kvr_text_equal(kvr_kept_payload(held), payload);
    }
    if (seq == 0 && sequencer->live_end > 0 && sequencer->doubt != KVR_DOUBT_NONE) {
        return false; /* a restarted engine's first batch can have the same bytes */
    }
    likeness like = compare(&sequencer->position, seq, payload);
    /* A replay can run far ahead of the live batches, which still count upwards. */
    bool overtaken = seq >= sequencer->live_end && can_replay(sequencer);
    return like == SAME || (like == FORGOTTEN && overtaken);
}

static void hold(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload) {
    sequencer->held.max_count = KVR_MAX_HELD_BATCHES;
    sequencer->held.max_bytes = KVR_MAX_HELD_BYTES;
    /* A batch that cannot be stored leaves a gap, which replay fills as usual. */
    (void)kvr_backlog_add(&sequencer->held, seq, payload);
}

void kvr_sequencer_live(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload, double now_s) {
    sequencer->now_s = now_s;
    uint64_t passed = sequencer->paused ? 0 : sequencer->position.next_seq;
    if (seq < KVR_MAX(passed, sequencer->live_end)) {
        if (is_repeat(sequencer, seq, payload)) {
            sequencer->live_end = KVR_MAX(sequencer->live_end, seq + 1);
            sequencer->counts.repeated++;
            kvr_sequencer_vouch(sequencer);
            return;
        }
        kvr_backlog_clear(&sequencer->held);
        if (!sequencer->paused) {
            restart(sequencer);
        }
    }
    bool is_next = seq == sequencer->position.next_seq && sequencer->held.count == 0;
    if (!is_next && !has_gap(sequencer) && !awaits_proof(sequencer)) {
        sequencer->replay.active = false; /* requested before this gap, so it may not cover it */
    }
    sequencer->live_end = seq + 1;
    if (is_next && !sequencer->paused && !awaits_proof(sequencer)) {
        deliver(sequencer, payload);
    } else {
        hold(sequencer, seq, payload);
    }
}

void kvr_sequencer_garbled(kvr_sequencer *sequencer, double now_s) {
    sequencer->now_s = now_s;
    sequencer->counts.bad_frames++;
    if (!sequencer->paused) { /* while paused, its sequence number shows later as a gap */
        lose(sequencer, "a message was not a topic, an 8-byte number and a payload. Check that "
                        "the endpoint is an engine's event socket");
    }
}

/* The oldest held batch is due, or a replay or a saved position has passed it. */
static void release(kvr_sequencer *sequencer) {
    const kvr_kept *first = kvr_backlog_from(&sequencer->held, 0);
    bool is_next = first->seq == sequencer->position.next_seq;
    likeness like =
        is_next ? SAME : compare(&sequencer->position, first->seq, kvr_kept_payload(first));
    if (like == DIFFERENT || (like == FORGOTTEN && !can_replay(sequencer))) {
        restart(sequencer);
        return;
    }
    kvr_kept *kept = kvr_backlog_take(&sequencer->held);
    if (is_next) {
        deliver(sequencer, kvr_kept_payload(kept));
    } else {
        sequencer->counts.repeated++;
        kvr_sequencer_vouch(sequencer);
    }
    free(kept);
    if (sequencer->held.count == 0) {
        kvr_backlog_clear(&sequencer->held);
    }
}

/* ---- Replay -------------------------------------------------------------------------------- */

static void ask(kvr_sequencer *sequencer, double deadline_s) {
    bool anchored = sequencer->position.digest_count > 0;
    uint64_t from = sequencer->position.next_seq - anchored;
    sequencer->probe_due = false;
    sequencer->replay = (kvr_replay){.active = true,
                                     .serial = sequencer->replay.serial + 1,
                                     .from = from,
                                     .anchored = anchored,
                                     .reply_seq = from,
                                     .deadline_s = deadline_s,
                                     .retry_s = INFINITY};
}

/* Older engines silently drop what a reader is too slow for. A request that brought much back may
 * have outlasted its deadline in our own queue, and has earned the time for another. */
static void ask_again(kvr_sequencer *sequencer) {
    double earned_s = KVR_MIN((double)sequencer->replay.recovered * CREDIT_S, QUIET_S);
    ask(sequencer, KVR_MAX(sequencer->replay.deadline_s, sequencer->now_s + earned_s));
}

/* The replay lacks the last batch seen, so it cannot show that the same process sends. */
static void fail_proof(kvr_sequencer *sequencer) {
    if (sequencer->doubt == KVR_DOUBT_GRAVE) {
        lose(sequencer, "no replay showed that the engine is the same process as before");
    }
    sequencer->doubt = KVR_DOUBT_NONE;
}

static void end_replay(kvr_sequencer *sequencer) {
    kvr_replay *replay = &sequencer->replay;
    replay->active = false;
    bool is_empty = replay->reply_seq == replay->from;
    if (is_empty && replay->anchored && awaits_proof(sequencer) && sequencer->held.count == 0) {
        restart(sequencer); /* the sender's numbers are still below the last one seen */
        sequencer->probe_due = true;
        return;
    }
    fail_proof(sequencer);
    const kvr_kept *first = kvr_backlog_from(&sequencer->held, 0);
    if (!has_gap(sequencer) || (first && first->seq <= sequencer->position.next_seq)) {
        return;
    }
    if (replay->recovered > 0) {
        ask_again(sequencer);
    } else {
        skip_gap(sequencer);
    }
}

static void give_up(kvr_sequencer *sequencer) {
    kvr_log_limited(&sequencer->replay_log, sequencer->now_s, KVR_LOG_WARN,
                    "%s: gave up on a replay that did not end in time. Check that its endpoint is "
                    "the engine's replay_endpoint, plus the rank",
                    sequencer->name);
    sequencer->counts.failed_replays++;
    sequencer->replay.active = false;
    sequencer->abandon_end = sequencer->live_end;
    fail_proof(sequencer);
}

/* Replaying a batch that was already delivered shows whether the same process answers. */
static void check_reply(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload) {
    bool is_anchor = sequencer->replay.anchored && seq == sequencer->replay.from;
    if (compare(&sequencer->position, seq, payload) != DIFFERENT) {
        sequencer->doubt = is_anchor ? KVR_DOUBT_NONE : sequencer->doubt;
    } else if (is_anchor) {
        restart(sequencer);
        sequencer->probe_due = true;
    } else {
        sequencer->replay.active = false;
        sequencer->replay_is_wrong = true;
        lose(sequencer, "replayed batches differ from live ones. Check that the replay endpoint "
                        "belongs to the same engine and rank");
    }
}

/* A reply came after a hole. Returns true if it is next now. */
static bool cross_hole(kvr_sequencer *sequencer, uint64_t seq) {
    const kvr_kept *first = kvr_backlog_from(&sequencer->held, 0);
    if (sequencer->replay.recovered > 0) {
        ask_again(sequencer);
        return false;
    }
    if (first && first->seq < seq) {
        end_replay(sequencer);
        return false;
    }
    skip_to(sequencer, seq);
    return true;
}

void kvr_sequencer_replayed(kvr_sequencer *sequencer, uint64_t seq, kvr_text payload,
                            double now_s) {
    kvr_replay *replay = &sequencer->replay;
    sequencer->now_s = now_s;
    if (!replay->active) {
        return;
    }
    if (seq == KVR_REPLAY_END || seq < replay->reply_seq) { /* or the replay is looping */
        end_replay(sequencer);
        return;
    }
    replay->reply_seq = seq + 1;
    replay->retry_s = now_s + QUIET_S;
    if (seq < sequencer->position.next_seq) {
        check_reply(sequencer, seq, payload);
    } else if (seq == sequencer->position.next_seq || cross_hole(sequencer, seq)) {
        fail_proof(sequencer);
        replay->recovered++;
        replay->deadline_s = KVR_MIN(replay->deadline_s + CREDIT_S, now_s + DEADLINE_S);
        sequencer->counts.replayed++;
        deliver(sequencer, payload);
    }
}

/* ---- The link ------------------------------------------------------------------------------ */

/* A proof must come from a request made after the doubt arose. */
static void raise_doubt(kvr_sequencer *sequencer, kvr_doubt doubt) {
    if (sequencer->position.next_seq == 0) {
        return;
    }
    if (sequencer->doubt == KVR_DOUBT_NONE && sequencer->replay.active) {
        ask(sequencer, sequencer->replay.deadline_s);
    }
    sequencer->doubt = KVR_MAX(sequencer->doubt, doubt);
}

void kvr_sequencer_connected(kvr_sequencer *sequencer, double now_s) {
    bool was_long = sequencer->is_down && now_s >= sequencer->down_since_s + OUTAGE_S;
    raise_doubt(sequencer, was_long ? KVR_DOUBT_GRAVE : KVR_DOUBT_SLIGHT);
    sequencer->is_down = false;
    sequencer->replay_is_wrong = false;
    sequencer->probe_due = !sequencer->replay.active;
}

void kvr_sequencer_disconnected(kvr_sequencer *sequencer, double now_s) {
    /* If the engine restarts, held batches must not be taken for the new process's. */
    kvr_backlog_clear(&sequencer->held);
    sequencer->down_since_s = sequencer->is_down ? sequencer->down_since_s : now_s;
    sequencer->is_down = true;
    sequencer->counts.disconnects++;
}

void kvr_sequencer_pause(kvr_sequencer *sequencer) {
    sequencer->paused = true;
    sequencer->probe_due = sequencer->probe_due || sequencer->replay.active;
    sequencer->replay.active = false;
}

void kvr_sequencer_resume(kvr_sequencer *sequencer, const kvr_position *position) {
    sequencer->paused = false;
    if (!position) {
        return;
    }
    sequencer->position = *position;
    sequencer->position.digest_count = (uint32_t)KVR_MIN(
        KVR_MIN(position->digest_count, (uint32_t)KVR_POSITION_DIGESTS), position->next_seq);
    sequencer->replay.active = false;
    sequencer->abandon_end = 0;
    sequencer->doubt = position->next_seq > 0 ? KVR_DOUBT_GRAVE : KVR_DOUBT_NONE;
    sequencer->trust_due = position->next_seq > 0;
    sequencer->probe_due = true;
}

void kvr_sequencer_close(kvr_sequencer *sequencer) {
    kvr_backlog_clear(&sequencer->held);
}

/* ---- What is due --------------------------------------------------------------------------- */

static double outage_s(const kvr_sequencer *sequencer) {
    bool matters = sequencer->is_down && sequencer->doubt != KVR_DOUBT_GRAVE &&
                   sequencer->position.next_seq > 0 && !sequencer->replay.active;
    return matters ? sequencer->down_since_s + OUTAGE_S : INFINITY;
}

static bool step_timers(kvr_sequencer *sequencer) {
    const kvr_replay *replay = &sequencer->replay;
    if (replay->active && sequencer->now_s >= replay->deadline_s) {
        give_up(sequencer);
    } else if (replay->active && sequencer->now_s >= replay->retry_s) {
        ask_again(sequencer);
    } else if (sequencer->now_s >= outage_s(sequencer)) {
        raise_doubt(sequencer, KVR_DOUBT_GRAVE);
    } else {
        return false;
    }
    return true;
}

static bool step_batches(kvr_sequencer *sequencer) {
    const kvr_kept *first = kvr_backlog_from(&sequencer->held, 0);
    uint64_t next_seq = sequencer->position.next_seq;
    bool waits = awaits_proof(sequencer);
    if (first && first->seq <= next_seq && !waits) {
        release(sequencer);
        return true;
    }
    if (sequencer->replay.active) {
        return false;
    }
    bool is_open = has_gap(sequencer) && !waits;
    if (is_open && (!can_replay(sequencer) || next_seq < sequencer->abandon_end)) {
        skip_gap(sequencer);
        return true;
    }
    if (can_replay(sequencer) &&
        (is_open || sequencer->probe_due || (waits && !sequencer->is_down))) {
        ask(sequencer, sequencer->now_s + DEADLINE_S);
        return true;
    }
    return false;
}

static bool step_trust(kvr_sequencer *sequencer) {
    bool was_distrusted = sequencer->distrusted || sequencer->trust_due;
    bool distrusted = sequencer->doubt != KVR_DOUBT_NONE ||
                      (was_distrusted && !kvr_sequencer_caught_up(sequencer));
    if (distrusted == sequencer->distrusted && !sequencer->trust_due) {
        return false;
    }
    sequencer->trust_due = false;
    sequencer->distrusted = distrusted;
    if (sequencer->handler.trust) {
        sequencer->handler.trust(sequencer->context, !distrusted);
    }
    return true;
}

bool kvr_sequencer_step(kvr_sequencer *sequencer, double now_s, bool replies_read) {
    sequencer->now_s = now_s;
    return !sequencer->paused && (step_trust(sequencer) || step_batches(sequencer) ||
                                  (replies_read && step_timers(sequencer)));
}

double kvr_sequencer_due_s(const kvr_sequencer *sequencer) {
    const kvr_replay *replay = &sequencer->replay;
    if (sequencer->paused) {
        return INFINITY;
    }
    return replay->active ? KVR_MIN(replay->deadline_s, replay->retry_s) : outage_s(sequencer);
}

bool kvr_sequencer_caught_up(const kvr_sequencer *sequencer) {
    return !sequencer->paused && !sequencer->replay.active && !has_gap(sequencer) &&
           sequencer->held.count == 0 && !(sequencer->probe_due && can_replay(sequencer));
}
