/* The sequencer in virtual time, following an engine over a link that misbehaves. */
#include <inttypes.h>
#include <stdio.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "fleet/events/sequencer.h"
#include "support/unit.h"

/* A batch's payload, which says who really sent it. */
typedef struct {
    uint64_t process;
    uint64_t seq;
} label;

static struct {
    kvr_sequencer sequencer;
    double now_s;
    label next;          /* that the engine will make */
    bool was_slow;       /* its last restart */
    uint64_t oldest;     /* in the engine's buffer */
    uint64_t answered;   /* the serial of the last request that it took */
    label believed;      /* one past the last batch that the handler got */
    uint64_t since;      /* the first that the handler got after it last forgot */
    bool knows_anything; /* since then */
    bool trusted;
    uint64_t seed;
} world;

/* What a handler builds on must be an unbroken run of one process's batches. */
static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    (void)context;
    label got;
    memcpy(&got, payload.data, sizeof got);
    assert_int_equal(got.seq, seq);
    if (world.knows_anything && memcmp(&got, &world.believed, sizeof got) != 0) {
        fail_msg("seed %" PRIu64 ": batch %" PRIu64 " of process %" PRIu64 " came for %" PRIu64
                 " of %" PRIu64,
                 world.seed, got.seq, got.process, world.believed.seq, world.believed.process);
    }
    world.since = world.knows_anything ? world.since : seq;
    world.knows_anything = true;
    world.believed = (label){got.process, seq + 1};
}

static void on_forget(void *context) {
    (void)context;
    world.knows_anything = false;
}

static void on_trust(void *context, bool trusted) {
    (void)context;
    world.trusted = trusted;
}

static void step(void) {
    for (int steps = 0; kvr_sequencer_step(&world.sequencer, world.now_s, true); steps++) {
        assert_true(steps < 2 * KVR_MAX_HELD_BATCHES);
    }
}

static void pass(double seconds) {
    double end_s = world.now_s + seconds;
    while (world.now_s < end_s) {
        double due_s = kvr_sequencer_due_s(&world.sequencer);
        world.now_s = KVR_MAX(world.now_s, KVR_MIN(due_s, end_s));
        step();
    }
}

static void publish(uint64_t seq) {
    label batch = {world.next.process, seq};
    kvr_sequencer_live(&world.sequencer, seq, (kvr_text){(char *)&batch, sizeof batch},
                       world.now_s);
    step();
}

static void send_next(void) {
    publish(world.next.seq++);
}

static void reply(uint64_t seq) {
    label batch = {world.next.process, seq};
    kvr_sequencer_replayed(&world.sequencer, seq, (kvr_text){(char *)&batch, sizeof batch},
                           world.now_s);
    step();
}

/* Answers the open request, if any. Of each run of replies, all but the first `room` are lost. */
static bool answer(uint64_t room) {
    const kvr_replay *replay = &world.sequencer.replay;
    if (!replay->active || replay->serial == world.answered) {
        return false;
    }
    world.answered = replay->serial;
    uint64_t seq = KVR_MAX(replay->from, world.oldest);
    for (; room > 0 && seq < world.next.seq && replay->serial == world.answered; room--) {
        reply(seq++);
    }
    if (room > 0 && replay->serial == world.answered) {
        reply(KVR_REPLAY_END);
    }
    return true;
}

static void answer_all(void) {
    for (int requests = 0; answer(UINT64_MAX); requests++) {
        assert_true(requests < 10);
    }
}

static void reconnect(double after_s, bool restarted) {
    kvr_sequencer_disconnected(&world.sequencer, world.now_s);
    pass(after_s);
    if (restarted) {
        world.next = (label){world.next.process + 1, 0};
        world.oldest = 0;
        world.was_slow = after_s > 1;
    }
    kvr_sequencer_connected(&world.sequencer, world.now_s);
    step();
}

static void begin(bool has_replay, uint64_t batches) {
    kvr_sequencer_close(&world.sequencer);
    memset(&world, 0, sizeof world);
    world.trusted = true;
    world.sequencer = (kvr_sequencer){.name = "engine",
                                      .handler = {on_batch, on_forget, on_forget, on_trust},
                                      .has_replay = has_replay};
    kvr_sequencer_connected(&world.sequencer, 0);
    step();
    answer_all();
    while (world.next.seq < batches) {
        send_next();
    }
}

