#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "support/batch_text.h"
#include "support/unit.h"

#define STORE "{'type':'BlockStored','block_size':1,'parent_block_hash':null,"
#define TWO STORE "'block_hashes':[1,2],'token_ids':[5,6]"
#define TWO_OUT "stored [1,2] tokens=[5,6] size=1 medium=GPU"

enum { INPUTS = 3 };

static kvr_relay *relay;
static kvr_decoder *decoder;
static kvr_verdict verdicts[16];
static kvr_batch out;

static void expect_out(const char *wanted) {
    kvr_buf got = {0};
    describe_events(&got, &out);
    assert_string_equal(kvr_buf_string(&got), wanted);
    kvr_buf_free(&got);
}

static void expect_from_rank(uint32_t input, int rank, const char *events, const char *wanted) {
    char json[1024];
    kvr_buf payload = {0};
    kvr_batch batch;
    snprintf(json, sizeof json, "[1.5,[%s],%d]", events, rank);
    pack_json(&payload, json);
    assert_int_equal(kvr_decoder_decode(decoder, payload.data, payload.size, &batch, NULL), KVR_OK);
    assert_int_equal(kvr_relay_apply(relay, input, &batch, verdicts, &out), KVR_OK);
    expect_out(wanted);
    kvr_buf_free(&payload);
}

static void expect(uint32_t input, const char *events, const char *wanted) {
    expect_from_rank(input, 0, events, wanted);
}

TEST(drops_all_but_the_engines_own_gpu_events_and_tracks_none_of_them) {
    static const char *const CASES[][2] = {
        {"'medium':'CPU'", "host_tier"},
        {"'medium':'CPU_PINNED'", "host_tier"},
        {"'medium':'STORAGE'", "disk_tier"},
        {"'medium':'EXTERNAL'", "external_tier"},
        {"'medium':'FS'", "unknown_medium"},
        {"'medium':'gpu'", "unknown_medium"},
        {"'locality':'REMOTE'", "non_local_locality"},
        {"'ownership':'kvcr'", "foreign_ownership"},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        char events[512];
        snprintf(events, sizeof events, "%s,%s},%s},{'type':'BlockRemoved','block_hashes':[1],%s}",
                 TWO, CASES[i][0], TWO, CASES[i][0]);
        expect(0, events, TWO_OUT);
        assert_string_equal(verdicts[0].reason, CASES[i][1]);
        assert_null(verdicts[1].reason);
        assert_int_equal(verdicts[1].id, 2 * i);
        assert_string_equal(verdicts[2].reason, CASES[i][1]);
        expect(0, "['BlockRemoved',[1,2],'DEVICE']", "removed [1,2] medium=GPU");
    }
}

TEST(cuts_a_store_around_the_blocks_that_are_no_news) {
    expect(0, "['BlockStored',[2],1,[6],1]", "stored [2] parent=1 tokens=[6] size=1 medium=GPU");
    expect(1,
           STORE "'block_hashes':[1,2,3,4],'token_ids':[5,6,7,8],'lora_name':'sql',"
                 "'extra_keys':[['sql','red'],['sql'],['sql'],['sql',['image',0]]],"
                 "'lookahead_token_ids':[[6],[7],[8,9],[9]]}",
           "stored [1] tokens=[5] size=1 lora=sql salt=red lookahead=[6] medium=GPU; "
           "stored [3,4] parent=2 tokens=[7,8] size=1 lora=sql salt=red opaque=1 "
           "lookahead=[8,9][9] medium=GPU");
}

TEST(keeps_groups_apart_and_passes_on_sparse_stores) {
    expect(0, TWO "}," TWO ",'group_idx':0}", TWO_OUT);
    expect(0, STORE "'block_hashes':[2],'token_ids':[5,6],'group_idx':1}",
           "stored [2] tokens=[5,6] size=1 medium=GPU group=1");
    expect(0, STORE "'block_hashes':[],'token_ids':[5],'group_idx':2,'kv_cache_spec_kind':'mamba'}",
           "stored [] tokens=[5] size=1 kind=mamba medium=GPU group=2");
    expect(0, "['BlockRemoved',[1,2],'GPU',1]", "removed [2] medium=GPU group=1");
}

TEST(a_removal_that_cannot_be_read_empties_its_input_alone) {
    expect(0, TWO "}", TWO_OUT);
    expect(1, "['BlockStored',[1],null,[5],1]", "");
    expect(0, "['BlockStored',[7,8],null,[5],1],['BlockPolished'],['BlockRemoved','text','CPU']",
           "");
    assert_string_equal(verdicts[0].reason, "malformed_store");
    assert_string_equal(verdicts[1].reason, "unknown_event");
    expect(0, "['BlockRemoved','text']", "removed [2] medium=GPU");
    assert_string_equal(verdicts[0].reason, "malformed_removal");
}

TEST(ranks_share_no_block) {
    expect_from_rank(0, 0, TWO "}", TWO_OUT);
    expect_from_rank(1, 5, TWO "}", TWO_OUT);
    assert_int_equal(out.dp_rank, 5);
    expect_from_rank(0, 5, "['BlockRemoved',[1]]", "");
    assert_string_equal(verdicts[0].reason, "other_rank");
    expect_from_rank(0, 0, "['BlockRemoved',[1]]", "removed [1] medium=GPU");
    assert_int_equal(out.dp_rank, 0);
}

TEST(refuses_an_input_that_it_does_not_have) {
    assert_int_equal(kvr_relay_apply(relay, INPUTS, &(kvr_batch){0}, NULL, &out), KVR_EINVAL);
    assert_int_equal(kvr_relay_empty(relay, INPUTS, &out), KVR_EINVAL);
}

