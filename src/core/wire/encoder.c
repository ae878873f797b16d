#include <msgpack.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/buf.h"
#include "core/base/text.h"
#include "core/wire/fields.h"
#include "core/wire/integers.h"

enum { KEEP_BYTES = 8 << 20 };

struct kvr_encoder {
    kvr_encoding encoding;
    kvr_buf out;
    msgpack_packer packer;
};

static int append(void *out, const char *data, size_t size) {
    kvr_buf_add(out, data, size);
    return 0;
}

kvr_encoder *kvr_encoder_new(kvr_encoding encoding) {
    kvr_encoder *encoder = calloc(1, sizeof *encoder);
    if (encoder) {
        encoder->encoding = encoding;
        msgpack_packer_init(&encoder->packer, &encoder->out, append);
    }
    return encoder;
}

void kvr_encoder_free(kvr_encoder *encoder) {
    if (encoder) {
        kvr_buf_free(&encoder->out);
        free(encoder);
    }
}

static inline void put_prefixed(kvr_encoder *encoder, kvr_text prefix, kvr_text text) {
    msgpack_pack_str(&encoder->packer, prefix.size + text.size);
    kvr_buf_add(&encoder->out, prefix.data, prefix.size);
    kvr_buf_add(&encoder->out, text.data, text.size);
}

static void put_text(kvr_encoder *encoder, kvr_text text) {
    if (text.size > 0) {
        put_prefixed(encoder, (kvr_text){0}, text);
    } else {
        msgpack_pack_nil(&encoder->packer);
    }
}

static void put_optional(kvr_encoder *encoder, bool present, uint64_t value) {
    if (present) {
        msgpack_pack_uint64(&encoder->packer, value);
    } else {
        msgpack_pack_nil(&encoder->packer);
    }
}

/* ---- Tokens -------------------------------------------------------------------------------- */

static void put_token_list(kvr_encoder *encoder, const uint32_t *tokens, size_t count) {
    msgpack_pack_array(&encoder->packer, count);
    char *room = kvr_buf_room(&encoder->out, count * KVR_TOKEN_BYTES);
    if (room) {
        encoder->out.size += kvr_tokens_write(room, tokens, count);
    }
}

/* Pairs are SGLang's form of a lookahead of one token, and the only form that fits an array. */
static bool uses_pairs(const kvr_encoder *encoder, const kvr_event *event) {
    bool fits = event->lookahead_ends && event->token_count > 0 &&
                (event->paired || encoder->encoding == KVR_ENCODING_ARRAY) &&
                event->token_count == (uint64_t)event->hash_count * event->block_size;
    for (uint32_t i = 0; fits && i < event->hash_count; i++) {
        fits = event->lookahead_ends[i] == i + 1;
    }
    return fits;
}

static uint64_t token_at(const kvr_event *event, uint32_t at) {
    return event->wide_tokens ? event->wide_tokens[at] : event->tokens[at];
}

static void put_tokens(kvr_encoder *encoder, const kvr_event *event) {
    bool pairs = uses_pairs(encoder, event);
    if (!pairs && !event->wide_tokens) {
        put_token_list(encoder, event->tokens, event->token_count);
        return;
    }
    msgpack_pack_array(&encoder->packer, event->token_count);
    for (uint32_t i = 0; i < event->token_count; i++) {
        if (pairs) {
            msgpack_pack_array(&encoder->packer, 2);
        }
        msgpack_pack_uint64(&encoder->packer, token_at(event, i));
        if (pairs) {
            bool ends_block = (i + 1) % event->block_size == 0;
            msgpack_pack_uint64(&encoder->packer, ends_block
                                                      ? event->lookahead[i / event->block_size]
                                                      : token_at(event, i + 1));
        }
    }
}

static void put_lookahead(kvr_encoder *encoder, const kvr_event *event) {
    msgpack_pack_array(&encoder->packer, event->hash_count);
    for (uint32_t i = 0, start = 0; i < event->hash_count; start = event->lookahead_ends[i++]) {
        put_token_list(encoder, event->lookahead + start, event->lookahead_ends[i] - start);
    }
}

/* ---- Extra keys ---------------------------------------------------------------------------- */

/* A lookahead that cannot be written must not be lost, so its blocks then match no prompt. */
static uint32_t plain_blocks(const kvr_encoder *encoder, const kvr_event *event) {
    bool loses_lookahead = encoder->encoding == KVR_ENCODING_ARRAY && event->lookahead_ends &&
                           !uses_pairs(encoder, event);
    return loses_lookahead ? 0
                           : event->hash_count - KVR_MIN(event->opaque_count, event->hash_count);
}

