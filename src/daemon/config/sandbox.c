/* Runs a configuration file. The sandbox guards against mistakes, not against a hostile author. */
#include <lauxlib.h>
#include <lua.h>
#include <luajit.h>
#include <lualib.h>

#include "core/base/assets.h"
#include "core/base/status.h"
#include "core/policy/vm_arena.h"
#include "core/policy/watched.h"
#include "daemon/config/script.h"

static kvr_vm_arena *arena_of(lua_State *lua) {
    void *context;
    return lua_getallocf(lua, &context) == kvr_vm_arena_resize ? context : NULL;
}

/* With the JIT off, nothing of it lies outside its arena. */
void kvr_script_close(lua_State *lua) {
    kvr_vm_arena *arena = arena_of(lua);
    if (arena) {
        kvr_vm_arena_free(arena);
    } else {
        lua_close(lua);
    }
}

static void stop_runaway(lua_State *lua, lua_Debug *place) {
    lua_getinfo(lua, "l", place);
    lua_pushfstring(lua, ":%d: still running at its limit; is a loop endless?", place->currentline);
    lua_error(lua);
}

/* The chunk has no name, since Lua would cut a long path short. Its errors start ":LINE:". */
static void load(lua_State *lua, kvr_text source) {
    if (luaL_loadbufferx(lua, source.data, source.size, "=", "t") != 0) {
        lua_error(lua);
    }
}

/* Pushes what a function of errors.lua makes of the source, and of the value on top. */
static void consult(lua_State *lua, const char *function, kvr_text source) {
    load(lua, kvr_asset_find("src/daemon/config/assets/errors.lua"));
    lua_call(lua, 0, 1);
    lua_getfield(lua, -1, function);
    lua_pushlstring(lua, source.data, source.size);
    lua_pushvalue(lua, -4);
    lua_call(lua, 2, 1);
    lua_remove(lua, -2);
}

static int evaluate(lua_State *lua) {
    load(lua, *(const kvr_text *)lua_touserdata(lua, 1));
    load(lua, kvr_asset_find("src/daemon/config/assets/environment.lua"));
    lua_call(lua, 0, 1);
    lua_setfenv(lua, -2);
    lua_sethook(lua, stop_runaway, LUA_MASKCOUNT, KVR_MAX_CONFIG_STEPS);
    lua_call(lua, 0, 1);
    return 1;
}

static int run(lua_State *lua) {
    const kvr_text *source = lua_touserdata(lua, lua_upvalueindex(1));
    luaL_openlibs(lua);
    luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF); /* compiled code runs no hook */
    lua_pushcfunction(lua, evaluate);
    lua_pushvalue(lua, lua_upvalueindex(1));
    int status = lua_pcall(lua, 1, 1, 0);
    lua_sethook(lua, NULL, 0, 0);
    if (status != 0) {
        if (status != LUA_ERRMEM && lua_type(lua, -1) == LUA_TSTRING) {
            consult(lua, "explain", *source);
        }
        lua_error(lua);
    }
    if (!lua_istable(lua, -1)) {
        lua_pushliteral(lua, "it must return a table, as in: return { workers = {} }");
        lua_error(lua);
    }
    consult(lua, "find_repeated_key", *source);
    if (!lua_isnil(lua, -1)) {
        lua_error(lua);
    }
    lua_pop(lua, 1);
    return 1;
}

static int keep_message(lua_State *lua) {
    (void)lua;
    return 1;
}

/* A slow pattern takes no steps, so only the watchdog can stop it. */
static int call_run(lua_State *lua, kvr_text *source) {
    lua_pushcfunction(lua, keep_message);
    lua_pushlightuserdata(lua, source);
    lua_pushcclosure(lua, run, 1);
    return kvr_watchdog_is_armed() ? kvr_watched_pcall(lua, 1, KVR_MAX_CONFIG_S, stop_runaway)
                                   : lua_pcall(lua, 0, 1, 1);
}

lua_State *kvr_script_run(const char *path, kvr_text source, kvr_error *error) {
    kvr_vm_arena *arena;
    lua_State *lua = kvr_vm_arena_new_state(KVR_MAX_CONFIG_MEMORY_BYTES, &arena);
    if (!lua) {
        kvr_error_set(error, "%s: out of memory", path);
        return NULL;
    }
    int status = call_run(lua, &source);
    if (status == KVR_LUA_ABANDONED) {
        kvr_vm_arena_free(arena);
        kvr_error_set(error, "%s: still running after %d s; is a pattern slow?", path,
                      KVR_MAX_CONFIG_S);
        return NULL;
    }
    lua_sethook(lua, NULL, 0, 0);
    if (status == 0) {
        return lua;
    }
    bool is_text = lua_type(lua, -1) == LUA_TSTRING;
    const char *message = is_text ? lua_tostring(lua, -1) : "it raised an error that is no string";
    kvr_error_set(error, "%s%s%s", path, message[0] == ':' ? "" : ": ", message);
    kvr_script_close(lua);
    return NULL;
}
