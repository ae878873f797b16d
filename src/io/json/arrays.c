/* Reading whole arrays of integers: runs by a kernel, and the rest one at a time. */
#include "io/json/internal.h"
#include "io/json/kernels.h"

enum { LEAST_ROOM = 256 };

const kvr_json_kernel *const *kvr_json_kernels(void) {
#ifdef __x86_64__
    static const kvr_json_kernel *const all[] = {&kvr_json_avx512, &kvr_json_avx2,
                                                 &kvr_json_portable, NULL};
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") ||
        !__builtin_cpu_supports("popcnt")) {
        return all + 2;
    }
    bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
                __builtin_cpu_supports("avx512vbmi2");
    return wide ? all : all + 1;
#elif defined(__aarch64__)
    static const kvr_json_kernel *const all[] = {&kvr_json_neon, &kvr_json_portable, NULL};
    return all;
#else
    static const kvr_json_kernel *const all[] = {&kvr_json_portable, NULL};
    return all;
#endif
}

static bool kernel_may_start(const kvr_json *json) {
    return json->at - json->start >= KVR_KERNEL_LOOK_BEHIND;
}

/* How many more items a kernel may be asked for. Its spill stays within the array and the limit,
 * so that the cursor is the one to meet the limit. */
static size_t kernel_room(size_t count, size_t capacity, size_t limit) {
    size_t most = KVR_MIN(capacity, limit);
    return most > count + KVR_KERNEL_SPILL ? most - count - KVR_KERNEL_SPILL : 0;
}

static bool within_limit(kvr_json *json, size_t count, size_t limit) {
    kvr_json_peek(json);
    return count < limit ||
           kvr_json_fail(json, KVR_ELIMIT, "more than the limit of %zu elements", limit);
}

bool kvr_json_tokens_by(const kvr_json_kernel *kernel, kvr_json *json, kvr_tokens *tokens,
                        size_t limit) {
    tokens->count = 0;
    for (kvr_json_array(json); kvr_json_element(json);) {
        if (!KVR_RESERVE(*tokens, tokens->count + LEAST_ROOM)) {
            return kvr_json_fail(json, KVR_ENOMEM, "out of memory");
        }
        if (kernel_may_start(json)) {
            size_t room = kernel_room(tokens->count, tokens->capacity, limit);
            tokens->count +=
                kernel->tokens(&json->at, json->end, tokens->items + tokens->count, room);
        }
        if (within_limit(json, tokens->count, limit)) {
            tokens->items[tokens->count++] = kvr_json_u32(json);
        }
    }
    return json->status == KVR_OK;
}

bool kvr_json_hashes_by(const kvr_json_kernel *kernel, kvr_json *json, kvr_hashes *hashes,
                        size_t limit) {
    hashes->count = 0;
    for (kvr_json_array(json); kvr_json_element(json);) {
        if (!KVR_RESERVE(*hashes, hashes->count + LEAST_ROOM)) {
            return kvr_json_fail(json, KVR_ENOMEM, "out of memory");
        }
        if (kernel_may_start(json)) {
            size_t room = kernel_room(hashes->count, hashes->capacity, limit);
            hashes->count +=
                kernel->hashes(&json->at, json->end, hashes->items + hashes->count, room);
        }
        if (within_limit(json, hashes->count, limit)) {
            hashes->items[hashes->count++] = kvr_json_bits(json);
        }
    }
    return json->status == KVR_OK;
}

bool kvr_json_tokens(kvr_json *json, kvr_tokens *tokens, size_t limit) {
    return kvr_json_tokens_by(kvr_json_kernels()[0], json, tokens, limit);
}

bool kvr_json_hashes(kvr_json *json, kvr_hashes *hashes, size_t limit) {
    return kvr_json_hashes_by(kvr_json_kernels()[0], json, hashes, limit);
}
