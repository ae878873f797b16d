#include "support/wire_oracle.h"

#include <msgpack.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "core/wire/decoder.h"
#include "core/wire/fields.h"
#include "core/wire/integers.h"
#include "support/batch_text.h"

static bool same_item(kvr_item a, kvr_item b) {
    bool has_bits = a.type >= KVR_ITEM_UNSIGNED && a.type <= KVR_ITEM_FLOAT;
    bool has_data = (a.type == KVR_ITEM_STRING || a.type == KVR_ITEM_BYTES) && a.size > 0;
    return a.type == b.type && a.size == b.size && (!has_bits || a.bits == b.bits) &&
           (!has_data || a.data == b.data);
}

static const char *check_cursors(kvr_text bytes) {
    kvr_cursor fast = kvr_cursor_over(bytes.data, bytes.size);
    for (kvr_cursor plain = fast; !plain.error;) {
        if (!same_item(kvr_cursor_next(&fast), kvr_cursor_next_plain(&plain)) ||
            fast.at != plain.at || fast.error != plain.error) {
            return "the fast and the plain reader differ";
        }
    }
    return NULL;
}

static const char *check_reader(kvr_text bytes, kvr_token_reader read, size_t count) {
    kvr_cursor tuned = kvr_cursor_over(bytes.data, bytes.size);
    kvr_cursor plain = tuned;
    uint32_t *tokens = malloc(count * sizeof *tokens + 1); /* exact, for the sanitizer */
    uint64_t *hashes = malloc(count * sizeof *hashes + 1);
    size_t done = read ? read(&tuned, tokens, count) : kvr_hashes_read(&tuned, hashes, count);
    bool agree = done <= count;
    for (size_t i = 0; agree && i < done; i++) {
        kvr_item item = kvr_cursor_next_plain(&plain);
        agree = (item.type == KVR_ITEM_UNSIGNED || (!read && item.type == KVR_ITEM_NEGATIVE)) &&
                item.bits == (read ? tokens[i] : hashes[i]);
    }
    free(tokens);
    free(hashes);
    return agree && tuned.at == plain.at ? NULL : "a tuned loop and the cursor differ";
}

const char *check_integers(kvr_text bytes) {
    kvr_token_reader readers[KVR_MAX_TOKEN_READERS];
    size_t reader_count = kvr_token_readers(readers);
    const char *mismatch = check_reader(bytes, NULL, bytes.size / 9);
    for (size_t i = 0; !mismatch && i < 2 * reader_count; i++) {
        mismatch = check_reader(bytes, readers[i / 2], i % 2 ? bytes.size : bytes.size / 5);
    }
    return mismatch;
}

/* ---- Against msgpack-c's tree -------------------------------------------------------------- */

/* The value of a field, if it is there exactly once. */
static const msgpack_object *find(const msgpack_object *whole, kvr_event_type type,
                                  kvr_wire_field field) {
    const msgpack_object *found = NULL;
    size_t count = 0;
    bool is_map = whole->type == MSGPACK_OBJECT_MAP;
    for (uint32_t i = 0; i < (is_map ? whole->via.map.size : whole->via.array.size); i++) {
        const msgpack_object *key = is_map ? &whole->via.map.ptr[i].key : NULL;
        kvr_wire_field here = kvr_wire_field_in_slot(type, i);
        if (key) {
            here = key->type != MSGPACK_OBJECT_STR
                       ? KVR_WIRE_UNKNOWN
                       : kvr_wire_field_named((kvr_text){key->via.str.ptr, key->via.str.size});
        }
        if (here == field) {
            found = is_map ? &whole->via.map.ptr[i].val : &whole->via.array.ptr[i];
            count++;
        }
    }
    return count == 1 ? found : NULL;
}

static bool is_number(const msgpack_object *object, uint64_t value) {
    return (object->type == MSGPACK_OBJECT_POSITIVE_INTEGER ||
            object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER) &&
           object->via.u64 == value;
}

static bool is_hash(const msgpack_object *object, uint64_t hash) {
    if (object->type != MSGPACK_OBJECT_BIN) {
        return is_number(object, hash);
    }
    uint64_t tail = 0;
    for (uint32_t i = 0; i < object->via.bin.size; i++) {
        tail = tail << 8 | (uint8_t)object->via.bin.ptr[i];
    }
    return tail == hash;
}

