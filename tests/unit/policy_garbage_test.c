/* The default hooks compile and make no garbage. Code that LuaJIT leaves to its interpreter shows
 * as garbage, since the interpreter boxes every struct that it reads. */
#include "core/base/array.h"
#include "core/base/text.h"
#include "core/policy/state.h"
#include "core/policy/vm_arena.h"
#include "support/policies.h"
#include "support/unit.h"

/* ROUNDS is a multiple of every period below, so each stretch takes every path. */
enum { MOST_WORKERS = 300, ROUNDS = 600, MOST_STRETCHES = 40 };

static void judge(kvr_policy *policy, const kvr_candidate *worker, uint32_t count) {
    const kvr_event events[] = {
        {.type = KVR_EVENT_STORED, .kind = kvr_text_of("full_attention")},
        {.type = KVR_EVENT_REMOVED, .locality = kvr_text_of("LOCAL")},
        {.type = KVR_EVENT_STORED, .kind = kvr_text_of("mamba")},
        {.type = KVR_EVENT_STORED, .locality = kvr_text_of("REMOTE")},
        {.type = KVR_EVENT_STORED},
        {.type = KVR_EVENT_REMOVED},
    };
    kvr_gate_result judgements[KVR_COUNT(events)];
    for (size_t i = 0; i < KVR_COUNT(events); i++) {
        judgements[i] = (kvr_gate_result){.ask = true};
    }
    kvr_policy_judge(policy, worker, events, judgements, count % KVR_COUNT(events) + 1);
}

static void serve(kvr_policy *policy, uint32_t worker_count) {
    static kvr_candidate workers[MOST_WORKERS];
    kvr_request request = {.model = kvr_text_of("m")};
    for (uint32_t round = 0; round < ROUNDS; round++) {
        for (uint32_t i = 0; i < worker_count; i++) {
            workers[i] = busy_candidate((round + i) % MOST_WORKERS);
            workers[i].cpu_tokens = (round + i) % 6 == 0 ? 16 : 0;
        }
        judge(policy, workers, round);
        kvr_policy_key(policy, request.model, (kvr_text){0}, kvr_text_of(round % 2 ? "s" : NULL));
        kvr_request_view view = {
            .request = request, .prompt_tokens = 10000 + round % 50 * 100, .common_tokens = 2048};
        kvr_choice choice = kvr_policy_choose(policy, &view, workers, worker_count, true);
        kvr_outcome_view outcome = {.view = &view,
                                    .outcome.output_tokens = 50,
                                    .prompt_tokens = view.prompt_tokens,
                                    .ttft_s = 0.1,
                                    .latency_s = 1};
        kvr_policy_start(policy, &workers[choice.index], &view);
        kvr_policy_finish(policy, &workers[choice.index], &outcome);
    }
}

/* Rare branches take a while to compile, and a trace takes memory too. So this serves until a
 * stretch makes no garbage, and returns what the last one made. */
static uint64_t bytes_made(kvr_policy *policy, uint32_t worker_count, int stretches) {
    assert_non_null(policy);
    uint64_t bytes = 1;
    for (int stretch = 0; stretch < stretches && bytes > 0; stretch++) {
        lua_gc(policy->shipped.vm.lua, LUA_GCSTOP, 0);
        if (policy->own.vm.lua) {
            lua_gc(policy->own.vm.lua, LUA_GCSTOP, 0);
        }
        uint64_t before = policy_info(policy).memory_bytes;
        serve(policy, worker_count);
        bytes = policy_info(policy).memory_bytes - before;
    }
    assert_null(policy_info(policy).last_error);
    kvr_policy_free(policy);
    return bytes;
}

/* `score_file` is NULL for the default. */
static void expect_no_garbage(const char *score_file) {
    static const uint32_t fleets[] = {1, 2, 3, 4, 5, 8, 16, 64, MOST_WORKERS};
    if (!kvr_vm_arena_is_supported()) {
        SKIP_WITHOUT("a LuaJIT with GC64");
    }
    assert_true(kvr_watchdog_arm());
    for (size_t i = 0; i < KVR_COUNT(fleets); i++) {
        kvr_policy *policy = score_file ? load_policy_text("score.lua", score_file, NULL, NULL)
                                        : kvr_policy_load(NULL, NULL, NULL);
        uint64_t bytes = bytes_made(policy, fleets[i], MOST_STRETCHES);
        if (bytes > 0) {
            fail_msg("%u workers: %lu bytes", fleets[i], (unsigned long)bytes);
        }
    }
    kvr_watchdog_disarm();
}

TEST(the_shipped_hooks_make_no_garbage_in_fleets_of_any_size) {
    expect_no_garbage(NULL);
}

TEST(nor_does_reading_fields_or_calling_the_router) {
    expect_no_garbage(
        "return { score = function(w, r)\n"
        "  kvroute.count('scored')\n"
        "  return w.gpu_tokens + w.cpu_tokens + w.disk_tokens + w.external_tokens + w.dp_rank\n"
        "    + w.cached_tokens + w.guessed_tokens + w.credit_tokens + w.active_requests\n"
        "    + w.active_tokens + w.pending_prefill_tokens + w.resident_tokens + w.instance_id\n"
        "    + (w.engine_waiting or 0) + #w.name + #(w.labels.zone or '') + kvroute.hash(w.key)\n"
        "    + #r.model + r.prompt_tokens + r.common_tokens + #(r.headers.x or '') + r.time_s\n"
        "    + r:prefix_hash(64) + math.random()\n"
        "end, pick = function(workers) return kvroute.best(workers) end }");
}

TEST(interpreted_hooks_do) {
    assert_in_range(bytes_made(kvr_policy_load(NULL, NULL, NULL), 4, 2), ROUNDS * 100, UINT32_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(interpreted_hooks_do),
        cmocka_unit_test(the_shipped_hooks_make_no_garbage_in_fleets_of_any_size),
        cmocka_unit_test(nor_does_reading_fields_or_calling_the_router),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
