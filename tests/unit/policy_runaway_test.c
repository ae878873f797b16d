/* Each kind of runaway costs one fallback decision, under the watchdog and without it. */
#include <dlfcn.h>
#include <lauxlib.h>
#include <lua.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/text.h"
#include "core/policy/vm_arena.h"
#include "core/policy/watched.h"
#include "support/policies.h"
#include "support/unit.h"

enum { WORKERS = 4, TRIGGER = 77, HEALTHY = 100 };

/* Time is ample for the rest, so that which limit they meet does not depend on the machine. */
static const kvr_policy_options QUICK = {.time_limit_s = 0.01};
static const kvr_policy_options SMALL = {.time_limit_s = 10, .memory_bytes = 8 << 20};

typedef struct {
    const char *code;
    const kvr_policy_options *options;
    const char *message;
    bool needs_watchdog;
} runaway;

static const runaway runaways[] = {
    {"while true do end", &QUICK, "time limit of 10 ms", false},
    {"local x = 0 while x >= 0 do x = x + worker.gpu_tokens end", &QUICK, "time limit", false},
    {"while true do pcall(function() while true do end end) end", &QUICK, "time limit", false},
    {"while true do pcall(error) end", &QUICK, "time limit", false},
    {"xpcall(error, function() for _ = 1, 1e18 do end end)", &QUICK, "time limit", false},
    {"local function f() return f() end f()", &QUICK, "time limit", false},
    {"table.sort({ 1, 2 }, function() while true do end end)", &QUICK, "time limit", false},
    {"('a'):rep(200):find(('a-'):rep(12) .. 'b')", &QUICK, "slow pattern", true},
    {"local s, n = ('a'):rep(1e5), 0 while not s:find('b', n % 9 + 1, true) do n = n + 1 end",
     &QUICK, "time limit", true},
    {"local function f() return 1 + f() end f()", &SMALL, "stack overflow", false},
    {"local function f() return (('a'):gsub('a', f)) end f()", &SMALL, "stack overflow", false},
    {"local function f() table.sort({ 1, 2 }, f) end f()", &SMALL, "stack overflow", false},
    {"local t = {} setmetatable(t, { __tostring = function() return (('%s'):format(t)) end }) "
     "tostring(t)",
     &SMALL, "stack overflow", false},
    {"while true do kept[#kept + 1] = { 1, 2, 3 } end", &SMALL, "memory limit of 8 MiB", false},
    {"for i = 1, 1e9 do kept[i] = ('x'):rep(999) .. i end", &SMALL, "memory limit", false},
};

/* Stands in for a LuaJIT without GC64, which accepts no allocator but its own. */
static bool refuse_allocators;

lua_State *lua_newstate(lua_Alloc f, void *ud) {
    lua_State *(*real)(lua_Alloc, void *);
    *(void **)&real = dlsym(RTLD_NEXT, "lua_newstate");
    return refuse_allocators && ud ? NULL : real(f, ud);
}

static void ignore_log(void *context, kvr_log_level level, const char *message) {
    (void)context;
    (void)level;
    (void)message;
}

static kvr_policy *load(const char *code, const kvr_policy_options *options) {
    char text[1024];
    snprintf(text, sizeof text,
             "local kept = {}\n"
             "return { pick = function(workers) kvroute.count('picks') return workers[3] end,\n"
             "  score = function(worker, request) if request.prompt_tokens == %d then %s end\n"
             "    return 12345 end }",
             TRIGGER, code);
    kvr_error error;
    kvr_policy *policy = load_policy_text("score.lua", text, options, &error);
    assert_string_equal(policy ? "" : error.message, "");
    return policy;
}

/* Returns whether the policy's own score answered. Its pick must, either way. */
static bool own_score_answers(kvr_policy *policy, uint32_t prompt_tokens) {
    kvr_candidate workers[WORKERS];
    kvr_choice choice = choose_among(policy, workers, WORKERS, prompt_tokens);
    assert_false(choice.refused);
    assert_int_equal(choice.index, 2);
    return workers[0].score == 12345;
}

static void strike(kvr_policy *policy, const runaway *kind, uint64_t number) {
    assert_true(own_score_answers(policy, HEALTHY));
    assert_false(own_score_answers(policy, TRIGGER));
    kvr_policy_info info = policy_info(policy);
    if (!strstr(info.last_error, kind->message) || !strstr(info.last_error, "score.lua:3: ")) {
        fail_msg("%s gave: %s", kind->code, info.last_error);
    }
    assert_int_equal(info.errors[KVR_HOOK_SCORE], number);
    assert_int_equal(info.set_aside[KVR_HOOK_SCORE], number == 3);
}

