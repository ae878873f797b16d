/* watched.h: calling Lua under the watchdog. */
#ifndef KVR_POLICY_WATCHED_H
#define KVR_POLICY_WATCHED_H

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

#endif
