#include "core/base/array.h"
#include "io/http/message.h"

/*   1a;name=value \r\n  data  \r\n   ...   0 \r\n  trailer: value \r\n   \r\n */
enum {
    FIRST_DIGIT,
    DIGITS,
    EXTENSION,
    SIZE_LF,
    DATA,
    DATA_CR,
    DATA_LF,
    TRAILER_START,
    TRAILER,
    TRAILER_LF,
    LAST_LF,
    ENDED,
    BAD
};

static int hex_value(unsigned char c) {
    if (c >= '0' && c <= '9') {
        return c - '0';
    }
    c |= ' ';
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

static int after_size_byte(kvr_http_body *body, unsigned char c) {
    int digit = hex_value(c);
    if (digit >= 0 && body->left >> 56 == 0) {
        body->left = body->left << 4 | (uint64_t)digit;
        return DIGITS;
    }
    if (body->step == FIRST_DIGIT) {
        return BAD;
    }
    return c == '\r' ? SIZE_LF : c == ';' ? EXTENSION : BAD;
}

static int within_line(unsigned char c, int same, int at_end) {
    return c == '\r' ? at_end : c >= ' ' || c == '\t' ? same : BAD;
}

static int next_step(kvr_http_body *body, unsigned char c) {
    switch (body->step) {
    case FIRST_DIGIT:
    case DIGITS:
        return after_size_byte(body, c);
    case EXTENSION:
        return within_line(c, EXTENSION, SIZE_LF);
    case SIZE_LF:
        return c != '\n' ? BAD : body->left > 0 ? DATA : TRAILER_START;
    case DATA_CR:
        return c == '\r' ? DATA_LF : BAD;
    case DATA_LF:
        return c == '\n' ? FIRST_DIGIT : BAD;
    case TRAILER_START:
        return within_line(c, TRAILER, LAST_LF);
    case TRAILER:
        return within_line(c, TRAILER, TRAILER_LF);
    case TRAILER_LF:
        return c == '\n' ? TRAILER_START : BAD;
    default:
        return c == '\n' ? ENDED : BAD;
    }
}

static size_t take(kvr_text bytes, uint64_t most, char *out, kvr_body_progress *progress) {
    size_t size = (size_t)KVR_MIN(most, bytes.size - progress->used);
    if (out + progress->size != bytes.data + progress->used) {
        memmove(out + progress->size, bytes.data + progress->used, size);
    }
    progress->used += size;
    progress->size += size;
    return size;
}

static kvr_read_result read_chunks(kvr_http_body *body, kvr_text bytes, char *out,
                                   kvr_body_progress *progress) {
    while (progress->used < bytes.size && body->step < ENDED) {
        if (body->step == DATA) {
            body->left -= take(bytes, body->left, out, progress);
            body->step = body->left > 0 ? DATA : DATA_CR;
            body->overhead = 0;
        } else if (++body->overhead > KVR_HTTP_MAX_HEAD_BYTES) {
            body->step = BAD;
        } else {
            body->step = next_step(body, (unsigned char)bytes.data[progress->used++]);
        }
    }
    return body->step == ENDED ? KVR_READ_DONE : body->step == BAD ? KVR_READ_BAD : KVR_READ_MORE;
}

kvr_read_result kvr_http_read_body(kvr_http_body *body, kvr_text bytes, char *out,
                                   kvr_body_progress *progress) {
    *progress = (kvr_body_progress){0};
    switch (body->framing) {
    case KVR_FRAMED_BY_CHUNKS:
        return read_chunks(body, bytes, out, progress);
    case KVR_FRAMED_BY_LENGTH:
        body->left -= take(bytes, body->left, out, progress);
        return body->left > 0 ? KVR_READ_MORE : KVR_READ_DONE;
    default:
        take(bytes, UINT64_MAX, out, progress);
        return KVR_READ_MORE;
    }
}
