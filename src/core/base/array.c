#include "core/base/array.h"

#include <stdlib.h>
#include <string.h>

bool kvr_array_grow(void *items, size_t *capacity, size_t total, size_t item_size) {
    size_t wanted = KVR_MAX(total, *capacity + *capacity / 2 + 4);
    size_t bytes;
    if (__builtin_mul_overflow(wanted, item_size, &bytes)) {
        return false;
    }
    void *memory;
    memcpy(&memory, items, sizeof memory);
    memory = realloc(memory, bytes);
    if (!memory) {
        return false;
    }
    memcpy(items, &memory, sizeof memory);
    *capacity = wanted;
    return true;
}
