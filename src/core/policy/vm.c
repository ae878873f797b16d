#include "core/policy/vm.h"

#include <lauxlib.h>
#include <luajit.h>
#include <stdio.h>

#include "core/base/status.h"
#include "core/policy/blame.h"
#include "core/policy/natives.h"
#include "core/policy/watched.h"

/* The stack keeps these between calls, so that a call looks nothing up. */
enum { HANDLER = 1, START, FIRST_HOOK, FIRST_LOCATION = FIRST_HOOK + KVR_ALL_HOOKS };
enum { KEPT = FIRST_LOCATION - 1 };

/* With no watchdog there is no clock, so time is counted in steps of 1,000 instructions. */
enum { STEP_INSTRUCTIONS = 1000, STEPS_PER_S = 400000 };

/* Debug hooks are given no context. */
static _Thread_local kvr_vm *running;

static void describe_overrun(const kvr_vm *vm, char *message, size_t size) {
    snprintf(message, size, "ran past the time limit of %g ms", vm->options.time_limit_s * 1e3);
}

static void lose_to_memory(kvr_vm *vm) {
    kvr_error_set(&vm->failure, "%s: ran past the memory limit of %g MiB; does a table only grow?",
                  vm->location, (double)vm->options.memory_bytes / (1 << 20));
    vm->verdict = KVR_RUN_LOST;
}

static void lose_to_time(kvr_vm *vm) {
    char overrun[64];
    describe_overrun(vm, overrun, sizeof overrun);
    kvr_error_set(&vm->failure, "%s: %s, in an endless loop or a slow pattern", vm->location,
                  overrun);
    vm->verdict = KVR_RUN_LOST;
}

/* It runs at every instruction, so the error is raised again outside each pcall that catches it. */
static void interrupt(lua_State *lua, lua_Debug *unused) {
    (void)unused;
    kvr_vm *vm = running;
    if (vm->verdict == KVR_RUN_OK) {
        char overrun[64];
        describe_overrun(vm, overrun, sizeof overrun);
        kvr_blame(lua, overrun, vm->location, &vm->failure);
        vm->verdict = KVR_RUN_RUNAWAY;
    }
    lua_pushnil(lua);
    lua_error(lua);
}

/* With no arena the limit is soft, and is looked at between steps and after each call. */
static void check_memory(kvr_vm *vm) {
    if (!vm->arena && kvr_vm_bytes(vm) > vm->options.memory_bytes) {
        lose_to_memory(vm);
    }
}

static void count_step(lua_State *lua, lua_Debug *unused) {
    (void)unused;
    kvr_vm *vm = running;
    check_memory(vm);
    if (vm->verdict != KVR_RUN_OK || (!vm->watched && --vm->steps_left < 0)) {
        lua_sethook(lua, interrupt, LUA_MASKCOUNT, 1);
    }
}

static int on_error(lua_State *lua) {
    kvr_vm *vm = running;
    if (vm->verdict == KVR_RUN_OK) {
        bool is_text = lua_type(lua, 1) == LUA_TSTRING;
        const char *message = is_text ? lua_tostring(lua, 1) : "raised an error that is no string";
        kvr_blame(lua, message, vm->location, &vm->failure);
        vm->verdict = strstr(message, "stack overflow") ? KVR_RUN_RUNAWAY : KVR_RUN_FAILED;
    }
    return 1;
}

static void set_step_hook(kvr_vm *vm) {
    bool counts = !vm->watched || !vm->arena;
    lua_sethook(vm->lua, count_step, counts ? LUA_MASKCOUNT : 0, STEP_INSTRUCTIONS);
}

void kvr_vm_flush(kvr_vm *vm) {
    if (vm->lua) {
        luaJIT_setmode(vm->lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_FLUSH);
    }
}

/* Compiled code runs no hook, so it is safe only with both the watchdog and the arena. */
static void set_jit_mode(kvr_vm *vm) {
    bool watched = kvr_watchdog_is_armed();
    bool compiles = watched && vm->arena && vm->may_compile;
    if (compiles != vm->compiles) {
        kvr_vm_flush(vm);
        luaJIT_setmode(vm->lua, 0, LUAJIT_MODE_ENGINE | (compiles ? LUAJIT_MODE_ON : 0));
        vm->compiles = compiles;
    }
    if (watched != vm->watched) {
        vm->watched = watched;
        set_step_hook(vm);
    }
}

/* With no arena its memory is leaked. Its machine code always is, at about 8 KB. */
static void abandon(kvr_vm *vm) {
    kvr_vm_arena_free(vm->arena);
    vm->arena = NULL;
    vm->lua = NULL;
}

