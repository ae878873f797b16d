#include "core/wire/decoder.h"

#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/wire/draft.h"

enum {
    KEEP_BYTES = 8 << 20, /* of events, and of their lists, from one message to the next */
    MAX_GAPS = 8,
    MAX_SHAPE_BYTES = 1024 /* a longer event is mostly tokens, and gains nothing from a shape */
};

/* The fields that differ from one event to the next. */
static const uint32_t VARYING = KVR_WIRE_BIT(HASHES) | KVR_WIRE_BIT(PARENT) | KVR_WIRE_BIT(TOKENS) |
                                KVR_WIRE_BIT(EXTRA_KEYS) | KVR_WIRE_BIT(SESSION) |
                                KVR_WIRE_BIT(LOOKAHEAD) | KVR_WIRE_BIT(MEDIA_SPANS);

/* A batch is mostly short events that differ only in those fields. A shape is one that was read in
 * full, as the bytes around them. Where the same bytes come again, they mean the same:
 *
 *     {"type": "BlockRemoved", "block_hashes": [1234], "medium": "GPU", "group_idx": 0}
 *     \-------------- fixed[0] --------------/ gap 0 \------------ fixed[1] ----------/
 */
typedef struct {
    bool usable;
    uint32_t gap_count;
    kvr_wire_field gaps[MAX_GAPS];
    kvr_text fixed[MAX_GAPS + 1];
    uint32_t seen;
    kvr_event event; /* before it was finished */
} shape;

struct kvr_decoder {
    kvr_draft draft;
    KVR_ARRAY(kvr_event) events;
    shape shapes[2]; /* of a store and of a removal, in this message */
    size_t last_shape;
    bool plain;
};

kvr_decoder *kvr_decoder_new(void) {
    kvr_decoder *decoder = calloc(1, sizeof *decoder);
    if (decoder) {
        kvr_token_reader readers[KVR_MAX_TOKEN_READERS];
        kvr_token_readers(readers);
        decoder->draft.read_tokens = readers[0];
    }
    return decoder;
}

void kvr_decoder_make_plain(kvr_decoder *decoder) {
    decoder->plain = true;
    decoder->draft.read_tokens = kvr_tokens_read_portable;
}

void kvr_decoder_free(kvr_decoder *decoder) {
    if (decoder) {
        kvr_arena_reset(&decoder->draft.arena, 0);
        free(decoder->events.items);
        free(decoder);
    }
}

/* ---- Events -------------------------------------------------------------------------------- */

static kvr_text read_key(kvr_cursor *cursor) {
    kvr_item key = kvr_cursor_next(cursor);
    if (key.type == KVR_ITEM_STRING) {
        return kvr_item_text(key);
    }
    kvr_cursor_skip_members(cursor, key);
    return (kvr_text){0};
}

static void end_fixed(shape *seen, const kvr_cursor *cursor) {
    kvr_text *fixed = &seen->fixed[seen->gap_count];
    fixed->size = (size_t)((const char *)cursor->at - fixed->data);
}

/* Reads a field, and notes where it lay if it is one that varies. */
static void read_field(kvr_draft *draft, kvr_wire_field field, shape *seen) {
    bool is_gap = VARYING >> field & 1;
    seen->usable = seen->usable && !(is_gap && seen->gap_count == MAX_GAPS);
    if (!is_gap || !seen->usable) {
        kvr_draft_read(draft, field);
        return;
    }
    end_fixed(seen, &draft->cursor);
    kvr_draft_read(draft, field);
    seen->gaps[seen->gap_count++] = field;
    seen->fixed[seen->gap_count].data = (const char *)draft->cursor.at;
}

static void read_fields(kvr_draft *draft, kvr_item event, shape *seen) {
    for (uint32_t i = 0; event.type >= KVR_ITEM_ARRAY && i < event.size; i++) {
        kvr_wire_field field = event.type == KVR_ITEM_MAP
                                   ? kvr_wire_field_named(read_key(&draft->cursor))
                                   : kvr_wire_field_in_slot(draft->event->type, i);
        read_field(draft, field, seen);
    }
}

/* llm-d's file backend packs each event once more, as bytes. */
static void read_wrapped(kvr_draft *draft, kvr_item bytes) {
    kvr_cursor outer = draft->cursor;
    draft->cursor = kvr_cursor_over(bytes.data, bytes.size);
    read_fields(draft, kvr_cursor_next(&draft->cursor), &(shape){0});
    if (draft->cursor.error) {
        kvr_cursor_fail(&outer, draft->cursor.error);
    }
    draft->cursor = outer;
}