static void expect_known_since(uint64_t since) {
    if (!world.knows_anything || memcmp(&world.believed, &world.next, sizeof world.next) != 0 ||
        !world.trusted || !kvr_sequencer_caught_up(&world.sequencer)) {
        fail_msg("seed %" PRIu64 ": it has not caught up", world.seed);
    }
    if (since != UINT64_MAX && since != world.since) {
        fail_msg("seed %" PRIu64 ": it knows from %" PRIu64 " on, not %" PRIu64, world.seed,
                 world.since, since);
    }
}

TEST(gives_up_on_a_silent_replay_within_three_seconds) {
    begin(true, 3);
    world.next.seq += 2;
    send_next();
    pass(2);
    assert_int_equal(world.believed.seq, 3);
    pass(1);
    expect_known_since(5);
    assert_int_equal(world.sequencer.counts.missed, 2);
    assert_int_equal(world.sequencer.counts.failed_replays, 1);
}

TEST(asks_again_when_an_engine_drops_the_end_of_a_replay) {
    begin(true, 1);
    world.next.seq = 9000;
    send_next();
    while (answer(1000)) {
        pass(0.6);
    }
    expect_known_since(0);
    assert_int_equal(world.sequencer.counts.missed, 0);
}

TEST(a_replay_that_only_trickles_still_ends) {
    begin(true, 1);
    world.next.seq = 9000;
    send_next();
    for (uint64_t seq = 0; world.now_s < 3; seq++) {
        reply(seq);
        pass(0.1);
    }
    expect_known_since(9000);
}

TEST(misses_only_what_has_left_the_engines_buffer) {
    begin(true, 3);
    world.oldest = 7;
    world.next.seq = 10;
    send_next();
    answer_all();
    expect_known_since(7);
    assert_int_equal(world.sequencer.counts.missed, 4);
}

TEST(holds_a_bounded_number_of_batches_and_replays_the_rest) {
    begin(true, 1);
    world.next.seq++;
    while (world.next.seq < (uint64_t)2 * KVR_MAX_HELD_BATCHES) {
        send_next();
    }
    assert_int_equal(world.sequencer.held.count, KVR_MAX_HELD_BATCHES);
    answer_all();
    expect_known_since(0);
}

TEST(holds_a_bounded_number_of_bytes) {
    static char large[1 << 20];
    begin(true, 1);
    for (uint64_t seq = 2; seq < 40; seq++) {
        kvr_sequencer_live(&world.sequencer, seq, (kvr_text){large, sizeof large}, 0);
    }
    assert_int_equal(world.sequencer.held.bytes, KVR_MAX_HELD_BYTES);
}

TEST(a_digest_is_xxh3_on_every_machine) {
    uint64_t words[1000] = {0};
    for (uint64_t i = 2, seed = 1; i < KVR_COUNT(words); i++) {
        words[i] = kvr_random(&seed);
    }
    for (size_t size = sizeof(label); size <= sizeof words; size += 97) {
        begin(false, 0);
        kvr_sequencer_live(&world.sequencer, 0, (kvr_text){(char *)words, size}, 0);
        assert_int_equal(world.sequencer.position.digests[0], (uint32_t)kvr_hash(words, size, 0));
    }
}

TEST(sees_a_restart_that_has_passed_the_old_number) {
    for (uint64_t unseen = 2; unseen <= 4; unseen++) {
        begin(true, 3);
        reconnect(0.1, true);
        world.next.seq = unseen;
        send_next();
        answer_all();
        expect_known_since(0);
        assert_int_equal(world.sequencer.counts.restarts, 1);
    }
}

TEST(sees_a_restart_of_an_engine_that_stays_idle) {
    begin(true, 3);
    reconnect(0.1, true);
    answer_all();
    assert_false(world.knows_anything);
    assert_int_equal(world.sequencer.counts.restarts, 1);
}

TEST(withholds_trust_after_any_reconnect_and_forgets_nothing) {
    for (int variant = 0; variant < 4; variant++) {
        begin(variant % 2, 3);
        reconnect(variant < 2 ? 0.1 : 1.5, false);
        assert_false(world.trusted);
        send_next();
        answer_all();
        expect_known_since(0);
    }
}

