/* vm_arena.h: one Lua VM's memory. It is a single mapping, so its size is a hard cap, and dropping
 * a VM costs one munmap whatever state the VM is in. */
#ifndef KVR_CORE_POLICY_VM_ARENA_H
#define KVR_CORE_POLICY_VM_ARENA_H

#include <lua.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct kvr_vm_arena kvr_vm_arena;

/* Pages cost nothing until they are used. NULL if the system refuses the mapping. */
kvr_vm_arena *kvr_vm_arena_new(size_t size);

/* Accepts NULL. */
void kvr_vm_arena_free(kvr_vm_arena *arena);

/* A lua_Alloc, whose context is the arena. Shrinking never fails. */
void *kvr_vm_arena_resize(void *context, void *block, size_t old_size, size_t new_size);

/* False with a LuaJIT that lacks GC64, which takes no allocator but its own. */
bool kvr_vm_arena_is_supported(void);

/* A new state in a new arena; or, where that is not supported, an uncapped state and a NULL arena.
 * Returns NULL if memory runs out. */
lua_State *kvr_vm_arena_new_state(size_t size, kvr_vm_arena **arena);

#endif
