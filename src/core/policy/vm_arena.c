#include "core/policy/vm_arena.h"

#include <lauxlib.h>
#include <lualib.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "core/base/array.h"
#include "core/base/hash.h"

/* Sizes are rounded up to a class: steps of 16 bytes to 128, then four steps to each doubling. Lua
 * tells a block's size when it frees it, so blocks need no header. */
enum { GRAIN = 16, SMALL_CLASSES = 8, ADDRESS_BITS = 47, CLASS_COUNT = 4 * ADDRESS_BITS };

typedef struct spare {
    struct spare *next;
} spare;

struct kvr_vm_arena {
    _Alignas(GRAIN) size_t size;
    size_t used; /* nothing past this offset has been handed out yet */
    spare *spares[CLASS_COUNT];
};

static unsigned class_of(size_t size) {
    size_t last = size - 1;
    if (size <= SMALL_CLASSES * GRAIN) {
        return (unsigned)(last / GRAIN);
    }
    unsigned shift = 61 - (unsigned)__builtin_clzll(last);
    return 4 * (shift - 4) + (unsigned)(last >> shift);
}

static size_t size_of(unsigned class) {
    return class < SMALL_CLASSES ? (size_t)(class + 1) * GRAIN
                                 : (size_t)(class % 4 + 5) << (class / 4 + 3);
}

static void *pop(kvr_vm_arena *arena, unsigned class) {
    spare *block = arena->spares[class];
    arena->spares[class] = block->next;
    return block;
}

static void push(kvr_vm_arena *arena, void *block, unsigned class) {
    *(spare *)block = (spare){arena->spares[class]};
    arena->spares[class] = block;
}

/* Keeps the first block of class `kept`, and files the rest in the largest pieces that fit. */
static void trim(kvr_vm_arena *arena, char *block, unsigned class, unsigned kept) {
    for (size_t at = size_of(kept), end = size_of(class); at < end;) {
        unsigned piece = class_of(end - at + 1) - 1;
        push(arena, block + at, piece);
        at += size_of(piece);
    }
}

static void *take(kvr_vm_arena *arena, unsigned class) {
    if (arena->spares[class]) {
        return pop(arena, class);
    }
    if (size_of(class) <= arena->size - arena->used) {
        char *block = (char *)arena + arena->used;
        arena->used += size_of(class);
        return block;
    }
    for (unsigned larger = class + 1; larger < CLASS_COUNT; larger++) {
        if (arena->spares[larger]) {
            char *block = pop(arena, larger);
            trim(arena, block, larger, class);
            return block;
        }
    }
    return NULL;
}

void *kvr_vm_arena_resize(void *context, void *block, size_t old_size, size_t new_size) {
    kvr_vm_arena *arena = context;
    if (new_size == 0) {
        if (block) {
            push(arena, block, class_of(old_size));
        }
        return NULL;
    }
    if (new_size > arena->size) {
        return NULL;
    }
    unsigned class = class_of(new_size);
    if (!block) {
        return take(arena, class);
    }
    unsigned old_class = class_of(old_size);
    if (class == old_class) {
        return block;
    }
    void *moved = take(arena, class);
    if (moved) {
        memcpy(moved, block, KVR_MIN(old_size, new_size));
        push(arena, block, old_class);
    } else if (class < old_class) {
        trim(arena, block, old_class, class);
        return block;
    }
    return moved;
}

/* LuaJIT packs a pointer in 47 bits. Arm64 kernels map above that unless given a hint. */
static void *map_low(size_t size) {
    uintptr_t hint = 0;
    uint64_t seed = (uintptr_t)&hint;
    for (int attempt = 0; attempt < 32; attempt++) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        void *start = mmap((void *)hint, size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) {
            return NULL;
        }
        if (((uintptr_t)start + size) >> ADDRESS_BITS == 0) {
            return start;
        }
        munmap(start, size);
        hint = (kvr_random(&seed) % 16383 + 1) << 32;
    }
    return NULL;
}

kvr_vm_arena *kvr_vm_arena_new(size_t size) {
    kvr_vm_arena *arena = size > sizeof *arena ? map_low(size) : NULL;
    if (arena) {
        madvise(arena, size, MADV_NOHUGEPAGE); /* most VMs need a tenth of a huge page */
        arena->size = size;
        arena->used = sizeof *arena;
    }
    return arena;
}

void kvr_vm_arena_free(kvr_vm_arena *arena) {
    if (arena) {
        munmap(arena, arena->size);
    }
}

static bool has_gc64;

/* Trying an allocator would tell too, but then LuaJIT prints a complaint into the log. */
static void ask_for_gc64(void) {
    lua_State *lua = luaL_newstate();
    if (lua) {
        luaL_openlibs(lua);
        has_gc64 =
            !luaL_dostring(lua, "return require('ffi').abi('gc64')") && lua_toboolean(lua, -1);
        lua_close(lua);
    }
}

bool kvr_vm_arena_is_supported(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_gc64);
    return has_gc64;
}

lua_State *kvr_vm_arena_new_state(size_t size, kvr_vm_arena **arena) {
    *arena = NULL;
    if (kvr_vm_arena_is_supported()) {
        *arena = kvr_vm_arena_new(size);
        if (!*arena) {
            return NULL;
        }
        lua_State *lua = lua_newstate(kvr_vm_arena_resize, *arena);
        if (lua) {
            return lua;
        }
        kvr_vm_arena_free(*arena);
        *arena = NULL;
    }
    return luaL_newstate();
}
