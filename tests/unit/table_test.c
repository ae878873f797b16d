#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/table.h"
#include "support/unit.h"

enum { KEYS = 20000 };

TEST(agrees_with_an_array_and_returns_its_memory) {
    static uint32_t model[KEYS];
    kvr_table table = {0};
    uint64_t random = 1;
    for (uint32_t step = 1; step <= 400000; step++) {
        uint64_t key = kvr_random(&random) % KEYS;
        kvr_slot *slot = kvr_table_find(&table, key);
        assert_int_equal(slot ? slot->value : 0, model[key]);
        if (slot && kvr_random(&random) % 3 == 0) {
            kvr_table_remove(&table, slot);
            model[key] = 0;
        } else if (!slot) {
            assert_non_null(kvr_table_insert(&table, key, step));
            model[key] = step;
        }
    }
    for (uint64_t key = 0; key < KEYS; key++) {
        if (model[key] != 0) {
            kvr_table_remove(&table, kvr_table_find(&table, key));
        }
    }
    assert_int_equal(table.count, 0);
    assert_int_equal(table.bytes, 0);
}

TEST(keys_with_one_home_bucket_are_found_after_its_counter_sticks) {
    uint64_t keys[600] = {0};
    kvr_table table = {0};
    for (uint64_t key = 0; table.count < KVR_COUNT(keys); key++) {
        if (kvr_table_spread(key) % 64 == 0) {
            keys[table.count] = key;
            assert_non_null(kvr_table_insert(&table, key, 0));
        }
    }
    for (size_t i = 0; i < KVR_COUNT(keys); i++) {
        assert_non_null(kvr_table_find(&table, keys[i]));
        kvr_table_delete(&table, keys[i]);
        assert_null(kvr_table_find(&table, keys[i]));
    }
    assert_int_equal(table.bytes, 0);
}

static bool keep_even(void *visits, kvr_slot *slot) {
    if (slot->key < KEYS) {
        ((int *)visits)[slot->key]++;
    }
    return slot->key % 2 == 0;
}

TEST(a_sweep_visits_each_key_once_while_the_table_grows) {
    static int visits[KEYS];
    kvr_table table = {0};
    uint64_t next = 0;
    while (next < KEYS) {
        assert_non_null(kvr_table_insert(&table, next++, 1));
    }
    for (uint64_t cursor = 0; kvr_table_sweep(&table, &cursor, keep_even, visits);) {
        for (int i = 0; i < 500; i++) {
            assert_non_null(kvr_table_insert(&table, next++, 1));
        }
    }
    for (uint64_t key = 0; key < KEYS; key++) {
        assert_int_equal(visits[key], 1);
        assert_int_equal(kvr_table_find(&table, key) != NULL, key % 2 == 0);
    }
    kvr_table_free(&table);
}

static bool keep_key_zero(void *context, kvr_slot *slot) {
    (void)context;
    return slot->key == 0;
}

TEST(a_sweep_frees_the_segments_that_it_empties_and_they_grow_again) {
    kvr_table table = {0};
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint64_t key = 1; key <= KEYS; key++) {
            assert_non_null(kvr_table_insert(&table, key % KEYS, round));
        }
        for (uint64_t key = 1; key < KEYS; key++) {
            assert_int_equal(kvr_table_find(&table, key)->value, round);
        }
        size_t full_bytes = table.bytes;
        for (uint64_t cursor = 0; kvr_table_sweep(&table, &cursor, keep_key_zero, NULL);) {
        }
        assert_int_equal(table.count, 1);
        assert_null(kvr_table_find(&table, 1));
        assert_in_range(table.bytes, 1, full_bytes / 10);
    }
    kvr_table_free(&table);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agrees_with_an_array_and_returns_its_memory),
        cmocka_unit_test(keys_with_one_home_bucket_are_found_after_its_counter_sticks),
        cmocka_unit_test(a_sweep_visits_each_key_once_while_the_table_grows),
        cmocka_unit_test(a_sweep_frees_the_segments_that_it_empties_and_they_grow_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
