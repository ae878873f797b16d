/* binary.h: the fields of stored formats: little-endian integers, and texts after their size. */
#ifndef KVR_CORE_BASE_BINARY_H
#define KVR_CORE_BASE_BINARY_H

#include "core/base/buf.h"

/* Reading past the end sets `failed` and yields zeros, so readers check once, at the end. */
typedef struct {
    kvr_text rest;
    bool failed;
} kvr_reader;

/* Writes the low `size` bytes of `value`. */
static inline void kvr_put_uint(kvr_buf *out, uint64_t value, size_t size) {
    unsigned char bytes[8];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (unsigned char)(value >> 8 * i);
    }
    kvr_buf_add(out, bytes, size);
}

static inline void kvr_put_text(kvr_buf *out, kvr_text text) {
    kvr_put_uint(out, text.size, 4);
    kvr_buf_add(out, text.data, text.size);
}

static inline kvr_text kvr_read_bytes(kvr_reader *in, size_t size) {
    if (size > in->rest.size) {
        *in = (kvr_reader){.failed = true};
    }
    if (in->failed || size == 0) {
        return (kvr_text){0};
    }
    kvr_text bytes = {in->rest.data, size};
    in->rest = (kvr_text){bytes.data + size, in->rest.size - size};
    return bytes;
}

static inline uint64_t kvr_read_uint(kvr_reader *in, size_t size) {
    kvr_text bytes = kvr_read_bytes(in, size);
    uint64_t value = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        value |= (uint64_t)(unsigned char)bytes.data[i] << 8 * i;
    }
    return value;
}

/* For a `size` of at most 4. */
static inline uint32_t kvr_read_u32(kvr_reader *in, size_t size) {
    return (uint32_t)kvr_read_uint(in, size);
}

/* Borrows from the input. */
static inline kvr_text kvr_read_text(kvr_reader *in) {
    return kvr_read_bytes(in, (size_t)kvr_read_uint(in, 4));
}

#endif
