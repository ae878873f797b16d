/* Saving and restoring in steps, at a size that takes many, while other things happen. */
#include "core/base/text.h"
#include "support/scene.h"
#include "support/unit.h"

enum { CHAINS = 64 };

typedef struct {
    kvr_router *router;
    kvr_worker *worker;
} side;

static side open_side(void) {
    kvr_log_set_sink(log_to_buf, NULL);
    kvr_router *router = kvr_router_new(NULL);
    return (side){router, add_worker(router, 1, NULL)};
}

static void send_to_rank(side to, uint32_t dp_rank, kvr_event event) {
    kvr_batch batch = {.events = &event, .event_count = 1, .dp_rank = dp_rank, .has_rank = true};
    kvr_worker_apply(to.worker, &batch, NULL);
}

/* Its stream feeds ranks 0 and 1, each with every second chain. */
static side filled_side(void) {
    side filled = open_side();
    for (uint32_t seed = 0; seed < CHAINS; seed++) {
        chain blocks = make_chain(seed);
        send_to_rank(filled, seed % 2, stored(&blocks, 0, SCENE_BLOCKS));
    }
    return filled;
}

static uint32_t hit(side at, uint32_t seed) {
    chain blocks = make_chain(seed);
    kvr_request request = request_for(&blocks, SCENE_TOKENS);
    const kvr_overlap *overlaps;
    uint32_t count;
    assert_int_equal(kvr_router_query(at.router, &request, &overlaps, &count), KVR_OK);
    assert_true(count == 0 || (count == 1 && overlaps->dp_rank == seed % 2));
    return count > 0 ? overlaps->tokens[KVR_TIER_GPU] : 0;
}

static kvr_index_stats swept_stats(side at) {
    while (kvr_router_tick(at.router, 0)) {
    }
    kvr_router_stats stats;
    kvr_router_get_stats(at.router, &stats);
    return stats.index;
}

/* Evicts one chain and stores a new one, which takes over its runs. Stores another once more. */
static void churn(side at, uint32_t seed) {
    chain old = make_chain(seed);
    chain new = make_chain(CHAINS + seed);
    chain again = make_chain(CHAINS - 1 - seed);
    send_to_rank(at, seed % 2, removed(&old, 0, SCENE_BLOCKS));
    send_to_rank(at, seed % 2, stored(&new, 0, SCENE_BLOCKS));
    send_to_rank(at, 1 - seed % 2, stored(&again, 0, SCENE_BLOCKS));
}

static void assert_holds_the_first_chains_once(const kvr_buf *saved) {
    side copy = open_side();
    assert_int_equal(kvr_worker_restore(copy.worker, saved->data, saved->size, 0, NULL), KVR_OK);
    assert_int_equal(swept_stats(copy).blocks[KVR_TIER_GPU], CHAINS * SCENE_BLOCKS);
    for (uint32_t seed = 0; seed < CHAINS; seed++) {
        chain blocks = make_chain(seed);
        assert_int_equal(hit(copy, seed), SCENE_TOKENS);
        send_to_rank(copy, seed % 2, removed(&blocks, 0, SCENE_BLOCKS));
    }
    assert_int_equal(swept_stats(copy).blocks[KVR_TIER_GPU], 0);
    kvr_router_free(copy.router);
}

TEST(two_saves_each_give_the_instant_at_which_they_began) {
    side live = filled_side();
    kvr_saving *fast = kvr_saving_new(live.worker);
    kvr_saving *slow = kvr_saving_new(live.worker);
    kvr_buf saved[2] = {0};
    uint32_t steps = 0;
    while (save_step(fast, &saved[0])) {
        churn(live, steps++ % CHAINS);
    }
    while (save_step(slow, &saved[1])) {
    }
    assert_true(steps > 16);
    kvr_saving_free(fast);
    kvr_saving_free(slow);
    for (size_t i = 0; i < KVR_COUNT(saved); i++) {
        assert_holds_the_first_chains_once(&saved[i]);
        kvr_buf_free(&saved[i]);
    }
    kvr_router_free(live.router);
}

