/* memo.h: values remembered by a 64-bit key, within a budget of memory. The least recently used
 * go first. */
#ifndef KVR_DISPATCH_MEMO_H
#define KVR_DISPATCH_MEMO_H

#include "core/base/list.h"
#include "core/base/table.h"
#include "kvroute.h"

/* Set `max_bytes`, and zero the rest. */
typedef struct {
    size_t max_bytes;
    size_t bytes;
    kvr_table entries;
    kvr_list by_use;
} kvr_memo;

/* Copies the value. It forgets one that would take over a quarter of the budget, or if memory ran
 * out. */
void kvr_memo_put(kvr_memo *memo, uint64_t key, const void *value, size_t size);

/* Absent if it is not there. It lasts until the next kvr_memo_put. */
kvr_text kvr_memo_get(kvr_memo *memo, uint64_t key);

/* The same, without counting as a use. */
kvr_text kvr_memo_peek(const kvr_memo *memo, uint64_t key);

/* If the key has a value of this size, moves it out to `value`. */
bool kvr_memo_take(kvr_memo *memo, uint64_t key, void *value, size_t size);

void kvr_memo_free(kvr_memo *memo);

#endif
