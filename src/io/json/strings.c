/* Checking and decoding strings. */
#include "io/json/internal.h"

/* The compiler maps this to SSE2 or NEON, which every supported processor has. */
typedef signed char byte_vector __attribute__((vector_size(16)));

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are searched from their low end");

/* The bytes are signed, so "below a space" also takes in what is not ASCII. */
static byte_vector special_bytes(const char *at) {
    byte_vector bytes;
    memcpy(&bytes, at, sizeof bytes);
    return (bytes < ' ') | (bytes == '"') | (bytes == '\\');
}

/* The index of the first byte that is set, or 16. */
static size_t first_set(byte_vector flags) {
    uint64_t halves[2];
    memcpy(halves, &flags, sizeof halves);
    if ((halves[0] | halves[1]) == 0) {
        return 16;
    }
    return (size_t)(halves[0] ? __builtin_ctzll(halves[0]) : 64 + __builtin_ctzll(halves[1])) / 8;
}

const char *kvr_json_skip_plain(const char *at, const char *end) {
    while (end - at >= 16) {
        size_t plain = first_set(special_bytes(at));
        if (plain < 16) {
            return at + plain;
        }
        at += 16;
        while (end - at >= 64 && first_set(special_bytes(at) | special_bytes(at + 16) |
                                           special_bytes(at + 32) | special_bytes(at + 48)) == 16) {
            at += 64;
        }
    }
    while (at < end && (signed char)*at >= ' ' && *at != '"' && *at != '\\') {
        at++;
    }
    return at;
}

/* As kvr_json_skip_plain, but it also passes \n and \t, which code has every few words. An escaped
 * backslash stops it, so the letter after one is never taken for an escape. */
static const char *skip_lines(const char *at, const char *end) {
    for (; end - at > 16; at += 16) {
        byte_vector bytes;
        byte_vector next;
        memcpy(&bytes, at, sizeof bytes);
        memcpy(&next, at + 1, sizeof next);
        byte_vector passed = (bytes == '\\') & ((next == 'n') | (next == 't'));
        size_t plain = first_set(special_bytes(at) & ~passed);
        if (plain < 16) {
            return at + plain;
        }
    }
    return kvr_json_skip_plain(at, end);
}

size_t kvr_utf8_size(const char *at, const char *end) {
    const unsigned char *bytes = (const unsigned char *)at;
    unsigned lead = bytes[0];
    size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (lead < 0xc2 || lead > 0xf4 || (size_t)(end - at) < size) {
        return 0;
    }
    /* The second byte's range rules out long forms, surrogates and what is past U+10FFFF. */
    unsigned least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    bool valid = bytes[1] >= least && bytes[1] <= most && (bytes[size - 1] & 0xc0) == 0x80 &&
                 (size < 4 || (bytes[2] & 0xc0) == 0x80);
    return valid ? size : 0;
}

static const unsigned char HEX_PLUS_ONE[256] = {
    ['0'] = 1,  ['1'] = 2,  ['2'] = 3,  ['3'] = 4,  ['4'] = 5,  ['5'] = 6,  ['6'] = 7,  ['7'] = 8,
    ['8'] = 9,  ['9'] = 10, ['a'] = 11, ['b'] = 12, ['c'] = 13, ['d'] = 14, ['e'] = 15, ['f'] = 16,
    ['A'] = 11, ['B'] = 12, ['C'] = 13, ['D'] = 14, ['E'] = 15, ['F'] = 16};

/* Reads four hexadecimal digits. Negative if they are not. */
static int32_t code_unit(const char *at) {
    int32_t unit = 0;
    for (size_t i = 0; i < 4; i++) {
        unit = unit * 16 | (HEX_PLUS_ONE[(unsigned char)at[i]] - 1);
    }
    return unit;
}

/* What a backslash and `c` stand for, or NUL. */
static char short_escape(char c) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    return meanings[(unsigned char)c];
}

static size_t escape_size(const char *at, const char *end) {
    if (end - at >= 2 && short_escape(at[1])) {
        return 2;
    }
    return end - at >= 6 && at[1] == 'u' && code_unit(at + 2) >= 0 ? 6 : 0;
}

