/* fields.h: filling a struct by a table of its fields, from flags, JSON or Lua alike. */
#ifndef KVR_IO_OPTIONS_FIELDS_H
#define KVR_IO_OPTIONS_FIELDS_H

#include "core/base/buf.h"

typedef enum {
    KVR_VALUE_WORD, /* from a command line, so of whichever type it spells */
    KVR_VALUE_STRING,
    KVR_VALUE_NUMBER,
    KVR_VALUE_BOOL,
    KVR_VALUE_OTHER /* its text says what it is, such as "an array" */
} kvr_value_type;

typedef struct {
    kvr_value_type type;
    kvr_text text;
} kvr_value;

typedef enum {
    KVR_FIELD_STRING, /* char *, owned by the struct */
    KVR_FIELD_U32,
    KVR_FIELD_U64,
    KVR_FIELD_NUMBER, /* double, 0 or more */
    KVR_FIELD_BOOL,
    KVR_FIELD_CHOICE, /* bool, written as one of two words */
    KVR_FIELD_MAP,    /* these two have `put` store each entry */
    KVR_FIELD_LIST
} kvr_field_type;

typedef struct {
    const char *name;
    kvr_field_type type;
    size_t offset;
    const char *alias;
    const char *words[2]; /* of a choice: for false and for true */
    uint64_t most;        /* of a number; 0 is what its type holds */
    /* NULL, or a further test of a string. */
    kvr_status (*check)(const char *value, kvr_error *error);
    /* `key` is absent for a list. */
    kvr_status (*put)(void *field, kvr_text key, kvr_value value, kvr_error *error);
    /* For a setting that is also a flag: its name, what --help calls its value, and its help. */
    const char *flag[3];
} kvr_field;

typedef struct {
    const kvr_field *items;
    size_t count;
} kvr_fields;

/* By name or alias. If there is none, `error` says so and suggests the closest. */
const kvr_field *kvr_fields_find(kvr_fields fields, kvr_text name, kvr_error *error);

/* The name or alias that `word` is most likely meant for, or NULL. */
const char *kvr_fields_suggest(kvr_fields fields, kvr_text word);

/* `key` names an entry of a map, and is absent otherwise. The error says what was expected, and
 * leaves it to the caller to say where. */
kvr_status kvr_field_set(const kvr_field *field, void *object, kvr_text key, kvr_value value,
                         kvr_error *error);

/* Either may be NULL, which equals only NULL. */
static inline bool kvr_same_string(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

/* Never for a map or a list. */
bool kvr_field_equal(const kvr_field *field, const void *a, const void *b);

/* Frees the strings of `object`. */
void kvr_fields_free(kvr_fields fields, void *object);

/* The pieces that a `put` is made of. */
kvr_status kvr_value_to_string(kvr_value value, char **string, kvr_error *error);
kvr_status kvr_value_to_number(kvr_value value, double *number, kvr_error *error);
kvr_status kvr_tier_parse(kvr_text name, kvr_tier *tier, kvr_error *error);

/* The `put` of an array of numbers that has one for each tier. */
kvr_status kvr_put_by_tier(void *field, kvr_text key, kvr_value value, kvr_error *error);

#endif