static void try_runaways(bool may_abandon) {
    for (size_t i = 0; i < KVR_COUNT(runaways); i++) {
        if (may_abandon || !runaways[i].needs_watchdog) {
            kvr_policy *policy = load(runaways[i].code, runaways[i].options);
            strike(policy, &runaways[i], 1);
            assert_true(own_score_answers(policy, HEALTHY));
            kvr_policy_free(policy);
        }
    }
}

static int arm(void **state) {
    (void)state;
    return kvr_watchdog_arm() ? 0 : -1;
}

static int disarm(void **state) {
    (void)state;
    refuse_allocators = false;
    kvr_watchdog_disarm();
    return 0;
}

TEST(the_watchdog_stops_each_runaway) {
    try_runaways(true);
}

TEST(the_instruction_count_stops_each_runaway) {
    try_runaways(false);
}

TEST(a_luajit_that_takes_no_allocator_stops_each_runaway) {
    refuse_allocators = true;
    try_runaways(false);
    assert_true(kvr_watchdog_arm());
    try_runaways(true);
}

TEST(three_runaways_set_that_hook_aside_and_no_other) {
    static const runaway kinds[] = {
        {"while true do end", &QUICK, "time limit", false},
        {"local function f() return 1 + f() end f()", &SMALL, "stack overflow", false},
        {"while true do kept = { kept } end", &SMALL, "memory limit", false},
    };
    for (size_t i = 0; i < KVR_COUNT(kinds); i++) {
        kvr_policy *policy = load(kinds[i].code, kinds[i].options);
        for (uint64_t number = 1; number <= 3; number++) {
            strike(policy, &kinds[i], number);
        }
        assert_false(own_score_answers(policy, HEALTHY));
        kvr_policy_info info = policy_info(policy);
        assert_int_equal(info.errors[KVR_HOOK_SCORE], 3);
        assert_false(info.set_aside[KVR_HOOK_PICK]);
        assert_true(info.counters[0].value == 7); /* restarts lose no count */
        kvr_policy_free(policy);
    }
}

TEST(a_slow_leak_costs_one_decision_and_frees_its_memory) {
    kvr_policy *policy = load("kept[#kept + 1] = ('x'):rep(9999) .. #kept", &SMALL);
    int decisions = 0;
    while (own_score_answers(policy, TRIGGER)) {
        assert_in_range(++decisions, 1, 1000);
    }
    assert_in_range(decisions, 100, 1000);
    assert_true(own_score_answers(policy, TRIGGER));
    assert_in_range(policy_info(policy).memory_bytes, 1, 2 << 20);
    kvr_policy_free(policy);
}

TEST(garbage_is_no_leak) {
    kvr_policy *policy = load("kept[1] = ('x'):rep(math.random(200000))", &SMALL);
    for (int i = 0; i < 1000; i++) {
        assert_true(own_score_answers(policy, TRIGGER));
    }
    kvr_policy_free(policy);
}

TEST(plain_errors_never_set_a_hook_aside) {
    kvr_policy *policy = load("error('no')", &SMALL);
    for (int i = 0; i < 500; i++) {
        assert_false(own_score_answers(policy, TRIGGER));
        assert_true(own_score_answers(policy, HEALTHY));
    }
    assert_int_equal(policy_info(policy).errors[KVR_HOOK_SCORE], 500);
    kvr_policy_free(policy);
}

TEST(a_runaway_at_load_is_refused_with_its_line) {
    kvr_error error;
    assert_null(load_policy_text("key.lua", "\n\nwhile true do end", &QUICK, &error));
    assert_non_null(strstr(error.message, "/key.lua:3: ran past the time limit"));
    assert_null(
        load_policy_text("key.lua", "('a'):rep(200):find(('a-'):rep(12) .. 'b')", &QUICK, &error));
    assert_non_null(strstr(error.message, "/key.lua:1: ran past the time limit"));
}

static void *run_away_unarmed(void *policy) {
    kvr_candidate workers[WORKERS];
    choose_among(policy, workers, WORKERS, TRIGGER);
    return NULL;
}

TEST(compiled_code_is_dropped_on_a_thread_with_no_watchdog) {
    kvr_policy *policy = load("while true do end", &QUICK);
    for (int i = 0; i < 300; i++) {
        assert_true(own_score_answers(policy, HEALTHY));
    }
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_away_unarmed, policy), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(policy_info(policy).errors[KVR_HOOK_SCORE], 1);
    assert_true(own_score_answers(policy, HEALTHY));
    kvr_policy_free(policy);
}

static void spin(double seconds) {
    for (double end_s = kvr_cpu_s() + seconds; kvr_cpu_s() < end_s;) {
    }
}

/* A host that stops a virtual machine, say to page in its memory, runs the thread's CPU clock on,
 * and no tick comes until it is over. */
