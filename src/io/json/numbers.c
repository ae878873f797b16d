/* Reading one number at a time. */
#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "io/json/internal.h"

enum { SHOWN_BYTES = 32 };

/* Moves past one of the two bytes, if it is next. */
static bool take_either(kvr_json *json, char a, char b) {
    bool found = json->at < json->end && (*json->at == a || *json->at == b);
    json->at += found;
    return found;
}

static bool take_digits(kvr_json *json) {
    const char *at = json->at;
    while (at < json->end && kvr_is_digit(*at)) {
        at++;
    }
    if (at == json->at) {
        return kvr_json_fail_syntax(json, at, "a digit");
    }
    json->at = at;
    return true;
}

static bool take_nonfinite(kvr_json *json) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    kvr_text rest = {json->at, (size_t)(json->end - json->at)};
    for (size_t i = 0; i < KVR_COUNT(words); i++) {
        if (rest.size > 0 && rest.data[0] == words[i][0] && kvr_text_starts(rest, words[i])) {
            json->at += strlen(words[i]);
            return true;
        }
    }
    return false;
}

kvr_text kvr_json_scan_number(kvr_json *json, bool *whole) {
    const char *start = json->at;
    if (json->python_numbers && take_nonfinite(json)) {
        *whole = false;
        return (kvr_text){start, (size_t)(json->at - start)};
    }
    take_either(json, '-', '-');
    bool valid = take_either(json, '0', '0') || take_digits(json);
    const char *integer_end = json->at;
    if (valid && take_either(json, '.', '.')) {
        valid = take_digits(json);
    }
    if (valid && take_either(json, 'e', 'E')) {
        take_either(json, '+', '-');
        valid = take_digits(json);
    }
    *whole = json->at == integer_end;
    return valid ? (kvr_text){start, (size_t)(json->at - start)} : (kvr_text){0};
}

/* Reads an integer from -`most_below` to `most_above`, as two's complement. */
static uint64_t read_integer(kvr_json *json, uint64_t most_below, uint64_t most_above,
                             const char *wanted) {
    if (!kvr_json_expect(json, KVR_JSON_NUMBER, wanted)) {
        return 0;
    }
    bool whole = false;
    kvr_text text = kvr_json_scan_number(json, &whole);
    if (!text.data) {
        return 0;
    }
    bool negative = text.data[0] == '-';
    uint64_t size = 0;
    if (whole && kvr_text_to_u64((kvr_text){text.data + negative, text.size - negative}, &size) &&
        size <= (negative ? most_below : most_above)) {
        return negative ? 0 - size : size;
    }
    kvr_json_fail(json, KVR_EINVAL, "expected %s, found %.*s%s", wanted,
                  (int)KVR_MIN(text.size, (size_t)SHOWN_BYTES), text.data,
                  text.size > SHOWN_BYTES ? "..." : "");
    return 0;
}

uint32_t kvr_json_u32(kvr_json *json) {
    return (uint32_t)read_integer(json, 0, UINT32_MAX, "an integer from 0 to 4294967295");
}

uint64_t kvr_json_u64(kvr_json *json) {
    return read_integer(json, 0, UINT64_MAX, "an unsigned 64-bit integer");
}

int64_t kvr_json_i64(kvr_json *json) {
    return (int64_t)read_integer(json, UINT64_C(1) << 63, INT64_MAX, "a signed 64-bit integer");
}

uint64_t kvr_json_bits(kvr_json *json) {
    return read_integer(json, UINT64_C(1) << 63, UINT64_MAX, "a 64-bit integer");
}

double kvr_json_double(kvr_json *json) {
    if (!kvr_json_expect(json, KVR_JSON_NUMBER, "a number")) {
        return 0;
    }
    bool whole = false;
    kvr_text text = kvr_json_scan_number(json, &whole);
    if (!text.data) {
        return 0;
    }
    char terminated[KVR_JSON_MAX_NUMBER_BYTES + 1];
    if (text.size > KVR_JSON_MAX_NUMBER_BYTES) {
        kvr_json_fail(json, KVR_ELIMIT, "a number longer than the limit of %d bytes",
                      KVR_JSON_MAX_NUMBER_BYTES);
        return 0;
    }
    memcpy(terminated, text.data, text.size);
    terminated[text.size] = '\0';
    double value = strtod(terminated, NULL); /* the program never leaves the "C" locale */
    if (!isfinite(value)) {
        kvr_json_fail(json, KVR_EINVAL,
                      isnan(value) ? "expected a number, found NaN" : "the number is too large");
        return 0;
    }
    return value;
}
