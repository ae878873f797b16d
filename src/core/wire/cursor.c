/* The only file that leans on msgpack-c's internals. Its public decoder builds a tree, and reserves
 * memory for whatever count a header claims. The visitor under that decoder does neither. */
#include "core/wire/cursor.h"

#include <msgpack.h>

static const char TRUNCATED[] = "it is cut short";
static const char NOT_MSGPACK[] = "it is not msgpack";

void kvr_cursor_fail(kvr_cursor *cursor, const char *mistake) {
    cursor->mistake = cursor->mistake ? cursor->mistake : mistake;
    cursor->at = cursor->end;
}

static kvr_item fail(kvr_cursor *cursor, const char *mistake) {
    kvr_cursor_fail(cursor, mistake);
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

/* ---- The visitor --------------------------------------------------------------------------- */

#define RELEASE (MSGPACK_VERSION_MAJOR * 100 + MSGPACK_VERSION_MINOR)
#if RELEASE == 303 || RELEASE == 400 || RELEASE == 600 || RELEASE == 601

/* A callback's failure stops the visitor on the last byte that it read. Each header does that on
 * purpose, so the visitor never descends, and the caller reads the members as it sees fit. */
enum { PAUSED = -100 };

#define VISIT(name, result, item, ...)                                                             \
    static inline int visit_##name(kvr_item *out, __VA_ARGS__, char *unused) {                     \
        (void)unused;                                                                              \
        *out = (item);                                                                             \
        return (result);                                                                           \
    }
#define VISIT_UNSIGNED(width)                                                                      \
    VISIT(uint##width, 0, ((kvr_item){.type = KVR_ITEM_UNSIGNED, .bits = value}), uint64_t value)
#define VISIT_SIGNED(width) VISIT(int##width, 0, integer(value), int64_t value)

VISIT_UNSIGNED(8)
VISIT_UNSIGNED(16)
VISIT_UNSIGNED(32)
VISIT_UNSIGNED(64)
VISIT_SIGNED(8)
VISIT_SIGNED(16)
VISIT_SIGNED(32)
VISIT_SIGNED(64)
VISIT(float, 0, ((kvr_item){.type = KVR_ITEM_FLOAT, .number = value}), double value)
VISIT(double, 0, ((kvr_item){.type = KVR_ITEM_FLOAT, .number = value}), double value)
VISIT(array, PAUSED, ((kvr_item){.type = KVR_ITEM_ARRAY, .size = size}), uint32_t size)
VISIT(map, PAUSED, ((kvr_item){.type = KVR_ITEM_MAP, .size = size}), uint32_t size)

static inline int found(kvr_item *out, kvr_item item) {
    *out = item;
    return 0;
}

#define visit_str(out, base, data, size, unused) found(out, span(KVR_ITEM_STRING, data, size))
#define visit_bin(out, base, data, size, unused) found(out, span(KVR_ITEM_BYTES, data, size))
#define visit_nil(out, unused) found(out, (kvr_item){.type = KVR_ITEM_NIL})
#define visit_true(out, unused) found(out, (kvr_item){.type = KVR_ITEM_OTHER})
#define visit_false visit_true
/* An extension's size counts its type byte, so 0 is a size that wrapped round. */
#define visit_ext(out, base, data, size, unused) ((size) > 0 ? visit_true(out, unused) : -1)
#define visit_root(out) 0
#define visit_array_item(out, array, member) 0
#define visit_map_item(out, map, key, value) 0

#define MSGPACK_EMBED_STACK_SIZE 1
#define msgpack_unpack_struct(name) struct visitor##name
#define msgpack_unpack_func(type, name)                                                            \
    static inline __attribute__((always_inline, unused)) type visitor##name
#define msgpack_unpack_callback(name) visit##name
#define msgpack_unpack_object char
#define msgpack_unpack_user kvr_item

#include <msgpack/unpack_define.h>
#include <msgpack/unpack_template.h>

kvr_item kvr_cursor_next(kvr_cursor *cursor) {
    struct visitor_context visitor = {0};
    size_t used = 0;
    int result =
        visitor_execute(&visitor, (const char *)cursor->at, kvr_cursor_left(cursor), &used);
    if (result == PAUSED) {
        cursor->at += used + 1;
        return checked_header(cursor, visitor.user);
    }
    if (result <= 0) {
        return fail(cursor, result == 0 ? TRUNCATED : NOT_MSGPACK);
    }
    cursor->at += used;
    return visitor.user;
}

#else

kvr_item kvr_cursor_next(kvr_cursor *cursor) {
    return kvr_cursor_next_plain(cursor);
}

#endif

/* ---- Skipping ------------------------------------------------------------------------------ */

static uint64_t member_count(kvr_item item) {
    return item.type < KVR_ITEM_ARRAY ? 0 : (uint64_t)item.size << (item.type == KVR_ITEM_MAP);
}

void kvr_cursor_skip(kvr_cursor *cursor, uint64_t count) {
    uint64_t outer[KVR_MAX_NESTING]; /* what is left of each enclosing value */
    size_t depth = 0;
    while (!cursor->mistake && (count > 0 || depth > 0)) {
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
