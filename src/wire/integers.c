/* A token is a byte below 0x80, or a tag and then 1 (0xcc), 2 (0xcd) or 4 (0xce) big-endian bytes.
 * Sizes follow no pattern, so none of these loops branches on one. */
#include "wire/integers.h"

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

/* Each byte's next token, as above. One that starts no token, or too late to end here, gives
 * itself, so every jump stops there. */
WIDE static inline __m512i next_starts(__m512i bytes) {
    const __m512i offsets = _mm512_set_epi64(
        0x3f3e3d3c3b3a3938, 0x3736353433323130, 0x2f2e2d2c2b2a2928, 0x2726252423222120,
        0x1f1e1d1c1b1a1918, 0x1716151413121110, 0x0f0e0d0c0b0a0908, 0x0706050403020100);
    const __m512i sizes = _mm512_broadcast_i32x4(_mm_cvtsi32_si128(0x05030201));
    __m512i forms = _mm512_subs_epu8(bytes, _mm512_set1_epi8((char)(UINT8_TAG - 1)));
    __mmask64 possible = _mm512_mask_cmpge_epi8_mask(UINT64_MAX >> KVR_TOKEN_BYTES, bytes,
                                                     _mm512_set1_epi8((char)UINT8_TAG));
    __m512i size = _mm512_shuffle_epi8(sizes, _mm512_min_epu8(forms, _mm512_set1_epi8(4)));
    return _mm512_mask_add_epi8(offsets, possible, offsets, size);
}

/* Up to sixteen tokens a step, from 64 bytes. Token n starts n jumps from byte 0, and each bit of n
 * is one lookup. */
WIDE static size_t read_tokens_by_sixteen(kvr_cursor *cursor, uint32_t *tokens, size_t count) {
    const __m512i one = _mm512_set1_epi8(1);
    const __m512i back = _mm512_set1_epi32(0x04030201);
    const uint8_t *at = cursor->at;
    size_t done = 0;
    for (size_t taken = 1; taken > 0 && count - done >= 16 && cursor->end - at >= 64;) {
        __m512i bytes = _mm512_loadu_si512(at);
        __m512i by1 = next_starts(bytes);
        __m512i by2 = jump(by1, by1);
        __m512i by4 = jump(by2, by2);
        __m512i by8 = jump(by4, by4);
        __m512i starts =
            _mm512_maskz_permutexvar_epi8(0xf0f0f0f0f0f0f0f0, _mm512_setzero_si512(), by1);
        starts = _mm512_mask_permutexvar_epi8(starts, 0xff00ff00ff00ff00, starts, by2);
        starts = _mm512_mask_permutexvar_epi8(starts, 0xffff0000ffff0000, starts, by4);
        starts = _mm512_mask_permutexvar_epi8(starts, 0xffffffff00000000, starts, by8);
        __m512i ends = jump(by1, starts);
        __m512i widths = _mm512_max_epu8(_mm512_sub_epi8(_mm512_sub_epi8(ends, starts), one), one);
        _mm512_storeu_si512(tokens + done,
                            _mm512_maskz_permutexvar_epi8(_mm512_cmple_epu8_mask(back, widths),
                                                          _mm512_sub_epi8(ends, back), bytes));
        taken = (size_t)__builtin_popcount(_mm512_cmpneq_epi32_mask(ends, starts));
        done += taken;
        at += (uint8_t)_mm_cvtsi128_si32(_mm512_castsi512_si128(jump(by8, by8)));
    }
    cursor->at = at;
    _mm256_zeroupper();
    return done + read_tokens_by_four(cursor, tokens + done, count - done);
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