static void settle_failure(kvr_vm *vm, int status) {
    if (status == KVR_LUA_ABANDONED) {
        lose_to_time(vm);
        abandon(vm);
        return;
    }
    if (status == LUA_ERRMEM) {
        lose_to_memory(vm);
    } else if (vm->verdict == KVR_RUN_OK) { /* there was no room to run the handler */
        kvr_error_set(&vm->failure, "%s: stack overflow", vm->location);
        vm->verdict = KVR_RUN_RUNAWAY;
    }
    if (vm->verdict == KVR_RUN_LOST) {
        kvr_vm_close(vm);
    }
}

/* Leaves the results on the stack. */
static kvr_call_result run(kvr_vm *vm, int function, int results, const char *location) {
    set_jit_mode(vm);
    running = vm;
    vm->location = location;
    vm->stack_top = (uintptr_t)__builtin_frame_address(0);
    vm->verdict = KVR_RUN_OK;
    lua_pushvalue(vm->lua, function);
    int status;
    if (vm->watched) {
        status = kvr_watched_pcall(vm->lua, results, vm->options.time_limit_s, interrupt);
        vm->sampled_s = kvr_watched_sample_s();
    } else {
        vm->sampled_s = 0;
        vm->steps_left = (int64_t)(vm->options.time_limit_s * STEPS_PER_S);
        status = lua_pcall(vm->lua, 0, results, HANDLER);
    }
    if (status == 0) {
        check_memory(vm);
    }
    if (status != 0 || vm->verdict != KVR_RUN_OK) {
        settle_failure(vm, status);
    }
    if (vm->lua && lua_gethook(vm->lua) == interrupt) { /* even if the call just made it in time */
        set_step_hook(vm);
    }
    return vm->verdict;
}

kvr_call_result kvr_vm_call(kvr_vm *vm, kvr_hook_id hook) {
    lua_settop(vm->lua, KEPT);
    if (run(vm, FIRST_HOOK + (int)hook, 1, vm->locations[hook]) == KVR_RUN_OK) {
        vm->text.data = lua_tolstring(vm->lua, -1, &vm->text.size);
    }
    return vm->verdict;
}

/* lua_cpcall drops its function's results, so they go through the registry. */
static int boot(lua_State *lua) {
    kvr_natives_boot(lua, lua_touserdata(lua, 1));
    lua_rawseti(lua, LUA_REGISTRYINDEX, START);
    lua_pushcfunction(lua, on_error);
    lua_rawseti(lua, LUA_REGISTRYINDEX, HANDLER);
    return 0;
}

static bool open_vm(kvr_vm *vm) {
    vm->lua = kvr_vm_arena_new_state(vm->options.memory_bytes, &vm->arena);
    if (!vm->lua || lua_cpcall(vm->lua, boot, vm) != 0) {
        kvr_error_set(&vm->failure, "cannot start Lua: %s",
                      vm->lua ? lua_tostring(vm->lua, -1) : "out of memory");
        kvr_vm_close(vm);
        return false;
    }
    lua_rawgeti(vm->lua, LUA_REGISTRYINDEX, HANDLER);
    lua_rawgeti(vm->lua, LUA_REGISTRYINDEX, START);
    vm->compiles = false;
    vm->watched = false;
    set_step_hook(vm);
    return true;
}

bool kvr_vm_start(kvr_vm *vm) {
    memset(vm->defined, 0, sizeof vm->defined);
    vm->may_compile = false;
    if (!vm->lua && !open_vm(vm)) {
        return false;
    }
    lua_settop(vm->lua, START);
    if (run(vm, START, 2 * KVR_ALL_HOOKS, vm->loading) != KVR_RUN_OK) {
        return false;
    }
    for (int hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        const char *location = lua_tostring(vm->lua, FIRST_LOCATION + hook);
        vm->defined[hook] = location != NULL;
        snprintf(vm->locations[hook], sizeof vm->locations[hook], "%s", location ? location : "");
    }
    vm->may_compile = true;
    return true;
}

uint64_t kvr_vm_bytes(const kvr_vm *vm) {
    if (!vm->lua) {
        return 0;
    }
    return ((uint64_t)lua_gc(vm->lua, LUA_GCCOUNT, 0) << 10) +
           (uint64_t)lua_gc(vm->lua, LUA_GCCOUNTB, 0);
}

void kvr_vm_close(kvr_vm *vm) {
    if (vm->arena) {
        /* lua_close would visit every object. Only the machine code lies outside the arena. */
        kvr_vm_flush(vm);
    } else if (vm->lua) {
        lua_close(vm->lua);
    }
    abandon(vm);
}
