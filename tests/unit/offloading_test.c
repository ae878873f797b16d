/* LMCache's chunks, stores that workers share, and adapters that are reloaded. */
#include "support/stage.h"

enum { CHUNK = 32, BLOCKS = CHUNK / SCENE_BLOCK };

static const uint64_t CHUNK_HASHES[] = {901, 902, 903, 904, 911, 912};

/* As LMCache announces chunk `at` of a prompt: with a hash of its own, and no salt. */
static kvr_event chunk(const chain *blocks, uint32_t at, uint32_t size) {
    return (kvr_event){KVR_EVENT_STORED,
                       1,
                       &CHUNK_HASHES[at],
                       .medium = kvr_text_of("CPU"),
                       .has_parent = at > 0,
                       .parent = at > 0 ? CHUNK_HASHES[at - 1] : 0,
                       .tokens = blocks->tokens + (size_t)at * CHUNK,
                       .token_count = size,
                       .block_size = size};
}

static chain rehashed(chain blocks) {
    for (size_t i = 0; i < SCENE_BLOCKS; i++) {
        blocks.hashes[i] = ~blocks.hashes[i];
    }
    return blocks;
}

TEST(a_chunk_with_one_token_too_many_counts) {
    kvr_event longer = chunk(&first, 0, CHUNK);
    longer.token_count++;
    SEND(worker, stored(&first, 0, 1), longer, chunk(&first, 1, CHUNK));
    assert_int_equal(hit(&first, KVR_TIER_CPU), 2 * CHUNK);
}

TEST(a_short_last_chunk_neither_counts_nor_shrinks_the_others) {
    for (uint32_t size = 8; size < 12; size++) {
        restage(NULL, NULL);
        SEND(worker, stored(&first, 0, 1), chunk(&first, 0, CHUNK), chunk(&first, 1, CHUNK));
        SEND(worker, chunk(&first, 2, size));
        assert_int_equal(hit(&first, KVR_TIER_CPU), 2 * CHUNK);
    }
}

TEST(a_short_chunk_that_comes_first_does_not_set_the_size) {
    kvr_event short_prompt = chunk(&second, 0, 11);
    short_prompt.hashes = &CHUNK_HASHES[4];
    chain third = make_chain(3);
    SEND(worker, stored(&third, 0, 1), short_prompt);
    assert_int_equal(hit(&second, KVR_TIER_CPU), 0);
    SEND(worker, chunk(&first, 0, CHUNK));
    assert_int_equal(hit(&first, KVR_TIER_CPU), CHUNK);
}

TEST(a_chunk_has_the_salt_of_the_gpus_store) {
    SEND(worker, with_salt("a", stored(&first, 0, 2 * BLOCKS)), chunk(&first, 0, CHUNK));
    SEND(worker, chunk(&first, 1, CHUNK), removed(&first, 0, 2 * BLOCKS));
    assert_int_equal(salted_hit(&first, "a", KVR_TIER_CPU), 2 * CHUNK);
    assert_int_equal(hit(&first, KVR_TIER_CPU), 0);

    chain plain = rehashed(first);
    kvr_event own = chunk(&first, 0, CHUNK);
    own.hashes = &CHUNK_HASHES[4];
    SEND(worker, stored(&plain, 0, BLOCKS));
    SEND(worker, own, removed(&plain, 0, BLOCKS));
    assert_int_equal(hit(&first, KVR_TIER_CPU), CHUNK);
}

TEST(a_mapped_mediums_chunks_count_as_a_built_in_ones_do) {
    assert_int_equal(kvr_router_map_medium(router, kvr_text_of("cpu"), KVR_TIER_CPU, NULL), KVR_OK);
    kvr_event stray = chunk(&second, 0, CHUNK);
    stray.hashes = &CHUNK_HASHES[4];
    SEND(worker, stored(&first, 0, BLOCKS), on_medium("cpu", chunk(&first, 0, CHUNK)),
         on_medium("cpu", stray));
    SEND(worker, removed(&first, 0, BLOCKS));
    assert_int_equal(hit(&first, KVR_TIER_CPU), CHUNK);
    assert_int_equal(hit(&second, KVR_TIER_CPU), CHUNK);
}

TEST(a_chunk_that_two_salts_could_own_credits_neither) {
    chain other = rehashed(first);
    SEND(worker, with_salt("a", stored(&first, 0, BLOCKS)),
         with_salt("b", stored(&other, 0, BLOCKS)));
    SEND(worker, chunk(&first, 0, CHUNK), removed(&first, 0, BLOCKS), removed(&other, 0, BLOCKS));
    assert_int_equal(salted_hit(&first, "a", KVR_TIER_CPU), 0);
    assert_int_equal(salted_hit(&first, "b", KVR_TIER_CPU), 0);
    assert_int_equal(hit(&first, KVR_TIER_CPU), 0);
}

