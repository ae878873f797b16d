/* watched.h: calling Lua under the watchdog. */
#ifndef KVR_CORE_POLICY_WATCHED_H
#define KVR_CORE_POLICY_WATCHED_H

#include <lua.h>
#include <stdbool.h>

/* The call was left in mid-step. Its VM must never be used again, not even by lua_close. */
enum { KVR_LUA_ABANDONED = -1 };

bool kvr_watchdog_is_armed(void);

/* lua_pcall with no arguments and the message handler at index 1, on an armed thread.
 *
 * After `limit_s` of CPU time it sets `interrupt` as a hook on every instruction, which the caller
 * removes. Compiled loops and pattern matching never reach a hook, so a moment later it jumps out
 * and returns KVR_LUA_ABANDONED. */
int kvr_watched_pcall(lua_State *lua, int results, double limit_s, lua_Hook interrupt);

/* For jit.attach's "trace" events: keeps the compiler's time out of a call's cost. One side exit
 * can take it four attempts of 7 ms. */
int kvr_watched_on_trace(lua_State *lua);

/* The CPU time that the ticks during the latest call stand for. Most short calls see no tick, so
 * only the mean over many calls says how long they take. */
double kvr_watched_sample_s(void);

#endif
