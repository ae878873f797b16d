/* scratch.h: memory that never moves, and is all released at once. Zeroed, it is empty. */
#ifndef KVR_BASE_SCRATCH_H
#define KVR_BASE_SCRATCH_H

#include <stddef.h>

typedef struct kvr_scratch_chunk kvr_scratch_chunk;

typedef struct {
    kvr_scratch_chunk *chunks; /* the newest and largest first */
    char *room;
    size_t room_size;
} kvr_scratch;

/* The slow half of kvr_scratch_take. */
void *kvr_scratch_grow(kvr_scratch *scratch, size_t size);

/* Returns `size` bytes aligned to 8, or NULL if memory ran out. */
static inline void *kvr_scratch_take(kvr_scratch *scratch, size_t size) {
    size = (size + 7) & ~(size_t)7;
    if (size >= scratch->room_size) {
        return kvr_scratch_grow(scratch, size);
    }
    void *memory = scratch->room;
    scratch->room += size;
    scratch->room_size -= size;
    return memory;
}

/* Releases what was taken. It keeps one chunk of up to `keep_bytes`, so a steady use soon stops
 * allocating, and 0 frees everything. */
void kvr_scratch_reset(kvr_scratch *scratch, size_t keep_bytes);

#endif
