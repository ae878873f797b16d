/* The index's own entry points, as an embedder calls them. */
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "support/scene.h"
#include "support/unit.h"

static kvr_index *tree;
static kvr_rank *rank;
static kvr_buf logged;
static chain blocks;

static void open_index(uint64_t max_bytes) {
    kvr_index_free(tree);
    tree = kvr_index_new(max_bytes);
    rank = kvr_index_add_rank(tree, kvr_text_of("m"), NULL);
}

static int set_up(void **unused) {
    (void)unused;
    kvr_log_set_sink(log_to_buf, &logged);
    blocks = make_chain(1);
    open_index(0);
    return 0;
}

static int tear_down(void **unused) {
    (void)unused;
    kvr_index_free(tree);
    tree = NULL;
    kvr_buf_free(&logged);
    return 0;
}

static kvr_status store(kvr_event event) {
    return kvr_index_store(tree, rank, &event, KVR_GROUP_PREFIX);
}

static kvr_status evict(kvr_event event) {
    return kvr_index_remove(tree, rank, &event);
}

static uint32_t match(kvr_prompt prompt) {
    const kvr_hit *hits = NULL;
    uint32_t count = 0;
    assert_int_equal(kvr_index_match(tree, kvr_text_of("m"), &prompt, &hits, &count), KVR_OK);
    return count > 0 ? hits[0].tokens[KVR_TIER_EXTERNAL] : 0;
}

static uint32_t hit(const chain *which) {
    return match(request_for(which, SCENE_TOKENS).prompt);
}

static kvr_index_stats stats(void) {
    kvr_index_stats result;
    kvr_index_get_stats(tree, &result);
    return result;
}

TEST(refuses_unknown_media_and_warns_once_in_a_while) {
    assert_int_equal(store(stored(&blocks, 0, 1)), KVR_OK);
    assert_int_equal(store(on_medium("FS", stored(&blocks, 1, 1))), KVR_EMEDIUM);
    assert_int_equal(evict(on_medium("OBJ", removed(&blocks, 0, 1))), KVR_EMEDIUM);
    assert_int_equal(hit(&blocks), 4);
    assert_non_null(strstr(kvr_buf_string(&logged), "'FS'"));
    assert_null(strstr(kvr_buf_string(&logged), "'OBJ'"));

    kvr_index_tick(tree, 60);
    assert_int_equal(store(on_medium("XYZ", stored(&blocks, 1, 1))), KVR_EMEDIUM);
    assert_non_null(strstr(kvr_buf_string(&logged), "'XYZ'"));
}

TEST(refuses_flawed_events) {
    store(stored(&blocks, 0, 2));
    kvr_event loop = stored(&blocks, 2, 1);
    loop.parent = blocks.hashes[2];
    assert_int_equal(store(loop), KVR_EINVAL);
    assert_int_equal(store(removed(&blocks, 0, 1)), KVR_EINVAL);
    assert_int_equal(hit(&blocks), 8);

    assert_int_equal(evict((kvr_event){.type = KVR_EVENT_REMOVED, .fault = "no hashes"}),
                     KVR_EINVAL);
    assert_int_equal(hit(&blocks), 0);
}

TEST(keeps_models_apart) {
    kvr_rank *other = kvr_index_add_rank(tree, kvr_text_of("other"), NULL);
    kvr_event event = stored(&blocks, 0, 2);
    assert_int_equal(kvr_index_store(tree, other, &event, KVR_GROUP_PREFIX), KVR_OK);
    assert_int_equal(hit(&blocks), 0);
}

TEST(matches_dynamos_block_hashes) {
    for (uint32_t i = 0; i < 8; i++) {
        blocks.tokens[i] = i + 1;
    }
    store(with_salt("tenant-a", stored(&blocks, 0, 2)));
    uint64_t hashes[] = {5738685477468498325U, (uint64_t)-7244512988253483829, 1};
    assert_int_equal(match((kvr_prompt){.block_hashes = hashes, .hash_count = 3}), 8);
    assert_int_equal(match((kvr_prompt){.block_hashes = hashes, .hash_count = 1}), 4);
    assert_int_equal(match((kvr_prompt){.block_hashes = hashes + 1, .hash_count = 1}), 0);
}

TEST(extends_a_run_when_blocks_come_one_by_one) {
    for (uint32_t i = 0; i < 128; i++) {
        store(stored(&blocks, i, 1));
    }
    assert_int_equal(hit(&blocks), 512);
    assert_int_equal(stats().runs, 3); /* with the root */
}

