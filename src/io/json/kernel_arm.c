/* The kernel for NEON, which every Arm64 processor has. */
#include "io/json/window.h"

#ifdef __aarch64__
#include <arm_neon.h>

/* One bit for each of 64 bytes, from flags that were loaded interleaved: byte 4i + k is at
 * flags.val[k][i]. Each four become a nibble, and narrowing joins the nibbles in pairs. */
static inline uint64_t bits_of(uint8x16x4_t flags) {
    uint8x16_t nibbles = vsriq_n_u8(vsriq_n_u8(flags.val[3], flags.val[2], 1),
                                    vsriq_n_u8(flags.val[1], flags.val[0], 1), 2);
    uint16x8_t doubled = vreinterpretq_u16_u8(vsriq_n_u8(nibbles, nibbles, 4));
    return vget_lane_u64(vreinterpret_u64_u8(vshrn_n_u16(doubled, 4)), 0);
}

static inline uint64_t bits_equal(uint8x16x4_t bytes, uint8_t c) {
    uint8x16_t wanted = vdupq_n_u8(c);
    return bits_of(
        (uint8x16x4_t){{vceqq_u8(bytes.val[0], wanted), vceqq_u8(bytes.val[1], wanted),
                        vceqq_u8(bytes.val[2], wanted), vceqq_u8(bytes.val[3], wanted)}});
}

static inline uint8x16_t are_digits(uint8x16_t bytes) {
    return vcleq_u8(veorq_u8(bytes, vdupq_n_u8('0')), vdupq_n_u8(9));
}

static inline kvr_window_bits classify(const char *window) {
    uint8x16x4_t bytes = vld4q_u8((const uint8_t *)window);
    uint8x16x4_t digits = {{are_digits(bytes.val[0]), are_digits(bytes.val[1]),
                            are_digits(bytes.val[2]), are_digits(bytes.val[3])}};
    return (kvr_window_bits){.digits = bits_of(digits),
                             .zeros = bits_equal(bytes, '0'),
                             .commas = bits_equal(bytes, ','),
                             .spaces = bits_equal(bytes, ' ')};
}

/* Takes the first of the commas, and loads the eight bytes before it. With none left, any will do.
 */
static inline uint8x8_t next_lane(const char *window, uint64_t *commas) {
    int place = __builtin_ctzll(*commas | UINT64_C(1) << 63);
    *commas &= *commas - 1;
    return vld1_u8((const uint8_t *)window + place - 8);
}

/* For the next two items: drops all but their last digits, and makes one number of every four. */
static inline uint32x4_t next_fours(const char *window, uint64_t *commas) {
    uint8x8_t first = next_lane(window, commas);
    uint8x16_t digits = veorq_u8(vcombine_u8(first, next_lane(window, commas)), vdupq_n_u8('0'));
    uint64x2_t dropped = vreinterpretq_u64_u8(vcgtq_u8(digits, vdupq_n_u8(9)));
    dropped = vorrq_u64(dropped, vshrq_n_u64(dropped, 8));
    dropped = vorrq_u64(dropped, vshrq_n_u64(dropped, 16));
    dropped = vorrq_u64(dropped, vshrq_n_u64(dropped, 32));
    uint16x8_t kept = vreinterpretq_u16_u64(vbicq_u64(vreinterpretq_u64_u8(digits), dropped));
    uint32x4_t pairs = vreinterpretq_u32_u16(vshrq_n_u16(vmulq_n_u16(kept, 10 << 8 | 1), 8));
    return vshrq_n_u32(vmulq_n_u32(pairs, 100 << 16 | 1), 16);
}

/* Converts four items at a time, needed or not. */
static inline void convert(const char *window, uint64_t commas, uint32_t *out) {
    for (; commas; out += 4) {
        uint32x4_t a = next_fours(window, &commas);
        uint32x4_t b = next_fours(window, &commas);
        vst1q_u32(out, vmlaq_n_u32(vuzp2q_u32(a, b), vuzp1q_u32(a, b), 10000));
    }
}

static size_t read_tokens(const char **at, const char *end, uint32_t *out, size_t room) {
    size_t count = 0;
    const char *next = *at;
    const char *window = next - KVR_WINDOW_BEHIND;
    for (bool stop = false; !stop && count < room && end - window >= 64;
         window += KVR_WINDOW_STRIDE) {
        uint64_t commas = kvr_window_commas(classify(window), &stop);
        convert(window, commas, out + count);
        count += (size_t)__builtin_popcountll(commas);
        next = kvr_window_after(window, commas, next);
    }
    *at = next;
    return count;
}

const kvr_json_kernel kvr_json_neon = {"neon", read_tokens, kvr_json_portable_hashes};

#endif
