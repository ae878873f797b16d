/* array.h: sizes of fixed arrays, and room in growing ones. */
#ifndef KVR_CORE_BASE_ARRAY_H
#define KVR_CORE_BASE_ARRAY_H

#include <stdbool.h>
#include <stddef.h>

#define KVR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KVR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KVR_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Declares a growing array: `KVR_ARRAY(int) numbers = {0};`. Free it with `free(numbers.items)`. */
#define KVR_ARRAY(type)                                                                            \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

/* Makes room for `total` items. False if memory ran out, which leaves the array as it was. */
#define KVR_RESERVE(array, total)                                                                  \
    ((total) <= (array).capacity ||                                                                \
     kvr_array_grow(&(array).items, &(array).capacity, (total), sizeof(*(array).items)))

/* Appends one item. False if memory ran out. */
#define KVR_PUSH(array, ...)                                                                       \
    (KVR_RESERVE(array, (array).count + 1) &&                                                      \
     ((array).items[(array).count++] = (__VA_ARGS__), true))

/* `items` points to the array's pointer. */
bool kvr_array_grow(void *items, size_t *capacity, size_t total, size_t item_size);

#endif
