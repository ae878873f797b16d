/* natives.h: sets a new Lua state up as a sandbox, and gives it the C functions that it needs. */
#ifndef KVR_CORE_POLICY_NATIVES_H
#define KVR_CORE_POLICY_NATIVES_H

#include "core/policy/vm.h"

/* The sandbox's own chunks have this name, which tells them from a policy's files. */
#define KVR_SANDBOX_CHUNK "[sandbox]"

/* Pushes the function that runs the policy's files. It raises Lua errors. */
void kvr_natives_boot(lua_State *lua, kvr_vm *vm);

#endif