static void read_in_full(kvr_decoder *decoder) {
    kvr_draft *draft = &decoder->draft;
    const uint8_t *start = draft->cursor.at;
    *draft->event = (kvr_event){.type = KVR_EVENT_UNKNOWN};
    kvr_draft_forget_notes(draft);
    kvr_item event = kvr_cursor_next(&draft->cursor);
    if (event.type == KVR_ITEM_BYTES) {
        read_wrapped(draft, event);
        return;
    }
    shape seen;
    seen.usable = !decoder->plain;
    seen.gap_count = 0;
    seen.fixed[0].data = (const char *)start;
    read_fields(draft, event, &seen);
    if (seen.usable && draft->notes.bad == 0 && draft->event->type <= KVR_EVENT_REMOVED) {
        end_fixed(&seen, &draft->cursor);
        seen.usable = draft->cursor.at - start <= MAX_SHAPE_BYTES;
        seen.seen = draft->notes.seen;
        seen.event = *draft->event;
        decoder->last_shape = draft->event->type;
        decoder->shapes[decoder->last_shape] = seen;
    }
}

static bool pass_fixed(kvr_cursor *cursor, kvr_text fixed) {
    if (kvr_cursor_left(cursor) < fixed.size || memcmp(cursor->at, fixed.data, fixed.size) != 0) {
        return false;
    }
    cursor->at += fixed.size;
    return true;
}

/* False if the next event has another shape; the cursor has not moved then. */
static bool read_shaped(kvr_draft *draft, const shape *like) {
    const uint8_t *start = draft->cursor.at;
    if (!like->usable || !pass_fixed(&draft->cursor, like->fixed[0])) {
        return false;
    }
    *draft->event = like->event;
    kvr_draft_forget_notes(draft);
    draft->notes.seen = like->seen;
    for (uint32_t i = 0; i < like->gap_count && !draft->cursor.error; i++) {
        kvr_draft_read(draft, like->gaps[i]);
        if (!draft->cursor.error && !pass_fixed(&draft->cursor, like->fixed[i + 1])) {
            draft->cursor.at = start;
            return false;
        }
    }
    return true;
}

static void read_event(kvr_decoder *decoder, kvr_event *event) {
    kvr_draft *draft = &decoder->draft;
    draft->event = event;
    if (!read_shaped(draft, &decoder->shapes[decoder->last_shape])) {
        decoder->last_shape ^= 1;
        if (!read_shaped(draft, &decoder->shapes[decoder->last_shape])) {
            read_in_full(decoder);
        }
    }
    if (!draft->cursor.error) {
        kvr_draft_finish(draft);
    }
}

/* ---- Batches ------------------------------------------------------------------------------- */

static const char TOO_MANY_EVENTS[] = "it has more than 1048576 events";

typedef enum { PART_TIME, PART_EVENTS, PART_RANK, PART_OTHER } part;

static part part_named(kvr_text name) {
    if (kvr_text_is(name, "data_parallel_rank") || kvr_text_is(name, "attn_dp_rank")) {
        return PART_RANK;
    }
    return kvr_text_is(name, "ts")       ? PART_TIME
           : kvr_text_is(name, "events") ? PART_EVENTS
                                         : PART_OTHER;
}

static void read_time(kvr_cursor *cursor, kvr_item item, kvr_batch *batch) {
    if (item.type == KVR_ITEM_FLOAT) {
        batch->timestamp_s = item.number;
    } else if (item.type == KVR_ITEM_UNSIGNED) {
        /* Mooncake's master counts milliseconds. As seconds, this many would be the year 5138. */
        batch->timestamp_s = (double)item.bits / (item.bits > 100000000000 ? 1000 : 1);
    } else if (item.type != KVR_ITEM_NIL) {
        kvr_cursor_fail(cursor, "its time is not a number");
    }
}

static void read_rank(kvr_cursor *cursor, kvr_item item, kvr_batch *batch) {
    batch->has_rank = item.type == KVR_ITEM_UNSIGNED && item.bits <= UINT32_MAX;
    batch->dp_rank = batch->has_rank ? (uint32_t)item.bits : 0;
    if (!batch->has_rank && item.type != KVR_ITEM_NIL) {
        kvr_cursor_fail(cursor, "its rank is not a count");
    }
}

