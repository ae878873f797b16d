#include "core/base/buf.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/status.h"

enum { LEAST_CAPACITY = 64, READ_BYTES = 1 << 16 };

void kvr_buf_free(kvr_buf *buf) {
    free(buf->data);
    *buf = (kvr_buf){0};
}

char *kvr_buf_grow(kvr_buf *buf, size_t size) {
    /* One spare byte is always kept, for kvr_buf_string. */
    if (buf->failed || size >= SIZE_MAX - buf->size ||
        !kvr_array_grow(&buf->data, &buf->capacity,
                        KVR_MAX(buf->size + size + 1, (size_t)LEAST_CAPACITY), 1)) {
        buf->failed = true;
        return NULL;
    }
    return buf->data + buf->size;
}

void kvr_buf_put_u64(kvr_buf *buf, uint64_t value) {
    size_t size = 1;
    for (uint64_t power = 10; size < 20 && value >= power; power *= 10) {
        size++;
    }
    char *room = kvr_buf_room(buf, size);
    if (room) {
        buf->size += size;
        for (char *at = room + size; at > room; value /= 10) {
            *--at = (char)('0' + value % 10);
        }
    }
}

void kvr_buf_vprintf(kvr_buf *buf, const char *format, va_list args) {
    va_list again;
    va_copy(again, args);
    char *room = kvr_buf_room(buf, 0);
    size_t left = buf->capacity - buf->size;
    int size = room ? vsnprintf(room, left, format, args) : -1;
    if (size >= 0 && (size_t)size >= left) {
        room = kvr_buf_room(buf, (size_t)size);
        size = room ? vsnprintf(room, (size_t)size + 1, format, again) : -1;
    }
    va_end(again);
    if (size < 0) {
        buf->failed = true;
    } else {
        buf->size += (size_t)size;
    }
}

void kvr_buf_printf(kvr_buf *buf, const char *format, ...) {
    va_list args;
    va_start(args, format);
    kvr_buf_vprintf(buf, format, args);
    va_end(args);
}

const char *kvr_buf_string(kvr_buf *buf) {
    char *end = kvr_buf_room(buf, 0);
    if (!end) {
        return "";
    }
    *end = '\0';
    return buf->data;
}

static kvr_status read_all(kvr_buf *buf, FILE *file, size_t max_size) {
    for (size_t start = buf->size; buf->size - start <= max_size;) {
        char *room = kvr_buf_room(buf, READ_BYTES);
        if (!room) {
            return KVR_ENOMEM;
        }
        size_t size = fread(room, 1, READ_BYTES, file);
        if (size == 0) {
            return ferror(file) ? KVR_EIO : KVR_OK;
        }
        buf->size += size;
    }
    return KVR_ELIMIT;
}

kvr_status kvr_buf_read_file(kvr_buf *buf, const char *path, size_t max_size, kvr_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        kvr_status status = errno == ENOENT ? KVR_ENOTFOUND : KVR_EIO;
        return kvr_fail(error, status, "%s: %s", path, strerror(errno));
    }
    kvr_status status = read_all(buf, file, max_size);
    if (status == KVR_ELIMIT) {
        kvr_fail(error, status, "%s: larger than the limit of %zu bytes", path, max_size);
    } else if (status != KVR_OK) {
        kvr_fail(error, status, "%s: %s", path, strerror(errno));
    }
    fclose(file);
    return status;
}
