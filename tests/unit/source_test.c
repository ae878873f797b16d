/* Sources and publishers over real sockets, where the test must see the event loop's turns.
 * tests/events has the rest, against a publisher that shares no code with the product. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/text.h"
#include "fleet/events/publisher.h"
#include "fleet/events/sequencer.h"
#include "fleet/events/source.h"
#include "support/loopback.h"

#define ANY_PORT "tcp://127.0.0.1:*"

typedef struct {
    kvr_publisher *publisher;
    kvr_source *source;
    uint64_t next_seq;
    uint64_t batches;
    useconds_t cost_us; /* of handling one */
} stream;

static struct event_base *base;
static kvr_sockets *sockets;
static stream streams[2];

static void on_batch(void *context, uint64_t seq, kvr_text payload) {
    (void)payload;
    stream *into = context;
    assert_true(into->batches == 0 || seq == into->next_seq);
    into->next_seq = seq + 1;
    into->batches++;
    if (into->cost_us > 0) {
        usleep(into->cost_us);
    }
}

static void on_forget(void *context) {
    ((stream *)context)->batches = 0;
}

static kvr_publisher_status sender(const stream *of) {
    kvr_publisher_status status;
    kvr_publisher_get_status(of->publisher, &status);
    return status;
}

static kvr_source_status receiver(const stream *of) {
    kvr_source_status status;
    kvr_source_get_status(of->source, &status);
    return status;
}

static stream *open_stream(size_t index, kvr_publisher_config config) {
    stream *opened = &streams[index];
    config.endpoint = ANY_PORT;
    assert_int_equal(kvr_publisher_open(sockets, &config, &opened->publisher, NULL), KVR_OK);
    kvr_source_config source = {.endpoint = sender(opened).endpoint,
                                .replay_endpoint = sender(opened).replay_endpoint,
                                .handler = {on_batch, on_forget, on_forget, NULL},
                                .context = opened};
    assert_int_equal(kvr_source_open(sockets, &source, &opened->source, NULL), KVR_OK);
    RUN_UNTIL(base, sender(opened).subscribers == 1 && receiver(opened).connected &&
                        receiver(opened).caught_up);
    return opened;
}

static void send_text(const stream *to, const char *text) {
    assert_int_equal(kvr_publisher_send(to->publisher, kvr_text_of(text)), KVR_OK);
}

static void withhold(const stream *from, int count) {
    for (int i = 0; i < count; i++) {
        assert_int_equal(kvr_publisher_withhold(from->publisher, kvr_text_of("lost")), KVR_OK);
    }
}

/* Each batch costs a fifth of a slice or more, so a turn has time for few, however fast they come.
 */
TEST(a_replay_burst_leaves_the_loop_and_other_engines_their_turns) {
    stream *busy = open_stream(0, (kvr_publisher_config){.replay_endpoint = ANY_PORT});
    stream *other = open_stream(1, (kvr_publisher_config){0});
    busy->cost_us = 50;
    withhold(busy, 3000);
    send_text(busy, "live");
    RUN_UNTIL(base, busy->batches > 0);
    send_text(other, "meanwhile");
    RUN_UNTIL(base, other->batches == 1);
    assert_true(busy->batches < 3000);
    while (busy->next_seq <= 3000) {
        uint64_t before = busy->next_seq;
        event_base_loop(base, EVLOOP_ONCE);
        assert_in_range(busy->next_seq - before, 0, 10);
    }
    assert_int_equal(busy->batches, 3001);
}

TEST(a_live_burst_past_every_queue_arrives_whole) {
    stream *flood = open_stream(0, (kvr_publisher_config){0});
    for (int i = 0; i < 50000; i++) {
        send_text(flood, "live");
    }
    RUN_UNTIL(base, flood->next_seq == 50000);
    assert_int_equal(flood->batches, 50000);
}

TEST(what_waits_for_a_paused_source_is_bounded_and_replay_brings_the_rest) {
    enum { BATCH_BYTES = 1 << 20, BATCHES = 2 * KVR_MAX_HELD_BYTES / BATCH_BYTES };
    static const char LARGE[BATCH_BYTES];
    stream *paused = open_stream(0, (kvr_publisher_config){.replay_endpoint = ANY_PORT});
    kvr_source_pause(paused->source);
    for (int i = 0; i < BATCHES; i++) {
        kvr_publisher_send(paused->publisher, (kvr_text){LARGE, sizeof LARGE});
    }
    send_text(paused, "!");
    RUN_UNTIL(base, receiver(paused).held_bytes % BATCH_BYTES == 1);
    assert_true(receiver(paused).held_bytes <= KVR_MAX_HELD_BYTES);
    assert_int_equal(paused->batches, 0);
    kvr_source_resume(paused->source, NULL);
    RUN_UNTIL(base, paused->next_seq == BATCHES + 1);
    assert_int_equal(paused->batches, BATCHES + 1);
}

