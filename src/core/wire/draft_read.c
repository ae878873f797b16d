/* Each reader gets its value's first item, passes over the whole value, and says if it was good. */
#include <string.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/wire/draft.h"

enum { LONG_ARRAY = 4 }; /* a shorter one gains nothing from a tuned loop */

/* Gives up on `item`, and on the `rest` of the list that it is in. */
static bool refuse(kvr_draft *draft, kvr_item item, uint64_t rest) {
    kvr_cursor_skip_members(&draft->cursor, item);
    kvr_cursor_skip(&draft->cursor, rest);
    return false;
}

static bool nil_or_refuse(kvr_draft *draft, kvr_item item) {
    return item.type == KVR_ITEM_NIL || refuse(draft, item, 0);
}

static bool is_integer(kvr_item item) {
    return item.type == KVR_ITEM_UNSIGNED || item.type == KVR_ITEM_NEGATIVE;
}

/* ---- Scalars ------------------------------------------------------------------------------- */

/* An empty string is absent. */
static bool read_text(kvr_draft *draft, kvr_item item, size_t max_size, kvr_text *text) {
    bool good = item.type == KVR_ITEM_STRING && item.size <= max_size;
    *text = good && item.size > 0 ? kvr_item_text(item) : (kvr_text){0};
    return good || nil_or_refuse(draft, item);
}

static bool read_name(kvr_draft *draft, kvr_item item, kvr_text *name) {
    return read_text(draft, item, KVR_MAX_NAME_BYTES, name);
}

static bool read_count(kvr_draft *draft, kvr_item item, uint32_t max, uint32_t *count) {
    bool good = item.type == KVR_ITEM_UNSIGNED && item.bits <= max;
    *count = good ? (uint32_t)item.bits : 0;
    return good || nil_or_refuse(draft, item);
}

static bool read_type(kvr_draft *draft, kvr_item item) {
    if (item.type != KVR_ITEM_STRING) {
        return refuse(draft, item, 0);
    }
    if (draft->event->type == KVR_EVENT_UNKNOWN) {
        draft->event->type = kvr_event_tagged(kvr_item_text(item));
    }
    return true;
}

/* Some releases of SGLang have a map with the salt where vLLM has the adapter. */
static bool read_adapter(kvr_draft *draft, kvr_item item) {
    if (item.type != KVR_ITEM_MAP) {
        return read_name(draft, item, &draft->event->lora_name);
    }
    for (uint32_t i = 0; i < item.size; i++) {
        kvr_item key = kvr_cursor_next(&draft->cursor);
        kvr_cursor_skip_members(&draft->cursor, key);
        bool is_salt = key.type == KVR_ITEM_STRING &&
                       kvr_wire_field_named(kvr_item_text(key)) == KVR_WIRE_SALT;
        kvr_draft_read(draft, is_salt ? KVR_WIRE_SALT : KVR_WIRE_UNKNOWN);
    }
    return true;
}

/* ---- Hashes -------------------------------------------------------------------------------- */

/* A digest's last eight bytes are what vLLM would have sent as an integer. */
static bool to_hash(kvr_item item, uint64_t *hash) {
    *hash = is_integer(item) ? item.bits : 0;
    if (item.type != KVR_ITEM_BYTES) {
        return is_integer(item);
    }
    for (uint32_t i = item.size - KVR_MIN(item.size, 8); i < item.size; i++) {
        *hash = *hash << 8 | (uint8_t)item.data[i];
    }
    return item.size > 0;
}

static bool read_hashes(kvr_draft *draft, kvr_item list) {
    if (list.type != KVR_ITEM_ARRAY) {
        return refuse(draft, list, 0);
    }
    uint64_t *hashes = kvr_draft_take(draft, list.size, sizeof *hashes);
    for (size_t i = 0; hashes && i < list.size; i++) {
        if (list.size - i >= LONG_ARRAY) {
            i += kvr_hashes_read(&draft->cursor, hashes + i, list.size - i - 1);
        }
        kvr_item item = kvr_cursor_next(&draft->cursor);
        if (!to_hash(item, &hashes[i])) {
            return refuse(draft, item, list.size - i - 1);
        }
    }
    draft->event->hashes = hashes;
    draft->event->hash_count = list.size;
    return hashes != NULL;
}

/* ---- Tokens -------------------------------------------------------------------------------- */

/* A list of tokens while it is read. */
typedef struct {
    uint32_t count;
    uint32_t *tokens;
    uint64_t *wide;    /* once a token has needed it */
    uint32_t *seconds; /* if the members are pairs */
} token_list;

static uint32_t narrow(uint64_t token) {
    return (uint32_t)KVR_MIN(token, UINT32_MAX);
}

