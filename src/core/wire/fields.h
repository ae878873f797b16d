/* fields.h: the names of events and their fields, and each field's slot in the array forms. */
#ifndef KVR_CORE_WIRE_FIELDS_H
#define KVR_CORE_WIRE_FIELDS_H

#include "kvroute.h"

/* Up to the window, these are in the order of a store's slots. */
typedef enum {
    KVR_WIRE_TYPE,
    KVR_WIRE_HASHES,
    KVR_WIRE_PARENT,
    KVR_WIRE_TOKENS,
    KVR_WIRE_BLOCK_SIZE,
    KVR_WIRE_LORA_ID,
    KVR_WIRE_MEDIUM,
    KVR_WIRE_LORA_NAME,
    KVR_WIRE_EXTRA_KEYS,
    KVR_WIRE_GROUP,
    KVR_WIRE_KIND,
    KVR_WIRE_WINDOW,
    KVR_WIRE_LOCALITY,
    KVR_WIRE_OWNERSHIP,
    KVR_WIRE_SESSION,
    KVR_WIRE_LOOKAHEAD,
    KVR_WIRE_SALT,
    KVR_WIRE_MEDIA_SPANS,
    KVR_WIRE_UNKNOWN
} kvr_wire_field;

#define KVR_WIRE_BIT(name) (1U << KVR_WIRE_##name)

/* Dynamo's wrapper for vLLM puts this before a salt, and its indexer sees no salt without it. */
#define KVR_SALT_PREFIX "dynamo-cache-salt:"

kvr_text kvr_wire_field_name(kvr_wire_field field);
kvr_wire_field kvr_wire_field_named(kvr_text name);
kvr_wire_field kvr_wire_field_in_slot(kvr_event_type type, uint32_t slot);

/* Static text, for an event in which the field cannot be read. */
const char *kvr_wire_field_error(kvr_wire_field field);

/* A bit for each field that means something in an event of this type. */
uint32_t kvr_event_fields(kvr_event_type type);

/* "BlockStored" and so on. The type must be a known one. */
kvr_text kvr_event_tag(kvr_event_type type);
kvr_event_type kvr_event_tagged(kvr_text tag);

#endif
