/* arena.h: scratch memory that never moves, and is all released at once. Zeroed, it is empty. */
#ifndef KVR_CORE_BASE_ARENA_H
#define KVR_CORE_BASE_ARENA_H

#include <stddef.h>

typedef struct kvr_arena_chunk kvr_arena_chunk;

typedef struct {
    kvr_arena_chunk *chunks; /* the newest and largest first */
    char *room;
    size_t room_size;
} kvr_arena;

/* The slow half of kvr_arena_take. */
void *kvr_arena_grow(kvr_arena *arena, size_t size);

/* Returns `size` bytes aligned to 8, or NULL if memory ran out. */
static inline void *kvr_arena_take(kvr_arena *arena, size_t size) {
    size = (size + 7) & ~(size_t)7;
    if (size >= arena->room_size) {
        return kvr_arena_grow(arena, size);
    }
    void *memory = arena->room;
    arena->room += size;
    arena->room_size -= size;
    return memory;
}

/* Releases what was taken. It keeps one chunk of up to `keep_bytes`, so a steady use soon stops
 * allocating, and 0 frees everything. */
void kvr_arena_reset(kvr_arena *arena, size_t keep_bytes);

#endif
