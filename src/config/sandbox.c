/* Runs a configuration file. The sandbox guards against mistakes, not against a hostile author. */
#include <lauxlib.h>
#include <lua.h>
#include <luajit.h>
#include <lualib.h>
#include <stdlib.h>

#include "base/assets.h"
#include "base/status.h"
#include "config/script.h"

static void *allocate(void *context, void *block, size_t old_size, size_t size) {
    size_t *used = context;
    if (size == 0) {
        *used -= old_size;
        free(block);
        return NULL;
    }
    void *moved = size <= old_size || size - old_size <= KVR_MAX_CONFIG_MEMORY_BYTES - *used
                      ? realloc(block, size)
                      : NULL;
    if (moved) {
        *used += size - old_size;
    }
    return moved;
}

/* A LuaJIT without GC64 takes no allocator. There, only the limit on steps bounds the memory. */
static lua_State *new_state(void) {
    size_t *used = calloc(1, sizeof *used);
    lua_State *lua = used ? lua_newstate(allocate, used) : NULL;
    if (!lua) {
        free(used);
        return luaL_newstate();
    }
    return lua;
}

void kvr_script_close(lua_State *lua) {
    void *used;
    bool counted = lua_getallocf(lua, &used) == allocate;
    lua_close(lua);
    free(counted ? used : NULL);
}

static void stop_runaway(lua_State *lua, lua_Debug *place) {
    lua_getinfo(lua, "l", place);
    lua_pushfstring(lua, ":%d: still running after %d steps; is a loop endless?",
                    place->currentline, KVR_MAX_CONFIG_STEPS);
    lua_error(lua);
}

/* The chunk has no name, since Lua would cut a long path short. Its errors start ":LINE:". */
static void load(lua_State *lua, kvr_text source) {
    if (luaL_loadbufferx(lua, source.data, source.size, "=", "t") != 0) {
        lua_error(lua);
    }
}

/* Pushes what a function of mistakes.lua makes of the source, and of the value on top. */
static void consult(lua_State *lua, const char *function, kvr_text source) {
    load(lua, kvr_asset_find("src/config/assets/mistakes.lua"));
    lua_call(lua, 0, 1);
    lua_getfield(lua, -1, function);
    lua_pushlstring(lua, source.data, source.size);
    lua_pushvalue(lua, -4);
    lua_call(lua, 2, 1);
    lua_remove(lua, -2);
}

static int evaluate(lua_State *lua) {
    load(lua, *(const kvr_text *)lua_touserdata(lua, 1));
    load(lua, kvr_asset_find("src/config/assets/environment.lua"));
    lua_call(lua, 0, 1);
    lua_setfenv(lua, -2);
    lua_sethook(lua, stop_runaway, LUA_MASKCOUNT, KVR_MAX_CONFIG_STEPS);
    lua_call(lua, 0, 1);
    return 1;
}

static int run(lua_State *lua) {
    const kvr_text *source = lua_touserdata(lua, 1);
    luaL_openlibs(lua);
    luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF); /* compiled code runs no hook */
    lua_pushcfunction(lua, evaluate);
    lua_pushvalue(lua, 1);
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
    lua_rawseti(lua, LUA_REGISTRYINDEX, 1);
    return 0;
}

lua_State *kvr_script_run(const char *path, kvr_text source, kvr_error *error) {
    lua_State *lua = new_state();
    if (!lua) {
        kvr_error_set(error, "%s: out of memory", path);
        return NULL;
    }
    if (lua_cpcall(lua, run, &source) == 0) {
        lua_rawgeti(lua, LUA_REGISTRYINDEX, 1);
        return lua;
    }
    bool is_text = lua_type(lua, -1) == LUA_TSTRING;
    const char *message = is_text ? lua_tostring(lua, -1) : "it raised an error that is no string";
    kvr_error_set(error, "%s%s%s", path, message[0] == ':' ? "" : ": ", message);
    kvr_script_close(lua);
    return NULL;
}