TEST(a_publisher_keeps_only_its_buffer) {
    stream *late = open_stream(0, (kvr_publisher_config){.replay_endpoint = ANY_PORT,
                                                         .replay_without_topic = true,
                                                         .buffer_batches = 4});
    withhold(late, 9);
    send_text(late, "live");
    RUN_UNTIL(base, late->next_seq == 10);
    assert_int_equal(late->batches, 4);
    assert_int_equal(receiver(late).counts.missed, 6);
}

TEST(a_message_past_the_size_limit_is_a_gap_and_the_stream_goes_on) {
    stream *hurt = open_stream(0, (kvr_publisher_config){0});
    send_text(hurt, "before");
    RUN_UNTIL(base, hurt->batches == 1);
    char *giant = calloc(KVR_MAX_MESSAGE_BYTES + 1, 1);
    kvr_publisher_send(hurt->publisher, (kvr_text){giant, KVR_MAX_MESSAGE_BYTES + 1});
    free(giant);
    RUN_UNTIL(base, receiver(hurt).counts.bad_frames == 1 && receiver(hurt).connected &&
                        sender(hurt).subscribers == 1);
    send_text(hurt, "after");
    RUN_UNTIL(base, hurt->next_seq == 3);
    assert_int_equal(hurt->batches, 1);
    assert_int_equal(receiver(hurt).counts.missed, 1);
}

TEST(refuses_a_source_before_descriptors_run_out) {
    enum { ROOM = 256 };
    stream *first = open_stream(0, (kvr_publisher_config){0});
    char nowhere[64];
    snprintf(nowhere, sizeof nowhere, "ipc://@kvroute-test-%d", getpid());
    kvr_source_config config = {.endpoint = nowhere,
                                .handler = {on_batch, on_forget, on_forget, NULL},
                                .context = &streams[1]};
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ROOM, before.rlim_max}), 0);
    kvr_source *others[ROOM] = {0};
    kvr_status status = KVR_OK;
    kvr_error error;
    for (size_t i = 0; status == KVR_OK && i < ROOM; i++) {
        status = kvr_source_open(sockets, &config, &others[i], &error);
    }
    send_text(first, "meanwhile");
    RUN_UNTIL(base, first->batches == 1);
    int spare = dup(STDERR_FILENO);
    assert_true(spare >= 0);
    close(spare);
    for (size_t i = 0; i < ROOM; i++) {
        kvr_source_close(others[i]);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &before), 0);
    assert_int_equal(status, KVR_ELIMIT);
    assert_non_null(strstr(error.message, "too few of the 256 descriptors"));
}

TEST(names_what_is_wrong_with_an_endpoint) {
    static const char *const CASES[][2] = {
        {"localhost:5557", "tcp://HOST:PORT"}, {"inproc://a", "tcp://HOST:PORT"},
        {"tcp://localhost", "no port"},        {"tcp://[::1]", "no port"},
        {"tcp://*:5557", "only for binding"},  {"tcp://::1:5557", "brackets"},
        {"tcp://a;b:5557", "its host"},        {"tcp://localhost:0", "its port"},
        {"tcp://localhost:65536", "its port"}, {"ipc://", "no path"},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        kvr_error error;
        assert_int_equal(kvr_endpoint_check(CASES[i][0], false, &error), KVR_EINVAL);
        assert_non_null(strstr(error.message, CASES[i][1]));
    }
    assert_int_equal(kvr_endpoint_check("tcp://[::1]:5557", false, NULL), KVR_OK);
    assert_int_equal(kvr_endpoint_check("tcp://*:0", true, NULL), KVR_OK);
}

static int close_streams(void **state) {
    (void)state;
    for (size_t i = 0; i < KVR_COUNT(streams); i++) {
        kvr_source_close(streams[i].source);
        kvr_publisher_close(streams[i].publisher);
        streams[i] = (stream){0};
    }
    return 0;
}

#define CASE(name) cmocka_unit_test_teardown(name, close_streams)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(a_replay_burst_leaves_the_loop_and_other_engines_their_turns),
        CASE(a_live_burst_past_every_queue_arrives_whole),
        CASE(what_waits_for_a_paused_source_is_bounded_and_replay_brings_the_rest),
        CASE(a_publisher_keeps_only_its_buffer),
        CASE(a_message_past_the_size_limit_is_a_gap_and_the_stream_goes_on),
        CASE(refuses_a_source_before_descriptors_run_out),
        CASE(names_what_is_wrong_with_an_endpoint),
    };
    base = event_base_new();
    sockets = kvr_sockets_new(base);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kvr_sockets_free(sockets);
    event_base_free(base);
    return failed;
}
