#include "core/base/arena.h"

#include <stdlib.h>

#include "core/base/array.h"

enum { FIRST_BYTES = 4096, LARGEST_STEP_BYTES = 16 << 20 };

struct kvr_arena_chunk {
    kvr_arena_chunk *next;
    size_t size;
    char data[];
};

void *kvr_arena_grow(kvr_arena *arena, size_t size) {
    size_t step = arena->chunks ? 2 * arena->chunks->size : FIRST_BYTES;
    size_t total = KVR_MAX(size + 8, KVR_MIN(step, (size_t)LARGEST_STEP_BYTES));
    kvr_arena_chunk *chunk = malloc(sizeof *chunk + total);
    if (!chunk) {
        return NULL;
    }
    chunk->next = arena->chunks;
    chunk->size = total;
    *arena = (kvr_arena){chunk, chunk->data + size, total - size};
    return chunk->data;
}

void kvr_arena_reset(kvr_arena *arena, size_t keep_bytes) {
    kvr_arena_chunk *chunk = arena->chunks;
    *arena = (kvr_arena){0};
    while (chunk) {
        kvr_arena_chunk *next = chunk->next;
        if (!arena->chunks && chunk->size <= keep_bytes) {
            chunk->next = NULL;
            *arena = (kvr_arena){chunk, chunk->data, chunk->size};
        } else {
            free(chunk);
        }
        chunk = next;
    }
}
