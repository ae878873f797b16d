/* The kernels for AVX2 and AVX-512. */
#include "io/json/window.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,popcnt")))
#define AVX512 __attribute__((target("avx2,bmi,popcnt,avx512f,avx512bw,avx512vbmi,avx512vbmi2")))

enum { MOST_PER_WINDOW = 32, LANE_BATCH = 256 };
enum { BY_TENS = 1 << 8 | 10, BY_HUNDREDS = 1 << 16 | 100, BY_TEN_THOUSANDS = 1 << 16 | 10000 };

AVX2 static inline __m256i load_32(const void *at) {
    return _mm256_loadu_si256(at);
}

AVX2 static inline uint64_t bits_equal(__m256i bytes, char c) {
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(c)));
}

AVX2 static inline uint64_t digit_bits(__m256i bytes) {
    __m256i lowest = _mm256_add_epi8(bytes, _mm256_set1_epi8(0x80 - '0'));
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi8(_mm256_set1_epi8(-0x80 + 10), lowest));
}

AVX2 static inline kvr_window_bits classify_avx2(const char *window) {
    __m256i low = load_32(window);
    __m256i high = load_32(window + 32);
    return (kvr_window_bits){.digits = digit_bits(low) | digit_bits(high) << 32,
                             .zeros = bits_equal(low, '0') | bits_equal(high, '0') << 32,
                             .commas = bits_equal(low, ',') | bits_equal(high, ',') << 32,
                             .spaces = bits_equal(low, ' ') | bits_equal(high, ' ') << 32};
}

/* From digits' values to one number for every four of them. */
AVX2 static inline __m256i fold_fours_avx2(__m256i digits) {
    __m256i pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(BY_TENS));
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(BY_HUNDREDS));
}

AVX2 static inline __m256i fold_eights_avx2(__m256i a, __m256i b) {
    return _mm256_madd_epi16(_mm256_packus_epi32(a, b), _mm256_set1_epi32(BY_TEN_THOUSANDS));
}

/* The values of each lane's last digits, and zeros before them. */
AVX2 static inline __m256i last_digits_avx2(__m256i lanes) {
    /* What comes just before an item is ASCII, so a signed comparison finds it. */
    __m256i digits = _mm256_xor_si256(lanes, _mm256_set1_epi8('0'));
    __m256i dropped = _mm256_cmpgt_epi8(digits, _mm256_set1_epi8(9));
    dropped = _mm256_or_si256(dropped, _mm256_srli_epi64(dropped, 8));
    dropped = _mm256_or_si256(dropped, _mm256_srli_epi64(dropped, 16));
    dropped = _mm256_or_si256(dropped, _mm256_srli_epi64(dropped, 32));
    return _mm256_andnot_si256(dropped, digits);
}

AVX2 static inline void convert_avx2(const uint64_t *lanes, size_t count, uint32_t *out) {
    for (size_t i = 0; i < count; i += 8) {
        __m256i values =
            fold_eights_avx2(fold_fours_avx2(last_digits_avx2(load_32(lanes + i))),
                             fold_fours_avx2(last_digits_avx2(load_32(lanes + i + 4))));
        _mm256_storeu_si256((void *)(out + i),
                            _mm256_permute4x64_epi64(values, _MM_SHUFFLE(3, 1, 2, 0)));
    }
}

/* Copies twelve lanes at a time, needed or not, because a branch on the count would often miss. */
AVX2 static inline void gather_avx2(const char *window, uint64_t commas, uint64_t *lanes) {
    for (; commas; lanes += 12) {
#pragma GCC unroll 12
        for (size_t i = 0; i < 12; i++) {
            memcpy(&lanes[i], window + _tzcnt_u64(commas) - 8, 8);
            commas = _blsr_u64(commas);
        }
    }
}

AVX2 static size_t read_tokens_avx2(const char **at, const char *end, uint32_t *out, size_t room) {
    uint64_t lanes[LANE_BATCH + 2 * MOST_PER_WINDOW];
    size_t count = 0;
    const char *next = *at;
    const char *window = next - KVR_WINDOW_BEHIND;
    for (bool stop = false; !stop && count < room && end - window >= 64;) {
        size_t batch = KVR_MIN(room - count, (size_t)LANE_BATCH);
        size_t filled = 0;
        for (; !stop && filled < batch && end - window >= 64; window += KVR_WINDOW_STRIDE) {
            uint64_t commas = kvr_window_commas(classify_avx2(window), &stop);
            gather_avx2(window, commas, lanes + filled);
            filled += (size_t)_mm_popcnt_u64(commas);
            next = kvr_window_after(window, commas, next);
        }
        memset(lanes + filled, 0, 8 * sizeof *lanes);
        convert_avx2(lanes, filled, out + count);
        count += filled;
    }
    *at = next;
    return count;
}

/* Drops all but each lane's last digits, and makes one number of every four. */
AVX512 static inline __m512i fold_fours_avx512(__m512i digits) {
    __m512i dropped = _mm512_movm_epi8(_mm512_cmpgt_epu8_mask(digits, _mm512_set1_epi8(9)));
    dropped = _mm512_or_si512(dropped, _mm512_srli_epi64(dropped, 8));
    dropped = _mm512_or_si512(dropped, _mm512_srli_epi64(dropped, 16));
    dropped = _mm512_or_si512(dropped, _mm512_srli_epi64(dropped, 32));
    __m512i pairs =
        _mm512_maddubs_epi16(_mm512_andnot_si512(dropped, digits), _mm512_set1_epi16(BY_TENS));
    return _mm512_madd_epi16(pairs, _mm512_set1_epi32(BY_HUNDREDS));
}

