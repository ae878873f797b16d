#include "dispatch/memo.h"

#include <stdlib.h>
#include <string.h>

enum { OVERHEAD_BYTES = 80 }; /* an entry's own fields, its slot and the allocator's header */

typedef struct {
    kvr_link link;
    uint64_t key;
    size_t size;
    char value[];
} entry;

static void forget(kvr_memo *memo, entry *old) {
    kvr_table_delete(&memo->entries, old->key);
    kvr_list_remove(&memo->by_use, &old->link);
    memo->bytes -= old->size + OVERHEAD_BYTES;
    free(old);
}

static void shrink(kvr_memo *memo, size_t bytes) {
    while (memo->bytes > bytes) {
        forget(memo, KVR_OWNER(memo->by_use.first, entry, link));
    }
}

void kvr_memo_put(kvr_memo *memo, uint64_t key, const void *value, size_t size) {
    entry *old = kvr_table_get(&memo->entries, key);
    if (old) {
        forget(memo, old);
    }
    entry *added = size <= memo->max_bytes / 4 ? malloc(sizeof *added + size) : NULL;
    if (!added || !kvr_table_put(&memo->entries, key, added)) {
        free(added);
        return;
    }
    *added = (entry){.key = key, .size = size};
    memcpy(added->value, value, size);
    kvr_list_append(&memo->by_use, &added->link);
    memo->bytes += size + OVERHEAD_BYTES;
    shrink(memo, memo->max_bytes);
}

kvr_text kvr_memo_get(kvr_memo *memo, uint64_t key) {
    entry *found = kvr_table_get(&memo->entries, key);
    if (!found) {
        return (kvr_text){0};
    }
    kvr_list_remove(&memo->by_use, &found->link);
    kvr_list_append(&memo->by_use, &found->link);
    return (kvr_text){found->value, found->size};
}

kvr_text kvr_memo_peek(const kvr_memo *memo, uint64_t key) {
    const entry *found = kvr_table_get(&memo->entries, key);
    return found ? (kvr_text){found->value, found->size} : (kvr_text){0};
}

bool kvr_memo_take(kvr_memo *memo, uint64_t key, void *value, size_t size) {
    entry *found = kvr_table_get(&memo->entries, key);
    if (!found || found->size != size) {
        return false;
    }
    memcpy(value, found->value, size);
    forget(memo, found);
    return true;
}

void kvr_memo_free(kvr_memo *memo) {
    shrink(memo, 0);
    kvr_table_free(&memo->entries);
}
