/* hash.h: XXH3, a mixer for integers, and a seeded random source. None is cryptographic. */
#ifndef KVR_CORE_BASE_HASH_H
#define KVR_CORE_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL /* up to twice as fast on a block of tokens */
#endif
#include <xxhash.h>

static inline uint64_t kvr_hash(const void *data, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(data, size, seed);
}

/* A bijection that spreads every input bit over the output. */
static inline uint64_t kvr_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline uint64_t kvr_hash_pair(uint64_t a, uint64_t b) {
    return kvr_mix(kvr_mix(a) + b);
}

/* SplitMix64. Any `state` is a good seed. */
static inline uint64_t kvr_random(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15U;
    return kvr_mix(*state);
}

/* In [0, 1). */
static inline double kvr_random_unit(uint64_t *state) {
    return (double)(kvr_random(state) >> 11) * 0x1p-53;
}

#endif
