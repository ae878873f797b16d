/* Outlier detection, in a time of the test's own. The loop never runs, so no URL is dialled. */
#include <event2/event.h>
#include <stdio.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "fleet/fleet.h"
#include "support/scene.h"
#include "support/unit.h"

static struct event_base *base;
static kvr_router *router;
static kvr_fleet *fleet;
static double now_s;

static kvr_fleet_rank *rank_at(size_t position) {
    return kvr_fleet_at(fleet, position)->ranks.items[0];
}

static void add_workers(size_t count, const char *fields) {
    while (count-- > 0) {
        char text[100];
        size_t id = kvr_fleet_count(fleet);
        snprintf(text, sizeof text, "http://engine.invalid/%zu,instance_id=%zu,%s", id, id, fields);
        kvr_spec spec = {0};
        assert_int_equal(kvr_spec_parse(&spec, kvr_text_of(text), NULL), KVR_OK);
        assert_int_equal(kvr_fleet_add(fleet, &spec, NULL), KVR_OK);
        kvr_spec_free(&spec);
        kvr_fleet_at(fleet, id)->health = KVR_HEALTH_UP;
    }
}

static void start(size_t count, kvr_outlier_options options) {
    now_s = 100;
    base = event_base_new();
    router = kvr_router_new(NULL);
    fleet = kvr_fleet_new(&(kvr_fleet_options){.base = base, .router = router, .outliers = options},
                          NULL);
    add_workers(count, "model=m");
}

static int stop(void **state) {
    (void)state;
    kvr_fleet_free(fleet);
    kvr_router_free(router);
    event_base_free(base);
    return 0;
}

static void tries(kvr_fleet_rank *rank, int count, kvr_outlier_signal signal, double lasts_s) {
    while (count-- > 0) {
        double sent_s = now_s += 0.001;
        kvr_outlier_begin(rank, sent_s);
        kvr_outlier_report(rank, signal, sent_s, now_s += lasts_s);
    }
}

/* Moves the time to the end of its rest, and returns how long that was. */
static double wait_out(kvr_fleet_rank *rank) {
    double rest_s = rank->outlier.until_s - now_s;
    assert_int_equal(kvr_fleet_rank_condition(rank), KVR_CONDITION_RESTING);
    now_s += rest_s;
    event_get_callback(rank->outlier.timer)(-1, EV_TIMEOUT, rank);
    return rest_s;
}

static bool is_resting(const kvr_fleet_rank *rank) {
    return kvr_fleet_rank_state(rank) == KVR_WORKER_DOWN;
}

TEST(five_failures_in_a_row_rest_a_rank) {
    start(2, (kvr_outlier_options){0});
    tries(rank_at(0), 4, KVR_OUTLIER_FAILURE, 0);
    tries(rank_at(0), 1, KVR_OUTLIER_SUCCESS, 0);
    tries(rank_at(0), 4, KVR_OUTLIER_FAILURE, 0);
    tries(rank_at(0), 50, KVR_OUTLIER_NEUTRAL, 0);
    assert_false(is_resting(rank_at(0)));
    tries(rank_at(0), 1, KVR_OUTLIER_HANG, 0);
    assert_true(is_resting(rank_at(0)));
    assert_true(kvr_fleet_rank_is_usable(rank_at(0)));
}

TEST(failing_every_other_try_rests_it_too) {
    start(2, (kvr_outlier_options){0});
    for (int i = 0; i < 16; i++) {
        assert_false(is_resting(rank_at(0)));
        tries(rank_at(0), 1, KVR_OUTLIER_SUCCESS, 0);
        tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
    }
    assert_true(is_resting(rank_at(0)));
}

TEST(each_failed_probe_doubles_the_rest_and_good_work_undoes_that) {
    start(2, (kvr_outlier_options){.failures = 1, .rest_s = 2, .max_rest_s = 10});
    const float rests_s[] = {2, 4, 8, 10, 10};
    for (size_t i = 0; i < KVR_COUNT(rests_s); i++) {
        tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
        assert_float_equal((float)wait_out(rank_at(0)), rests_s[i], 0.01F);
    }
    tries(rank_at(0), 1, KVR_OUTLIER_SUCCESS, 0);
    assert_int_equal(kvr_fleet_rank_condition(rank_at(0)), KVR_CONDITION_HEALTHY);
    tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
    assert_float_equal((float)wait_out(rank_at(0)), 10, 0.01F);
    tries(rank_at(0), 1, KVR_OUTLIER_SUCCESS, 0);
    now_s += 100;
    tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
    assert_float_equal((float)wait_out(rank_at(0)), 2, 0.01F);
}

TEST(overload_rests_are_short) {
    start(2, (kvr_outlier_options){.failures = 1});
    const float rests_s[] = {1, 2, 4, 5, 5};
    for (size_t i = 0; i < KVR_COUNT(rests_s); i++) {
        tries(rank_at(0), 1, KVR_OUTLIER_OVERLOAD, 0);
        assert_float_equal((float)wait_out(rank_at(0)), rests_s[i], 0.01F);
    }
}

