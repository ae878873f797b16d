#include "core/base/table.h"

#include <stdlib.h>

enum {
    FULL_BUCKETS = 64,
    KEYS_PER_BUCKET = 13, /* on average, in a segment at its limit */
    /* Keys that agree in more top bits than this make their segment grow instead. */
    MAX_DEPTH = 22
};

/* ---- Segments ---- */

/* Stands in for the buckets of a segment that has no memory. It is never written. */
static kvr_bucket no_buckets[1];

static size_t segment_bytes(const kvr_segment *segment) {
    return (size_t)segment->limit / KEYS_PER_BUCKET * sizeof(kvr_bucket);
}

static bool allocate(kvr_table *table, kvr_segment *segment, uint32_t buckets, uint32_t depth) {
    kvr_bucket *memory = calloc(buckets, sizeof *memory);
    if (!memory) {
        return false;
    }
    *segment = (kvr_segment){memory, buckets - 1, 0, buckets * KEYS_PER_BUCKET, depth};
    table->bytes += segment_bytes(segment);
    return true;
}

static void release(kvr_table *table, kvr_segment *segment) {
    if (segment->buckets != no_buckets) {
        table->bytes -= segment_bytes(segment);
        free(segment->buckets);
        *segment = (kvr_segment){no_buckets, .depth = segment->depth};
    }
}

static uint32_t used_slots(const kvr_bucket *bucket) {
    return kvr_bucket_match(bucket, 0) ^ ((1U << KVR_BUCKET_SLOTS) - 1);
}

/* Takes a slot for a key that is not there. The segment must be below its limit. */
static inline kvr_slot *claim(kvr_segment *segment, uint64_t spread) {
    segment->count++;
    for (uint32_t at = (uint32_t)spread & segment->mask;; at = (at + 1) & segment->mask) {
        kvr_bucket *bucket = &segment->buckets[at];
        uint32_t vacant = kvr_bucket_match(bucket, 0);
        if (vacant != 0) {
            bucket->tags[__builtin_ctz(vacant)] = kvr_table_tag(spread);
            return &bucket->slots[__builtin_ctz(vacant)];
        }
        if (bucket->passed < UINT8_MAX) {
            bucket->passed++;
        }
    }
}

static void vacate(kvr_segment *segment, const kvr_slot *slot, uint64_t spread) {
    size_t own = (size_t)((const char *)slot - (char *)segment->buckets) / sizeof(kvr_bucket);
    for (uint32_t at = (uint32_t)spread & segment->mask; at != own; at = (at + 1) & segment->mask) {
        if (segment->buckets[at].passed < UINT8_MAX) {
            segment->buckets[at].passed--;
        }
    }
    segment->buckets[own].tags[slot - segment->buckets[own].slots] = 0;
    segment->count--;
}

/* Copies each key of `from` to one of `halves`, by the last of the top bits that those share. */
static void deal(const kvr_segment *from, kvr_segment *const halves[2]) {
    uint32_t shift = 32 - halves[0]->depth;
    for (uint32_t at = 0; at <= from->mask; at++) {
        for (uint32_t used = used_slots(&from->buckets[at]); used != 0; used &= used - 1) {
            const kvr_slot *slot = &from->buckets[at].slots[__builtin_ctz(used)];
            uint64_t spread = kvr_table_spread(slot->key);
            *claim(halves[kvr_table_position(spread) >> shift & 1], spread) = *slot;
        }
    }
}

/* ---- Growing ---- */

/* The segments array is as long as the directory, so that a split always has room. */
static size_t directory_bytes(uint32_t depth) {
    return (sizeof(uint32_t) + sizeof(kvr_segment)) << depth;
}

static bool start(kvr_table *table) {
    table->directory = calloc(1, sizeof *table->directory);
    table->segments = malloc(sizeof *table->segments);
    table->bytes = directory_bytes(0);
    if (!table->directory || !table->segments || !allocate(table, table->segments, 1, 0)) {
        kvr_table_free(table);
        return false;
    }
    table->segment_count = 1;
    return true;
}

static bool enlarge(kvr_table *table, kvr_segment *segment) {
    kvr_segment larger;
    if (!allocate(table, &larger, 2 * (segment->mask + 1), segment->depth)) {
        return false;
    }
    deal(segment, (kvr_segment *[]){&larger, &larger});
    release(table, segment);
    *segment = larger;
    return true;
}

static bool deepen(kvr_table *table) {
    size_t size = (size_t)1 << table->depth;
    kvr_segment *segments = realloc(table->segments, 2 * size * sizeof *segments);
    if (!segments) {
        return false;
    }
    table->segments = segments;
    uint32_t *directory = realloc(table->directory, 2 * size * sizeof *directory);
    if (!directory) {
        return false;
    }
    for (size_t i = size; i-- > 0;) {
        directory[2 * i] = directory[2 * i + 1] = directory[i];
    }
    table->directory = directory;
    table->bytes += directory_bytes(table->depth++);
    return true;
}

