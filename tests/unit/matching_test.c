/* The matching rules that the property test's model leaves out, and the settings. */
#include "core/base/bounds.h"
#include "support/stage.h"

static kvr_event full(kvr_event event) {
    return in_group(0, "full_attention", 0, event);
}

static kvr_event hash_only(const char *medium, const chain *blocks, uint32_t at) {
    return on_medium(medium, (kvr_event){.hashes = blocks->hashes + at, .hash_count = 1});
}

static uint32_t hit_within(uint32_t tokens) {
    return credited(router, worker, request_for(&first, tokens), KVR_TIER_GPU);
}

TEST(lookahead_tokens_are_part_of_a_place) {
    const uint32_t ends[] = {1, 2};
    const uint32_t later[] = {first.tokens[4], first.tokens[8]};
    kvr_event event = stored(&first, 0, 2);
    event.lookahead_ends = ends;
    event.lookahead = later;
    SEND(worker, event);
    assert_int_equal(hit_within(9), 8);
    assert_int_equal(hit_within(8), 4);
    first.tokens[8]++;
    assert_int_equal(hit_within(9), 4);
}

TEST(the_lookahead_setting_costs_the_last_block) {
    restage(NULL, &(kvr_worker_config){.options.lookahead = true});
    SEND(worker, stored(&first, 0, 3), stored(&second, 0, 1));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 8);
    assert_int_equal(hit(&second, KVR_TIER_GPU), 0);
}

/* Full attention has blocks of 8 and the window blocks of 4, so every other hash is its alone. */
static void send_finer_window(uint32_t start, bool window_knows_parent) {
    const uint64_t coarse[] = {first.hashes[start + 1], first.hashes[start + 3]};
    kvr_event dense = full(stored(&first, start, 4));
    dense.hashes = coarse;
    dense.hash_count = 2;
    dense.block_size = 8;
    kvr_event sparse = in_group(1, "sliding_window", 9, stored(&first, start, 4));
    sparse.hashes += 2;
    sparse.hash_count = 2;
    sparse.parent += !window_knows_parent;
    SEND(worker, sparse, dense);
}

TEST(a_finer_sparse_window_is_placed_by_counting_back) {
    send_finer_window(0, true);
    assert_int_equal(hit(&first, KVR_TIER_GPU), 16);
    send_finer_window(4, false);
    assert_int_equal(hit(&first, KVR_TIER_GPU), 32);
    SEND(worker, in_group(1, NULL, 0, removed(&first, 6, 1)));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 16);
}

TEST(a_hit_can_end_inside_a_block) {
    const uint64_t inside = 99;
    kvr_event partial = stored(&first, 2, 1);
    partial.hashes = &inside;
    partial.token_count = partial.block_size = 2;
    SEND(worker, full(stored(&first, 0, 3)), in_group(1, "mamba", 0, stored(&first, 0, 1)),
         in_group(1, "mamba", 0, partial));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 4);
    SEND(worker, full(partial));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 10);
    assert_int_equal(hit_within(9), 4);
}

TEST(a_full_report_counts_only_the_tail_of_a_window) {
    restage(NULL, &(kvr_worker_config){.options.copies_as_set = true});
    kvr_event window = in_group(1, "sliding_window", 9, stored(&first, 0, 6));
    SEND(worker, full(stored(&first, 0, 6)), window, full(stored(&first, 0, 6)), window);
    assert_int_equal(hit_within(24), 24);
    assert_int_equal(hit_within(20), 0);
    SEND(worker, full(removed(&first, 5, 1)));
    assert_int_equal(hit_within(24), 0);
}

TEST(the_chunk_setting_settles_a_tier_from_the_start) {
    for (uint32_t setting = 0; setting <= 8; setting += 8) {
        restage(NULL, &(kvr_worker_config){.options.offload_chunk_tokens = setting});
        SEND(worker, stored(&first, 0, 4), removed(&first, 0, 4), hash_only("CPU", &first, 1));
        assert_int_equal(hit(&first, KVR_TIER_CPU), setting);
        assert_int_equal(info_of(worker).chunk_tokens[KVR_TIER_CPU], setting);
    }
}

TEST(a_tier_with_an_expiry_forgets_by_time) {
    restage(NULL, &(kvr_worker_config){.options.expiry_s[KVR_TIER_DISK] = 100});
    SEND(worker, stored(&first, 0, 1), on_medium("STORAGE", stored(&first, 0, 3)));
    settle(60);
    SEND(worker, on_medium("STORAGE", stored(&first, 0, 2)));
    settle(99);
    assert_int_equal(hit(&first, KVR_TIER_DISK), 12);
    settle(100);
    assert_int_equal(hit(&first, KVR_TIER_DISK), 8);
    settle(160);
    assert_int_equal(hit(&first, KVR_TIER_DISK), 4);
    assert_int_equal(totals().index.blocks[KVR_TIER_DISK], 0);
}

TEST(a_disk_store_never_changes_a_faster_chains_salt) {
    SEND(worker, with_salt("red", stored(&first, 0, 1)),
         with_salt("red", on_medium("CPU", stored(&second, 0, 1))));
    SEND(worker, with_salt("blue", on_medium("STORAGE", stored(&first, 0, 2))),
         on_medium("STORAGE", stored(&second, 0, 2)));
    assert_int_equal(salted_hit(&first, "red", KVR_TIER_DISK), 8);
    assert_int_equal(salted_hit(&first, "blue", KVR_TIER_DISK), 0);
    assert_int_equal(salted_hit(&second, "red", KVR_TIER_DISK), 8);
    assert_int_equal(hit(&second, KVR_TIER_DISK), 0);
}

