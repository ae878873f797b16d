#include "core/base/hash.h"
#include "support/index_game.h"
#include "support/unit.h"

enum { SEEDS = 150, MOVES = 6000 };

TEST(agrees_with_the_naive_model_and_ends_empty) {
    game_report report = {0};
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        uint8_t moves[MOVES];
        uint64_t state = seed;
        for (size_t i = 0; i < MOVES; i++) {
            moves[i] = (uint8_t)kvr_random(&state);
        }
        play_index_game(moves, MOVES, &report);
        if (report.mismatch.message[0] != '\0') {
            fail_msg("seed %d: %s", (int)seed, report.mismatch.message);
        }
    }
    /* Agreeing that nothing matches would prove little. */
    for (int tier = 0; tier < KVR_TIER_COUNT; tier++) {
        assert_true(report.hits[tier] > 1000);
    }
    assert_true(report.hybrid_hits > 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agrees_with_the_naive_model_and_ends_empty),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
