/* draft.h: an event while its fields are read. They come in any order, so whatever depends on two
 * of them waits for the end. */
#ifndef KVR_CORE_WIRE_DRAFT_H
#define KVR_CORE_WIRE_DRAFT_H

#include "core/base/arena.h"
#include "core/wire/fields.h"
#include "core/wire/integers.h"

#define KVR_NO_POSITION UINT32_MAX /* as a position in a list */

/* What a draft knows that its event has no room for. */
typedef struct {
    uint32_t seen; /* a bit for each field */
    uint32_t bad;
    uint32_t wide_token;      /* the first that needs over 32 bits */
    uint32_t opaque_block;    /* the first that its spans or its lookahead mark as more than text */
    uint32_t lookahead_count; /* of lists */
    bool has_extra_keys;      /* other than nil */
    const uint32_t *seconds;  /* of each of EAGLE's pairs */
} kvr_notes;

typedef struct {
    kvr_cursor cursor;
    kvr_arena arena;
    kvr_token_reader read_tokens;
    bool out_of_memory; /* the cursor has failed too */
    kvr_event *event;
    kvr_notes notes;
} kvr_draft;

static inline void kvr_draft_forget_notes(kvr_draft *draft) {
    draft->notes = (kvr_notes){.wide_token = KVR_NO_POSITION, .opaque_block = KVR_NO_POSITION};
}

/* Memory until the next message. NULL if it ran out. */
static inline void *kvr_draft_take(kvr_draft *draft, size_t count, size_t item_size) {
    void *memory = kvr_arena_take(&draft->arena, count * item_size);
    if (!memory) {
        draft->out_of_memory = true;
        kvr_cursor_fail(&draft->cursor, "memory ran out");
    }
    return memory;
}

/* Reads the next value, whatever it is. It replaces all that the field set before. */
void kvr_draft_read(kvr_draft *draft, kvr_wire_field field);

/* Names the event's fault, or works out its salt, its lookahead and its opaque blocks. */
void kvr_draft_finish(kvr_draft *draft);

#endif
