/* buf.h: a growing byte buffer. Zeroed, it is empty.
 * Running out of memory sets `failed` and drops later writes, so writers check once, at the end. */
#ifndef KVR_CORE_BASE_BUF_H
#define KVR_CORE_BASE_BUF_H

#include <stdarg.h>
#include <string.h>

#include "kvroute.h"

typedef struct {
    char *data;
    size_t size;
    size_t capacity;
    bool failed;
} kvr_buf;

/* Leaves it empty and ready for use. */
void kvr_buf_free(kvr_buf *buf);

/* The slow half of kvr_buf_room. */
char *kvr_buf_grow(kvr_buf *buf, size_t size);

/* Returns room for `size` more bytes, or NULL. Add what you wrote there to `buf->size`. */
static inline char *kvr_buf_room(kvr_buf *buf, size_t size) {
    bool fits = !buf->failed && buf->capacity - buf->size > size;
    return fits ? buf->data + buf->size : kvr_buf_grow(buf, size);
}

static inline void kvr_buf_add(kvr_buf *buf, const void *data, size_t size) {
    char *room = size > 0 ? kvr_buf_room(buf, size) : NULL;
    if (room) {
        memcpy(room, data, size);
        buf->size += size;
    }
}

static inline void kvr_buf_puts(kvr_buf *buf, const char *string) {
    kvr_buf_add(buf, string, strlen(string));
}

static inline void kvr_buf_clear(kvr_buf *buf) {
    buf->size = 0;
    buf->failed = false;
}

/* Clears it, and gives its memory back if that is more than `keep_bytes`. */
static inline void kvr_buf_reset(kvr_buf *buf, size_t keep_bytes) {
    if (buf->capacity > keep_bytes) {
        kvr_buf_free(buf);
    }
    kvr_buf_clear(buf);
}

static inline kvr_text kvr_buf_text(const kvr_buf *buf) {
    return (kvr_text){buf->data ? buf->data : "", buf->size};
}

/* In decimal. */
void kvr_buf_put_u64(kvr_buf *buf, uint64_t value);

void kvr_buf_printf(kvr_buf *buf, const char *format, ...) __attribute__((format(printf, 2, 3)));
void kvr_buf_vprintf(kvr_buf *buf, const char *format, va_list args)
    __attribute__((format(printf, 2, 0)));

/* Returns the content with a terminator after it, or "" if a write failed. */
const char *kvr_buf_string(kvr_buf *buf);

/* Appends a file of at most `max_size` bytes. The error names the path. */
kvr_status kvr_buf_read_file(kvr_buf *buf, const char *path, size_t max_size, kvr_error *error);

#endif
