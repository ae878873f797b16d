/* sorted.h: searching a sorted array, and changing a KVR_ARRAY so that it keeps its order. */
#ifndef KVR_CORE_BASE_SORTED_H
#define KVR_CORE_BASE_SORTED_H

#include <string.h>

#include "core/base/array.h"

/* Declares `position`: the first of `count` positions at which `is_before`, an expression in
 * `position`, is false; or `count`. It is a macro so that the comparison is always inlined. */
#define KVR_LOWER_BOUND(position, count, is_before)                                                \
    size_t position = 0;                                                                           \
    for (size_t kvr_low = 0, kvr_high = (count); ((position) = kvr_low) < kvr_high;) {             \
        (position) = kvr_low + (kvr_high - kvr_low) / 2;                                           \
        if (is_before) {                                                                           \
            kvr_low = (position) + 1;                                                              \
        } else {                                                                                   \
            kvr_high = (position);                                                                 \
        }                                                                                          \
    }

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