static bool put_token(kvr_draft *draft, token_list *list, uint32_t at, uint64_t token) {
    list->tokens[at] = narrow(token);
    if (token > UINT32_MAX && !list->wide) {
        list->wide = kvr_draft_take(draft, list->count, sizeof *list->wide);
        if (!list->wide) {
            return false;
        }
        for (uint32_t i = 0; i < at; i++) {
            list->wide[i] = list->tokens[i];
        }
        draft->notes.wide_token = KVR_MIN(draft->notes.wide_token, at);
    }
    if (list->wide) {
        list->wide[at] = token;
    }
    return true;
}

static bool read_pair(kvr_draft *draft, token_list *list, uint32_t at, kvr_item pair) {
    if (pair.type != KVR_ITEM_ARRAY || pair.size != 2) {
        return refuse(draft, pair, 0);
    }
    kvr_item first = kvr_cursor_next(&draft->cursor);
    if (first.type != KVR_ITEM_UNSIGNED) {
        return refuse(draft, first, 1);
    }
    kvr_item second = kvr_cursor_next(&draft->cursor);
    if (second.type != KVR_ITEM_UNSIGNED) {
        return refuse(draft, second, 0);
    }
    list->seconds[at] = narrow(second.bits);
    if (second.bits > UINT32_MAX) {
        draft->notes.wide_token = KVR_MIN(draft->notes.wide_token, at);
    }
    return put_token(draft, list, at, first.bits);
}

static bool read_token(kvr_draft *draft, token_list *list, uint32_t at) {
    kvr_item item = kvr_cursor_next(&draft->cursor);
    if (at == 0 && item.type == KVR_ITEM_ARRAY) {
        list->seconds = kvr_draft_take(draft, list->count, sizeof *list->seconds);
    }
    if (list->seconds) {
        return read_pair(draft, list, at, item);
    }
    return item.type == KVR_ITEM_UNSIGNED ? put_token(draft, list, at, item.bits)
                                          : refuse(draft, item, 0);
}

static bool fill_tokens(kvr_draft *draft, token_list *list) {
    list->tokens = kvr_draft_take(draft, list->count, sizeof *list->tokens);
    for (uint32_t at = 0; list->tokens && at < list->count; at++) {
        if (list->count - at >= LONG_ARRAY && !list->wide && !list->seconds) {
            at += (uint32_t)draft->read_tokens(&draft->cursor, list->tokens + at, list->count - at);
        }
        if (at == list->count) {
            break;
        }
        if (!read_token(draft, list, at)) {
            kvr_cursor_skip(&draft->cursor, list->count - at - 1);
            return false;
        }
    }
    return list->tokens != NULL;
}

static bool read_tokens(kvr_draft *draft, kvr_item item) {
    draft->notes.wide_token = KVR_NO_POSITION;
    token_list list = {.count = item.type == KVR_ITEM_ARRAY ? item.size : 0};
    bool good =
        item.type == KVR_ITEM_ARRAY ? fill_tokens(draft, &list) : nil_or_refuse(draft, item);
    draft->event->token_count = list.count;
    draft->event->tokens = list.tokens;
    draft->event->wide_tokens = list.wide;
    draft->notes.seconds = list.seconds;
    return good;
}

/* ---- Lists with an entry for each block ---------------------------------------------------- */

static void mark_opaque(kvr_draft *draft, uint32_t block) {
    draft->notes.opaque_block = KVR_MIN(draft->notes.opaque_block, block);
}

/* Passes over a list, and finds its first entry that is neither nil nor empty. */
static uint32_t first_filled(kvr_draft *draft, kvr_item list) {
    /* Plain text has a nil for every block. If each byte equals the next, the first tells all. */
    const uint8_t *start = draft->cursor.at;
    bool alike = list.size >= LONG_ARRAY && memcmp(start, start + 1, list.size - 1) == 0;
    for (uint32_t i = 0; i < list.size && !draft->cursor.error; i++) {
        kvr_item entry = kvr_cursor_next(&draft->cursor);
        if (entry.type == KVR_ITEM_NIL && alike) {
            draft->cursor.at = start + list.size;
            break;
        }
        if (entry.type != KVR_ITEM_NIL && (entry.type != KVR_ITEM_ARRAY || entry.size > 0)) {
            refuse(draft, entry, list.size - i - 1);
            return i;
        }
    }
    return KVR_NO_POSITION;
}

static bool read_extra_keys(kvr_draft *draft, kvr_item list, const uint8_t *start) {
    draft->event->extra_keys = (kvr_text){0};
    draft->notes.has_extra_keys = false;
    if (list.type != KVR_ITEM_ARRAY) {
        return nil_or_refuse(draft, list);
    }
    draft->notes.has_extra_keys = first_filled(draft, list) != KVR_NO_POSITION;
    draft->event->extra_keys = (kvr_text){(const char *)start, (size_t)(draft->cursor.at - start)};
    return true;
}

