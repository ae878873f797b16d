/* output.h: the events that the relay has to publish for one batch. Zeroed, it is empty.
 * Running out of memory sets `failed`, so writers check once, at the end. */
#ifndef KVR_CORE_RELAY_OUTPUT_H
#define KVR_CORE_RELAY_OUTPUT_H

#include "core/base/arena.h"
#include "core/base/array.h"
#include "core/wire/cursor.h"

typedef struct {
    KVR_ARRAY(kvr_event) events;
    kvr_arena arena;
    bool failed;
} kvr_output;

/* A store that runs of its blocks are cut from, first to last. */
typedef struct {
    const kvr_event *event;
    kvr_cursor keys; /* in its extra keys */
    uint32_t keys_read;
    uint32_t key_count;
    bool was_cut;
} kvr_cutter;

/* An event's group and whether it names one, in one number. */
static inline uint32_t kvr_group_code(const kvr_event *event) {
    return event->has_group ? event->group_idx + 1 : 0;
}

/* Empties it, and gives back what a giant batch took. */
void kvr_output_reset(kvr_output *output);
void kvr_output_free(kvr_output *output);

/* Memory until the next reset, or NULL. */
void *kvr_output_take(kvr_output *output, size_t count, size_t item_size);

kvr_cutter kvr_cutter_of(const kvr_event *event);

/* Adds a store of the blocks from `start` up to `end`. It borrows from the cutter's event. */
void kvr_output_store(kvr_output *output, kvr_cutter *cutter, uint32_t start, uint32_t end);

/* Borrows `hashes`, and adds nothing if there are none. */
void kvr_output_removal(kvr_output *output, const uint64_t *hashes, uint32_t count,
                        uint32_t group_code);

#endif