static void read_events(kvr_decoder *decoder, uint32_t count, kvr_batch *batch) {
    kvr_cursor *cursor = &decoder->draft.cursor;
    if (count > KVR_MAX_BATCH_EVENTS) {
        kvr_cursor_fail(cursor, TOO_MANY_EVENTS);
    }
    /* Room follows the events that are really there, not the count that is claimed. */
    for (size_t i = 0; i < count && !cursor->error; i++) {
        if (!KVR_RESERVE(decoder->events, i + 1)) {
            decoder->draft.out_of_memory = true;
            kvr_cursor_fail(cursor, "memory ran out");
            return;
        }
        read_event(decoder, &decoder->events.items[i]);
    }
    batch->events = decoder->events.items;
    batch->event_count = count;
}

/* Without a decoder, it passes over the events. */
static void read_batch(kvr_cursor *cursor, kvr_decoder *decoder, kvr_batch *batch) {
    kvr_item whole = kvr_cursor_next(cursor);
    bool has_events = false;
    for (uint32_t i = 0; whole.type >= KVR_ITEM_ARRAY && i < whole.size && !cursor->error; i++) {
        part which = whole.type == KVR_ITEM_MAP ? part_named(read_key(cursor))
                                                : (part)KVR_MIN(i, PART_OTHER);
        kvr_item item = kvr_cursor_next(cursor);
        bool is_events = which == PART_EVENTS && item.type == KVR_ITEM_ARRAY;
        has_events = has_events || is_events;
        if (which == PART_TIME) {
            read_time(cursor, item, batch);
        } else if (which == PART_RANK) {
            read_rank(cursor, item, batch);
        } else if (is_events && decoder) {
            read_events(decoder, item.size, batch);
        } else {
            kvr_cursor_skip_members(cursor, item);
        }
    }
    if (!has_events) {
        kvr_cursor_fail(cursor, "it is not [time, events, rank]");
    } else if (kvr_cursor_left(cursor) > 0) {
        kvr_cursor_fail(cursor, "more bytes follow the batch");
    }
}

/* Forgets the last message, and gives back what a giant one took. */
static void reset(kvr_decoder *decoder) {
    kvr_arena_reset(&decoder->draft.arena, KEEP_BYTES);
    if (decoder->events.capacity > KEEP_BYTES / sizeof(kvr_event)) {
        free(decoder->events.items);
        decoder->events.items = NULL;
        decoder->events.capacity = 0;
    }
    decoder->shapes[0].usable = decoder->shapes[1].usable = false;
    decoder->draft.out_of_memory = false;
}

kvr_status kvr_decoder_decode(kvr_decoder *decoder, const void *payload, size_t size,
                              kvr_batch *batch, kvr_error *error) {
    *batch = (kvr_batch){0};
    reset(decoder);
    if (size > KVR_MAX_MESSAGE_BYTES) {
        return kvr_fail(error, KVR_ELIMIT, "a message of %zu bytes is past the limit of %d", size,
                        KVR_MAX_MESSAGE_BYTES);
    }
    kvr_cursor *cursor = &decoder->draft.cursor;
    *cursor = kvr_cursor_over(payload, size);
    read_batch(cursor, decoder, batch);
    if (!cursor->error) {
        return KVR_OK;
    }
    kvr_status status = decoder->draft.out_of_memory       ? KVR_ENOMEM
                        : cursor->error == TOO_MANY_EVENTS ? KVR_ELIMIT
                                                           : KVR_EINVAL;
    *batch = (kvr_batch){0};
    reset(decoder);
    return kvr_fail(error, status, "cannot read a message of %zu bytes: %s", size, cursor->error);
}

bool kvr_payload_rank(kvr_text payload, uint32_t *dp_rank) {
    kvr_cursor cursor = kvr_cursor_over(payload.data, payload.size);
    kvr_batch batch = {0};
    read_batch(&cursor, NULL, &batch);
    *dp_rank = batch.dp_rank;
    return batch.has_rank && !cursor.error;
}

bool kvr_payload_rank_hint(kvr_text payload, uint32_t *dp_rank) {
    enum { THREE_MEMBERS = 0x93, UINT8_TAG = 0xcc, INT8_TAG = 0xd0 };
    if (payload.size < 10 || (uint8_t)payload.data[0] != THREE_MEMBERS) {
        return false;
    }
    const uint8_t *last = (const uint8_t *)payload.data + payload.size - 1;
    for (int width = 0; width < 4; width++) { /* the last byte could end a longer integer */
        uint8_t tag = *(last - (1 << width));
        if (tag == UINT8_TAG + width || tag == INT8_TAG + width) {
            return false;
        }
    }
    *dp_rank = *last;
    return *last < 0x80;
}
