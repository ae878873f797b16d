/* fields.h: the names of events and their fields, and each field's slot in the array forms. */
#ifndef KVR_WIRE_FIELDS_H
#define KVR_WIRE_FIELDS_H

#include "kvroute.h"

/* Up to the window, these are in the order of a store's slots. */
typedef enum {
    KVR_FIELD_TYPE,
    KVR_FIELD_HASHES,
    KVR_FIELD_PARENT,
    KVR_FIELD_TOKENS,
    KVR_FIELD_BLOCK_SIZE,
    KVR_FIELD_LORA_ID,
    KVR_FIELD_MEDIUM,
    KVR_FIELD_LORA_NAME,
    KVR_FIELD_EXTRA_KEYS,
    KVR_FIELD_GROUP,
    KVR_FIELD_KIND,
    KVR_FIELD_WINDOW,
    KVR_FIELD_LOCALITY,
    KVR_FIELD_OWNERSHIP,
    KVR_FIELD_SESSION,
    KVR_FIELD_LOOKAHEAD,
    KVR_FIELD_SALT,
    KVR_FIELD_MEDIA_SPANS,
    KVR_FIELD_UNKNOWN
} kvr_field;

#define KVR_FIELD_BIT(name) (1U << KVR_FIELD_##name)

/* Dynamo's wrapper for vLLM puts this before a salt, and its indexer sees no salt without it. */
#define KVR_SALT_PREFIX "dynamo-cache-salt:"

kvr_text kvr_field_name(kvr_field field);
kvr_field kvr_field_named(kvr_text name);
kvr_field kvr_field_in_slot(kvr_event_type type, uint32_t slot);

/* Static text, for an event in which the field cannot be read. */
const char *kvr_field_fault(kvr_field field);

/* A bit for each field that means something in an event of this type. */
uint32_t kvr_event_fields(kvr_event_type type);

/* "BlockStored" and so on. The type must be a known one. */
kvr_text kvr_event_tag(kvr_event_type type);
kvr_event_type kvr_event_tagged(kvr_text tag);

#endif
