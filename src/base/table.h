/* table.h: a hash table from 64-bit keys to 64 bits of payload, which never pauses to grow.
 *
 * A directory maps a key's top bits to a segment of at most 16 KB, probed linearly. A full segment
 * splits alone, so no insertion moves more than a thousand slots. Removal shifts the neighbours
 * back and leaves no tombstone. A zeroed table is empty, and holds no memory. */
#ifndef KVR_BASE_TABLE_H
#define KVR_BASE_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A pointer to a slot lasts until the table's next insertion or removal. */
typedef struct {
    uint64_t key;
    uint32_t value; /* never 0, which marks a free slot */
    uint32_t extra;
} kvr_slot;

typedef struct {
    kvr_slot *slots;
    uint32_t mask;
    uint32_t count;
    uint32_t depth; /* how many top bits its keys share */
} kvr_segment;

typedef struct {
    uint32_t *directory;
    kvr_segment *segments;
    uint32_t segment_count;
    uint32_t depth;
    size_t count;
    size_t bytes;
} kvr_table;

static inline uint64_t kvr_table_spread(uint64_t key) {
    key *= 0x9e3779b97f4a7c15U;
    key = (key ^ (key >> 32)) * 0xd6e8feb86659fd93U;
    return key ^ (key >> 32);
}

/* The 32 bits that choose the segment. With even odds all segments would fill together, and memory
 * would double in one step. This curve makes one end twice as likely as the other. */
static inline uint64_t kvr_table_position(uint64_t spread) {
    uint64_t x = spread >> 32;
    return x + ((x * (UINT32_MAX - x) >> 32) * 21845 >> 16);
}

static inline kvr_segment *kvr_table_segment(const kvr_table *table, uint64_t spread) {
    return &table->segments[table->directory[kvr_table_position(spread) >> (32 - table->depth)]];
}

/* The key's slot, or the free one where it would go. */
static inline kvr_slot *kvr_segment_probe(const kvr_segment *segment, uint64_t spread,
                                          uint64_t key) {
    uint32_t at = (uint32_t)spread & segment->mask;
    while (segment->slots[at].value != 0 && segment->slots[at].key != key) {
        at = (at + 1) & segment->mask;
    }
    return &segment->slots[at];
}

static inline kvr_slot *kvr_table_find(const kvr_table *table, uint64_t key) {
    if (table->count == 0) {
        return NULL;
    }
    uint64_t spread = kvr_table_spread(key);
    kvr_slot *slot = kvr_segment_probe(kvr_table_segment(table, spread), spread, key);
    return slot->value != 0 ? slot : NULL;
}

static inline void kvr_table_prefetch(const kvr_table *table, uint64_t key) {
    if (table->count > 0) {
        uint64_t spread = kvr_table_spread(key);
        const kvr_segment *segment = kvr_table_segment(table, spread);
        const kvr_slot *slot = &segment->slots[(uint32_t)spread & segment->mask];
        __builtin_prefetch(slot, 1);
        __builtin_prefetch((const char *)slot + 3 * sizeof *slot, 1);
        /* GCC takes a function that only prefetches for one with no effect, and drops its calls. */
        __asm__ volatile("");
    }
}

/* Finds the key, or adds it with `value`, which must not be 0. NULL if memory ran out. */
kvr_slot *kvr_table_insert(kvr_table *table, uint64_t key, uint32_t value);

/* Never fails. The last removal frees the table's memory. */
void kvr_table_remove(kvr_table *table, kvr_slot *slot);

/* A table can hold pointers to allocated objects instead. Their spare low bit keeps `value` set. */
static inline void *kvr_slot_pointer(const kvr_slot *slot) {
    uint64_t bits = slot ? (uint64_t)slot->extra << 32 | (slot->value - 1) : 0;
    return (void *)(uintptr_t)bits; /* NOLINT(performance-no-int-to-ptr) */
}

/* NULL if the key is not there. */
static inline void *kvr_table_get(const kvr_table *table, uint64_t key) {
    return kvr_slot_pointer(kvr_table_find(table, key));
}

/* Adds or replaces. False if memory ran out, which cannot happen to a key that is there. */
bool kvr_table_put(kvr_table *table, uint64_t key, void *pointer);

/* Does nothing if the key is not there. */
void kvr_table_delete(kvr_table *table, uint64_t key);

/* May change the slot's payload, but nothing else in the table. Returns false to remove it. */
typedef bool (*kvr_table_visitor)(void *context, kvr_slot *slot);

/* Visits one segment, frees it if that empties it, and returns true if more are left. Start with a
 * cursor of 0. The table may change between calls: a key that is there throughout is still visited
 * exactly once. */
bool kvr_table_sweep(kvr_table *table, uint64_t *cursor, kvr_table_visitor visit, void *context);

/* Leaves it empty and ready for use. */
void kvr_table_free(kvr_table *table);

#endif