static int stall_twice(lua_State *lua) {
    (void)lua;
    sigset_t ticks;
    sigemptyset(&ticks);
    sigaddset(&ticks, SIGVTALRM);
    for (int i = 0; i < 2; i++) {
        pthread_sigmask(SIG_BLOCK, &ticks, NULL);
        spin(0.1);
        pthread_sigmask(SIG_UNBLOCK, &ticks, NULL);
    }
    return 0;
}

static void do_nothing(lua_State *lua, lua_Debug *place) {
    (void)lua, (void)place;
}

static bool is_interrupted(lua_CFunction function) {
    lua_State *lua = luaL_newstate();
    lua_pushnil(lua); /* no message handler */
    lua_pushcfunction(lua, function);
    assert_int_equal(kvr_watched_pcall(lua, 0, 0.05, do_nothing), 0);
    bool interrupted = lua_gethook(lua);
    lua_close(lua);
    return interrupted;
}

TEST(a_stall_of_the_machine_is_no_runaway) {
    assert_false(is_interrupted(stall_twice));
}

static void tell_of_trace(lua_State *lua, const char *event) {
    lua_settop(lua, 0);
    lua_pushstring(lua, event);
    kvr_watched_on_trace(lua);
}

static int compile_slowly(lua_State *lua) {
    for (int i = 0; i < 10; i++) {
        tell_of_trace(lua, "start");
        spin(0.02);
        tell_of_trace(lua, i % 2 ? "abort" : "stop");
    }
    return 0;
}

static int run_away_between_traces(lua_State *lua) {
    for (int i = 0; i < 500 && !lua_gethook(lua); i++) {
        spin(0.002);
        tell_of_trace(lua, "flush");
        tell_of_trace(lua, "start");
        tell_of_trace(lua, "stop");
    }
    return 0;
}

TEST(compiling_is_no_runaway_and_hides_none) {
    assert_false(is_interrupted(compile_slowly));
    assert_true(is_interrupted(run_away_between_traces));
}

static uint64_t resident_bytes(void) {
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_non_null(fgets(line, sizeof line, file));
    fclose(file);
    uint64_t pages = 0;
    const char *resident = line + strcspn(line, " ") + 1;
    assert_true(kvr_text_to_u64((kvr_text){resident, strcspn(resident, " ")}, &pages));
    return pages * (uint64_t)sysconf(_SC_PAGESIZE);
}

/* LuaJIT does not promise that this works. The loops are left in libm, between calls to the host,
 * and in the pattern matcher. */
TEST(vms_can_be_abandoned_again_and_again) {
    static const char *const loops[] = {
        "local x = 0 while true do x = math.sin(x) + math.pow(x, 1.5) end",
        "for i = 1, 2e4 do kept[i] = { i } end while true do kvroute.count('picks', 0) end",
        "while true do kvroute.hash(request.headers.x or 'x') request:prefix_hash(9) end",
        "for i = 1, 99 do pcall(error, i) end ('a'):rep(200):gsub(('a-'):rep(12) .. 'b', '')",
    };
    uint64_t before = 0;
    size_t abandoned = 0;
    for (size_t round = 0; round < 40; round++) {
        kvr_policy *policy =
            load(loops[round % KVR_COUNT(loops)], &(kvr_policy_options){.time_limit_s = 0.004});
        for (int strike = 0; strike < 3; strike++) {
            assert_true(own_score_answers(policy, HEALTHY));
            assert_false(own_score_answers(policy, TRIGGER));
            abandoned += strstr(policy_info(policy).last_error, "an endless loop") != NULL;
        }
        kvr_policy_free(policy);
        before = round == 10 ? resident_bytes() : before;
    }
    assert_in_range(abandoned, kvr_vm_arena_is_supported() ? 70 : 30, 120);
    assert_in_range(resident_bytes(), 0, before + (24 << 20));
}

#define ARMED(test) cmocka_unit_test_setup_teardown(test, arm, disarm)

int main(void) {
    kvr_log_set_sink(ignore_log, NULL);
    const struct CMUnitTest tests[] = {
        ARMED(the_watchdog_stops_each_runaway),
        cmocka_unit_test(the_instruction_count_stops_each_runaway),
        cmocka_unit_test_teardown(a_luajit_that_takes_no_allocator_stops_each_runaway, disarm),
        ARMED(three_runaways_set_that_hook_aside_and_no_other),
        ARMED(a_slow_leak_costs_one_decision_and_frees_its_memory),
        ARMED(garbage_is_no_leak),
        ARMED(a_stall_of_the_machine_is_no_runaway),
        ARMED(compiling_is_no_runaway_and_hides_none),
        ARMED(plain_errors_never_set_a_hook_aside),
        ARMED(a_runaway_at_load_is_refused_with_its_line),
        ARMED(compiled_code_is_dropped_on_a_thread_with_no_watchdog),
        ARMED(vms_can_be_abandoned_again_and_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
