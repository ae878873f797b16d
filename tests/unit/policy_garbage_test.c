/* The default hooks compile and make no garbage. One count shows both, because the interpreter
 * boxes every struct that it reads. */
#include "base/array.h"
#include "base/text.h"
#include "policy/state.h"
#include "policy/watchdog.h"
#include "support/policies.h"
#include "support/unit.h"

enum { MOST_WORKERS = 300, WARM_ROUNDS = 3000, ROUNDS = 500 };

static void judge(kvr_policy *policy, const kvr_candidate *worker, uint32_t count) {
    const kvr_event events[] = {
        {.type = KVR_EVENT_STORED, .kind = kvr_text_of("full_attention")},
        {.type = KVR_EVENT_REMOVED, .locality = kvr_text_of("LOCAL")},
        {.type = KVR_EVENT_STORED, .kind = kvr_text_of("mamba")},
        {.type = KVR_EVENT_STORED, .locality = kvr_text_of("REMOTE")},
        {.type = KVR_EVENT_STORED},
    };
    kvr_judgement judgements[KVR_COUNT(events)];
    for (size_t i = 0; i < KVR_COUNT(events); i++) {
        judgements[i] = (kvr_judgement){.ask = true};
    }
    kvr_policy_judge(policy, worker, events, judgements, count % KVR_COUNT(events) + 1);
}

static void serve(kvr_policy *policy, uint32_t worker_count, uint32_t rounds) {
    static kvr_candidate workers[MOST_WORKERS];
    kvr_request request = {.model = kvr_text_of("m")};
    for (uint32_t round = 0; round < rounds; round++) {
        for (uint32_t i = 0; i < worker_count; i++) {
            workers[i] = busy_candidate((round + i) % MOST_WORKERS);
            workers[i].cpu_tokens = (round + i) % 7 == 0 ? 16 : 0;
        }
        judge(policy, workers, round);
        kvr_policy_key(policy, request.model, (kvr_text){0}, kvr_text_of(round % 2 ? "s" : NULL));
        kvr_question question = {&request, 10000 + round % 50 * 100, 2048};
        kvr_choice choice = kvr_policy_choose(policy, &question, workers, worker_count);
        kvr_ending ending = {{true, 0, 50}, question.prompt_tokens, 0, 0.1, 1, {0}};
        kvr_policy_finish(policy, &workers[choice.index], &ending);
    }
}

static uint64_t bytes_made(uint32_t worker_count, uint32_t warm_rounds) {
    kvr_policy *policy = kvr_policy_load(NULL, NULL, NULL);
    assert_non_null(policy);
    serve(policy, worker_count, warm_rounds);
    lua_gc(policy->shipped.vm.lua, LUA_GCSTOP, 0);
    serve(policy, worker_count, warm_rounds);
    uint64_t before = policy_info(policy).memory_bytes;
    serve(policy, worker_count, ROUNDS);
    kvr_policy_info info = policy_info(policy);
    assert_null(info.last_error);
    kvr_policy_free(policy);
    return info.memory_bytes - before;
}

TEST(compiled_hooks_make_no_garbage_in_fleets_of_any_size) {
    static const uint32_t fleets[] = {1, 2, 3, 4, 8, 16, 64, MOST_WORKERS};
    assert_true(kvr_watchdog_arm());
    for (size_t i = 0; i < KVR_COUNT(fleets); i++) {
        uint64_t bytes = bytes_made(fleets[i], WARM_ROUNDS);
        if (bytes > 0) {
            fail_msg("%u workers: %lu bytes", fleets[i], (unsigned long)bytes);
        }
    }
    kvr_watchdog_disarm();
}

TEST(interpreted_hooks_do) {
    assert_in_range(bytes_made(4, 1), ROUNDS * 100, UINT32_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(interpreted_hooks_do),
        cmocka_unit_test(compiled_hooks_make_no_garbage_in_fleets_of_any_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
