#include "base/scratch.h"

#include <stdlib.h>

#include "base/array.h"

enum { FIRST_BYTES = 4096, LARGEST_STEP_BYTES = 16 << 20 };

struct kvr_scratch_chunk {
    kvr_scratch_chunk *next;
    size_t size;
    char data[];
};

void *kvr_scratch_grow(kvr_scratch *scratch, size_t size) {
    size_t step = scratch->chunks ? 2 * scratch->chunks->size : FIRST_BYTES;
    size_t total = KVR_MAX(size + 8, KVR_MIN(step, (size_t)LARGEST_STEP_BYTES));
    kvr_scratch_chunk *chunk = malloc(sizeof *chunk + total);
    if (!chunk) {
        return NULL;
    }
    chunk->next = scratch->chunks;
    chunk->size = total;
    *scratch = (kvr_scratch){chunk, chunk->data + size, total - size};
    return chunk->data;
}

void kvr_scratch_reset(kvr_scratch *scratch, size_t keep_bytes) {
    kvr_scratch_chunk *chunk = scratch->chunks;
    *scratch = (kvr_scratch){0};
    while (chunk) {
        kvr_scratch_chunk *next = chunk->next;
        if (!scratch->chunks && chunk->size <= keep_bytes) {
            chunk->next = NULL;
            *scratch = (kvr_scratch){chunk, chunk->data, chunk->size};
        } else {
            free(chunk);
        }
        chunk = next;
    }
}
