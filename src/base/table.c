#include "base/table.h"

#include <stdlib.h>

enum {
    FIRST_SLOTS = 8,
    FULL_SLOTS = 1024,
    /* Keys that agree in more top bits than this make their segment grow instead. */
    MAX_DEPTH = 22
};

/* Stands in for the slots of a segment that a sweep has emptied. It is never written. */
static kvr_slot no_slots[1];

static bool is_crowded(const kvr_segment *segment) {
    return segment->count + 1 >= segment->mask - segment->mask / 5;
}

static void release(kvr_table *table, kvr_segment *segment) {
    if (segment->slots != no_slots) {
        table->bytes -= ((size_t)segment->mask + 1) * sizeof(kvr_slot);
        free(segment->slots);
        *segment = (kvr_segment){.slots = no_slots, .depth = segment->depth};
    }
}

static void put(kvr_segment *segment, kvr_slot slot) {
    *kvr_segment_probe(segment, kvr_table_spread(slot.key), slot.key) = slot;
    segment->count++;
}

/* Frees slot `hole`, and moves back the followers that would no longer be found. */
static void close_hole(kvr_segment *segment, uint32_t hole) {
    kvr_slot *slots = segment->slots;
    uint32_t mask = segment->mask;
    for (uint32_t at = (hole + 1) & mask; slots[at].value != 0; at = (at + 1) & mask) {
        uint32_t home = (uint32_t)kvr_table_spread(slots[at].key);
        /* Copying either way spares a branch that cannot be predicted. A hole may hold anything. */
        slots[hole] = slots[at];
        hole = ((at - home) & mask) >= ((at - hole) & mask) ? at : hole;
    }
    slots[hole].value = 0;
    segment->count--;
}

static uint32_t first_free(const kvr_segment *segment) {
    uint32_t at = 0;
    while (segment->slots[at].value != 0) {
        at++;
    }
    return at;
}

/* The segments array is as long as the directory, so that a split always has room. */
static size_t directory_bytes(uint32_t depth) {
    return (sizeof(uint32_t) + sizeof(kvr_segment)) << depth;
}

static bool start(kvr_table *table) {
    uint32_t *directory = calloc(1, sizeof *directory);
    kvr_segment *segments = malloc(sizeof *segments);
    kvr_slot *slots = calloc(FIRST_SLOTS, sizeof *slots);
    if (!directory || !segments || !slots) {
        free(directory);
        free(segments);
        free(slots);
        return false;
    }
    segments[0] = (kvr_segment){.slots = slots, .mask = FIRST_SLOTS - 1};
    *table = (kvr_table){.directory = directory, .segments = segments, .segment_count = 1};
    table->bytes = directory_bytes(0) + FIRST_SLOTS * sizeof *slots;
    return true;
}

static bool enlarge(kvr_table *table, kvr_segment *segment) {
    size_t size = (size_t)segment->mask + 1;
    kvr_segment larger = {calloc(2 * size, sizeof(kvr_slot)), 2 * segment->mask + 1, 0,
                          segment->depth};
    if (!larger.slots) {
        return false;
    }
    for (size_t i = 0; i < size; i++) {
        if (segment->slots[i].value != 0) {
            put(&larger, segment->slots[i]);
        }
    }
    release(table, segment);
    *segment = larger;
    table->bytes += 2 * size * sizeof(kvr_slot);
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
    kvr_slot *slots = calloc(FULL_SLOTS, sizeof *slots);
    if (!slots) {
        return false;
    }
    kvr_segment *high = &table->segments[table->segment_count];
    *high = (kvr_segment){.slots = slots, .mask = low->mask, .depth = ++low->depth};

    /* Starting after a free slot, each key lands at or before where it was, among those done. */
    kvr_segment *halves[] = {low, high};
    uint32_t origin = first_free(low);
    for (uint32_t i = 1; i < FULL_SLOTS; i++) {
        kvr_slot *from = &low->slots[(origin + i) & low->mask];
        kvr_slot slot = *from;
        if (slot.value != 0) {
            from->value = 0;
            low->count--;
            put(halves[kvr_table_position(kvr_table_spread(slot.key)) >> (32 - low->depth) & 1],
                slot);
        }
    }

    size_t span = (size_t)1 << (table->depth - low->depth);
    size_t first = (kvr_table_position(spread) >> (32 - low->depth) | 1) * span;
    for (size_t i = 0; i < span; i++) {
        table->directory[first + i] = table->segment_count;
    }
    table->segment_count++;
    table->bytes += FULL_SLOTS * sizeof *slots;
    return true;
}

kvr_slot *kvr_table_insert(kvr_table *table, uint64_t key, uint32_t value) {
    if (!table->directory && !start(table)) {
        return NULL;
    }
    uint64_t spread = kvr_table_spread(key);
    for (;;) {
        kvr_segment *segment = kvr_table_segment(table, spread);
        kvr_slot *slot = kvr_segment_probe(segment, spread, key);
        if (slot->value != 0) {
            return slot;
        }
        if (!is_crowded(segment)) {
            *slot = (kvr_slot){key, value, 0};
            segment->count++;
            table->count++;
            return slot;
        }
        bool can_split = segment->mask + 1 == FULL_SLOTS && segment->depth < MAX_DEPTH;
        if (!(can_split ? split(table, spread) : enlarge(table, segment))) {
            return NULL;
        }
    }
}

void kvr_table_remove(kvr_table *table, kvr_slot *slot) {
    kvr_segment *segment = kvr_table_segment(table, kvr_table_spread(slot->key));
    close_hole(segment, (uint32_t)(slot - segment->slots));
    if (--table->count == 0) {
        kvr_table_free(table);
    }
}

bool kvr_table_put(kvr_table *table, uint64_t key, void *pointer) {
    kvr_slot *slot = kvr_table_insert(table, key, 1);
    if (slot) {
        uint64_t bits = (uintptr_t)pointer;
        *slot = (kvr_slot){key, (uint32_t)bits + 1, (uint32_t)(bits >> 32)};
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
    /* Going backwards from a free slot, a removal only moves slots that were already visited. */
    uint32_t origin = first_free(segment);
    for (uint32_t i = 1; i <= segment->mask; i++) {
        uint32_t at = (origin - i) & segment->mask;
        if (segment->slots[at].value != 0 && !visit(context, &segment->slots[at])) {
            close_hole(segment, at);
            table->count--;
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
