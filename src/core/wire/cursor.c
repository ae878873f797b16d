/* The items that make up nearly all of a batch are read here: headers, unsigned integers, strings
 * and nil. msgpack-c reads the other scalars. It is never given an array or a map, as it would
 * build a tree, and reserve memory for whatever count the header claims. */
#include "core/wire/cursor.h"

#include <endian.h>
#include <msgpack.h>
#include <string.h>

static const char TRUNCATED[] = "it is cut short";
static const char NOT_MSGPACK[] = "it is not msgpack";

void kvr_cursor_fail(kvr_cursor *cursor, const char *error) {
    cursor->error = cursor->error ? cursor->error : error;
    cursor->at = cursor->end;
}

static kvr_item fail(kvr_cursor *cursor, const char *error) {
    kvr_cursor_fail(cursor, error);
    return (kvr_item){0};
}

/* Every member takes a byte at least, so a false count shows before anything is sized by it. */
static kvr_item checked_header(kvr_cursor *cursor, kvr_item item) {
    uint64_t members = (uint64_t)item.size << (item.type == KVR_ITEM_MAP);
    return members <= kvr_cursor_left(cursor) ? item : fail(cursor, TRUNCATED);
}

static kvr_item integer(int64_t value) {
    kvr_item_type type = value < 0 ? KVR_ITEM_NEGATIVE : KVR_ITEM_UNSIGNED;
    return (kvr_item){.type = type, .bits = (uint64_t)value};
}

static kvr_item span(kvr_item_type type, const char *data, uint32_t size) {
    return (kvr_item){.type = type, .size = size, .data = size > 0 ? data : ""};
}

/* ---- The plain reader ---------------------------------------------------------------------- */

static kvr_item from_object(const msgpack_object *object) {
    switch (object->type) {
    case MSGPACK_OBJECT_NIL:
        return (kvr_item){.type = KVR_ITEM_NIL};
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return (kvr_item){.type = KVR_ITEM_UNSIGNED, .bits = object->via.u64};
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return integer(object->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return (kvr_item){.type = KVR_ITEM_FLOAT, .number = object->via.f64};
    case MSGPACK_OBJECT_STR:
        return span(KVR_ITEM_STRING, object->via.str.ptr, object->via.str.size);
    case MSGPACK_OBJECT_BIN:
        return span(KVR_ITEM_BYTES, object->via.bin.ptr, object->via.bin.size);
    default:
        return (kvr_item){.type = KVR_ITEM_OTHER};
    }
}

/* No public function reads a header without its members. */
static kvr_item plain_header(kvr_cursor *cursor) {
    uint8_t tag = *cursor->at++;
    size_t width = tag < 0xa0 ? 0 : (size_t)2 << (tag & 1);
    if (width > kvr_cursor_left(cursor)) {
        return fail(cursor, TRUNCATED);
    }
    kvr_item item = {.type = tag < 0x90 || tag >= 0xde ? KVR_ITEM_MAP : KVR_ITEM_ARRAY};
    item.size = width == 0 ? tag & 0x0fU : 0;
    for (size_t i = 0; i < width; i++) {
        item.size = item.size << 8 | *cursor->at++;
    }
    return checked_header(cursor, item);
}

kvr_item kvr_cursor_next_plain(kvr_cursor *cursor) {
    if (cursor->at == cursor->end) {
        return fail(cursor, TRUNCATED);
    }
    if ((*cursor->at & 0xe0) == 0x80 || (*cursor->at & 0xfc) == 0xdc) {
        return plain_header(cursor);
    }
    msgpack_zone unused = {0}; /* only arrays and maps take memory from it */
    msgpack_object object;
    size_t used = 0;
    msgpack_unpack_return result =
        msgpack_unpack((const char *)cursor->at, kvr_cursor_left(cursor), &used, &unused, &object);
    if (result != MSGPACK_UNPACK_SUCCESS && result != MSGPACK_UNPACK_EXTRA_BYTES) {
        return fail(cursor, result == MSGPACK_UNPACK_CONTINUE ? TRUNCATED : NOT_MSGPACK);
    }
    cursor->at += used;
    return from_object(&object);
}

/* ---- The common items ---------------------------------------------------------------------- */

enum { LONGEST_HEAD = 9 }; /* a tag, and a 64-bit number */

/* Takes the tag, and the big-endian number of `width` bytes after it. */
static inline uint64_t take_number(kvr_cursor *cursor, unsigned width) {
    uint64_t bits = 0;
    memcpy(&bits, cursor->at + 1, sizeof bits);
    cursor->at += 1 + width;
    return be64toh(bits) >> (64 - 8 * width);
}

static inline kvr_item take_span(kvr_cursor *cursor, kvr_item_type type, uint64_t size) {
    if (size > kvr_cursor_left(cursor)) {
        return fail(cursor, TRUNCATED);
    }
    cursor->at += size;
    return span(type, (const char *)cursor->at - size, (uint32_t)size);
}

kvr_item kvr_cursor_next(kvr_cursor *cursor) {
    if (cursor->at == cursor->end) {
        return fail(cursor, TRUNCATED);
    }
    unsigned tag = *cursor->at;
    if (tag <= 0xc0) { /* the tag is all of the head */
        cursor->at++;
        if (tag < 0x80 || tag == 0xc0) {
            return tag < 0x80 ? integer(tag) : (kvr_item){.type = KVR_ITEM_NIL};
        }
        kvr_item_type type = tag < 0x90 ? KVR_ITEM_MAP : KVR_ITEM_ARRAY;
        return tag < 0xa0 ? checked_header(cursor, (kvr_item){.type = type, .size = tag & 0x0f})
                          : take_span(cursor, KVR_ITEM_STRING, tag & 0x1f);
    }
    if (kvr_cursor_left(cursor) >= LONGEST_HEAD) {
        if (tag >= 0xcc && tag <= 0xcf) {
            uint64_t bits = take_number(cursor, 1U << (tag & 3));
            return (kvr_item){.type = KVR_ITEM_UNSIGNED, .bits = bits};
        }
        if (tag == 0xd3) {
            return integer((int64_t)take_number(cursor, 8));
        }
        if (tag == 0xc4 || tag == 0xd9) {
            uint64_t size = take_number(cursor, 1);
            return take_span(cursor, tag == 0xc4 ? KVR_ITEM_BYTES : KVR_ITEM_STRING, size);
        }
    }
    return kvr_cursor_next_plain(cursor);
}

/* ---- Skipping ------------------------------------------------------------------------------ */

static uint64_t member_count(kvr_item item) {
    return item.type < KVR_ITEM_ARRAY ? 0 : (uint64_t)item.size << (item.type == KVR_ITEM_MAP);
}

void kvr_cursor_skip(kvr_cursor *cursor, uint64_t count) {
    uint64_t outer[KVR_MAX_NESTING]; /* what is left of each enclosing value */
    size_t depth = 0;
    while (!cursor->error && (count > 0 || depth > 0)) {
        if (count == 0) {
            count = outer[--depth];
            continue;
        }
        count--;
        uint64_t members = member_count(kvr_cursor_next(cursor));
        if (members > 0 && depth == KVR_MAX_NESTING) {
            kvr_cursor_fail(cursor, "it nests more than 32 deep");
        } else if (members > 0) {
            outer[depth++] = count;
            count = members;
        }
    }
}

void kvr_cursor_skip_members(kvr_cursor *cursor, kvr_item item) {
    kvr_cursor_skip(cursor, member_count(item));
}
