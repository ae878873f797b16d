/* vm_arena.h: one Lua VM's memory. It is a single mapping, so its size is a hard cap, and dropping
 * a VM costs one munmap whatever state the VM is in. */
#ifndef KVR_POLICY_ARENA_H
#define KVR_POLICY_ARENA_H

#include <stddef.h>

typedef struct kvr_arena kvr_arena;

/* Pages cost nothing until they are used. NULL if the system refuses the mapping. */
kvr_arena *kvr_arena_new(size_t size);

/* Accepts NULL. */
void kvr_arena_free(kvr_arena *arena);

/* A lua_Alloc, whose context is the arena. Shrinking never fails. */
void *kvr_arena_resize(void *context, void *block, size_t old_size, size_t new_size);

#endif