TEST(a_hash_that_two_salts_announce_credits_neither) {
    chain other = rehashed(first);
    SEND(worker, with_salt("a", stored(&first, 0, BLOCKS)), chunk(&first, 0, CHUNK));
    SEND(worker, with_salt("b", stored(&other, 0, 2 * BLOCKS)));
    SEND(worker, chunk(&first, 0, CHUNK), chunk(&first, 1, CHUNK), removed(&first, 0, BLOCKS));
    assert_int_equal(salted_hit(&first, "a", KVR_TIER_CPU), 0);
}

static uint32_t hit_on(const kvr_worker *whom, kvr_tier tier) {
    return credited(router, whom, request_for(&first, SCENE_TOKENS), tier);
}

TEST(a_shared_store_credits_every_worker_that_names_it) {
    kvr_worker *fresh = add_worker(router, 2, NULL);
    kvr_worker *warm = add_worker(router, 3, NULL);
    kvr_worker *outsider = add_worker(router, 4, NULL);
    kvr_worker *sharers[] = {worker, fresh, warm};
    for (size_t i = 0; i < KVR_COUNT(sharers); i++) {
        assert_int_equal(kvr_worker_set_store(sharers[i], kvr_text_of("pool"), KVR_TIER_CPU),
                         KVR_OK);
    }
    assert_int_equal(kvr_worker_set_store(outsider, kvr_text_of("pool"), KVR_TIER_GPU), KVR_EINVAL);
    assert_int_equal(kvr_worker_set_store(outsider, kvr_text_of("other"), KVR_TIER_CPU), KVR_OK);
    SEND(worker, stored(&first, 0, 20), on_medium("CPU", stored(&first, 0, 6)));
    SEND(warm, stored(&first, 0, 10), on_medium("CPU", stored(&first, 6, 4)),
         removed(&first, 2, 8));
    assert_int_equal(hit_on(fresh, KVR_TIER_GPU), 0);
    assert_int_equal(hit_on(fresh, KVR_TIER_CPU), 40); /* from two writers */
    assert_int_equal(hit_on(warm, KVR_TIER_GPU), 8);
    assert_int_equal(hit_on(warm, KVR_TIER_CPU), 40);
    assert_int_equal(hit_on(outsider, KVR_TIER_CPU), 0);

    kvr_worker_set_hidden(warm, true);
    assert_int_equal(hit_on(fresh, KVR_TIER_CPU), 24);
    SEND(worker, on_medium("CPU", removed(&first, 3, 1)));
    assert_int_equal(hit_on(fresh, KVR_TIER_CPU), 12);
    kvr_router_remove_worker(router, worker);
    assert_int_equal(hit_on(fresh, KVR_TIER_CPU), 0);
}

static kvr_event for_adapter(const char *name, kvr_event event) {
    event.lora_name = kvr_text_of(name);
    return event;
}

static uint32_t adapter_hit(const chain *blocks, const char *name) {
    kvr_request request = request_for(blocks, SCENE_TOKENS);
    request.prompt.lora_name = kvr_text_of(name);
    return credited(router, worker, request, KVR_TIER_CPU);
}

TEST(a_reloaded_adapter_loses_its_blocks_and_no_others) {
    chain third = make_chain(3);
    SEND(worker, for_adapter("a", stored(&first, 0, 5)), for_adapter("b", stored(&second, 0, 5)),
         stored(&third, 0, 5));
    kvr_worker_forget_adapter(worker, kvr_text_of("a"));
    assert_int_equal(adapter_hit(&first, "a"), 0);
    assert_int_equal(adapter_hit(&second, "b"), 20);
    assert_int_equal(hit(&third, KVR_TIER_GPU), 20);

    chain reloaded = rehashed(first);
    SEND(worker, for_adapter("a", stored(&reloaded, 0, 3)), for_adapter("a", stored(&first, 5, 1)));
    SEND(worker, removed(&first, 0, 6));
    assert_int_equal(adapter_hit(&first, "a"), 12);
    assert_int_equal(info_of(worker).blocks[KVR_TIER_GPU], 13);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STAGED(a_chunk_with_one_token_too_many_counts),
        STAGED(a_short_last_chunk_neither_counts_nor_shrinks_the_others),
        STAGED(a_short_chunk_that_comes_first_does_not_set_the_size),
        STAGED(a_chunk_has_the_salt_of_the_gpus_store),
        STAGED(a_mapped_mediums_chunks_count_as_a_built_in_ones_do),
        STAGED(a_chunk_that_two_salts_could_own_credits_neither),
        STAGED(a_hash_that_two_salts_announce_credits_neither),
        STAGED(a_shared_store_credits_every_worker_that_names_it),
        STAGED(a_reloaded_adapter_loses_its_blocks_and_no_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