static void put_plain_keys(kvr_encoder *encoder, const kvr_event *event, bool is_root) {
    bool has_adapter = event->lora_name.size > 0;
    bool has_salt = is_root && event->cache_salt.size > 0;
    if (!has_adapter && !has_salt) {
        msgpack_pack_nil(&encoder->packer);
        return;
    }
    msgpack_pack_array(&encoder->packer, (size_t)has_adapter + has_salt);
    if (has_adapter) {
        put_text(encoder, event->lora_name);
    }
    if (has_salt) { /* an array has no other place for it that Dynamo reads */
        bool is_array = encoder->encoding == KVR_ENCODING_ARRAY;
        put_prefixed(encoder, kvr_text_of(is_array ? KVR_SALT_PREFIX : ""), event->cache_salt);
    }
}

/* The next entry of the event's own extra keys, if it is one that holds more than strings. */
static kvr_text next_opaque_entry(kvr_cursor *keys) {
    const uint8_t *start = keys->at;
    kvr_item entry = kvr_cursor_next(keys);
    bool opaque = false;
    for (uint32_t i = 0; entry.type == KVR_ITEM_ARRAY && i < entry.size; i++) {
        kvr_item key = kvr_cursor_next(keys);
        kvr_cursor_skip_members(keys, key);
        opaque = opaque || key.type != KVR_ITEM_STRING;
    }
    if (entry.type == KVR_ITEM_MAP) {
        kvr_cursor_skip_members(keys, entry);
    }
    return opaque && !keys->error ? (kvr_text){(const char *)start, (size_t)(keys->at - start)}
                                  : (kvr_text){0};
}

/* An item in the form of vLLM's images, for a block whose own item is not at hand. */
static void put_opaque_mark(kvr_encoder *encoder) {
    msgpack_pack_array(&encoder->packer, 1);
    msgpack_pack_array(&encoder->packer, 2);
    put_text(encoder, kvr_text_of("opaque"));
    msgpack_pack_uint8(&encoder->packer, 0);
}

static void put_extra_keys(kvr_encoder *encoder, const kvr_event *event) {
    uint32_t plain = plain_blocks(encoder, event);
    kvr_cursor keys = kvr_cursor_over(event->extra_keys.data, event->extra_keys.size);
    if (plain < event->hash_count && kvr_cursor_next(&keys).type == KVR_ITEM_ARRAY) {
        kvr_cursor_skip(&keys, plain);
    }
    msgpack_pack_array(&encoder->packer, event->hash_count);
    for (uint32_t i = 0; i < event->hash_count; i++) {
        kvr_text own = i < plain ? (kvr_text){0} : next_opaque_entry(&keys);
        if (own.data) {
            kvr_buf_add(&encoder->out, own.data, own.size);
        } else if (i == plain) {
            put_opaque_mark(encoder);
        } else {
            put_plain_keys(encoder, event, i == 0 && !event->has_parent);
        }
    }
}

/* ---- Events -------------------------------------------------------------------------------- */

static kvr_text text_of_field(const kvr_event *event, kvr_wire_field field) {
    switch (field) {
    case KVR_WIRE_TYPE:
        return kvr_event_tag(event->type);
    case KVR_WIRE_MEDIUM:
        return event->medium;
    case KVR_WIRE_LORA_NAME:
        return event->lora_name;
    case KVR_WIRE_KIND:
        return event->kind;
    case KVR_WIRE_LOCALITY:
        return event->locality;
    case KVR_WIRE_OWNERSHIP:
        return event->ownership;
    case KVR_WIRE_SESSION:
        return event->session_id;
    case KVR_WIRE_SALT:
        return event->cache_salt;
    default:
        return (kvr_text){0};
    }
}

/* As in vLLM, a map has every field up to the adapter's name, and later ones only if set. */
static bool is_written(const kvr_encoder *encoder, const kvr_event *event, kvr_wire_field field) {
    switch (field) {
    case KVR_WIRE_EXTRA_KEYS:
        return event->hash_count > 0 && (event->token_count > 0 || event->cache_salt.size > 0 ||
                                         plain_blocks(encoder, event) < event->hash_count);
    case KVR_WIRE_GROUP:
        return event->has_group;
    case KVR_WIRE_WINDOW:
        return event->sliding_window > 0;
    case KVR_WIRE_LOOKAHEAD:
        return event->lookahead_ends && !uses_pairs(encoder, event);
    default:
        return field <= KVR_WIRE_LORA_NAME || text_of_field(event, field).size > 0;
    }
}

