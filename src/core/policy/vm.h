/* vm.h: one sandboxed Lua VM that holds a set of hooks, and the limits on calling them. */
#ifndef KVR_CORE_POLICY_VM_H
#define KVR_CORE_POLICY_VM_H

#include <lua.h>

#include "core/policy/frame.h"
#include "core/policy/hook_list.h"
#include "core/policy/sources.h"
#include "core/policy/vm_arena.h"

enum { KVR_LOCATION_BYTES = 96 };

typedef enum {
    KVR_RUN_OK,
    KVR_RUN_FAILED,  /* an error or a wrong answer */
    KVR_RUN_RUNAWAY, /* past the limit on time or depth */
    KVR_RUN_LOST     /* a runaway that took the VM with it: open it again */
} kvr_call_result;

/* Fill in the first four fields and zero the rest. It must not move while it is open. */
typedef struct {
    kvr_frame *frame;
    kvr_policy_files *sources;
    const char *folder; /* of the hook files: "" or "default/" */
    kvr_policy_options options;

    bool strict;         /* a start also looks for errors in the lines that do not run */
    lua_State *lua;      /* NULL while closed */
    kvr_vm_arena *arena; /* NULL too where LuaJIT accepts no allocator */
    bool may_compile;    /* off while loading, so that an endless loop is stopped with its line */
    bool compiles;
    bool watched;
    bool defined[KVR_ALL_HOOKS];
    char locations[KVR_ALL_HOOKS][KVR_LOCATION_BYTES]; /* "file:line" of each definition */
    char loading[KVR_LOCATION_BYTES];
    kvr_error warning; /* from running the files: what may be an error, but does not stop them */

    /* Of the latest call. */
    const char *location; /* blamed when no line of the policy is on the stack */
    uintptr_t stack_top;
    int64_t steps_left;
    double sampled_s; /* CPU time, as the watchdog's ticks sampled it: right only on average */
    kvr_call_result verdict;
    kvr_text text;     /* the string that it returned, if any, until the next call */
    kvr_error failure; /* "file:line: what" */
} kvr_vm;

/* Opens the VM if it is closed, and runs the policy's files afresh. On failure see `failure`. */
bool kvr_vm_start(kvr_vm *vm);

/* Calls a defined hook on what the frame holds. */
kvr_call_result kvr_vm_call(kvr_vm *vm, kvr_hook_id hook);

/* Drops the compiled code. Accepts a closed VM. */
void kvr_vm_flush(kvr_vm *vm);

uint64_t kvr_vm_bytes(const kvr_vm *vm);

/* Accepts a closed one. */
void kvr_vm_close(kvr_vm *vm);

#endif
