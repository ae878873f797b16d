/* heap.h: a priority queue, least key first. Equal keys leave in the order that they came.
 * Zeroed, it is empty. Free it with `free(heap.entries.items)`. */
#ifndef KVR_CORE_BASE_HEAP_H
#define KVR_CORE_BASE_HEAP_H

#include <stdint.h>

#include "core/base/array.h"

typedef struct {
    double key;
    uint64_t order;
    void *value;
} kvr_heap_entry;

typedef struct {
    KVR_ARRAY(kvr_heap_entry) entries;
    uint64_t pushes;
} kvr_heap;

/* False if memory ran out. */
bool kvr_heap_push(kvr_heap *heap, double key, void *value);

/* Infinite if the heap is empty. */
double kvr_heap_least(const kvr_heap *heap);

/* Takes the first entry, if there is one and its key is at most `most`. */
bool kvr_heap_pop(kvr_heap *heap, double most, kvr_heap_entry *entry);

#endif