TEST(a_mapped_medium_counts_but_places_no_root) {
    kvr_text medium = kvr_text_of("FS");
    assert_int_equal(kvr_router_map_medium(router, medium, KVR_TIER_DISK, NULL), KVR_OK);
    SEND(worker, stored(&first, 0, 1), on_medium("FS", stored(&first, 1, 1)),
         on_medium("FS", stored(&second, 0, 1)));
    assert_int_equal(hit(&first, KVR_TIER_DISK), 8);
    assert_int_equal(hit(&second, KVR_TIER_DISK), 0);
    assert_int_equal(kvr_router_map_medium(router, medium, KVR_TIER_CPU, NULL), KVR_EEXIST);
    assert_int_equal(kvr_router_map_medium(router, kvr_text_of("CPU"), KVR_TIER_GPU, NULL),
                     KVR_EEXIST);
}

TEST(a_parent_of_zero_is_a_root_only_on_the_gpu) {
    kvr_event root = stored(&first, 0, 1);
    kvr_event middle = on_medium("CPU", stored(&second, 0, 1));
    root.has_parent = middle.has_parent = true;
    SEND(worker, root, middle);
    assert_int_equal(hit(&first, KVR_TIER_CPU), 4);
    assert_int_equal(hit(&second, KVR_TIER_CPU), 0);
}

TEST(a_store_that_contradicts_a_known_place_adds_nothing_after_it) {
    SEND(worker, stored(&first, 0, 1));
    const uint64_t hashes[] = {77, first.hashes[0], 78};
    kvr_event odd = stored(&second, 0, 3);
    odd.hashes = hashes;
    SEND(worker, odd);
    memcpy(first.tokens + 4, second.tokens + 8, 4 * sizeof *first.tokens);
    assert_int_equal(hit(&first, KVR_TIER_GPU), 4);
}

TEST(an_adapter_and_a_salt_with_one_seed_never_share_blocks) {
    assert_int_equal(kvr_text_hash(kvr_text_of("v10"), 0), kvr_text_hash(kvr_text_of("v17"), 1));
    kvr_event adapted = stored(&first, 0, 2);
    kvr_request request = request_for(&second, SCENE_TOKENS);
    adapted.lora_name = request.prompt.lora_name = kvr_text_of("v10");
    SEND(worker, adapted, with_salt("v17", stored(&second, 0, 2)));
    assert_int_equal(salted_hit(&first, "v17", KVR_TIER_GPU), 0);
    assert_int_equal(credited(router, worker, request, KVR_TIER_GPU), 0);
    assert_int_equal(totals().index.shed_blocks, 2);

    SEND(worker, removed(&first, 0, 2));
    SEND(worker, with_salt("v17", stored(&second, 0, 2)));
    assert_int_equal(salted_hit(&second, "v17", KVR_TIER_GPU), 8);
}

TEST(too_many_groups_earn_no_credit) {
    for (uint32_t group = 0; group < KVR_MAX_GROUPS; group++) {
        SEND(worker, in_group(group, NULL, 0, stored(&first, 0, 2)));
    }
    assert_int_equal(hit(&first, KVR_TIER_GPU), 8);
    SEND(worker, in_group(KVR_MAX_GROUPS, NULL, 0, stored(&first, 0, 1)));
    assert_int_equal(hit(&first, KVR_TIER_GPU), 0);
    assert_true(was_logged("cache groups"));
}

TEST(an_edit_of_the_key_regroups_blocks_and_loses_none) {
    SEND(worker, with_salt("red", stored(&first, 0, 2)));
    assert_int_equal(salted_hit(&first, "blue", KVR_TIER_GPU), 0);
    kvr_router_set_policy(router,
                          policy_of("key.lua", "return {key = function(s) return s.model end}"));
    settle(0);
    assert_int_equal(salted_hit(&first, "blue", KVR_TIER_GPU), 8);
    kvr_router_set_policy(router, kvr_policy_load(NULL, NULL, NULL));
    assert_int_equal(salted_hit(&first, "blue", KVR_TIER_GPU), 0);
    assert_int_equal(salted_hit(&first, "red", KVR_TIER_GPU), 8);
}

TEST(mostly_orphans_make_a_worker_blind_until_it_sees_again) {
    SEND(worker, stored(&first, 1, 1), stored(&first, 2, 1));
    assert_true(info_of(worker).blind);
    assert_int_equal(info_of(worker).orphan_stores, 2);
    SEND(worker, stored(&second, 0, 1), stored(&second, 1, 1), stored(&second, 2, 1));
    assert_false(info_of(worker).blind);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STAGED(lookahead_tokens_are_part_of_a_place),
        STAGED(the_lookahead_setting_costs_the_last_block),
        STAGED(a_finer_sparse_window_is_placed_by_counting_back),
        STAGED(a_hit_can_end_inside_a_block),
        STAGED(a_full_report_counts_only_the_tail_of_a_window),
        STAGED(the_chunk_setting_settles_a_tier_from_the_start),
        STAGED(a_tier_with_an_expiry_forgets_by_time),
        STAGED(a_disk_store_never_changes_a_faster_chains_salt),
        STAGED(a_mapped_medium_counts_but_places_no_root),
        STAGED(a_parent_of_zero_is_a_root_only_on_the_gpu),
        STAGED(a_store_that_contradicts_a_known_place_adds_nothing_after_it),
        STAGED(an_adapter_and_a_salt_with_one_seed_never_share_blocks),
        STAGED(too_many_groups_earn_no_credit),
        STAGED(an_edit_of_the_key_regroups_blocks_and_loses_none),
        STAGED(mostly_orphans_make_a_worker_blind_until_it_sees_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
