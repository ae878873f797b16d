#include "io/options/fields.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"

enum { SHOWN_BYTES = 60, LEAST_STEM_BYTES = 4, LARGEST_NUMBER = 1000000000 };

static int shown(kvr_text text) {
    return (int)KVR_MIN(text.size, (size_t)SHOWN_BYTES);
}

/* True if `name` goes on from `word`, as "index_mb" does from "index" and "policies" from
 * "policy". */
static bool continues(const char *name, kvr_text word) {
    return word.size >= LEAST_STEM_BYTES && strlen(name) > word.size &&
           memcmp(name, word.data, word.size - 1) == 0;
}

/* Failing a near miss: the field whose flag it is, or the shortest that continues it. */
static const char *relative_of(kvr_fields fields, kvr_text word) {
    const char *longer = NULL;
    for (size_t i = 0; i < fields.count; i++) {
        const kvr_field *field = &fields.items[i];
        if (continues(field->name, word) && (!longer || strlen(field->name) < strlen(longer))) {
            longer = field->name;
        }
        if (field->flag[0] && kvr_text_suggest(word, field->flag, 1)) {
            return field->name;
        }
    }
    return longer;
}

const char *kvr_fields_suggest(kvr_fields fields, kvr_text word) {
    const char *close = NULL;
    for (size_t i = 0; i < fields.count; i++) {
        const kvr_field *field = &fields.items[i];
        const char *rivals[] = {field->name, field->alias ? field->alias : field->name, close};
        close = kvr_text_suggest(word, rivals, close ? 3 : 2);
    }
    return close ? close : relative_of(fields, word);
}

const kvr_field *kvr_fields_find(kvr_fields fields, kvr_text name, kvr_error *error) {
    for (size_t i = 0; i < fields.count; i++) {
        const kvr_field *field = &fields.items[i];
        if (kvr_text_is(name, field->name) || (field->alias && kvr_text_is(name, field->alias))) {
            return field;
        }
    }
    const char *close = error ? kvr_fields_suggest(fields, name) : NULL;
    kvr_error_set(error, "unknown key '%.*s'; %s%s%s", shown(name), name.data,
                  close ? "did you mean '" : "docs/operating.md lists the keys", close ? close : "",
                  close ? "'?" : "");
    return NULL;
}

static kvr_status expected(const char *what, kvr_value value, kvr_error *error) {
    const char *lead = value.type == KVR_VALUE_STRING ? "the string " : "";
    const char *quote = value.type <= KVR_VALUE_STRING ? "'" : "";
    return kvr_fail(error, KVR_EINVAL, "expected %s, found %s%s%.*s%s", what, lead, quote,
                    shown(value.text), value.text.data ? value.text.data : "", quote);
}

static bool may_be(kvr_value value, kvr_value_type type) {
    return value.type == type || value.type == KVR_VALUE_WORD;
}

kvr_status kvr_value_to_string(kvr_value value, char **string, kvr_error *error) {
    if (!may_be(value, KVR_VALUE_STRING)) {
        return expected("a string", value, error);
    }
    if (value.text.size > KVR_MAX_NAME_BYTES) {
        return kvr_fail(error, KVR_EINVAL, "longer than the limit of %d bytes", KVR_MAX_NAME_BYTES);
    }
    if (value.text.size > 0 && memchr(value.text.data, '\0', value.text.size)) {
        return kvr_fail(error, KVR_EINVAL, "holds a zero byte");
    }
    char *copy = kvr_text_dup(value.text);
    if (!copy) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    free(*string);
    *string = copy;
    return KVR_OK;
}

kvr_status kvr_value_to_number(kvr_value value, double *number, kvr_error *error) {
    char digits[64] = "";
    if (may_be(value, KVR_VALUE_NUMBER) && value.text.size > 0 && value.text.size < sizeof digits) {
        memcpy(digits, value.text.data, value.text.size);
        char *end;
        double read = strtod(digits, &end);
        if (end == digits + value.text.size && read >= 0 && read <= LARGEST_NUMBER) {
            *number = read;
            return KVR_OK;
        }
    }
    return expected("a number from 0 to 1e9", value, error);
}