static bool read_media_spans(kvr_draft *draft, kvr_item list) {
    if (list.type != KVR_ITEM_ARRAY) {
        return nil_or_refuse(draft, list);
    }
    mark_opaque(draft, first_filled(draft, list));
    return true;
}

/* Appends one block's lookahead to `tokens`, and moves `count` on. */
static bool read_share(kvr_draft *draft, uint32_t block, uint32_t *tokens, uint32_t *count) {
    kvr_item share = kvr_cursor_next(&draft->cursor);
    if (share.type != KVR_ITEM_ARRAY || share.size > KVR_MAX_LOOKAHEAD_TOKENS) {
        return share.type == KVR_ITEM_NIL;
    }
    for (uint32_t i = 0; i < share.size; i++) {
        kvr_item token = kvr_cursor_next(&draft->cursor);
        if (token.type != KVR_ITEM_UNSIGNED) {
            return false;
        }
        if (token.bits > UINT32_MAX) {
            mark_opaque(draft, block);
        }
        tokens[(*count)++] = narrow(token.bits);
    }
    return true;
}

static bool read_lookahead(kvr_draft *draft, kvr_item list) {
    draft->event->lookahead_ends = draft->event->lookahead = NULL;
    if (list.type != KVR_ITEM_ARRAY) {
        return nil_or_refuse(draft, list);
    }
    /* Its size in bytes bounds its tokens. */
    kvr_cursor after = draft->cursor;
    kvr_cursor_skip_members(&after, list);
    uint32_t *ends = kvr_draft_take(draft, list.size, sizeof *ends);
    uint32_t *tokens = kvr_draft_take(draft, (size_t)(after.at - draft->cursor.at), sizeof *tokens);
    if (draft->out_of_memory) {
        return false;
    }
    uint32_t count = 0;
    bool good = true;
    for (uint32_t block = 0; good && block < list.size; block++) {
        good = read_share(draft, block, tokens, &count);
        ends[block] = count;
    }
    draft->cursor = after;
    draft->notes.lookahead_count = list.size;
    draft->event->lookahead_ends = count > 0 ? ends : NULL;
    draft->event->lookahead = count > 0 ? tokens : NULL;
    return good;
}

/* ---- Any field ----------------------------------------------------------------------------- */

static bool read_value(kvr_draft *draft, kvr_wire_field field) {
    kvr_event *event = draft->event;
    const uint8_t *start = draft->cursor.at;
    kvr_item item = kvr_cursor_next(&draft->cursor);
    switch (field) {
    case KVR_WIRE_TYPE:
        return read_type(draft, item);
    case KVR_WIRE_HASHES:
        return read_hashes(draft, item);
    case KVR_WIRE_PARENT:
        event->has_parent = to_hash(item, &event->parent);
        return event->has_parent || nil_or_refuse(draft, item);
    case KVR_WIRE_TOKENS:
        return read_tokens(draft, item);
    case KVR_WIRE_BLOCK_SIZE:
        return read_count(draft, item, KVR_MAX_BLOCK_TOKENS, &event->block_size);
    case KVR_WIRE_LORA_ID:
        event->has_lora_id = is_integer(item);
        event->lora_id = event->has_lora_id ? (int64_t)item.bits : 0;
        return event->has_lora_id || nil_or_refuse(draft, item);
    case KVR_WIRE_MEDIUM:
        return read_name(draft, item, &event->medium);
    case KVR_WIRE_LORA_NAME:
        return read_adapter(draft, item);
    case KVR_WIRE_EXTRA_KEYS:
        return read_extra_keys(draft, item, start);
    case KVR_WIRE_GROUP:
        event->has_group = item.type == KVR_ITEM_UNSIGNED;
        return read_count(draft, item, UINT32_MAX, &event->group_idx);
    case KVR_WIRE_KIND:
        return read_name(draft, item, &event->kind);
    case KVR_WIRE_WINDOW:
        return read_count(draft, item, UINT32_MAX, &event->sliding_window);
    case KVR_WIRE_LOCALITY:
        return read_name(draft, item, &event->locality);
    case KVR_WIRE_OWNERSHIP:
        return read_name(draft, item, &event->ownership);
    case KVR_WIRE_SESSION:
        return read_text(draft, item, SIZE_MAX, &event->session_id);
    case KVR_WIRE_LOOKAHEAD:
        return read_lookahead(draft, item);
    case KVR_WIRE_SALT:
        return read_name(draft, item, &event->cache_salt);
    case KVR_WIRE_MEDIA_SPANS:
        return read_media_spans(draft, item);
    default:
        kvr_cursor_skip_members(&draft->cursor, item);
        return true;
    }
}

void kvr_draft_read(kvr_draft *draft, kvr_wire_field field) {
    draft->notes.seen |= 1U << field;
    if (!read_value(draft, field)) {
        draft->notes.bad |= 1U << field;
    }
}
