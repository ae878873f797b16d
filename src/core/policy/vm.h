/* vm.h: one sandboxed Lua VM that holds a set of hooks, and the limits on calling them. */
#ifndef KVR_POLICY_VM_H
#define KVR_POLICY_VM_H

#include <lua.h>

#include "core/policy/frame.h"
#include "core/policy/sources.h"
#include "core/policy/vm_arena.h"

enum { KVR_PLACE_BYTES = 96 };

typedef enum {
    KVR_RUN_OK,
    KVR_RUN_FAILED,  /* an error or a wrong answer */
    KVR_RUN_RUNAWAY, /* past the limit on time or depth */
    KVR_RUN_LOST     /* a runaway that took the VM with it: open it again */
} kvr_run;

/* Fill in the first four fields and zero the rest. It must not move while it is open. */
typedef struct {
    kvr_frame *frame;
    kvr_sources *sources;
    const char *folder; /* of the hook files: "" or "default/" */
    kvr_policy_options options;

    bool strict;      /* a start also looks for mistakes in the lines that do not run */
    lua_State *lua;   /* NULL while closed */
    kvr_arena *arena; /* NULL too where LuaJIT accepts no allocator */
    bool may_compile; /* off while loading, so that an endless loop is stopped with its line */
    bool compiles;
    bool watched;
    bool defined[KVR_HOOK_COUNT];
    char places[KVR_HOOK_COUNT][KVR_PLACE_BYTES]; /* "file:line" of each definition */
    char loading[KVR_PLACE_BYTES];

    /* Of the latest call. */
    const char *place; /* blamed when no line of the policy is on the stack */
    uintptr_t stack_top;
    int64_t steps_left;
    kvr_run verdict;
    kvr_text text;     /* the string that it returned, if any, until the next call */
    kvr_error failure; /* "file:line: what" */
} kvr_vm;

/* Opens the VM if it is closed, and runs the policy's files afresh. On failure see `failure`. */
bool kvr_vm_start(kvr_vm *vm);

/* Calls a defined hook on what the frame holds. */
kvr_run kvr_vm_call(kvr_vm *vm, kvr_hook hook);

/* Drops the compiled code. Accepts a closed VM. */
void kvr_vm_flush(kvr_vm *vm);

uint64_t kvr_vm_bytes(const kvr_vm *vm);

/* Accepts a closed one. */
void kvr_vm_close(kvr_vm *vm);

#endif
