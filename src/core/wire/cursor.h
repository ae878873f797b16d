/* cursor.h: reads msgpack one item at a time, and allocates nothing.
 * The first error sticks and later reads give KVR_ITEM_NONE, so readers check once, at the end.
 */
#ifndef KVR_CORE_WIRE_CURSOR_H
#define KVR_CORE_WIRE_CURSOR_H

#include "kvroute.h"

enum { KVR_MAX_NESTING = 32 }; /* of arrays and maps, inside a value that is skipped */

typedef enum {
    KVR_ITEM_NONE,
    KVR_ITEM_NIL,
    KVR_ITEM_UNSIGNED,
    KVR_ITEM_NEGATIVE,
    KVR_ITEM_FLOAT,
    KVR_ITEM_STRING,
    KVR_ITEM_BYTES,
    KVR_ITEM_OTHER, /* a boolean or an extension */
    KVR_ITEM_ARRAY,
    KVR_ITEM_MAP
} kvr_item_type;

/* A whole scalar, or the header of an array or a map, whose members are the next items. */
typedef struct {
    kvr_item_type type;
    uint32_t size; /* bytes, members or pairs; never more than the rest of the input could hold */
    union {
        uint64_t bits; /* of an integer */
        double number;
        const char *data;
    };
} kvr_item;

typedef struct {
    const uint8_t *at;
    const uint8_t *end;
    const char *error; /* NULL, or static text */
} kvr_cursor;

static inline kvr_cursor kvr_cursor_over(const void *data, size_t size) {
    const uint8_t *start = data ? data : (const void *)"";
    return (kvr_cursor){start, start + size, NULL};
}

static inline size_t kvr_cursor_left(const kvr_cursor *cursor) {
    return (size_t)(cursor->end - cursor->at);
}

static inline kvr_text kvr_item_text(kvr_item item) {
    return (kvr_text){item.data, item.size};
}

kvr_item kvr_cursor_next(kvr_cursor *cursor);

/* The same with every scalar read by msgpack-c. Tests hold both to one result. */
kvr_item kvr_cursor_next_plain(kvr_cursor *cursor);

/* Passes over the members of `item`, which was just read, if it has any. */
void kvr_cursor_skip_members(kvr_cursor *cursor, kvr_item item);

/* Passes over `count` whole values. */
void kvr_cursor_skip(kvr_cursor *cursor, uint64_t count);

/* Keeps an earlier error. */
void kvr_cursor_fail(kvr_cursor *cursor, const char *error);

#endif
