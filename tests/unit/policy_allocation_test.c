/* Loading and using a policy survives each failed allocation, in C and in Lua. */
#include "core/base/text.h"
#include "support/failing_alloc.h"
#include "support/policies.h"
#include "support/unit.h"

static void refuse_an_event(kvr_policy *policy) {
    kvr_candidate worker = busy_candidate(0);
    kvr_event event = {.type = KVR_EVENT_STORED, .locality = kvr_text_of("REMOTE")};
    kvr_gate_result judgement = {.ask = true};
    kvr_policy_judge(policy, &worker, &event, &judgement, 1);
    assert_non_null(judgement.reason);
}

static void use(kvr_policy *policy, const kvr_error *error) {
    if (!policy) {
        assert_true(allocation_failed());
        assert_string_not_equal(error->message, "");
        return;
    }
    kvr_candidate workers[2];
    refuse_an_event(policy);
    assert_false(choose_among(policy, workers, 2, 100).refused);
    kvr_policy_free(policy);
}

static void load_and_use(void) {
    kvr_error error = {0};
    use(kvr_policy_load(KVR_SOURCE_DIR "/policies", NULL, &error), &error);
    use(kvr_policy_load("library:lmetric", NULL, &error), &error);
}

TEST(each_allocation_may_fail) {
    assert_in_range(fail_each_allocation(load_and_use), 10, 1000);
}

/* The policy fills its arena and keeps it full, so the sandbox's own code meets the cap too. */
TEST(lua_may_run_out_of_memory_anywhere) {
    static const char hoarder[] =
        "local kept\n"
        "local function hoard(size) while true do kept = { kept, ('x'):rep(size) .. math.random() "
        "} "
        "end end\n"
        "return { score = function(worker, request)\n"
        "  if request.prompt_tokens < 1000 then pcall(hoard, request.prompt_tokens) end\n"
        "  return #(worker.key .. math.random()) end }";
    static kvr_candidate workers[200];
    assert_true(kvr_watchdog_arm());
    for (uint32_t size = 1; size < 400; size += 13) {
        kvr_policy_options options = {.memory_bytes = (1 << 20) + size * 16, .time_limit_s = 10};
        kvr_policy *policy = load_policy_text("score.lua", hoarder, &options, NULL);
        assert_non_null(policy);
        assert_false(choose_among(policy, workers, 1, size).refused);
        for (int i = 0; i < 20; i++) {
            assert_false(choose_among(policy, workers, 200, 1000).refused);
        }
        kvr_policy_info info = policy_info(policy);
        assert_int_equal(info.errors[KVR_HOOK_SCORE], 1);
        assert_non_null(strstr(info.last_error, "memory limit"));
        kvr_policy_free(policy);
    }
    kvr_watchdog_disarm();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(lua_may_run_out_of_memory_anywhere),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
