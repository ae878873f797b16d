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
#include <tmmintrin.h>
#define VECTOR __attribute__((target("ssse3")))
#define has_vectors() __builtin_cpu_supports("ssse3")
#define pick(table, index) ((lanes)_mm_shuffle_epi8((__m128i)(table), (__m128i)(index)))
#define subtract_to_zero(a, b) ((lanes)_mm_subs_epu8((__m128i)(a), _mm_set1_epi8((char)(b))))
#define any(mask) (_mm_movemask_epi8((__m128i)(mask)) != 0)
#else
#include <arm_neon.h>
#define VECTOR
#define has_vectors() true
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

kvr_token_reader kvr_token_reader_best(void) {
    return has_vectors() ? read_tokens_by_four : kvr_tokens_read_portable;
}

#else

kvr_token_reader kvr_token_reader_best(void) {
    return kvr_tokens_read_portable;
}

#endif