TEST(takes_a_chain_of_a_million_blocks) {
    enum { BLOCKS = 1000000 };
    uint32_t *tokens = calloc(BLOCKS, sizeof *tokens);
    uint64_t *hashes = calloc(BLOCKS, sizeof *hashes);
    for (uint32_t i = 0; i < BLOCKS; i++) {
        hashes[i] = i + 1;
    }
    kvr_event event = {.hashes = hashes,
                       .hash_count = BLOCKS,
                       .tokens = tokens,
                       .token_count = BLOCKS,
                       .block_size = 1};
    kvr_prompt prompt = {.tokens = tokens, .token_count = BLOCKS};
    assert_int_equal(store(event), KVR_OK);
    assert_int_equal(match(prompt), BLOCKS);
    event.type = KVR_EVENT_REMOVED;
    assert_int_equal(evict(event), KVR_OK);
    assert_int_equal(match(prompt), 0);
    while (kvr_index_tick(tree, 0)) {
    }
    assert_int_equal(stats().runs, 1);
    free(tokens);
    free(hashes);
}

TEST(empties_a_rank_at_once_and_frees_it_in_slices) {
    for (uint32_t seed = 1; seed <= 100; seed++) {
        blocks = make_chain(seed);
        store(stored(&blocks, 0, SCENE_BLOCKS));
    }
    kvr_index_empty(tree, rank);
    assert_int_equal(hit(&blocks), 0);
    assert_int_equal(stats().blocks[KVR_TIER_GPU], 0);

    store(stored(&blocks, 0, 1)); /* while its old self is still in the tree */
    int slices = 1;
    while (kvr_index_tick(tree, 0)) {
        assert_int_equal(hit(&blocks), 4);
        slices++;
    }
    assert_in_range(slices, 10, 1000);
    assert_int_equal(stats().runs, 2);
}

TEST(sheds_blocks_at_its_memory_limit_and_says_so) {
    open_index(256 << 10);
    uint32_t seed = 0;
    do {
        blocks = make_chain(++seed);
    } while (store(stored(&blocks, 0, SCENE_BLOCKS)) == KVR_OK && seed < 1000);
    assert_in_range(stats().bytes, 128 << 10, 256 << 10);
    assert_int_equal(stats().shed_blocks, SCENE_BLOCKS);
    assert_int_equal(hit(&blocks), 0);
    assert_non_null(strstr(kvr_buf_string(&logged), "under-predicted"));

    /* The engine's own evictions make room again, for as long as it runs. */
    for (uint32_t oldest = 1; oldest < 200; oldest++) {
        chain old = make_chain(oldest);
        assert_int_equal(evict(removed(&old, 0, SCENE_BLOCKS)), KVR_OK);
        blocks = make_chain(++seed);
        store(stored(&blocks, 0, oldest < 100 ? SCENE_BLOCKS / 2 : SCENE_BLOCKS / 4));
    }
    assert_int_equal(hit(&blocks), SCENE_TOKENS / 4);
}

static kvr_status store_salted(uint64_t number, uint64_t hash) {
    kvr_event event = stored(&blocks, 0, 1);
    event.hashes = &hash;
    event.cache_salt = (kvr_text){(const char *)&number, sizeof number};
    return store(event);
}

TEST(a_salt_past_the_limit_waits_until_another_has_no_block) {
    for (uint64_t number = 1; number <= KVR_MAX_IDENTITIES; number++) {
        assert_int_equal(store_salted(number, number), KVR_OK);
    }
    assert_int_not_equal(store_salted(0, 0), KVR_OK);
    assert_non_null(strstr(kvr_buf_string(&logged), "1048576 pairs of adapter and salt"));
    assert_int_equal(store_salted(1, UINT64_MAX), KVR_OK);

    kvr_event removal = {.type = KVR_EVENT_REMOVED, .hashes = &(uint64_t){2}, .hash_count = 1};
    assert_int_equal(evict(removal), KVR_OK);
    assert_int_equal(store_salted(0, 0), KVR_OK);
}

int main(void) {
#define INDEXED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        INDEXED(refuses_unknown_media_and_warns_once_in_a_while),
        INDEXED(refuses_flawed_events),
        INDEXED(keeps_models_apart),
        INDEXED(matches_dynamos_block_hashes),
        INDEXED(extends_a_run_when_blocks_come_one_by_one),
        INDEXED(takes_a_chain_of_a_million_blocks),
        INDEXED(empties_a_rank_at_once_and_frees_it_in_slices),
        INDEXED(sheds_blocks_at_its_memory_limit_and_says_so),
        INDEXED(a_salt_past_the_limit_waits_until_another_has_no_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