TEST(one_probe_goes_at_a_time) {
    start(2, (kvr_outlier_options){.failures = 1});
    kvr_fleet_rank *rank = rank_at(0);
    tries(rank, 1, KVR_OUTLIER_FAILURE, 0);
    wait_out(rank);
    kvr_outlier_begin(rank, now_s);
    assert_true(is_resting(rank));
    kvr_outlier_report(rank, KVR_OUTLIER_NEUTRAL, now_s, now_s);
    assert_int_equal(kvr_fleet_rank_condition(rank), KVR_CONDITION_PROBING);

    kvr_outlier_begin(rank, now_s); /* and is never reported */
    wait_out(rank);
    assert_int_equal(kvr_fleet_rank_condition(rank), KVR_CONDITION_PROBING);
}

TEST(tries_from_before_a_rest_neither_end_nor_lengthen_it) {
    start(2, (kvr_outlier_options){.failures = 1});
    double sent_s = now_s;
    tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
    kvr_outlier_report(rank_at(0), KVR_OUTLIER_SUCCESS, sent_s, now_s);
    kvr_outlier_report(rank_at(0), KVR_OUTLIER_FAILURE, sent_s, now_s);
    assert_float_equal((float)wait_out(rank_at(0)), 5, 0.01F);
}

TEST(a_client_that_leaves_counts_only_if_the_rank_showed_no_life) {
    start(2, (kvr_outlier_options){.failures = 1});
    kvr_fleet_rank *rank = rank_at(0);
    tries(rank, 1, KVR_OUTLIER_ABANDONED, 0.5);
    double sent_s = now_s;
    tries(rank, 1, KVR_OUTLIER_SUCCESS, 30);
    kvr_outlier_report(rank, KVR_OUTLIER_ABANDONED, sent_s, now_s);
    assert_false(is_resting(rank));
    tries(rank, 1, KVR_OUTLIER_ABANDONED, 1.5);
    assert_true(is_resting(rank));
}

TEST(other_models_and_roles_make_no_room_for_a_rest) {
    start(1, (kvr_outlier_options){0});
    add_workers(3, "model=other");
    add_workers(3, "model=m,role=prefill");
    add_workers(3, "model=m,routing_group=far");
    add_workers(3, "model=m,drain");
    tries(rank_at(0), 20, KVR_OUTLIER_FAILURE, 0);
    assert_false(is_resting(rank_at(0)));
    add_workers(1, "model=m,role=decode");
    tries(rank_at(0), 1, KVR_OUTLIER_FAILURE, 0);
    assert_true(is_resting(rank_at(0)));
}

TEST(it_can_be_turned_off) {
    start(2, (kvr_outlier_options){.disabled = true});
    tries(rank_at(0), 50, KVR_OUTLIER_FAILURE, 0);
    assert_false(is_resting(rank_at(0)));
    assert_int_equal(rank_at(0)->outlier.failures, 50);
}

TEST(no_order_of_outcomes_rests_most_of_a_fleet) {
    enum { COUNT = 7 };
    start(COUNT, (kvr_outlier_options){.failures = 2});
    uint64_t random = 14;
    size_t most = 0;
    for (int step = 0; step < 20000; step++) {
        kvr_fleet_rank *rank = rank_at((size_t)(kvr_random_unit(&random) * COUNT));
        if (is_resting(rank) && kvr_random_unit(&random) < 0.3) {
            event_get_callback(rank->outlier.timer)(-1, EV_TIMEOUT, rank);
        }
        if (kvr_random_unit(&random) < 0.2) {
            kvr_outlier_begin(rank, now_s += 1);
        } else if (kvr_random_unit(&random) < 0.5) {
            tries(rank, 1, (kvr_outlier_signal)(kvr_random_unit(&random) * 6), 2);
        }
        size_t resting = 0;
        for (size_t i = 0; i < COUNT; i++) {
            resting += is_resting(rank_at(i));
        }
        most = KVR_MAX(most, resting);
    }
    assert_int_equal(most, COUNT / 2);
}

int main(void) {
    kvr_log_set_sink(log_to_buf, NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(five_failures_in_a_row_rest_a_rank, stop),
        cmocka_unit_test_teardown(failing_every_other_try_rests_it_too, stop),
        cmocka_unit_test_teardown(each_failed_probe_doubles_the_rest_and_good_work_undoes_that,
                                  stop),
        cmocka_unit_test_teardown(overload_rests_are_short, stop),
        cmocka_unit_test_teardown(one_probe_goes_at_a_time, stop),
        cmocka_unit_test_teardown(tries_from_before_a_rest_neither_end_nor_lengthen_it, stop),
        cmocka_unit_test_teardown(a_client_that_leaves_counts_only_if_the_rank_showed_no_life,
                                  stop),
        cmocka_unit_test_teardown(other_models_and_roles_make_no_room_for_a_rest, stop),
        cmocka_unit_test_teardown(it_can_be_turned_off, stop),
        cmocka_unit_test_teardown(no_order_of_outcomes_rests_most_of_a_fleet, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
