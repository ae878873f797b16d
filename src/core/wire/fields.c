#include "core/wire/fields.h"

#include "core/base/array.h"
#include "core/base/text.h"

/* clang-format off */
#define TEXT(literal) {literal, sizeof(literal) - 1}
#define FIELD(name, wanted) {TEXT(name), name " must be " wanted}
/* clang-format on */
#define NAME "nil or a string of at most 4096 bytes"

static const struct {
    kvr_text name;
    const char *fault;
} FIELDS[] = {
    [KVR_WIRE_TYPE] = FIELD("type", "a string"),
    [KVR_WIRE_HASHES] = FIELD("block_hashes", "a list of integers or digests"),
    [KVR_WIRE_PARENT] = FIELD("parent_block_hash", "nil, an integer or a digest"),
    [KVR_WIRE_TOKENS] = FIELD("token_ids", "a list of token ids, or of whole blocks of pairs"),
    [KVR_WIRE_BLOCK_SIZE] = FIELD("block_size", "from 1 to 1048576, or 0 if there are no tokens"),
    [KVR_WIRE_LORA_ID] = FIELD("lora_id", "nil or an integer"),
    [KVR_WIRE_MEDIUM] = FIELD("medium", NAME),
    [KVR_WIRE_LORA_NAME] = FIELD("lora_name", NAME),
    [KVR_WIRE_EXTRA_KEYS] = FIELD("extra_keys", "nil or a list"),
    [KVR_WIRE_GROUP] = FIELD("group_idx", "nil or a count"),
    [KVR_WIRE_KIND] = FIELD("kv_cache_spec_kind", NAME),
    [KVR_WIRE_WINDOW] = FIELD("kv_cache_spec_sliding_window", "nil or a count"),
    [KVR_WIRE_LOCALITY] = FIELD("locality", NAME),
    [KVR_WIRE_OWNERSHIP] = FIELD("ownership", NAME),
    [KVR_WIRE_SESSION] = FIELD("session_id", "nil or a string"),
    [KVR_WIRE_LOOKAHEAD] = FIELD("lookahead_token_ids", "nil, or up to 255 tokens for each hash"),
    [KVR_WIRE_SALT] = FIELD("cache_salt", NAME),
    [KVR_WIRE_MEDIA_SPANS] = FIELD("mm_routing_spans", "nil or a list"),
};

/* Each type as the engines name it, then as Mooncake's master does. */
static const kvr_text TAGS[][2] = {
    [KVR_EVENT_STORED] = {TEXT("BlockStored"), TEXT("stored")},
    [KVR_EVENT_REMOVED] = {TEXT("BlockRemoved"), TEXT("removed")},
    [KVR_EVENT_CLEARED] = {TEXT("AllBlocksCleared"), TEXT("cleared")},
};

kvr_text kvr_wire_field_name(kvr_wire_field field) {
    return FIELDS[field].name;
}

const char *kvr_wire_field_error(kvr_wire_field field) {
    return FIELDS[field].fault;
}

kvr_wire_field kvr_wire_field_named(kvr_text name) {
#pragma GCC unroll 32 /* each comparison then has a constant size, and needs no call */
    for (size_t field = 0; field < KVR_COUNT(FIELDS); field++) {
        if (kvr_text_equal(FIELDS[field].name, name)) {
            return (kvr_wire_field)field;
        }
    }
    if (kvr_text_is(name, "event_type")) { /* Mooncake's master again */
        return KVR_WIRE_TYPE;
    }
    return kvr_text_is(name, "seq_hashes") ? KVR_WIRE_HASHES : KVR_WIRE_UNKNOWN;
}

kvr_wire_field kvr_wire_field_in_slot(kvr_event_type type, uint32_t slot) {
    static const kvr_wire_field REMOVAL[] = {KVR_WIRE_TYPE, KVR_WIRE_HASHES, KVR_WIRE_MEDIUM,
                                             KVR_WIRE_GROUP};
    if (slot == 0 || (type == KVR_EVENT_STORED && slot <= KVR_WIRE_WINDOW)) {
        return (kvr_wire_field)slot;
    }
    return type == KVR_EVENT_REMOVED && slot < KVR_COUNT(REMOVAL) ? REMOVAL[slot]
                                                                  : KVR_WIRE_UNKNOWN;
}

uint32_t kvr_event_fields(kvr_event_type type) {
    switch (type) {
    case KVR_EVENT_STORED:
        return KVR_WIRE_BIT(UNKNOWN) - 1;
    case KVR_EVENT_REMOVED:
        return KVR_WIRE_BIT(TYPE) | KVR_WIRE_BIT(HASHES) | KVR_WIRE_BIT(MEDIUM) |
               KVR_WIRE_BIT(GROUP) | KVR_WIRE_BIT(LOCALITY) | KVR_WIRE_BIT(OWNERSHIP);
    default:
        return KVR_WIRE_BIT(TYPE);
    }
}

kvr_text kvr_event_tag(kvr_event_type type) {
    return TAGS[type][0];
}

kvr_event_type kvr_event_tagged(kvr_text tag) {
    for (size_t type = 0; type < KVR_COUNT(TAGS); type++) {
        if (kvr_text_equal(TAGS[type][0], tag) || kvr_text_equal(TAGS[type][1], tag)) {
            return (kvr_event_type)type;
        }
    }
    return KVR_EVENT_UNKNOWN;
}
