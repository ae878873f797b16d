#include "dispatch/decisions.h"

#include "core/base/hash.h"
#include "core/base/text.h"
#include "support/unit.h"

enum { KEPT = 8, STEPS = 4000, MOST_OPEN = 12, MOST_CANDIDATES = 300 };

/* Each candidate's score tells which record and try it belongs to, and its place there. */
static double score_of(uint64_t id, size_t attempt, size_t position) {
    return (double)((id * 100 + attempt) * 1000 + position);
}

static void add_try(kvr_decisions *log, kvr_record *record, uint32_t count) {
    static kvr_candidate candidates[MOST_CANDIDATES];
    for (uint32_t i = 0; i < count; i++) {
        candidates[i].score = score_of(record->id, record->tries.count, i);
    }
    kvr_decision decision = {
        .chosen = &candidates[count - 1], .candidates = candidates, .candidate_count = count};
    size_t index = kvr_decisions_add_try(log, record, NULL, &(kvr_request){0}, &decision, 0);
    assert_non_null(kvr_decisions_candidate(log, &record->tries.items[index], count - 1));
}

static void assert_own_candidates(const kvr_decisions *log, const kvr_record *record) {
    for (size_t at = 0; at < record->tries.count; at++) {
        const kvr_record_try *attempt = &record->tries.items[at];
        size_t count = 0;
        for (const kvr_candidate *kept; (kept = kvr_decisions_candidate(log, attempt, count));) {
            assert_true(kept->score == score_of(record->id, at, count++));
        }
        assert_true(count == 0 || count == attempt->candidate_count);
        assert_true(attempt->chosen.score ==
                    score_of(record->id, at, attempt->candidate_count - 1));
    }
}

/* The fleet grows past the whole ring, so the ring both wraps and is replaced. */
TEST(every_record_is_listed_once_and_never_shows_another_ones_candidates) {
    kvr_decisions *log = kvr_decisions_new(1, KEPT);
    kvr_record *open[MOST_OPEN] = {0};
    size_t open_count = 0;
    size_t ended_count = 0;
    uint64_t seed = 1;
    for (uint32_t step = 0; step < STEPS; step++) {
        kvr_record **record = &open[kvr_random(&seed) % MOST_OPEN];
        if (!*record) {
            *record = kvr_decisions_begin(log, "route", (kvr_text){0}, step);
            open_count++;
        } else if (kvr_random(&seed) % 2 == 0) {
            add_try(log, *record,
                    1 + (uint32_t)(kvr_random(&seed) % (1 + step * MOST_CANDIDATES / STEPS)));
        } else {
            kvr_decisions_end(log, *record, "ok", step);
            *record = NULL;
            open_count--;
            ended_count++;
        }
        size_t listed = 0;
        kvr_decisions_walk walk = {0};
        for (kvr_record *next; (next = kvr_decisions_next(log, &walk)); listed++) {
            assert_ptr_equal(kvr_decisions_find(log, next->id), next);
            assert_own_candidates(log, next);
        }
        assert_int_equal(listed, open_count + KVR_MIN(ended_count, (size_t)KEPT));
    }
    kvr_decisions_free(log);
}

TEST(a_client_id_finds_its_newest_request_even_if_it_was_cut) {
    char long_id[3 * KVR_RECORD_TEXT_BYTES];
    memset(long_id, 'x', sizeof long_id);
    kvr_text id = {long_id, sizeof long_id};
    kvr_decisions *log = kvr_decisions_new(1, KEPT);
    kvr_decisions_end(log, kvr_decisions_begin(log, "route", id, 0), "ok", 0);
    kvr_record *second = kvr_decisions_begin(log, "route", id, 1);
    kvr_decisions_end(log, kvr_decisions_begin(log, "route", (kvr_text){0}, 2), "ok", 2);
    assert_ptr_equal(kvr_decisions_find_client(log, id), second);
    kvr_decisions_end(log, second, "ok", 3);
    assert_ptr_equal(kvr_decisions_find_client(log, id), second);
    assert_null(kvr_decisions_find_client(log, kvr_text_of("x")));
    assert_null(kvr_decisions_find_client(log, kvr_text_of("")));
    kvr_decisions_free(log);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_record_is_listed_once_and_never_shows_another_ones_candidates),
        cmocka_unit_test(a_client_id_finds_its_newest_request_even_if_it_was_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
