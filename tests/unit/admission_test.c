/* Which events reach the index, and whose ranks they change. */
#include "support/stage.h"

static kvr_status send_as_rank(kvr_worker *feeder, uint32_t dp_rank, kvr_event event) {
    kvr_batch batch = {.events = &event, .event_count = 1, .has_rank = true, .dp_rank = dp_rank};
    return kvr_worker_apply(feeder, &batch, NULL);
}

/* The GPU hit of instance 1's rank on the first chain. */
static uint32_t rank_hit(uint32_t dp_rank) {
    kvr_request request = request_for(&first, SCENE_TOKENS);
    const kvr_overlap *overlaps = NULL;
    uint32_t count = 0;
    kvr_router_query(router, &request, &overlaps, &count);
    for (uint32_t i = 0; i < count; i++) {
        if (overlaps[i].dp_rank == dp_rank) {
            return overlaps[i].tokens[KVR_TIER_GPU];
        }
    }
    return 0;
}

TEST(a_refused_event_takes_no_id_and_names_its_reason) {
    kvr_event remote = stored(&second, 0, 1);
    remote.locality = kvr_text_of("REMOTE");
    const kvr_event events[] = {stored(&first, 0, 1),
                                on_medium("FS", stored(&first, 1, 1)),
                                remote,
                                {.type = KVR_EVENT_UNKNOWN},
                                {.type = KVR_EVENT_STORED, .fault = "token_ids is no list"},
                                on_medium("CPU", stored(&first, 1, 1))};
    kvr_verdict verdicts[6];
    kvr_worker_apply(worker, &(kvr_batch){.events = events, .event_count = 6}, verdicts);
    assert_null(verdicts[0].reason);
    assert_int_equal(verdicts[0].id, 0);
    assert_string_equal(verdicts[1].reason, "unknown_medium");
    assert_string_equal(verdicts[2].reason, "non_local_locality");
    assert_string_equal(verdicts[3].reason, "unknown_event");
    assert_string_equal(verdicts[4].reason, "malformed_store");
    assert_int_equal(verdicts[5].id, 1);
    assert_int_equal(verdicts[5].tier, KVR_TIER_CPU);
    assert_int_equal(totals().events_filtered, 4);
    assert_true(was_logged("unknown_medium: FS"));
    assert_true(was_logged("token_ids is no list"));
}

TEST(no_hook_sees_an_unknown_medium) {
    kvr_router_set_policy(router, policy_of("gate.lua", "return {gate = function() "
                                                        "return false, 'asked' end}"));
    SEND(worker, on_medium("FS", stored(&first, 0, 1)), on_medium("FS", removed(&first, 0, 1)));
    assert_int_equal(totals().refusal_count, 1);
    assert_string_equal(totals().refusals[0].reason, "unknown_medium");
}

TEST(an_edited_gate_strands_no_block) {
    SEND(worker, stored(&first, 0, 2));
    kvr_router_set_policy(router, policy_of("gate.lua", "return {gate = function() "
                                                        "return false, 'closed' end}"));
    SEND(worker, removed(&first, 1, 1), stored(&second, 0, 1));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 4);
    assert_int_equal(hit(&second, KVR_TIER_GPU), 0);
    assert_int_equal(totals().events_filtered, 2);
}

TEST(an_unreadable_message_empties_the_rank) {
    SEND(worker, stored(&first, 0, 2));
    assert_int_equal(kvr_worker_ingest(worker, "\xc1", 1), KVR_EINVAL);
    assert_int_equal(hit(&first, KVR_TIER_GPU), 0);
    assert_int_equal(info_of(worker).bad_messages, 1);
}

TEST(a_rank_named_by_a_batch_follows_its_stream) {
    kvr_worker *sibling = add_worker(router, 1, &(kvr_worker_config){.dp_rank = 1});
    send_as_rank(worker, 5, stored(&first, 0, 2));
    SEND(sibling, stored(&first, 0, 1));
    assert_int_equal(rank_hit(5), 8);
    assert_int_equal(totals().worker_count, 2);

    kvr_worker_set_hidden(worker, true);
    assert_int_equal(rank_hit(5), 0);
    kvr_worker_set_hidden(worker, false);
    kvr_worker_empty(sibling);
    assert_int_equal(rank_hit(5), 8);
    kvr_router_remove_worker(router, worker);
    assert_int_equal(rank_hit(5), 0);

    kvr_router_remove_worker(router, sibling);
    settle(0);
    assert_int_equal(totals().index.bytes, 0);
}

TEST(registering_such_a_rank_starts_it_afresh) {
    send_as_rank(worker, 5, stored(&first, 0, 2));
    assert_non_null(add_worker(router, 1, &(kvr_worker_config){.dp_rank = 5}));
    assert_int_equal(rank_hit(5), 0);
    assert_null(add_worker(router, 1, &(kvr_worker_config){.dp_rank = 5}));
}

TEST(a_stream_may_name_only_so_many_ranks) {
    uint32_t dp_rank = 1;
    while (send_as_rank(worker, dp_rank, stored(&first, 0, 1)) == KVR_OK && dp_rank < 10000) {
        dp_rank++;
    }
    assert_int_equal(dp_rank, 257);
    assert_true(was_logged("register the stream with that dp_rank"));
}

TEST(a_saved_worker_comes_back_whole) {
    kvr_worker_config config = {.options.expiry_s[KVR_TIER_DISK] = 100};
    restage(NULL, &config);
    SEND(worker, with_salt("red", stored(&second, 0, 70)), stored(&second, 0, 1),
         on_medium("STORAGE", stored(&second, 70, 2)));
    send_as_rank(worker, 5, stored(&first, 0, 2));
    kvr_buf saved = {0};
    assert_int_equal(kvr_worker_save(worker, write_to_buf, &saved), KVR_OK);

    restage(NULL, &config);
    assert_int_equal(kvr_worker_restore(worker, saved.data, saved.size, 90, NULL), KVR_OK);
    assert_int_equal(salted_hit(&second, "red", KVR_TIER_DISK), 288);
    assert_int_equal(rank_hit(5), 8);
    settle(10);
    SEND(worker, removed(&second, 0, 1));
    assert_int_equal(salted_hit(&second, "red", KVR_TIER_DISK), 280);

    for (size_t size = 0; size < saved.size; size += 7) {
        assert_int_equal(kvr_worker_restore(worker, saved.data, size, 0, NULL), KVR_EINVAL);
        assert_int_equal(totals().index.blocks[KVR_TIER_GPU], 0);
    }
    kvr_buf_free(&saved);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STAGED(a_refused_event_takes_no_id_and_names_its_reason),
        STAGED(no_hook_sees_an_unknown_medium),
        STAGED(an_edited_gate_strands_no_block),
        STAGED(an_unreadable_message_empties_the_rank),
        STAGED(a_rank_named_by_a_batch_follows_its_stream),
        STAGED(registering_such_a_rank_starts_it_afresh),
        STAGED(a_stream_may_name_only_so_many_ranks),
        STAGED(a_saved_worker_comes_back_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
