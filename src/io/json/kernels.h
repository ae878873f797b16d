/* kernels.h: the fast paths for arrays of integers, one set for each kind of processor.
 *
 * A kernel reads a run of plain items, each an integer and a comma with at most one space between
 * items, and stops at or before anything else. It reports no error: the cursor reads the item
 * that it stopped at, so every kernel gives the same results and the same messages. */
#ifndef KVR_IO_JSON_KERNELS_H
#define KVR_IO_JSON_KERNELS_H

#include "io/json/reader.h"

/* How far a kernel may read before `*at`, and how many items it may write past `room`. */
enum { KVR_KERNEL_LOOK_BEHIND = 32, KVR_KERNEL_SPILL = 64 };

/* `*at` starts on an item's first byte. It ends after the last comma that was read. Each returns
 * how many items it wrote, and stops soon after `room`. */
typedef struct {
    const char *name;
    size_t (*tokens)(const char **at, const char *end, uint32_t *out, size_t room);
    size_t (*hashes)(const char **at, const char *end, uint64_t *out, size_t room);
} kvr_json_kernel;

extern const kvr_json_kernel kvr_json_portable;
#ifdef __x86_64__
extern const kvr_json_kernel kvr_json_avx2;
extern const kvr_json_kernel kvr_json_avx512;
#elif defined(__aarch64__)
extern const kvr_json_kernel kvr_json_neon;
#endif

/* The portable kernel's `hashes`, for a set that has no better. */
size_t kvr_json_portable_hashes(const char **at, const char *end, uint64_t *out, size_t room);

/* The kernels that this processor can run, fastest first, and then NULL. */
const kvr_json_kernel *const *kvr_json_kernels(void);

/* kvr_json_tokens and kvr_json_hashes with a given kernel, for tests and benchmarks. */
bool kvr_json_tokens_by(const kvr_json_kernel *kernel, kvr_json *json, kvr_tokens *tokens,
                        size_t limit);
bool kvr_json_hashes_by(const kvr_json_kernel *kernel, kvr_json *json, kvr_hashes *hashes,
                        size_t limit);

/* Puts a hash together from its sign and its digits, in groups of eight. False if out of range. */
static inline bool kvr_kernel_join(bool negative, uint64_t top, uint64_t middle, uint64_t bottom,
                                   uint64_t *hash) {
    uint64_t size = 0;
    if (__builtin_mul_overflow(top, UINT64_C(10000000000000000), &size) ||
        __builtin_add_overflow(size, middle * 100000000 + bottom, &size)) {
        return false;
    }
    /* Signs are as good as random, so nothing here may branch on one. */
    uint64_t sign = 0 - (uint64_t)negative;
    *hash = (size ^ sign) - sign;
    return (size & sign) <= UINT64_C(1) << 63;
}

#endif
