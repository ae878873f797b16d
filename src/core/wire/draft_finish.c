#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/wire/draft.h"

static uint32_t required_fields(kvr_event_type type) {
    /* A store that left its parent out would pass for the start of a prompt. */
    uint32_t store = KVR_WIRE_BIT(PARENT) | KVR_WIRE_BIT(TOKENS) | KVR_WIRE_BIT(BLOCK_SIZE);
    return KVR_WIRE_BIT(TYPE) | (type <= KVR_EVENT_REMOVED ? KVR_WIRE_BIT(HASHES) : 0) |
           (type == KVR_EVENT_STORED ? store : 0);
}

static bool is_dense(const kvr_event *event) {
    return event->token_count == (uint64_t)event->hash_count * event->block_size;
}

/* The fields of a store that are good alone, but disagree with another. */
static uint32_t conflicting_fields(const kvr_event *event, const kvr_notes *notes) {
    uint32_t bad = 0;
    if (event->token_count > 0 && event->block_size == 0) {
        bad |= KVR_WIRE_BIT(BLOCK_SIZE);
    }
    if (notes->seconds && !is_dense(event)) {
        bad |= KVR_WIRE_BIT(TOKENS);
    }
    if (event->lookahead && (notes->seconds || notes->lookahead_count != event->hash_count)) {
        bad |= KVR_WIRE_BIT(LOOKAHEAD);
    }
    return bad;
}

/* Of a block's pairs, only the last one's second token is not in the block itself. */
static void unpair(kvr_draft *draft) {
    kvr_event *event = draft->event;
    uint32_t *ends = kvr_draft_take(draft, event->hash_count, sizeof *ends);
    uint32_t *lookahead = kvr_draft_take(draft, event->hash_count, sizeof *lookahead);
    for (uint32_t i = 0; ends && lookahead && i < event->hash_count; i++) {
        ends[i] = i + 1;
        lookahead[i] = draft->notes.seconds[(i + 1) * event->block_size - 1];
    }
    event->paired = true;
    event->lookahead_ends = ends;
    event->lookahead = lookahead;
}

/* False if `key` cannot be the event's salt. */
static bool take_salt(kvr_event *event, kvr_text key) {
    size_t prefix = kvr_text_starts(key, KVR_SALT_PREFIX) ? sizeof KVR_SALT_PREFIX - 1 : 0;
    kvr_text salt = {key.data + prefix, key.size - prefix};
    if (event->cache_salt.data) {
        return kvr_text_equal(event->cache_salt, salt) || kvr_text_equal(event->cache_salt, key);
    }
    if (salt.size == 0 || salt.size > KVR_MAX_NAME_BYTES) {
        return false;
    }
    event->cache_salt = salt;
    return true;
}

/* Whether a block's extra keys hold nothing but its adapter's name and, on a root, a salt. */
static bool read_keys(kvr_cursor *keys, kvr_event *event, bool is_root) {
    kvr_item entry = kvr_cursor_next(keys);
    if (entry.type != KVR_ITEM_ARRAY) {
        return entry.type == KVR_ITEM_NIL;
    }
    bool plain = true;
    for (uint32_t i = 0; i < entry.size; i++) {
        kvr_item key = kvr_cursor_next(keys);
        if (key.type != KVR_ITEM_STRING) {
            kvr_cursor_skip_members(keys, key);
            plain = false;
        } else if (i > 0 || !event->lora_name.data ||
                   !kvr_text_equal(kvr_item_text(key), event->lora_name)) {
            bool is_salt = is_root && i + 1 == entry.size && take_salt(event, kvr_item_text(key));
            plain = plain && is_salt;
        }
    }
    return plain;
}

static uint32_t first_keyed_block(kvr_event *event) {
    kvr_cursor keys = kvr_cursor_over(event->extra_keys.data, event->extra_keys.size);
    uint32_t count = kvr_cursor_next(&keys).size;
    for (uint32_t block = 0; block < count; block++) {
        if (!read_keys(&keys, event, block == 0 && !event->has_parent)) {
            return block;
        }
    }
    return KVR_NO_POSITION;
}

static void finish_store(kvr_draft *draft) {
    kvr_event *event = draft->event;
    const kvr_notes *notes = &draft->notes;
    uint32_t first = notes->opaque_block;
    if (notes->seconds) {
        unpair(draft);
    }
    if (notes->has_extra_keys) {
        uint32_t keyed = first_keyed_block(event);
        first = KVR_MIN(first, keyed);
    }
    if (notes->wide_token != KVR_NO_POSITION) {
        /* A sparse store does not say which hash a token belongs to. */
        first = is_dense(event) ? KVR_MIN(first, notes->wide_token / event->block_size) : 0;
    }
    event->opaque_count = event->hash_count - KVR_MIN(first, event->hash_count);
}

void kvr_draft_finish(kvr_draft *draft) {
    kvr_event *event = draft->event;
    uint32_t bad = draft->notes.bad | (required_fields(event->type) & ~draft->notes.seen);
    if (bad == 0 && event->type == KVR_EVENT_STORED) {
        bad = conflicting_fields(event, &draft->notes);
    }
    bad = bad == 0 ? 0 : bad & kvr_event_fields(event->type);
    if (bad != 0) {
        *event = (kvr_event){.type = event->type,
                             .medium = event->medium,
                             .fault = kvr_wire_field_error((kvr_wire_field)__builtin_ctz(bad))};
    } else if (event->type == KVR_EVENT_STORED) {
        finish_store(draft);
    }
}
