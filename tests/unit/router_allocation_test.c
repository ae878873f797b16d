/* Fails each of the router's allocations in turn. It may then know less, but never more than is
 * true, and it must leak nothing. */
#include "core/base/text.h"
#include "support/failing_alloc.h"
#include "support/scene.h"
#include "support/unit.h"

static kvr_router *router;
static chain first;
static chain second;

static void expect(const kvr_worker *worker, const chain *blocks, const char *salt, uint32_t gpu,
                   uint32_t host) {
    kvr_request request = request_for(blocks, SCENE_TOKENS);
    request.prompt.cache_salt = kvr_text_of(salt);
    uint32_t found_gpu = credited(router, worker, request, KVR_TIER_GPU);
    uint32_t found_host = credited(router, worker, request, KVR_TIER_CPU);
    assert_in_range(found_gpu, allocation_failed() ? 0 : gpu, gpu);
    assert_in_range(found_host, allocation_failed() ? 0 : host, host);
}

static void feed_dense(kvr_worker *worker) {
    chain twin = first; /* the same tokens under other hashes */
    twin.hashes[0]++;
    SEND(worker, stored(&first, 0, 200), stored(&twin, 0, 1), on_medium("FS", stored(&first, 0, 1)),
         with_salt("red", stored(&second, 0, 3)));
    for (int copy = 0; copy < 4; copy++) {
        SEND(worker, stored(&first, 0, 2));
    }
    SEND(worker, removed(&first, 150, 1), removed(&twin, 0, 1),
         on_medium("CPU", stored(&first, 150, 10)));
    expect(worker, &first, NULL, 600, 640);
    expect(worker, &second, "red", 12, 12);
    expect(worker, &second, NULL, 0, 0);
}

static void feed_hybrid(kvr_worker *worker) {
    kvr_event state = in_group(1, "mamba", 0, stored(&first, 0, 100));
    state.hashes += 49;
    state.hash_count = 1;
    SEND(worker, state, in_group(0, "full_attention", 0, stored(&first, 0, 100)));
    expect(worker, &first, NULL, 200, 200);
    kvr_event event = stored(&second, 0, 1);
    kvr_batch named = {.events = &event, .event_count = 1, .has_rank = true, .dp_rank = 3};
    kvr_worker_apply(worker, &named, NULL);
}

static void route_twice(void) {
    kvr_text text = kvr_text_of("a prompt as text");
    kvr_request request = request_for(&first, SCENE_TOKENS);
    request.texts = &text;
    request.text_count = 1;
    request.reserve = true;
    for (int i = 0; i < 2; i++) {
        kvr_decision decision;
        if (kvr_router_route(router, &request, &decision) == KVR_OK) {
            assert_int_equal(kvr_router_finish(router, decision.reservation_id, NULL), KVR_OK);
        } else {
            assert_true(allocation_failed());
        }
    }
}

static void save_and_restore(kvr_worker *worker) {
    kvr_buf saved = {0};
    if (kvr_worker_save(worker, write_to_buf, &saved) == KVR_OK) {
        kvr_worker_restore(worker, saved.data, saved.size, 0, NULL);
    }
    kvr_buf_free(&saved);
}

static void whole_life(void) {
    router = kvr_router_new(NULL);
    kvr_pair label = {kvr_text_of("zone"), kvr_text_of("a")};
    kvr_worker_config config = {.labels = &label, .label_count = 1};
    kvr_worker *dense = router ? add_worker(router, 1, &config) : NULL;
    kvr_worker *hybrid = dense ? add_worker(router, 2, NULL) : NULL;
    if (hybrid) {
        kvr_router_map_medium(router, kvr_text_of("OBJ"), KVR_TIER_DISK, NULL);
        feed_dense(dense);
        feed_hybrid(hybrid);
        route_twice();
        save_and_restore(dense);
        save_and_restore(hybrid);
        expect(dense, &first, NULL, 600, 640);
        expect(hybrid, &first, NULL, 200, 200);
        kvr_router_remove_worker(router, dense);
        kvr_router_remove_worker(router, hybrid);
        while (kvr_router_tick(router, 1000)) {
        }
        kvr_router_stats stats;
        kvr_router_get_stats(router, &stats);
        assert_int_equal(stats.index.bytes + stats.guess_bytes + stats.reservations, 0);
    }
    kvr_router_free(router);
}

TEST(survives_each_failure) {
    kvr_log_set_sink(log_to_buf, NULL);
    first = make_chain(1);
    second = make_chain(2);
    assert_true(fail_each_allocation(whole_life) > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(survives_each_failure)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
