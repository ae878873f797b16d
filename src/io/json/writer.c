#include "io/json/writer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "io/json/internal.h"

/* Up to here a double holds every integer, with digits to spare for rounding. */
static const double EXACT_BELOW = 1e15;

static void put_byte(kvr_buf *out, char byte) {
    kvr_buf_add(out, &byte, 1);
}

static void separate(kvr_buf *out) {
    static const bool needs_no_comma[256] = {
        ['{'] = true, ['['] = true, [':'] = true, [','] = true, [' '] = true, ['\n'] = true};
    if (out->size > 0 && !needs_no_comma[(unsigned char)out->data[out->size - 1]]) {
        put_byte(out, ',');
    }
}

void kvr_json_open(kvr_buf *out, char bracket) {
    separate(out);
    put_byte(out, bracket);
}

kvr_buf *kvr_json_plain_key(kvr_buf *out, const char *name, size_t size) {
    separate(out);
    char *room = kvr_buf_room(out, size + 3);
    if (room) {
        room[0] = '"';
        memcpy(room + 1, name, size);
        room[size + 1] = '"';
        room[size + 2] = ':';
        out->size += size + 3;
    }
    return out;
}

kvr_buf *kvr_json_text_key(kvr_buf *out, kvr_text name) {
    kvr_json_put_text(out, name.data ? name : kvr_text_of(""));
    put_byte(out, ':');
    return out;
}

kvr_buf *kvr_json_u64_key(kvr_buf *out, uint64_t name) {
    separate(out);
    put_byte(out, '"');
    kvr_buf_put_u64(out, name);
    kvr_buf_puts(out, "\":");
    return out;
}

void kvr_json_put_raw(kvr_buf *out, kvr_text json) {
    separate(out);
    kvr_buf_add(out, json.data, json.size);
}

void kvr_json_put_null(kvr_buf *out) {
    kvr_json_put_raw(out, kvr_text_of("null"));
}

void kvr_json_put_bool(kvr_buf *out, bool value) {
    kvr_json_put_raw(out, kvr_text_of(value ? "true" : "false"));
}

void kvr_json_put_u64(kvr_buf *out, uint64_t value) {
    separate(out);
    kvr_buf_put_u64(out, value);
}

static void put_signed(kvr_buf *out, bool negative, uint64_t size) {
    separate(out);
    if (negative) {
        put_byte(out, '-');
    }
    kvr_buf_put_u64(out, size);
}

void kvr_json_put_i64(kvr_buf *out, int64_t value) {
    put_signed(out, value < 0, value < 0 ? 0 - (uint64_t)value : (uint64_t)value);
}

void kvr_json_put_double(kvr_buf *out, double value) {
    if (!isfinite(value)) {
        kvr_json_put_null(out);
    } else if (fabs(value) < EXACT_BELOW && value == (double)(int64_t)value) {
        kvr_json_put_i64(out, (int64_t)value);
    } else {
        /* Seventeen digits always read back the same, but would make 0.1 into 0.10000000000000001.
         */
        char text[32];
        snprintf(text, sizeof text, "%.15g", value);
        if (strtod(text, NULL) != value) {
            snprintf(text, sizeof text, "%.17g", value);
        }
        kvr_json_put_raw(out, kvr_text_of(text));
    }
}

void kvr_json_put_rounded(kvr_buf *out, double value, unsigned decimals) {
    uint64_t unit = 1;
    for (unsigned i = 0; i < decimals; i++) {
        unit *= 10;
    }
    double scaled = round(fabs(value) * (double)unit);
    if (!(scaled < EXACT_BELOW)) {
        kvr_json_put_double(out, value);
        return;
    }
    put_signed(out, value < 0 && scaled > 0, (uint64_t)scaled / unit);
    uint64_t fraction = (uint64_t)scaled % unit;
    if (fraction > 0) {
        put_byte(out, '.');
    }
    for (; fraction > 0; fraction = fraction * 10 % unit) {
        put_byte(out, (char)('0' + fraction * 10 / unit));
    }
}

/* Writes the character at `at`, which is not plain ASCII, and returns how many bytes it had. */
static size_t put_special(kvr_buf *out, const char *at, const char *end) {
    static const char *const short_escapes[0x80] = {
        ['"'] = "\\\"", ['\\'] = "\\\\", ['\n'] = "\\n", ['\r'] = "\\r", ['\t'] = "\\t"};
    unsigned char byte = (unsigned char)*at;
    size_t size = kvr_utf8_size(at, end);
    if (size > 0) {
        kvr_buf_add(out, at, size);
        return size;
    }
    if (byte >= 0x80) {
        kvr_buf_puts(out, KVR_REPLACEMENT_CHARACTER);
    } else if (short_escapes[byte]) {
        kvr_buf_puts(out, short_escapes[byte]);
    } else {
        kvr_buf_printf(out, "\\u%04x", byte);
    }
    return 1;
}

void kvr_json_put_text(kvr_buf *out, kvr_text text) {
    if (!text.data) {
        kvr_json_put_null(out);
        return;
    }
    separate(out);
    put_byte(out, '"');
    const char *end = text.data + text.size;
    for (const char *at = text.data; at < end;) {
        const char *special = kvr_json_skip_plain(at, end);
        kvr_buf_add(out, at, (size_t)(special - at));
        at = special < end ? special + put_special(out, special, end) : end;
    }
    put_byte(out, '"');
}

void kvr_json_put_string(kvr_buf *out, const char *string) {
    kvr_json_put_text(out, kvr_text_of(string));
}

void kvr_json_put_tokens(kvr_buf *out, const uint32_t *tokens, size_t count) {
    kvr_json_open(out, '[');
    for (size_t i = 0; i < count; i++) {
        kvr_json_put_u64(out, tokens[i]);
    }
    kvr_json_close(out, ']');
}