TEST(no_step_writes_the_whole_tree) {
    side live = open_side();
    for (uint32_t seed = 0; seed < 4 * CHAINS; seed++) { /* half a megabyte of nodes */
        chain blocks = make_chain(seed);
        send_to_rank(live, 0, stored(&blocks, 0, SCENE_BLOCKS));
    }
    kvr_saving *saving = kvr_saving_new(live.worker);
    kvr_buf piece = {0};
    for (bool more = true; more; piece.size = 0) {
        more = save_step(saving, &piece);
        assert_in_range(piece.size, 0, 100 << 10);
    }
    kvr_saving_free(saving);
    kvr_buf_free(&piece);
    kvr_router_free(live.router);
}

TEST(a_save_outlives_a_restart_and_its_worker) {
    side live = filled_side();
    side copy = open_side();
    kvr_saving *saving = kvr_saving_new(live.worker);
    kvr_buf saved = {0};
    assert_true(save_step(saving, &saved));
    kvr_worker_restart(live.worker);
    churn(live, 0);
    save_step(saving, &saved);
    kvr_router_remove_worker(live.router, live.worker);
    while (save_step(saving, &saved)) {
    }
    assert_int_equal(kvr_worker_restore(copy.worker, saved.data, saved.size, 0, NULL), KVR_OK);
    assert_int_equal(hit(copy, CHAINS), 0);
    kvr_saving_free(saving);
    kvr_buf_free(&saved);
    kvr_router_free(live.router);
    kvr_router_free(copy.router);
}

TEST(a_restore_shows_nothing_until_it_has_finished) {
    side live = filled_side();
    side copy = open_side();
    kvr_buf saved = {0};
    assert_int_equal(kvr_worker_save(live.worker, write_to_buf, &saved), KVR_OK);
    kvr_restoring *restoring = kvr_restoring_new(copy.worker, kvr_buf_text(&saved), 0);
    uint32_t steps = 0;
    for (; kvr_restoring_step(restoring); steps++) {
        assert_int_equal(hit(copy, 0), 0);
    }
    assert_true(steps > 8);
    assert_int_equal(kvr_restoring_finish(restoring, copy.worker, NULL), KVR_OK);
    kvr_restoring_free(restoring);
    assert_int_equal(hit(copy, 0) + hit(copy, 1), 2 * SCENE_TOKENS);
    kvr_buf_free(&saved);
    kvr_router_free(live.router);
    kvr_router_free(copy.router);
}

TEST(a_restore_that_is_given_up_at_any_step_leaves_nothing) {
    side live = filled_side();
    kvr_buf saved = {0};
    assert_int_equal(kvr_worker_save(live.worker, write_to_buf, &saved), KVR_OK);
    bool more = true;
    for (uint32_t steps = 0; more; steps++) {
        side copy = open_side();
        kvr_restoring *restoring = kvr_restoring_new(copy.worker, kvr_buf_text(&saved), 0);
        kvr_router_remove_worker(copy.router, copy.worker);
        for (uint32_t i = 0; i < steps; i++) {
            more = kvr_restoring_step(restoring);
        }
        kvr_restoring_free(restoring);
        assert_int_equal(swept_stats(copy).runs, 0);
        kvr_router_free(copy.router);
    }
    kvr_buf_free(&saved);
    kvr_router_free(live.router);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_saves_each_give_the_instant_at_which_they_began),
        cmocka_unit_test(no_step_writes_the_whole_tree),
        cmocka_unit_test(a_save_outlives_a_restart_and_its_worker),
        cmocka_unit_test(a_restore_shows_nothing_until_it_has_finished),
        cmocka_unit_test(a_restore_that_is_given_up_at_any_step_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