static void put_field(kvr_encoder *encoder, const kvr_event *event, kvr_wire_field field) {
    switch (field) {
    case KVR_WIRE_HASHES:
        msgpack_pack_array(&encoder->packer, event->hash_count);
        for (uint32_t i = 0; i < event->hash_count; i++) {
            msgpack_pack_uint64(&encoder->packer, event->hashes[i]);
        }
        break;
    case KVR_WIRE_PARENT:
        put_optional(encoder, event->has_parent, event->parent);
        break;
    case KVR_WIRE_TOKENS:
        put_tokens(encoder, event);
        break;
    case KVR_WIRE_BLOCK_SIZE:
        msgpack_pack_uint32(&encoder->packer, event->block_size);
        break;
    case KVR_WIRE_LORA_ID:
        put_optional(encoder, event->has_lora_id, (uint64_t)event->lora_id);
        break;
    case KVR_WIRE_EXTRA_KEYS:
        put_extra_keys(encoder, event);
        break;
    case KVR_WIRE_GROUP:
        msgpack_pack_uint32(&encoder->packer, event->group_idx);
        break;
    case KVR_WIRE_WINDOW:
        msgpack_pack_uint32(&encoder->packer, event->sliding_window);
        break;
    case KVR_WIRE_LOOKAHEAD:
        put_lookahead(encoder, event);
        break;
    default:
        put_text(encoder, text_of_field(event, field));
    }
}

/* A bit for each. */
static uint32_t written_fields(const kvr_encoder *encoder, const kvr_event *event) {
    uint32_t written = 0;
    for (uint32_t left = kvr_event_fields(event->type); left != 0; left &= left - 1) {
        kvr_wire_field field = (kvr_wire_field)__builtin_ctz(left);
        written |= (uint32_t)is_written(encoder, event, field) << field;
    }
    return written;
}

static void put_map(kvr_encoder *encoder, const kvr_event *event, uint32_t fields) {
    msgpack_pack_map(&encoder->packer, (size_t)__builtin_popcount(fields));
    for (; fields != 0; fields &= fields - 1) {
        kvr_wire_field field = (kvr_wire_field)__builtin_ctz(fields);
        put_text(encoder, kvr_wire_field_name(field));
        put_field(encoder, event, field);
    }
}

/* It ends with the last slot that is set, since older consumers may expect no more. */
static void put_array(kvr_encoder *encoder, const kvr_event *event, uint32_t fields) {
    uint32_t count = KVR_WIRE_WINDOW + 1;
    while (!(fields >> kvr_wire_field_in_slot(event->type, count - 1) & 1)) {
        count--;
    }
    msgpack_pack_array(&encoder->packer, count);
    for (uint32_t slot = 0; slot < count; slot++) {
        kvr_wire_field field = kvr_wire_field_in_slot(event->type, slot);
        if (fields >> field & 1) {
            put_field(encoder, event, field);
        } else {
            msgpack_pack_nil(&encoder->packer);
        }
    }
}

/* An array has no slot for a class, and a remote copy must not pass for a local one. */
static bool can_write(const kvr_encoder *encoder, const kvr_event *event) {
    bool is_local = event->ownership.size == 0 &&
                    (event->locality.size == 0 || kvr_text_is(event->locality, "LOCAL"));
    return !event->fault && (unsigned)event->type < KVR_EVENT_UNKNOWN &&
           (is_local || encoder->encoding == KVR_ENCODING_MAP);
}

kvr_status kvr_encoder_encode(kvr_encoder *encoder, const kvr_batch *batch, kvr_text *payload) {
    *payload = (kvr_text){0};
    kvr_buf_reset(&encoder->out, KEEP_BYTES);
    msgpack_pack_array(&encoder->packer, 3);
    msgpack_pack_double(&encoder->packer, batch->timestamp_s);
    msgpack_pack_array(&encoder->packer, batch->event_count);
    for (uint32_t i = 0; i < batch->event_count; i++) {
        const kvr_event *event = &batch->events[i];
        if (!can_write(encoder, event)) {
            return KVR_EINVAL;
        }
        (encoder->encoding == KVR_ENCODING_MAP ? put_map : put_array)(
            encoder, event, written_fields(encoder, event));
    }
    put_optional(encoder, batch->has_rank, batch->dp_rank);
    if (encoder->out.failed) {
        return KVR_ENOMEM;
    }
    *payload = kvr_buf_text(&encoder->out);
    return KVR_OK;
}
