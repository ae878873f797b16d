/* A token is a byte below 0x80, or a tag and then 1 (0xcc), 2 (0xcd) or 4 (0xce) big-endian bytes.
 * Sizes follow no pattern, so none of these loops branches on one. */
#include "core/wire/integers.h"

#include <endian.h>
#include <string.h>

enum { UINT8_TAG = 0xcc, UINT32_TAG = 0xce, UINT64_TAG = 0xcf, INT64_TAG = 0xd3 };

static uint64_t load_big_endian(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return be64toh(word);
}

size_t kvr_tokens_read_portable(kvr_cursor *cursor, uint32_t *tokens, size_t count) {
    static const uint8_t PAYLOAD_BYTES[256] = {[UINT8_TAG] = 1, 2, 4};
    static const uint32_t MASKS[] = {0xff, 0xff, 0xffff, 0, 0xffffffff};
    const uint8_t *at = cursor->at;
    size_t done = 0;
    for (; done < count && cursor->end - at >= 8; done++) {
        unsigned payload = PAYLOAD_BYTES[*at];
        if (*at >> 7 > payload) { /* neither a small number nor one of the tags */
            break;
        }
        tokens[done] = (uint32_t)(load_big_endian(at) >> (56 - 8 * payload)) & MASKS[payload];
        at += 1 + payload;
    }
    cursor->at = at;
    return done;
}

size_t kvr_hashes_read(kvr_cursor *cursor, uint64_t *hashes, size_t count) {
    const uint8_t *at = cursor->at;
    size_t done = 0;
    /* One test for both tags, which differ in one bit once the first is subtracted. */
    while (done < count && cursor->end - at >= 9 &&
           ((*at - UINT64_TAG) & ~(INT64_TAG - UINT64_TAG)) == 0) {
        hashes[done++] = load_big_endian(at + 1);
        at += 9;
    }
    cursor->at = at;
    return done;
}

size_t kvr_tokens_write(char *out, const uint32_t *tokens, size_t count) {
    static const uint8_t SIZES[] = {1, 2, 3, 5};
    static const uint8_t SHIFTS[] = {0, 24, 16, 0};
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t token = tokens[i];
        uint32_t form = (uint32_t)((token > 0x7f) + (token > 0xff) + (token > 0xffff));
        uint32_t payload = htobe32(token << SHIFTS[form]);
        uint32_t is_small = -(uint32_t)(form == 0);
        out[size] = (char)((token & is_small) | ((UINT8_TAG - 1 + form) & ~is_small));
        memcpy(out + size + 1, &payload, sizeof payload);
        size += SIZES[form];
    }
    return size;
}

#if defined(__x86_64__) || (defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__)

typedef uint8_t lanes __attribute__((vector_size(16)));

/* `pick` gives table[index] for an index below 16, and 0 for one from 128. */
#ifdef __x86_64__
#include <immintrin.h>
#define VECTOR __attribute__((target("ssse3")))
#define pick(table, index) ((lanes)_mm_shuffle_epi8((__m128i)(table), (__m128i)(index)))
#define subtract_to_zero(a, b) ((lanes)_mm_subs_epu8((__m128i)(a), _mm_set1_epi8((char)(b))))
#define any(mask) (_mm_movemask_epi8((__m128i)(mask)) != 0)
#else
#include <arm_neon.h>
#define VECTOR
#define pick(table, index) ((lanes)vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(index)))
#define subtract_to_zero(a, b) ((lanes)vqsubq_u8((uint8x16_t)(a), vdupq_n_u8(b)))
#define any(mask) (vmaxvq_u8((uint8x16_t)(mask)) != 0)
#endif

#define BY_TOKEN(a, b, c, d) ((lanes){a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d})

/* Four tokens a step. They all start within 16 bytes. Each byte is taken for a tag, which gives a
 * table of where the next token would start, and looking that table up in itself jumps two tokens
 * at once. Only the jumps from byte 0 are real. */
