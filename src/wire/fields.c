#include "wire/fields.h"

#include "base/array.h"
#include "base/text.h"

/* clang-format off */
#define TEXT(literal) {literal, sizeof(literal) - 1}
#define FIELD(name, wanted) {TEXT(name), name " must be " wanted}
/* clang-format on */
#define NAME "nil or a string of at most 4096 bytes"

static const struct {
    kvr_text name;
    const char *fault;
} FIELDS[] = {
    [KVR_FIELD_TYPE] = FIELD("type", "a string"),
    [KVR_FIELD_HASHES] = FIELD("block_hashes", "a list of integers or digests"),
    [KVR_FIELD_PARENT] = FIELD("parent_block_hash", "nil, an integer or a digest"),
    [KVR_FIELD_TOKENS] = FIELD("token_ids", "a list of token ids, or of whole blocks of pairs"),
    [KVR_FIELD_BLOCK_SIZE] = FIELD("block_size", "from 1 to 1048576, or 0 if there are no tokens"),
    [KVR_FIELD_LORA_ID] = FIELD("lora_id", "nil or an integer"),
    [KVR_FIELD_MEDIUM] = FIELD("medium", NAME),
    [KVR_FIELD_LORA_NAME] = FIELD("lora_name", NAME),
    [KVR_FIELD_EXTRA_KEYS] = FIELD("extra_keys", "nil or a list"),
    [KVR_FIELD_GROUP] = FIELD("group_idx", "nil or a count"),
    [KVR_FIELD_KIND] = FIELD("kv_cache_spec_kind", NAME),
    [KVR_FIELD_WINDOW] = FIELD("kv_cache_spec_sliding_window", "nil or a count"),
    [KVR_FIELD_LOCALITY] = FIELD("locality", NAME),
    [KVR_FIELD_OWNERSHIP] = FIELD("ownership", NAME),
    [KVR_FIELD_SESSION] = FIELD("session_id", "nil or a string"),
    [KVR_FIELD_LOOKAHEAD] = FIELD("lookahead_token_ids", "nil, or up to 255 tokens for each hash"),
    [KVR_FIELD_SALT] = FIELD("cache_salt", NAME),
    [KVR_FIELD_MEDIA_SPANS] = FIELD("mm_routing_spans", "nil or a list"),
};

/* Each type as the engines name it, then as Mooncake's master does. */
static const kvr_text TAGS[][2] = {
    [KVR_EVENT_STORED] = {TEXT("BlockStored"), TEXT("stored")},
    [KVR_EVENT_REMOVED] = {TEXT("BlockRemoved"), TEXT("removed")},
    [KVR_EVENT_CLEARED] = {TEXT("AllBlocksCleared"), TEXT("cleared")},
};

kvr_text kvr_field_name(kvr_field field) {
    return FIELDS[field].name;
}

const char *kvr_field_fault(kvr_field field) {
    return FIELDS[field].fault;
}

kvr_field kvr_field_named(kvr_text name) {
#pragma GCC unroll 32 /* each comparison then has a constant size, and needs no call */
    for (size_t field = 0; field < KVR_COUNT(FIELDS); field++) {
        if (kvr_text_equal(FIELDS[field].name, name)) {
            return (kvr_field)field;
        }
    }
    if (kvr_text_is(name, "event_type")) { /* Mooncake's master again */
        return KVR_FIELD_TYPE;
    }
    return kvr_text_is(name, "seq_hashes") ? KVR_FIELD_HASHES : KVR_FIELD_UNKNOWN;
}

kvr_field kvr_field_in_slot(kvr_event_type type, uint32_t slot) {
    static const kvr_field REMOVAL[] = {KVR_FIELD_TYPE, KVR_FIELD_HASHES, KVR_FIELD_MEDIUM,
                                        KVR_FIELD_GROUP};
    if (slot == 0 || (type == KVR_EVENT_STORED && slot <= KVR_FIELD_WINDOW)) {
        return (kvr_field)slot;
    }
    return type == KVR_EVENT_REMOVED && slot < KVR_COUNT(REMOVAL) ? REMOVAL[slot]
                                                                  : KVR_FIELD_UNKNOWN;
}

uint32_t kvr_event_fields(kvr_event_type type) {
    switch (type) {
    case KVR_EVENT_STORED:
        return KVR_FIELD_BIT(UNKNOWN) - 1;
    case KVR_EVENT_REMOVED:
        return KVR_FIELD_BIT(TYPE) | KVR_FIELD_BIT(HASHES) | KVR_FIELD_BIT(MEDIUM) |
               KVR_FIELD_BIT(GROUP) | KVR_FIELD_BIT(LOCALITY) | KVR_FIELD_BIT(OWNERSHIP);
    default:
        return KVR_FIELD_BIT(TYPE);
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
