#include <stdbool.h>
#include <string.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/policy/vm_arena.h"
#include "support/unit.h"

enum { ARENA_BYTES = 1 << 20, BLOCKS = 200 };

static void assert_filled(const unsigned char *bytes, size_t size, size_t mark) {
    assert_true(size == 0 || (bytes[0] == mark && memcmp(bytes, bytes + 1, size - 1) == 0));
}

/* The sizes outgrow the arena, so that refusals and split blocks are common. */
TEST(blocks_keep_their_content_and_never_overlap) {
    kvr_vm_arena *arena = kvr_vm_arena_new(ARENA_BYTES);
    struct {
        unsigned char *bytes;
        size_t size;
    } blocks[BLOCKS] = {0};
    uint64_t seed = 1;
    size_t refusals = 0;
    for (int step = 0; step < 100000; step++) {
        size_t at = kvr_random(&seed) % BLOCKS;
        size_t size = kvr_random(&seed) % (UINT64_C(1) << kvr_random(&seed) % 17);
        assert_filled(blocks[at].bytes, blocks[at].size, at);
        unsigned char *moved = kvr_vm_arena_resize(arena, blocks[at].bytes, blocks[at].size, size);
        if (!moved && size > 0) {
            assert_true(size > blocks[at].size);
            refusals++;
            continue;
        }
        assert_int_equal((uintptr_t)moved % 16, 0);
        assert_filled(moved, KVR_MIN(size, blocks[at].size), at);
        if (moved) {
            memset(moved, (int)at, size);
        }
        blocks[at].bytes = moved;
        blocks[at].size = size;
    }
    assert_in_range(refusals, 1, 50000);
    kvr_vm_arena_free(arena);
}

static size_t count_until_full(kvr_vm_arena *arena, size_t size) {
    size_t count = 0;
    while (kvr_vm_arena_resize(arena, NULL, 0, size)) {
        count++;
    }
    return count;
}

TEST(the_size_is_a_cap_and_a_freed_block_serves_smaller_ones) {
    kvr_vm_arena *arena = kvr_vm_arena_new(ARENA_BYTES);
    assert_null(kvr_vm_arena_resize(arena, NULL, 0, SIZE_MAX));
    void *half = kvr_vm_arena_resize(arena, NULL, 0, ARENA_BYTES / 2);
    assert_in_range(count_until_full(arena, 64), 8100, 8192);
    kvr_vm_arena_resize(arena, half, ARENA_BYTES / 2, 0);
    assert_int_equal(count_until_full(arena, 64), 8192);
    kvr_vm_arena_free(arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_keep_their_content_and_never_overlap),
        cmocka_unit_test(the_size_is_a_cap_and_a_freed_block_serves_smaller_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