VECTOR static size_t read_tokens_by_four(kvr_cursor *cursor, uint32_t *tokens, size_t count) {
    const lanes offsets = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const lanes sizes = {1, 2, 3, 5};
    const uint8_t *at = cursor->at;
    size_t done = 0;
    for (; count - done >= 4 && cursor->end - at >= 4 * KVR_TOKEN_BYTES; done += 4) {
        lanes head;
        lanes tail;
        memcpy(&head, at, sizeof head);
        memcpy(&tail, at + 4, sizeof tail);
        lanes next = offsets + pick(sizes, subtract_to_zero(head, UINT8_TAG - 1));
        lanes after_two = pick(next, next);
        lanes starts = pick(after_two, BY_TOKEN(128, 128, 0, 0));
        starts = pick(next, starts | BY_TOKEN(128, 0, 128, 0)) | (starts & BY_TOKEN(0, 0, 255, 0));
        lanes tags = pick(head, starts);
        lanes tagged = (lanes)(tags >= 0x80);
        if (any(tagged & (lanes)((lanes)(tags - UINT8_TAG) > UINT32_TAG - UINT8_TAG))) {
            break;
        }
        /* A value's bytes run back from its token's end, and stop short of a tag. */
        lanes back = (offsets & 3) + 1;
        lanes ends = pick(next, starts);
        lanes from = ends - back;
        lanes wanted = (lanes)(back <= (lanes)(ends - starts + tagged));
        lanes late = (lanes)(from > 15);
        lanes values = (pick(head, from | late) | (pick(tail, from - 4) & late)) & wanted;
        memcpy(tokens + done, &values, sizeof values);
        at += pick(after_two, after_two)[0];
    }
    cursor->at = at;
    return done == count ? done
                         : done + kvr_tokens_read_portable(cursor, tokens + done, count - done);
}

#endif

#ifdef __x86_64__

#define WIDE __attribute__((target("avx512f,avx512bw,avx512vbmi,popcnt")))
#define jump(table, from) _mm512_permutexvar_epi8(from, table)

/* A token that starts within the first STRIDE bytes of a window also ends in it. */
enum { WINDOW = 64, STRIDE = WINDOW - KVR_TOKEN_BYTES };

/* For each byte, where the token after it would start, as above, and the second after it, and so
 * on. A byte that starts no token, or lies past the stride, gives itself: every jump stops there.
 */
typedef struct {
    __m512i bytes, by1, by2, by4, by8, by16;
} window;

WIDE static inline window window_at(const uint8_t *at) {
    const __m512i offsets = _mm512_set_epi64(
        0x3f3e3d3c3b3a3938, 0x3736353433323130, 0x2f2e2d2c2b2a2928, 0x2726252423222120,
        0x1f1e1d1c1b1a1918, 0x1716151413121110, 0x0f0e0d0c0b0a0908, 0x0706050403020100);
    const __m512i sizes = _mm512_broadcast_i32x4(_mm_cvtsi32_si128(0x05030201));
    window in = {.bytes = _mm512_loadu_si512(at)};
    __m512i forms = _mm512_subs_epu8(in.bytes, _mm512_set1_epi8((char)(UINT8_TAG - 1)));
    __mmask64 possible = _mm512_mask_cmpge_epi8_mask(UINT64_MAX >> (WINDOW - STRIDE), in.bytes,
                                                     _mm512_set1_epi8((char)UINT8_TAG));
    __m512i size = _mm512_shuffle_epi8(sizes, _mm512_min_epu8(forms, _mm512_set1_epi8(4)));
    in.by1 = _mm512_mask_add_epi8(offsets, possible, offsets, size);
    in.by2 = jump(in.by1, in.by1);
    in.by4 = jump(in.by2, in.by2);
    in.by8 = jump(in.by4, in.by4);
    in.by16 = jump(in.by8, in.by8);
    return in;
}