static bool has_number(const msgpack_object *object, bool present, uint64_t value) {
    return !object || (object->type == MSGPACK_OBJECT_NIL ? !present : is_hash(object, value));
}

static bool has_text(const msgpack_object *object, kvr_text text) {
    if (object && object->type == MSGPACK_OBJECT_STR) {
        return kvr_text_equal(text, (kvr_text){object->via.str.ptr, object->via.str.size});
    }
    return !object || !text.data;
}

static bool has_hashes(const msgpack_object *list, const kvr_event *event) {
    bool same = list->type == MSGPACK_OBJECT_ARRAY && list->via.array.size == event->hash_count;
    for (uint32_t i = 0; same && i < event->hash_count; i++) {
        same = is_hash(&list->via.array.ptr[i], event->hashes[i]);
    }
    return same;
}

static bool has_tokens(const msgpack_object *list, const kvr_event *event) {
    uint32_t count = list->type == MSGPACK_OBJECT_ARRAY ? list->via.array.size : 0;
    bool same = count == event->token_count;
    for (uint32_t i = 0; same && i < count; i++) {
        const msgpack_object *token = &list->via.array.ptr[i];
        same = event->paired == (token->type == MSGPACK_OBJECT_ARRAY) &&
               is_number(event->paired ? token->via.array.ptr : token,
                         event->wide_tokens ? event->wide_tokens[i] : event->tokens[i]);
    }
    return same;
}

static bool store_agrees(const msgpack_object *tree, const kvr_event *event) {
#define FIELD(name) find(tree, event->type, KVR_WIRE_##name)
    return (!FIELD(TOKENS) || has_tokens(FIELD(TOKENS), event)) &&
           has_number(FIELD(PARENT), event->has_parent, event->parent) &&
           has_number(FIELD(BLOCK_SIZE), event->block_size > 0, event->block_size) &&
           has_number(FIELD(LORA_ID), event->has_lora_id, (uint64_t)event->lora_id) &&
           has_number(FIELD(WINDOW), event->sliding_window > 0, event->sliding_window) &&
           has_text(FIELD(LORA_NAME), event->lora_name) && has_text(FIELD(KIND), event->kind) &&
           has_text(FIELD(SESSION), event->session_id);
}

static bool event_agrees(const msgpack_object *tree, const kvr_event *event) {
    if (event->fault || event->type > KVR_EVENT_REMOVED || tree->type == MSGPACK_OBJECT_BIN) {
        return true;
    }
    return (!FIELD(HASHES) || has_hashes(FIELD(HASHES), event)) &&
           has_number(FIELD(GROUP), event->has_group, event->group_idx) &&
           has_text(FIELD(MEDIUM), event->medium) && has_text(FIELD(LOCALITY), event->locality) &&
           has_text(FIELD(OWNERSHIP), event->ownership) &&
           (event->type == KVR_EVENT_REMOVED || store_agrees(tree, event));
}

/* Only what decoded comes here: msgpack-c reserves memory for any count that it is told. */
static const char *check_tree(kvr_text payload, const kvr_batch *batch) {
    msgpack_unpacked tree;
    msgpack_unpacked_init(&tree);
    size_t used = 0;
    msgpack_unpack_return result = msgpack_unpack_next(&tree, payload.data, payload.size, &used);
    bool too_deep = result == MSGPACK_UNPACK_NOMEM_ERROR;
    bool agree = too_deep || (result == MSGPACK_UNPACK_SUCCESS && used == payload.size);
    if (agree && !too_deep && tree.data.type == MSGPACK_OBJECT_ARRAY) {
        const msgpack_object_array *events = &tree.data.via.array.ptr[1].via.array;
        agree = events->size == batch->event_count;
        for (uint32_t i = 0; agree && i < events->size; i++) {
            agree = event_agrees(&events->ptr[i], &batch->events[i]);
        }
    }
    msgpack_unpacked_destroy(&tree);
    return agree ? NULL : "the decoder and msgpack-c's tree differ";
}

