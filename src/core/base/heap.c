#include "core/base/heap.h"

#include <math.h>

static bool before(const kvr_heap_entry *a, const kvr_heap_entry *b) {
    return a->key < b->key || (a->key == b->key && a->order < b->order);
}

bool kvr_heap_push(kvr_heap *heap, double key, void *value) {
    kvr_heap_entry entry = {key, heap->pushes++, value};
    if (!KVR_PUSH(heap->entries, entry)) {
        return false;
    }
    kvr_heap_entry *items = heap->entries.items;
    size_t at = heap->entries.count - 1;
    for (; at > 0 && before(&entry, &items[(at - 1) / 2]); at = (at - 1) / 2) {
        items[at] = items[(at - 1) / 2];
    }
    items[at] = entry;
    return true;
}

double kvr_heap_least(const kvr_heap *heap) {
    return heap->entries.count > 0 ? heap->entries.items[0].key : INFINITY;
}

bool kvr_heap_pop(kvr_heap *heap, double most, kvr_heap_entry *entry) {
    kvr_heap_entry *items = heap->entries.items;
    if (heap->entries.count == 0 || items[0].key > most) {
        return false;
    }
    *entry = items[0];
    size_t last = --heap->entries.count;
    size_t at = 0;
    for (size_t child = 1; child < last; at = child, child = 2 * at + 1) {
        child += child + 1 < last && before(&items[child + 1], &items[child]);
        if (!before(&items[child], &items[last])) {
            break;
        }
        items[at] = items[child];
    }
    items[at] = items[last];
    return true;
}
