#include "core/policy/natives.h"

#include <lauxlib.h>
#include <luajit.h>
#include <lualib.h>
#include <stdio.h>

#include "core/base/assets.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/watched.h"

enum { MAX_C_STACK_BYTES = 256 << 10, MAX_SUGGESTIONS = 64 };

/* The collector takes one step for an allocation of any size. At its usual pace, long strings that
 * are only garbage would reach the memory limit. A step this long takes some 20 us. */
enum { GC_STEP_PERCENT = 4000 };

static kvr_vm *vm_of(lua_State *lua) {
    return lua_touserdata(lua, lua_upvalueindex(1));
}

/* read(name): the file's text and whether to lint it, or nothing if there is none. */
static int read_source(lua_State *lua) {
    kvr_vm *vm = vm_of(lua);
    const char *name = luaL_checkstring(lua, 1);
    kvr_text content;
    kvr_error error;
    kvr_status status = kvr_policy_files_get(vm->sources, name, &content, &error);
    if (status == KVR_OK) {
        snprintf(vm->loading, sizeof vm->loading, "%s:1", name);
        lua_pushlstring(lua, content.data, content.size);
        lua_pushboolean(lua, vm->strict);
        return 2;
    }
    if (status == KVR_ENOTFOUND) {
        return 0;
    }
    lua_pushstring(lua, error.message);
    return lua_error(lua);
}

/* warn(message): notes what may be an error, but does not stop the load. */
static int warn(lua_State *lua) {
    kvr_error_set(&vm_of(lua)->warning, "%s", luaL_checkstring(lua, 1));
    return 0;
}

/* suggest(word, names): the name that `word` probably misspells, or nil. */
static int suggest(lua_State *lua) {
    const char *names[MAX_SUGGESTIONS];
    size_t count = KVR_MIN(lua_objlen(lua, 2), MAX_SUGGESTIONS);
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(lua, 2, (int)i + 1);
        names[i] = luaL_checkstring(lua, -1); /* the table keeps it alive */
        lua_pop(lua, 1);
    }
    lua_pushstring(lua, kvr_text_suggest(kvr_text_of(luaL_checkstring(lua, 1)), names, count));
    return 1;
}

/* LuaJIT sets no limit on the C stack, and each nested gsub takes 9 KB of it. A direct call keeps
 * the function's name and the caller's line in its errors. */
static int call_shallow(lua_State *lua) {
    if (vm_of(lua)->stack_top - (uintptr_t)__builtin_frame_address(0) > MAX_C_STACK_BYTES) {
        return luaL_error(lua, "stack overflow");
    }
    return lua_tocfunction(lua, lua_upvalueindex(2))(lua);
}

/* For the library functions that call back into Lua. */
static void limit_depth(lua_State *lua, kvr_vm *vm, const char *library, const char *name) {
    lua_getglobal(lua, library);
    lua_pushlightuserdata(lua, vm);
    lua_getfield(lua, -2, name);
    lua_pushcclosure(lua, call_shallow, 2);
    lua_setfield(lua, -2, name);
    lua_pop(lua, 1);
}

/* The sandbox's own `require`, which finds built-in modules and nothing on disk. */
static int find_module(lua_State *lua) {
    const char *module = luaL_gsub(lua, luaL_checkstring(lua, 1), ".", "/");
    kvr_text code = kvr_asset_find(lua_pushfstring(lua, "lua/%s.lua", module));
    if (!code.data) {
        return 0;
    }
    return luaL_loadbuffer(lua, code.data, code.size, "=" KVR_SANDBOX_CHUNK) ? lua_error(lua) : 1;
}

static void use_built_in_modules(lua_State *lua) {
    lua_getglobal(lua, "package");
    lua_getfield(lua, -1, "loaders");
    lua_pushcfunction(lua, find_module);
    lua_rawseti(lua, -2, 2); /* after package.preload */
    lua_pushnil(lua);
    lua_rawseti(lua, -2, 3);
    lua_pop(lua, 2);
}

static void set_number(lua_State *lua, const char *name, double number) {
    lua_pushnumber(lua, number);
    lua_setfield(lua, -2, name);
}

/* A list of { name, file, later }, where `later` marks the hooks that release 0.1.0 lacked. */
static void push_hook_list(lua_State *lua) {
    lua_createtable(lua, KVR_ALL_HOOKS, 0);
    for (int hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        lua_createtable(lua, 0, 3);
        lua_pushstring(lua, kvr_hook_list[hook].name);
        lua_setfield(lua, -2, "name");
        lua_pushstring(lua, kvr_hook_list[hook].file);
        lua_setfield(lua, -2, "file");
        lua_pushboolean(lua, hook >= KVR_HOOK_COUNT);
        lua_setfield(lua, -2, "later");
        lua_rawseti(lua, -2, hook + 1);
    }
}

/* The module "kvroute.sandbox.natives". */
static void register_natives(lua_State *lua, kvr_vm *vm) {
    luaL_register(lua, "kvroute.sandbox.natives",
                  (luaL_Reg[]){{"suggest", suggest}, {"on_trace", kvr_watched_on_trace}, {0}});
    lua_pushlightuserdata(lua, vm);
    lua_pushcclosure(lua, read_source, 1);
    lua_setfield(lua, -2, "read");
    lua_pushlightuserdata(lua, vm);
    lua_pushcclosure(lua, warn, 1);
    lua_setfield(lua, -2, "warn");
    push_hook_list(lua);
    lua_setfield(lua, -2, "hooks");
    lua_pushlightuserdata(lua, vm->frame);
    lua_setfield(lua, -2, "frame");
    lua_pushstring(lua, vm->folder);
    lua_setfield(lua, -2, "folder");
    set_number(lua, "seed", (double)(vm->options.seed % (UINT64_C(1) << 53)));
    set_number(lua, "layout",
               sizeof(kvr_frame) + sizeof(kvr_candidate) + sizeof(kvr_event) + sizeof(kvr_request) +
                   sizeof(kvr_request_view) + sizeof(kvr_outcome_view) + sizeof(kvr_worker_facts));
    lua_pop(lua, 1);
}

void kvr_natives_boot(lua_State *lua, kvr_vm *vm) {
    luaL_openlibs(lua);
    luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF);
    lua_gc(lua, LUA_GCSETSTEPMUL, GC_STEP_PERCENT);
    limit_depth(lua, vm, "string", "gsub");
    limit_depth(lua, vm, "table", "sort");
    use_built_in_modules(lua);
    register_natives(lua, vm);
    vm->stack_top = (uintptr_t)__builtin_frame_address(0);
    lua_getglobal(lua, "require");
    lua_pushliteral(lua, "kvroute.sandbox.start");
    lua_call(lua, 1, 1);
}
