/* A registration as JSON: the body of POST /register, and its form in a snapshot. */
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/spec.h"
#include "io/json/reader.h"
#include "io/json/writer.h"

enum { MOST_SEARCHED = 64 }; /* keys of a body that are searched for a typo */

typedef struct {
    kvr_json json;
    kvr_spec *spec;
    kvr_buf storage;
} reader;

static kvr_value read_value(reader *in) {
    kvr_json_type type = kvr_json_peek(&in->json);
    if (type == KVR_JSON_STRING) {
        return (kvr_value){KVR_VALUE_STRING, kvr_json_text(&in->json, &in->storage)};
    }
    kvr_text raw = kvr_json_skip(&in->json);
    if (type == KVR_JSON_NUMBER || type == KVR_JSON_BOOL) {
        return (kvr_value){type == KVR_JSON_BOOL ? KVR_VALUE_BOOL : KVR_VALUE_NUMBER, raw};
    }
    return (kvr_value){KVR_VALUE_OTHER,
                       kvr_text_of(type == KVR_JSON_ARRAY ? "an array" : "an object")};
}

static kvr_status read_scalar(reader *in, const kvr_field *field, kvr_text key, kvr_error *error) {
    kvr_error cause;
    kvr_status status = kvr_spec_assign(in->spec, field, key, read_value(in), &cause);
    if (status != KVR_OK) {
        key.size = KVR_MIN(key.size, (size_t)KVR_JSON_MAX_ESCAPED_NAME);
        kvr_error_set(error, "%s%s%.*s: %s", field->name, key.data ? "." : "", KVR_TEXT_ARG(key),
                      cause.message);
    }
    return status;
}

static kvr_status read_field(reader *in, const kvr_field *field, kvr_error *error) {
    if (field->type != KVR_FIELD_MAP || kvr_json_peek(&in->json) != KVR_JSON_OBJECT) {
        return read_scalar(in, field, (kvr_text){0}, error);
    }
    kvr_status status = KVR_OK;
    kvr_json_object(&in->json);
    for (kvr_text key; status == KVR_OK && kvr_json_member(&in->json, &key);) {
        status = kvr_json_null(&in->json) ? KVR_OK : read_scalar(in, field, key, error);
    }
    return status;
}

kvr_status kvr_spec_read_json(kvr_spec *spec, kvr_text json, kvr_error *error) {
    reader in = {.spec = spec};
    kvr_json_start(&in.json, json);
    kvr_json_skip(&in.json);
    if (kvr_json_finish(&in.json, error) != KVR_OK) {
        return KVR_EIO;
    }
    kvr_status status = KVR_OK;
    kvr_json_start(&in.json, json);
    kvr_json_object(&in.json);
    for (kvr_text name; status == KVR_OK && kvr_json_member(&in.json, &name);) {
        /* The short names are for people. In a Dynamo client's body they would mean nothing. */
        const kvr_field *field = kvr_fields_find(kvr_spec_fields, name, NULL);
        if (!field || !kvr_text_is(name, field->name)) {
            kvr_json_skip(&in.json);
        } else if (!kvr_json_null(&in.json)) {
            status = read_field(&in, field, error);
        }
    }
    kvr_buf_free(&in.storage);
    return status == KVR_OK ? kvr_json_finish(&in.json, error) : status;
}

bool kvr_spec_find_typo(kvr_text json, kvr_error *warning) {
    kvr_json in;
    kvr_json_start(&in, json);
    kvr_json_object(&in);
    kvr_text name;
    for (size_t seen = 0; seen < MOST_SEARCHED && kvr_json_member(&in, &name); seen++) {
        const char *close = kvr_fields_suggest(kvr_spec_fields, name);
        const kvr_field *meant =
            close ? kvr_fields_find(kvr_spec_fields, kvr_text_of(close), NULL) : NULL;
        if (meant && !kvr_text_is(name, meant->name)) {
            kvr_error_set(warning, "ignored the field '%.*s'; did you mean '%s'?",
                          KVR_TEXT_ARG(name), meant->name);
            return true;
        }
        kvr_json_skip(&in);
    }
    return false;
}

static void write_scalar(kvr_buf *out, const kvr_field *field, const kvr_spec *spec) {
    const void *place = (const char *)spec + field->offset;
    kvr_json_key(out, field->name);
    if (field->type == KVR_FIELD_STRING) {
        kvr_json_put_string(out, *(char *const *)place);
    } else if (field->type == KVR_FIELD_U32) {
        kvr_json_put_u64(out, *(const uint32_t *)place);
    } else if (field->type == KVR_FIELD_U64) {
        kvr_json_put_u64(out, *(const uint64_t *)place);
    } else if (field->type == KVR_FIELD_CHOICE) {
        kvr_json_put_string(out, field->words[*(const bool *)place]);
    } else {
        kvr_json_put_bool(out, *(const bool *)place);
    }
}

void kvr_labels_write_json(const kvr_labels *labels, kvr_buf *out) {
    kvr_json_open(out, '{');
    for (size_t i = 0; i < labels->count; i++) {
        kvr_json_put_text(kvr_json_text_key(out, labels->items[i].name), labels->items[i].value);
    }
    kvr_json_close(out, '}');
}

static bool is_given(const kvr_spec *spec, const kvr_field *field) {
    static const kvr_spec empty;
    if (field->offset == offsetof(kvr_spec, instance_id)) {
        return spec->has_instance_id;
    }
    if (field->offset == offsetof(kvr_spec, dp_rank)) {
        return spec->has_dp_rank;
    }
    return field->type != KVR_FIELD_MAP && !kvr_field_equal(field, spec, &empty);
}

void kvr_spec_write_json(const kvr_spec *spec, kvr_buf *out) {
    kvr_json_open(out, '{');
    for (size_t i = 0; i < kvr_spec_fields.count; i++) {
        if (is_given(spec, &kvr_spec_fields.items[i])) {
            write_scalar(out, &kvr_spec_fields.items[i], spec);
        }
    }
    kvr_labels_write_json(&spec->labels, kvr_json_key(out, "labels"));
    kvr_json_open(kvr_json_key(out, "expiry_s"), '{');
    for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
        if (spec->options.expiry_s[tier] > 0) {
            kvr_json_put_double(kvr_json_key(out, kvr_tier_name(tier)),
                                spec->options.expiry_s[tier]);
        }
    }
    kvr_json_close(out, '}');
    kvr_json_close(out, '}');
}
