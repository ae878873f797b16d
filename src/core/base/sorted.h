/* sorted.h: changing a KVR_ARRAY in the middle, so that it keeps its order. */
#ifndef KVR_BASE_SORTED_H
#define KVR_BASE_SORTED_H

#include <string.h>

#include "core/base/array.h"

/* The array must have room for one more. */
#define KVR_INSERT(array, position, item)                                                          \
    do {                                                                                           \
        size_t gap = (position);                                                                   \
        memmove((array).items + gap + 1, (array).items + gap,                                      \
                ((array).count++ - gap) * sizeof(*(array).items));                                 \
        (array).items[gap] = (item);                                                               \
    } while (0)

#define KVR_ERASE(array, position)                                                                 \
    do {                                                                                           \
        size_t gap = (position);                                                                   \
        memmove((array).items + gap, (array).items + gap + 1,                                      \
                (--(array).count - gap) * sizeof(*(array).items));                                 \
    } while (0)

#endif