/* Moves the upper half of the keys of `spread`'s segment to a new one. */
static bool split(kvr_table *table, uint64_t spread) {
    if (kvr_table_segment(table, spread)->depth == table->depth && !deepen(table)) {
        return false;
    }
    kvr_segment *low = kvr_table_segment(table, spread);
    kvr_segment *high = &table->segments[table->segment_count];
    if (!allocate(table, high, FULL_BUCKETS, low->depth + 1)) {
        return false;
    }
    kvr_bucket copy[FULL_BUCKETS];
    memcpy(copy, low->buckets, sizeof copy);
    memset(low->buckets, 0, FULL_BUCKETS * sizeof *low->buckets);
    low->count = 0;
    low->depth++;
    deal(&(kvr_segment){copy, .mask = low->mask}, (kvr_segment *[]){low, high});

    size_t span = (size_t)1 << (table->depth - low->depth);
    size_t first = (kvr_table_position(spread) >> (32 - low->depth) | 1) * span;
    for (size_t i = 0; i < span; i++) {
        table->directory[first + i] = table->segment_count;
    }
    table->segment_count++;
    return true;
}

static bool make_room(kvr_table *table, uint64_t spread) {
    for (;;) {
        kvr_segment *segment = kvr_table_segment(table, spread);
        if (segment->count < segment->limit) {
            return true;
        }
        bool can_split = segment->mask + 1 == FULL_BUCKETS && segment->depth < MAX_DEPTH;
        if (!(can_split ? split(table, spread) : enlarge(table, segment))) {
            return false;
        }
    }
}

/* ---- Keys ---- */

void kvr_table_warm(const kvr_table *table, const uint64_t *keys, uint32_t count) {
    struct {
        const kvr_bucket *bucket;
        uint8_t tag;
    } homes[KVR_WARM_KEYS];
    count = table->count > 0 ? count : 0;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t spread = kvr_table_spread(keys[i]);
        const kvr_segment *segment = kvr_table_segment(table, spread);
        uint32_t at = (uint32_t)spread & segment->mask;
        homes[i].bucket = &segment->buckets[at];
        homes[i].tag = kvr_table_tag(spread);
        __builtin_prefetch(homes[i].bucket, 1);
    }
    for (uint32_t i = 0; i < count; i++) { /* the match, or else the first free slot */
        uint32_t wanted = kvr_bucket_match(homes[i].bucket, homes[i].tag) |
                          kvr_bucket_match(homes[i].bucket, 0) << 16 | 1U << 31;
        __builtin_prefetch(homes[i].bucket->slots + __builtin_ctz(wanted) % 16, 1);
        /* GCC takes a function that only prefetches for one with no effect, and drops its calls. */
        __asm__ volatile("");
    }
}

kvr_slot *kvr_table_insert(kvr_table *table, uint64_t key, uint32_t value) {
    if (!table->directory && !start(table)) {
        return NULL;
    }
    uint64_t spread = kvr_table_spread(key);
    kvr_segment *segment = kvr_table_segment(table, spread);
    kvr_slot *slot = kvr_segment_find(segment, spread, key);
    if (slot) {
        return slot;
    }
    if (segment->count == segment->limit) {
        if (!make_room(table, spread)) {
            return NULL;
        }
        segment = kvr_table_segment(table, spread);
    }
    slot = claim(segment, spread);
    *slot = (kvr_slot){key, value, 0};
    table->count++;
    return slot;
}

void kvr_table_remove(kvr_table *table, kvr_slot *slot) {
    uint64_t spread = kvr_table_spread(slot->key);
    vacate(kvr_table_segment(table, spread), slot, spread);
    if (--table->count == 0) {
        kvr_table_free(table);
    }
}

bool kvr_table_put(kvr_table *table, uint64_t key, void *pointer) {
    kvr_slot *slot = kvr_table_insert(table, key, 0);
    if (slot) {
        uint64_t bits = (uintptr_t)pointer;
        *slot = (kvr_slot){key, (uint32_t)bits, (uint32_t)(bits >> 32)};
    }
    return slot != NULL;
}

void kvr_table_delete(kvr_table *table, uint64_t key) {
    kvr_slot *slot = kvr_table_find(table, key);
    if (slot) {
        kvr_table_remove(table, slot);
    }
}

bool kvr_table_sweep(kvr_table *table, uint64_t *cursor, kvr_table_visitor visit, void *context) {
    if (table->count == 0 || *cursor > UINT32_MAX) {
        return false;
    }
    kvr_segment *segment = &table->segments[table->directory[*cursor >> (32 - table->depth)]];
    for (uint32_t at = 0; at <= segment->mask; at++) {
        for (uint32_t used = used_slots(&segment->buckets[at]); used != 0; used &= used - 1) {
            kvr_slot *slot = &segment->buckets[at].slots[__builtin_ctz(used)];
            if (!visit(context, slot)) {
                vacate(segment, slot, kvr_table_spread(slot->key));
                table->count--;
            }
        }
    }
    if (segment->count == 0) {
        release(table, segment);
    }
    *cursor = (*cursor | ((UINT64_C(1) << (32 - segment->depth)) - 1)) + 1;
    if (table->count == 0) {
        kvr_table_free(table);
    }
    return table->count > 0 && *cursor <= UINT32_MAX;
}

void kvr_table_free(kvr_table *table) {
    for (uint32_t i = 0; i < table->segment_count; i++) {
        release(table, &table->segments[i]);
    }
    free(table->segments);
    free(table->directory);
    *table = (kvr_table){0};
}