/* ---- Against itself ------------------------------------------------------------------------ */

static bool mean_the_same(const kvr_batch *a, const kvr_batch *b) {
    kvr_buf texts[2] = {0};
    describe_events(&texts[0], a);
    describe_events(&texts[1], b);
    bool same = kvr_text_equal(kvr_buf_text(&texts[0]), kvr_buf_text(&texts[1])) &&
                a->has_rank == b->has_rank && a->dp_rank == b->dp_rank;
    kvr_buf_free(&texts[0]);
    kvr_buf_free(&texts[1]);
    return same;
}

/* Drops what an array cannot say, or says another way. */
static kvr_event as_array(kvr_event event, const kvr_event *again) {
    event.locality = event.session_id = (kvr_text){0};
    if (event.has_parent || event.opaque_count == event.hash_count || !again->cache_salt.data) {
        event.cache_salt = again->cache_salt;
    }
    if (event.lookahead_ends && !again->lookahead_ends) {
        event.lookahead_ends = NULL;
        event.opaque_count = event.hash_count;
    }
    event.paired = again->paired;
    return event;
}

static bool survives(const kvr_event *event, kvr_encoding encoding, kvr_decoder *decoder) {
    kvr_encoder *encoder = kvr_encoder_new(encoding);
    kvr_batch batch = {.events = event, .event_count = 1};
    kvr_batch again;
    kvr_text payload;
    kvr_status status = kvr_encoder_encode(encoder, &batch, &payload);
    bool is_array = encoding == KVR_ENCODING_ARRAY;
    bool same = status == KVR_EINVAL && is_array && (event->locality.data || event->ownership.data);
    if (status == KVR_OK &&
        kvr_decoder_decode(decoder, payload.data, payload.size, &again, NULL) == KVR_OK) {
        kvr_event wanted = is_array ? as_array(*event, again.events) : *event;
        batch.events = &wanted;
        bool keeps_salt = !event->cache_salt.data || event->has_parent ||
                          again.events->cache_salt.data ||
                          again.events->opaque_count == event->hash_count;
        same = mean_the_same(&batch, &again) && (keeps_salt || event->type != KVR_EVENT_STORED);
    }
    kvr_encoder_free(encoder);
    return same;
}

static const char *check_encodings(const kvr_batch *batch, kvr_decoder *decoder) {
    for (const kvr_event *event = batch->events;
         event && event < batch->events + batch->event_count; event++) {
        if (!event->fault && event->type != KVR_EVENT_UNKNOWN &&
            !(survives(event, KVR_ENCODING_MAP, decoder) &&
              survives(event, KVR_ENCODING_ARRAY, decoder))) {
            return "an event changed on its way through the encoder";
        }
    }
    return NULL;
}

static bool ranks_agree(kvr_text payload, const kvr_batch *batch) {
    uint32_t rank;
    bool hinted = kvr_payload_rank_hint(payload, &rank);
    if (hinted && (!batch->has_rank || rank != batch->dp_rank)) {
        return false;
    }
    /* It skips the events, so it finds them too deep a little sooner. */
    return !kvr_payload_rank(payload, &rank) || (batch->has_rank && rank == batch->dp_rank);
}

const char *check_payload(kvr_text payload) {
    kvr_decoder *tuned = kvr_decoder_new();
    kvr_decoder *plain = kvr_decoder_new();
    kvr_decoder_make_plain(plain);
    kvr_batch fast;
    kvr_batch slow;
    kvr_status status = kvr_decoder_decode(tuned, payload.data, payload.size, &fast, NULL);
    const char *mismatch = check_cursors(payload);
    if (kvr_decoder_decode(plain, payload.data, payload.size, &slow, NULL) != status ||
        !mean_the_same(&fast, &slow)) {
        mismatch = "the tuned decoder and the plain one differ";
    } else if (status == KVR_OK && !mismatch) {
        mismatch = ranks_agree(payload, &fast) ? check_tree(payload, &fast) : "the ranks differ";
        mismatch = mismatch ? mismatch : check_encodings(&fast, plain);
    }
    kvr_decoder_free(tuned);
    kvr_decoder_free(plain);
    return mismatch;
}