/* For each lane, the eight bytes before the place that `places` lists at that lane's `picks`. */
AVX512 static inline __m512i gather_avx512(__m512i bytes, __m512i places, __m512i picks) {
    __m512i minus_8_to_minus_1 = _mm512_set1_epi64((long long)0xfffefdfcfbfaf9f8U);
    __m512i sources = _mm512_add_epi8(_mm512_permutexvar_epi8(picks, places), minus_8_to_minus_1);
    return _mm512_permutexvar_epi8(sources, bytes);
}

/* Converts sixteen items at a time, needed or not. */
AVX512 static inline void convert_avx512(__m512i digits, uint64_t commas, uint32_t *out) {
    const long long each = 0x0101010101010101;
    __m512i lane_numbers =
        _mm512_setr_epi64(0, each, 2 * each, 3 * each, 4 * each, 5 * each, 6 * each, 7 * each);
    __m512i byte_numbers =
        _mm512_add_epi8(_mm512_slli_epi64(lane_numbers, 3), _mm512_set1_epi64(0x0706050403020100));
    /* Packing takes two lanes from each side in turn, so they are dealt out that way. */
    __m512i picks =
        _mm512_setr_epi64(0, each, 4 * each, 5 * each, 8 * each, 9 * each, 12 * each, 13 * each);
    __m512i places = _mm512_maskz_compress_epi8(commas, byte_numbers);
    for (long long left = _mm_popcnt_u64(commas); left > 0; left -= 16, out += 16) {
        __m512i others = _mm512_add_epi8(picks, _mm512_set1_epi8(2));
        __m512i fours =
            _mm512_packus_epi32(fold_fours_avx512(gather_avx512(digits, places, picks)),
                                fold_fours_avx512(gather_avx512(digits, places, others)));
        _mm512_storeu_si512(out, _mm512_madd_epi16(fours, _mm512_set1_epi32(BY_TEN_THOUSANDS)));
        picks = _mm512_add_epi8(picks, _mm512_set1_epi8(16));
    }
}

AVX512 static size_t read_tokens_avx512(const char **at, const char *end, uint32_t *out,
                                        size_t room) {
    size_t count = 0;
    const char *next = *at;
    const char *window = next - KVR_WINDOW_BEHIND;
    for (bool stop = false; !stop && count < room && end - window >= 64;
         window += KVR_WINDOW_STRIDE) {
        __m512i bytes = _mm512_loadu_si512(window);
        __m512i digits = _mm512_xor_si512(bytes, _mm512_set1_epi8('0'));
        kvr_window_bits bits = {.digits = _mm512_cmple_epu8_mask(digits, _mm512_set1_epi8(9)),
                                .zeros = _mm512_testn_epi8_mask(digits, digits),
                                .commas = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(',')),
                                .spaces = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(' '))};
        uint64_t commas = kvr_window_commas(bits, &stop);
        convert_avx512(digits, commas, out + count);
        count += (size_t)_mm_popcnt_u64(commas);
        next = kvr_window_after(window, commas, next);
    }
    *at = next;
    return count;
}

/* Reads the hash between `item` and `comma`, which are at most 32 bytes apart. */
AVX2 static inline bool read_hash(const char *item, const char *comma, uint64_t *hash) {
    static const uint64_t zeros_then_ones[8] = {0,          0,          0,          0,
                                                UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX};
    item += *item == ' ';
    bool negative = *item == '-';
    item += negative;
    size_t size = (size_t)(comma - item);
    __m256i digits = _mm256_and_si256(_mm256_xor_si256(load_32(comma - 32), _mm256_set1_epi8('0')),
                                      load_32((const char *)zeros_then_ones + size));
    __m256i excess = _mm256_subs_epu8(digits, _mm256_set1_epi8(9));
    if (size - 1 >= 24 || !_mm256_testz_si256(excess, excess) || (*item == '0' && size > 1)) {
        return false;
    }
    __m256i fours = fold_fours_avx2(digits);
    __m256i eights = fold_eights_avx2(fours, fours);
    uint64_t last_two = (uint64_t)_mm256_extract_epi64(eights, 2);
    return kvr_kernel_join(negative, (uint32_t)_mm256_extract_epi32(eights, 1),
                           last_two & UINT32_MAX, last_two >> 32, hash);
}

AVX2 static size_t read_hashes_avx2(const char **at, const char *end, uint64_t *out, size_t room) {
    size_t count = 0;
    const char *next = *at;
    while (count < room && end - next >= 32) {
        uint64_t commas = bits_equal(load_32(next), ',');
        const char *comma = commas ? next + _tzcnt_u64(commas) : NULL;
        if (!comma || !read_hash(next, comma, &out[count])) {
            break;
        }
        count++;
        next = comma + 1;
    }
    *at = next;
    return count;
}

const kvr_json_kernel kvr_json_avx2 = {"avx2", read_tokens_avx2, read_hashes_avx2};
const kvr_json_kernel kvr_json_avx512 = {"avx512", read_tokens_avx512, read_hashes_avx2};

#endif