kvr_status kvr_tier_parse(kvr_text name, kvr_tier *tier, kvr_error *error) {
    for (*tier = KVR_TIER_GPU; *tier < KVR_TIER_COUNT; (*tier)++) {
        if (kvr_text_is(name, kvr_tier_name(*tier))) {
            return KVR_OK;
        }
    }
    return expected("a tier: gpu, cpu, disk or external", (kvr_value){KVR_VALUE_WORD, name}, error);
}

kvr_status kvr_put_by_tier(void *field, kvr_text key, kvr_value value, kvr_error *error) {
    kvr_tier tier;
    kvr_status status = kvr_tier_parse(key, &tier, error);
    return status == KVR_OK ? kvr_value_to_number(value, (double *)field + tier, error) : status;
}

static kvr_status set_integer(const kvr_field *field, void *place, kvr_value value,
                              kvr_error *error) {
    bool wide = field->type == KVR_FIELD_U64;
    uint64_t most = field->most ? field->most : wide ? UINT64_MAX : UINT32_MAX;
    uint64_t number;
    if (!may_be(value, KVR_VALUE_NUMBER) || !kvr_text_to_u64(value.text, &number) ||
        number > most) {
        kvr_error what;
        kvr_error_set(&what, "a whole number from 0 to %" PRIu64, most);
        return expected(what.message, value, error);
    }
    if (wide) {
        *(uint64_t *)place = number;
    } else {
        *(uint32_t *)place = (uint32_t)number;
    }
    return KVR_OK;
}

static kvr_status set_switch(const kvr_field *field, bool *on, kvr_value value, kvr_error *error) {
    bool plain = field->type == KVR_FIELD_BOOL;
    const char *no = plain ? "false" : field->words[0];
    const char *yes = plain ? "true" : field->words[1];
    if (may_be(value, plain ? KVR_VALUE_BOOL : KVR_VALUE_STRING) &&
        (kvr_text_is(value.text, no) || kvr_text_is(value.text, yes))) {
        *on = kvr_text_is(value.text, yes);
        return KVR_OK;
    }
    kvr_error what;
    kvr_error_set(&what, plain ? "%s or %s" : "'%s' or '%s'", no, yes);
    return expected(what.message, value, error);
}

static kvr_status set_string(const kvr_field *field, char **string, kvr_value value,
                             kvr_error *error) {
    kvr_status status = kvr_value_to_string(value, string, error);
    return status == KVR_OK && field->check ? field->check(*string, error) : status;
}

kvr_status kvr_field_set(const kvr_field *field, void *object, kvr_text key, kvr_value value,
                         kvr_error *error) {
    void *place = (char *)object + field->offset;
    if (field->type == KVR_FIELD_MAP && !key.data) {
        return expected("a map of names to values", value, error);
    }
    if (field->type != KVR_FIELD_MAP && key.data) {
        return kvr_fail(error, KVR_EINVAL, "it has no entries");
    }
    switch (field->type) {
    case KVR_FIELD_STRING:
        return set_string(field, place, value, error);
    case KVR_FIELD_U32:
    case KVR_FIELD_U64:
        return set_integer(field, place, value, error);
    case KVR_FIELD_NUMBER:
        return kvr_value_to_number(value, place, error);
    case KVR_FIELD_BOOL:
    case KVR_FIELD_CHOICE:
        return set_switch(field, place, value, error);
    default:
        return field->put(place, key, value, error);
    }
}

bool kvr_field_equal(const kvr_field *field, const void *a, const void *b) {
    const void *x = (const char *)a + field->offset;
    const void *y = (const char *)b + field->offset;
    switch (field->type) {
    case KVR_FIELD_STRING:
        return kvr_same_string(*(char *const *)x, *(char *const *)y);
    case KVR_FIELD_U32:
        return *(const uint32_t *)x == *(const uint32_t *)y;
    case KVR_FIELD_U64:
        return *(const uint64_t *)x == *(const uint64_t *)y;
    case KVR_FIELD_NUMBER:
        return *(const double *)x == *(const double *)y;
    default:
        return *(const bool *)x == *(const bool *)y;
    }
}

void kvr_fields_free(kvr_fields fields, void *object) {
    for (size_t i = 0; i < fields.count; i++) {
        if (fields.items[i].type == KVR_FIELD_STRING) {
            free(*(char **)(void *)((char *)object + fields.items[i].offset));
        }
    }
}