TEST(drops_a_store_past_its_limit_on_blocks) {
    enum { TOO_MANY = (1 << 23) + 1 };
    uint64_t *hashes = calloc(TOO_MANY, sizeof *hashes);
    kvr_event store = {.type = KVR_EVENT_STORED, .hashes = hashes, .hash_count = TOO_MANY};
    kvr_batch batch = {.events = &store, .event_count = 1};
    assert_int_equal(kvr_relay_apply(relay, 0, &batch, verdicts, &out), KVR_OK);
    assert_string_equal(verdicts[0].reason, "too_many_blocks");
    assert_int_equal(out.event_count, 0);
    free(hashes);
}

/* ---- Against a naive model ----------------------------------------------------------------- */

enum { BLOCKS = 12, GROUPS = 2 };

/* One chain, in which block n has the hash n, the token n and the parent n - 1. */
static const uint64_t HASHES[BLOCKS] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
static const uint32_t TOKENS[BLOCKS] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
static uint32_t copies[INPUTS][GROUPS][BLOCKS];
static bool announced[GROUPS][BLOCKS];

static kvr_event random_event(uint64_t *random, uint32_t input) {
    uint32_t first = (uint32_t)(kvr_random(random) % BLOCKS);
    uint32_t count = 1 + (uint32_t)(kvr_random(random) % (BLOCKS - first));
    uint64_t draw = kvr_random(random) % 20;
    bool on_gpu = kvr_random(random) % 5 > 0;
    kvr_event event = {.type = draw < 8 ? KVR_EVENT_STORED : KVR_EVENT_REMOVED,
                       .medium = kvr_text_of(on_gpu ? "GPU" : "CPU"),
                       .hashes = HASHES + first,
                       .hash_count = count,
                       .has_group = true,
                       .group_idx = (uint32_t)(kvr_random(random) % GROUPS),
                       .has_parent = first > 0,
                       .parent = first - 1,
                       .tokens = TOKENS + first,
                       .token_count = count,
                       .block_size = 1};
    if (draw == 19) {
        memset(copies[input], 0, sizeof copies[input]);
        return (kvr_event){.type = KVR_EVENT_CLEARED};
    }
    for (uint32_t i = first; on_gpu && i < first + count; i++) {
        uint32_t *held = &copies[input][event.group_idx][i];
        *held = event.type == KVR_EVENT_STORED ? *held + 1 : *held - (*held > 0);
    }
    return event;
}

static void consume(const kvr_event *event) {
    bool is_store = event->type == KVR_EVENT_STORED;
    assert_true(is_store || event->type == KVR_EVENT_REMOVED);
    for (uint32_t i = 0; i < event->hash_count; i++) {
        assert_int_not_equal(announced[event->group_idx][event->hashes[i]], is_store);
        announced[event->group_idx][event->hashes[i]] = is_store;
        assert_true(!is_store || event->tokens[i] == event->hashes[i]);
    }
    if (is_store) {
        assert_int_equal(event->token_count, event->hash_count);
        assert_int_equal(event->has_parent ? event->parent + 1 : 0, event->hashes[0]);
    }
}

static void expect_the_union(uint64_t step) {
    for (uint32_t i = 0; i < out.event_count; i++) {
        consume(&out.events[i]);
    }
    uint64_t blocks = 0;
    for (size_t at = 0; at < (size_t)GROUPS * BLOCKS; at++) {
        bool held = false;
        for (size_t input = 0; input < INPUTS; input++) {
            held = held || copies[input][at / BLOCKS][at % BLOCKS] > 0;
        }
        if (held != announced[at / BLOCKS][at % BLOCKS]) {
            fail_msg("step %" PRIu64 ": the consumer is wrong about block %zu", step, at);
        }
        blocks += held;
    }
    kvr_relay_stats stats;
    kvr_relay_get_stats(relay, &stats);
    assert_int_equal(stats.blocks, blocks);
}

TEST(announces_each_first_copy_and_removes_each_last_one) {
    for (uint64_t step = 0, random = 1; step < 50000; step++) {
        uint32_t input = (uint32_t)(kvr_random(&random) % INPUTS);
        kvr_event events[4];
        kvr_batch batch = {.events = events, .event_count = (uint32_t)(step % KVR_COUNT(events))};
        for (uint32_t i = 0; i < batch.event_count; i++) {
            events[i] = random_event(&random, input);
        }
        assert_int_equal(kvr_relay_apply(relay, input, &batch, NULL, &out), KVR_OK);
        expect_the_union(step);
        if (step % 50 == 0) {
            memset(copies[input], 0, sizeof copies[input]);
            assert_int_equal(kvr_relay_empty(relay, input, &out), KVR_OK);
            expect_the_union(step);
        }
    }
}

static int set_up(void **state) {
    (void)state;
    relay = kvr_relay_new(INPUTS);
    decoder = kvr_decoder_new();
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    kvr_relay_free(relay);
    kvr_decoder_free(decoder);
    return 0;
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(drops_all_but_the_engines_own_gpu_events_and_tracks_none_of_them),
        CASE(cuts_a_store_around_the_blocks_that_are_no_news),
        CASE(keeps_groups_apart_and_passes_on_sparse_stores),
        CASE(a_removal_that_cannot_be_read_empties_its_input_alone),
        CASE(ranks_share_no_block),
        CASE(refuses_an_input_that_it_does_not_have),
        CASE(drops_a_store_past_its_limit_on_blocks),
        CASE(announces_each_first_copy_and_removes_each_last_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
