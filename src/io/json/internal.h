/* internal.h: what the parts of the JSON cursor and the writer share. */
#ifndef KVR_IO_JSON_INTERNAL_H
#define KVR_IO_JSON_INTERNAL_H

#include "io/json/reader.h"

#define KVR_REPLACEMENT_CHARACTER "\xef\xbf\xbd"

static inline bool kvr_is_digit(char c) {
    return c >= '0' && c <= '9';
}

/* Moves past white space, and returns the next byte, or NUL at the end. */
static inline char kvr_json_next_byte(kvr_json *json) {
    for (; json->at < json->end; json->at++) {
        char c = *json->at;
        if (c > ' ' || (c != ' ' && c != '\n' && c != '\r' && c != '\t')) {
            return c;
        }
    }
    return '\0';
}

/* Each records an error, unless one came before, and returns false. */
bool kvr_json_fail(kvr_json *json, kvr_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool kvr_json_fail_syntax(kvr_json *json, const char *at, const char *expected);

/* True if the next value has this type. `wanted` names it for the message, as in "a string". */
bool kvr_json_expect(kvr_json *json, kvr_json_type type, const char *wanted);

/* Each reads the value whose first byte is under the cursor. */
kvr_text kvr_json_scan_number(kvr_json *json, bool *whole);
kvr_text kvr_json_scan_string(kvr_json *json, bool *escaped);

/* Reads any integer from -2^63 to 2^64 - 1, as two's complement. */
uint64_t kvr_json_bits(kvr_json *json);

/* Decodes a string that was scanned, and returns its size, which is at most `raw.size`. */
size_t kvr_json_unescape(kvr_text raw, char *out);

/* The first byte that is a quote, a backslash, a control character or not ASCII, or else `end`. */
const char *kvr_json_skip_plain(const char *at, const char *end);

/* The size of the well-formed sequence of two to four bytes at `at`, or 0. */
size_t kvr_utf8_size(const char *at, const char *end);

#endif
