/* The kernels for any processor: eight digits at a time, in a 64-bit word. */
#include "io/json/kernels.h"

#define EACH_BYTE(value) (UINT64_C(0x0101010101010101) * (value))

/* Eight bytes, with each digit replaced by its value. */
static uint64_t load_digits(const char *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word ^ EACH_BYTE('0');
}

/* How many of the eight bytes at `at` are digits, before the first that is not. */
static size_t count_digits(const char *at) {
    uint64_t word = load_digits(at);
    uint64_t others = ((word + EACH_BYTE(0x80 - 10)) | word) & EACH_BYTE(0x80);
    return others ? (size_t)__builtin_ctzll(others) / 8 : 8;
}

/* The value of the `count` digits, from 0 to 8, that come just before `end`. */
static uint64_t value_before(const char *end, size_t count) {
    uint64_t word = count > 0 ? load_digits(end - 8) & (UINT64_MAX << (64 - 8 * count) % 64) : 0;
    word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ffU;
    word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffffU;
    return (word * 10000 + (word >> 32)) & UINT32_MAX;
}

static bool is_plain(const char *digits, size_t count) {
    return count > 0 && digits[count] == ',' && (digits[0] != '0' || count == 1);
}

static size_t read_tokens(const char **at, const char *end, uint32_t *out, size_t room) {
    size_t count = 0;
    const char *next = *at;
    while (count < room && end - next > 1 + 8) {
        const char *digits = *next == ' ' ? next + 1 : next;
        size_t size = count_digits(digits);
        if (!is_plain(digits, size)) {
            break;
        }
        out[count++] = (uint32_t)value_before(digits + size, size);
        next = digits + size + 1;
    }
    *at = next;
    return count;
}

size_t kvr_json_portable_hashes(const char **at, const char *end, uint64_t *out, size_t room) {
    size_t count = 0;
    const char *next = *at;
    while (count < room && end - next > 2 + 24) {
        const char *digits = *next == ' ' ? next + 1 : next;
        bool negative = *digits == '-';
        digits += negative;
        size_t bottom = count_digits(digits);
        size_t middle = bottom == 8 ? count_digits(digits + 8) : 0;
        size_t top = middle == 8 ? count_digits(digits + 16) : 0;
        const char *comma = digits + bottom + middle + top;
        if (!is_plain(digits, bottom + middle + top) ||
            !kvr_kernel_join(negative, value_before(comma - 16, top),
                             value_before(comma - 8, middle), value_before(comma, bottom),
                             &out[count])) {
            break;
        }
        count++;
        next = comma + 1;
    }
    *at = next;
    return count;
}

const kvr_json_kernel kvr_json_portable = {"portable", read_tokens, kvr_json_portable_hashes};