TEST(a_saved_position_counts_only_once_it_is_proved) {
    for (uint64_t oldest = 2; oldest <= 3; oldest++) {
        begin(true, 3);
        kvr_position saved = world.sequencer.position;
        world.oldest = oldest;
        world.next.seq = 6;
        kvr_sequencer_resume(&world.sequencer, &saved);
        step();
        assert_false(world.trusted);
        answer_all();
        expect_known_since(oldest == 2 ? 0 : 3);
    }
}

TEST(without_a_replay_a_saved_position_needs_the_next_batch_or_a_voucher) {
    for (int vouched = 0; vouched < 2; vouched++) {
        begin(false, 3);
        kvr_position saved = world.sequencer.position;
        kvr_sequencer_resume(&world.sequencer, &saved);
        world.trusted = false;
        if (vouched) {
            kvr_sequencer_vouch(&world.sequencer);
            step();
        } else {
            send_next();
        }
        expect_known_since(0);
    }
}

/* With `gentle`, nothing happens that a replay could not repair. */
static void misbehave(uint64_t *random, bool has_replay, bool gentle) {
    uint64_t amount = kvr_random(random) % 6;
    /* A restart that lands on the very next number passes for a reconnect, unless a replay shows
     * it, or should have after an outage. So until it is noticed, no other loses batches. */
    bool is_known = world.believed.process == world.next.process;
    switch (kvr_random(random) % (gentle ? 9 : 13)) {
    case 0:
        world.next.seq += is_known || (has_replay && world.was_slow) ? amount : 0;
        break;
    case 1:
        if (world.next.seq > amount && is_known && !gentle) {
            publish(world.next.seq - 1 - amount);
        }
        break;
    case 2:
        answer(1 + amount);
        break;
    case 3:
        answer_all();
        break;
    case 4:
        reconnect(gentle ? 0 : 0.3 * (double)amount, false);
        break;
    case 9:
        pass(0.6 * (double)amount);
        break;
    case 10:
        reconnect(0.3 * (double)amount, true);
        break;
    case 11:
        world.oldest = KVR_MAX(world.oldest, world.next.seq - KVR_MIN(amount, world.next.seq));
        break;
    default:
        send_next();
    }
}

TEST(never_mixes_or_skips_unannounced_and_always_recovers) {
    for (uint64_t seed = 0; seed < 30000; seed++) {
        bool has_replay = seed % 3 > 0;
        bool gentle = seed % 3 == 2;
        begin(has_replay, 1);
        world.seed = seed;
        uint64_t random = seed;
        for (int i = 0; i < 40; i++) {
            misbehave(&random, has_replay, gentle);
        }
        send_next();
        for (int i = 0; i < 3; i++) {
            answer_all();
            pass(1);
        }
        expect_known_since(gentle ? 0 : UINT64_MAX);
    }
}

static void drop_log(void *context, kvr_log_level level, const char *message) {
    (void)context, (void)level, (void)message;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_up_on_a_silent_replay_within_three_seconds),
        cmocka_unit_test(asks_again_when_an_engine_drops_the_end_of_a_replay),
        cmocka_unit_test(a_replay_that_only_trickles_still_ends),
        cmocka_unit_test(misses_only_what_has_left_the_engines_buffer),
        cmocka_unit_test(holds_a_bounded_number_of_batches_and_replays_the_rest),
        cmocka_unit_test(holds_a_bounded_number_of_bytes),
        cmocka_unit_test(a_digest_is_xxh3_on_every_machine),
        cmocka_unit_test(sees_a_restart_that_has_passed_the_old_number),
        cmocka_unit_test(sees_a_restart_of_an_engine_that_stays_idle),
        cmocka_unit_test(withholds_trust_after_any_reconnect_and_forgets_nothing),
        cmocka_unit_test(a_saved_position_counts_only_once_it_is_proved),
        cmocka_unit_test(without_a_replay_a_saved_position_needs_the_next_batch_or_a_voucher),
        cmocka_unit_test(never_mixes_or_skips_unannounced_and_always_recovers),
    };
    kvr_log_set_sink(drop_log, NULL);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kvr_sequencer_close(&world.sequencer);
    return failed;
}