static const char *expected_in_string(const char *at, const char *end) {
    if (at == end) {
        return "a closing quote";
    }
    if (*at == '\\') {
        return "a valid escape";
    }
    return (unsigned char)*at < ' ' ? "control characters to be escaped" : "UTF-8";
}

kvr_text kvr_json_scan_string(kvr_json *json, bool *escaped) {
    const char *start = json->at + 1;
    const char *end = json->end;
    const char *at = kvr_json_skip_plain(start, end);
    while (at < end && *at != '"') {
        size_t size = *at == '\\' ? escape_size(at, end) : kvr_utf8_size(at, end);
        if (size == 0) {
            break;
        }
        *escaped |= *at == '\\';
        at += size;
        /* In many languages one such character follows another. */
        if (at < end && (signed char)*at >= ' ' && *at != '\\') {
            at = *escaped ? skip_lines(at, end) : kvr_json_skip_plain(at, end);
        }
    }
    if (at == end || *at != '"') {
        kvr_json_fail_syntax(json, at, expected_in_string(at, end));
        return (kvr_text){0};
    }
    json->at = at + 1;
    return (kvr_text){start, (size_t)(at - start)};
}

static size_t put_utf8(uint32_t code, char *out) {
    static const unsigned char leads[] = {0, 0x00, 0xc0, 0xe0, 0xf0};
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--) {
        out[i] = (char)(0x80 | (code & 0x3f));
        code >>= 6;
    }
    out[0] = (char)(leads[size] | code);
    return size;
}

/* Reads a \u escape, or a pair of them, and moves past it. */
static uint32_t take_code_point(const char **at, const char *end) {
    uint32_t high = (uint32_t)code_unit(*at + 2);
    *at += 6;
    if (high < 0xd800 || high > 0xdfff) {
        return high;
    }
    bool followed = end - *at >= 6 && (*at)[0] == '\\' && (*at)[1] == 'u';
    uint32_t low = followed ? (uint32_t)code_unit(*at + 2) : 0;
    if (high >= 0xdc00 || low < 0xdc00 || low > 0xdfff) {
        return 0xfffd;
    }
    *at += 6;
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
}

size_t kvr_json_unescape(kvr_text raw, char *out) {
    size_t size = 0;
    const char *end = raw.data + raw.size;
    for (const char *at = raw.data; at < end;) {
        if (*at != '\\') {
            const char *backslash = memchr(at, '\\', (size_t)(end - at));
            size_t plain = (size_t)((backslash ? backslash : end) - at);
            memcpy(out + size, at, plain);
            size += plain;
            at += plain;
        } else if (at[1] == 'u') {
            size += put_utf8(take_code_point(&at, end), out + size);
        } else {
            out[size++] = short_escape(at[1]);
            at += 2;
        }
    }
    return size;
}

static kvr_text read_string(kvr_json *json, bool *escaped) {
    bool found = kvr_json_expect(json, KVR_JSON_STRING, "a string");
    return found ? kvr_json_scan_string(json, escaped) : (kvr_text){0};
}

static bool append_decoded(kvr_json *json, kvr_text raw, kvr_buf *out) {
    char *room = kvr_buf_room(out, raw.size);
    if (!room) {
        return kvr_json_fail(json, KVR_ENOMEM, "out of memory");
    }
    out->size += kvr_json_unescape(raw, room);
    return true;
}

kvr_text kvr_json_raw_text(kvr_json *json) {
    bool escaped = false;
    return read_string(json, &escaped);
}

kvr_text kvr_json_text(kvr_json *json, kvr_buf *storage) {
    bool escaped = false;
    kvr_text raw = read_string(json, &escaped);
    if (!raw.data || !escaped) {
        return raw;
    }
    kvr_buf_clear(storage);
    return append_decoded(json, raw, storage) ? kvr_buf_text(storage) : (kvr_text){0};
}

bool kvr_json_append_text(kvr_json *json, kvr_buf *out) {
    kvr_text raw = kvr_json_raw_text(json);
    return raw.data && append_decoded(json, raw, out);
}