/* Token n starts n jumps from the first, and each bit of n is one lookup. */
WIDE static inline __m512i sixteen_starts(const window *in, __m512i first) {
    __m512i starts = _mm512_mask_permutexvar_epi8(first, 0xf0f0f0f0f0f0f0f0, first, in->by1);
    starts = _mm512_mask_permutexvar_epi8(starts, 0xff00ff00ff00ff00, starts, in->by2);
    starts = _mm512_mask_permutexvar_epi8(starts, 0xffff0000ffff0000, starts, in->by4);
    return _mm512_mask_permutexvar_epi8(starts, 0xffffffff00000000, starts, in->by8);
}

/* Fills sixteen places, and returns how many of them got a token. */
WIDE static inline size_t put_sixteen(const window *in, __m512i starts, uint32_t *tokens) {
    const __m512i one = _mm512_set1_epi8(1);
    const __m512i back = _mm512_set1_epi32(0x04030201);
    __m512i ends = jump(in->by1, starts);
    __m512i widths = _mm512_max_epu8(_mm512_sub_epi8(_mm512_sub_epi8(ends, starts), one), one);
    _mm512_storeu_si512(tokens,
                        _mm512_maskz_permutexvar_epi8(_mm512_cmple_epu8_mask(back, widths),
                                                      _mm512_sub_epi8(ends, back), in->bytes));
    return (size_t)__builtin_popcount(_mm512_cmpneq_epi32_mask(ends, starts));
}

WIDE static inline uint8_t first_byte(__m512i bytes) {
    return (uint8_t)_mm_cvtsi128_si32(_mm512_castsi512_si128(bytes));
}

/* Windows lie a fixed stride apart, so the next can begin before this one knows where it ends.
 * It stops at one that has over 32 tokens, or something else. */
WIDE static size_t read_windows(kvr_cursor *cursor, uint32_t *tokens, size_t count) {
    const uint8_t *at = cursor->at;
    size_t done = 0;
    __m512i first = _mm512_setzero_si512();
    while (count - done >= 32 && cursor->end - at >= WINDOW) {
        window in = window_at(at);
        __m512i starts = sixteen_starts(&in, first);
        size_t taken = put_sixteen(&in, starts, tokens + done);
        done += taken + put_sixteen(&in, jump(in.by16, starts), tokens + done + 16);
        first = jump(in.by16, jump(in.by16, first));
        if (first_byte(first) < STRIDE) {
            break;
        }
        first = _mm512_sub_epi8(first, _mm512_set1_epi8(STRIDE));
        at += STRIDE;
    }
    cursor->at = at + first_byte(first);
    return done;
}

WIDE static size_t read_tokens_by_sixteen(kvr_cursor *cursor, uint32_t *tokens, size_t count) {
    const __m512i first = _mm512_setzero_si512();
    size_t done = 0;
    for (size_t taken = 1; taken > 0; done += taken) {
        done += count - done >= 32 ? read_windows(cursor, tokens + done, count - done) : 0;
        if (count - done < 16 || kvr_cursor_left(cursor) < WINDOW) {
            break;
        }
        window in = window_at(cursor->at);
        taken = put_sixteen(&in, sixteen_starts(&in, first), tokens + done);
        cursor->at += first_byte(in.by16);
    }
    _mm256_zeroupper();
    return done == count ? done : done + read_tokens_by_four(cursor, tokens + done, count - done);
}

#endif

size_t kvr_token_readers(kvr_token_reader readers[KVR_MAX_TOKEN_READERS]) {
    size_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bw")) {
        readers[count++] = read_tokens_by_sixteen;
    }
    if (__builtin_cpu_supports("ssse3")) {
        readers[count++] = read_tokens_by_four;
    }
#elif defined(VECTOR)
    readers[count++] = read_tokens_by_four;
#endif
    readers[count++] = kvr_tokens_read_portable;
    return count;
}
