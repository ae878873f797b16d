/* blame.h: turns a Lua error into "file:line: what", at the policy's own line. */
#ifndef KVR_CORE_POLICY_BLAME_H
#define KVR_CORE_POLICY_BLAME_H

#include <lua.h>

#include "kvroute.h"

/* Call it before the stack unwinds. `location` stands in if none of the policy's lines is on it. */
void kvr_blame(lua_State *lua, const char *message, const char *location, kvr_error *failure);

/* Whether a value was nil where the policy expected something. */
bool kvr_is_about_nil(const kvr_error *failure);

#endif
