/* table.h: a hash table from 64-bit keys to 64 bits of payload, which never pauses to grow.
 *
 * A directory maps a key's top bits to a segment of at most 16 KB. A full segment splits alone, so
 * no insertion moves more than a thousand slots. Within a segment the key has a home bucket of 15
 * slots, whose one-byte tags are compared at once; so a lookup reads two cache lines, on one page.
 * A key that finds its bucket full goes to the next, and each bucket counts the keys that passed
 * it, so removal leaves no tombstone. A zeroed table is empty, and holds no memory. */
#ifndef KVR_CORE_BASE_TABLE_H
#define KVR_CORE_BASE_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { KVR_BUCKET_SLOTS = 15, KVR_WARM_KEYS = 128 };

/* A pointer to a slot lasts until the table's next insertion or removal. */
typedef struct {
    uint64_t key;
    uint32_t value;
    uint32_t extra;
} kvr_slot;

typedef struct {
    uint8_t tags[KVR_BUCKET_SLOTS]; /* 0 for a free slot */
    uint8_t passed;                 /* it sticks at its maximum */
    kvr_slot slots[KVR_BUCKET_SLOTS];
} kvr_bucket;

typedef struct {
    kvr_bucket *buckets;
    uint32_t mask; /* one less than the number of buckets */
    uint32_t count;
    uint32_t limit; /* the count at which it must grow or split */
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

static inline uint8_t kvr_table_tag(uint64_t spread) {
    uint8_t tag = (uint8_t)(spread >> 24);
    return (uint8_t)(tag + (tag == 0));
}

/* A bit for each slot that has this tag. The multiplications gather the top bit of each byte. */
static inline uint32_t kvr_bucket_match(const kvr_bucket *bucket, uint8_t tag) {
    uint8_t __attribute__((vector_size(16))) bytes;
    memcpy(&bytes, bucket, sizeof bytes);
    uint64_t halves[2];
    int8_t __attribute__((vector_size(16))) equal = bytes == tag;
    memcpy(halves, &equal, sizeof halves);
    uint64_t low = (halves[0] & 0x8080808080808080U) * 0x2040810204081U >> 56;
    uint64_t high = (halves[1] & 0x0080808080808080U) * 0x2040810204081U >> 56;
    return (uint32_t)(high << 8 | low);
}

static inline kvr_slot *kvr_segment_find(const kvr_segment *segment, uint64_t spread,
                                         uint64_t key) {
    for (uint32_t step = 0; step <= segment->mask; step++) {
        uint32_t at = ((uint32_t)spread + step) & segment->mask;
        uint32_t matches = kvr_bucket_match(&segment->buckets[at], kvr_table_tag(spread));
        for (; matches != 0; matches &= matches - 1) {
            kvr_slot *slot = &segment->buckets[at].slots[__builtin_ctz(matches)];
            if (slot->key == key) {
                return slot;
            }
        }
        if (segment->buckets[at].passed == 0) {
            break;
        }
    }
    return NULL;
}

static inline kvr_slot *kvr_table_find(const kvr_table *table, uint64_t key) {
    if (table->count == 0) {
        return NULL;
    }
    uint64_t spread = kvr_table_spread(key);
    return kvr_segment_find(kvr_table_segment(table, spread), spread, key);
}

/* Brings into the cache what finding or adding these keys will touch. It takes up to
 * KVR_WARM_KEYS, and the more the better: in a large table nearly every key misses the TLB too,
 * and the processor overlaps those misses only when they come back to back. */
void kvr_table_warm(const kvr_table *table, const uint64_t *keys, uint32_t count);

/* Finds the key, or adds it with `value`. NULL if memory ran out. */
kvr_slot *kvr_table_insert(kvr_table *table, uint64_t key, uint32_t value);

/* Never fails. The last removal frees the table's memory. */
void kvr_table_remove(kvr_table *table, kvr_slot *slot);

/* A table can hold pointers to allocated objects instead. */
static inline void *kvr_slot_pointer(const kvr_slot *slot) {
    uint64_t bits = slot ? (uint64_t)slot->extra << 32 | slot->value : 0;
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
