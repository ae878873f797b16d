#include "fleet/spec.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/cut.h"
#include "core/base/hash.h"
#include "core/base/sorted.h"
#include "core/base/status.h"
#include "io/net/address.h"
#include "io/zmq/sockets.h"

/* A derived id has at most 14 digits, which every JSON and Lua reader keeps exact. */
enum { DERIVED_ID_BITS = 46 };

const char *kvr_origin_name(kvr_origin origin) {
    static const char *const names[] = {"api", "flag", "config", "dns", "topic", "kubernetes"};
    return names[origin];
}

static const char *const role_names[] = {"both", "prefill", "decode", NULL};
static const char *const connector_names[] = {"nixl", "mooncake", "sglang", NULL};
static const char *const store_tier_names[] = {"cpu", "disk", "external", NULL};

const char *kvr_spec_role_name(kvr_role role) {
    return role_names[role];
}

const char *kvr_connector_name(kvr_connector connector) {
    return connector_names[connector];
}

/* The position of `word`, or of the closing NULL. */
static size_t position_of(const char *const *names, const char *word) {
    size_t at = 0;
    while (names[at] && strcmp(names[at], word) != 0) {
        at++;
    }
    return at;
}

static kvr_status check_word(const char *const names[4], const char *word, kvr_error *error) {
    return names[position_of(names, word)]
               ? KVR_OK
               : kvr_fail(error, KVR_EINVAL, "expected %s, %s or %s, found '%.60s'", names[0],
                          names[1], names[2], word);
}

static kvr_status check_role(const char *word, kvr_error *error) {
    return check_word(role_names, word, error);
}

static kvr_status check_connector(const char *word, kvr_error *error) {
    return check_word(connector_names, word, error);
}

static kvr_status check_store_tier(const char *word, kvr_error *error) {
    return check_word(store_tier_names, word, error);
}

kvr_tier kvr_spec_store_tier(const kvr_spec *spec, kvr_tier otherwise) {
    return spec->store_tier
               ? (kvr_tier)(KVR_TIER_CPU + position_of(store_tier_names, spec->store_tier))
               : otherwise;
}

kvr_role kvr_spec_role(const kvr_spec *spec, kvr_role otherwise) {
    return spec->role ? (kvr_role)position_of(role_names, spec->role) : otherwise;
}

kvr_connector kvr_spec_connector(const kvr_spec *spec, kvr_connector otherwise) {
    return spec->connector ? (kvr_connector)position_of(connector_names, spec->connector)
                           : otherwise;
}

static void free_label(kvr_pair label) {
    free((void *)label.name.data);
    free((void *)label.value.data);
}

/* Takes `label` over if it succeeds. */
static kvr_status insert_label(kvr_labels *labels, kvr_pair label, kvr_error *error) {
    size_t at = 0;
    while (at < labels->count && strcmp(labels->items[at].name.data, label.name.data) < 0) {
        at++;
    }
    if (at < labels->count && kvr_text_equal(labels->items[at].name, label.name)) {
        free_label(labels->items[at]);
        labels->items[at] = label;
        return KVR_OK;
    }
    if (labels->count == KVR_MAX_LABELS) {
        return kvr_fail(error, KVR_EINVAL, "more than the limit of %d labels", KVR_MAX_LABELS);
    }
    if (!KVR_RESERVE(*labels, labels->count + 1)) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    KVR_INSERT(*labels, at, label);
    return KVR_OK;
}

/* The JSON reader decodes only short names, so one that needs escapes might not read back. */
static bool is_label_name(kvr_text name) {
    bool plain = true;
    for (size_t i = 0; plain && i < name.size; i++) {
        plain = (unsigned char)name.data[i] >= ' ' && name.data[i] != '"' && name.data[i] != '\\';
    }
    return plain;
}

static kvr_status put_label(void *labels, kvr_text key, kvr_value value, kvr_error *error) {
    if (!is_label_name(key)) {
        return kvr_fail(error, KVR_EINVAL,
                        "a label's name cannot hold a quote, a backslash or a control character");
    }
    char *name = NULL;
    char *text = NULL;
    kvr_status status = kvr_value_to_string((kvr_value){KVR_VALUE_STRING, key}, &name, error);
    if (status == KVR_OK) {
        status = kvr_value_to_string(value, &text, error);
    }
    kvr_pair label = {kvr_text_of(name), kvr_text_of(text)};
    if (name && text) {
        status = insert_label(labels, label, error);
    }
    if (status != KVR_OK) {
        free_label(label);
    }
    return status;
}

#define FIELD(field, kind) .name = #field, .type = KVR_FIELD_##kind, .offset = AT(field)
#define OPTION(key, kind, field)                                                                   \
    .name = (key), .type = KVR_FIELD_##kind, .offset = AT(options.field)
#define AT(field) offsetof(kvr_spec, field)

static const kvr_field fields[] = {
    {FIELD(instance_id, U64)},
    {FIELD(dp_rank, U32)},
    {FIELD(url, STRING)},
    {FIELD(model_name, STRING), .alias = "model"},
    {FIELD(routing_group, STRING)},
    {FIELD(endpoint, STRING), .alias = "events"},
    {FIELD(replay_endpoint, STRING), .alias = "replay"},
    {FIELD(bind, BOOL)},
    {FIELD(topic, STRING)},
    {FIELD(key_file, STRING)},
    {FIELD(ca_file, STRING)},
    {FIELD(role, STRING), .check = check_role},
    {FIELD(connector, STRING), .check = check_connector},
    {FIELD(bootstrap_port, U32), .most = UINT16_MAX},
    {FIELD(store, STRING)},
    {FIELD(store_tier, STRING), .check = check_store_tier},
    {FIELD(block_size, U32), .most = KVR_MAX_BLOCK_TOKENS},
    {FIELD(capacity_tokens, U64)},
    {FIELD(drain, BOOL)},
    {FIELD(labels, MAP), .put = put_label},
    {OPTION("copies", CHOICE, copies_as_set), .words = {"count", "set"}},
    {OPTION("clear", CHOICE, clear_gpu_only), .words = {"all", "gpu"}},
    {OPTION("lookahead", BOOL, lookahead)},
    {OPTION("offload_chunk_tokens", U32, offload_chunk_tokens), .most = KVR_MAX_BLOCK_TOKENS},
    {OPTION("expiry_s", MAP, expiry_s), .put = kvr_put_by_tier},
};

const kvr_fields kvr_spec_fields = {fields, KVR_COUNT(fields)};

kvr_status kvr_spec_assign(kvr_spec *spec, const kvr_field *field, kvr_text key, kvr_value value,
                           kvr_error *error) {
    spec->has_instance_id |= field->offset == AT(instance_id);
    spec->has_dp_rank |= field->offset == AT(dp_rank);
    while (field->offset == AT(url) && value.text.size > sizeof "http://" &&
           value.text.data[value.text.size - 1] == '/') {
        value.text.size--;
    }
    return kvr_field_set(field, spec, key, value, error);
}

void kvr_spec_free(kvr_spec *spec) {
    kvr_fields_free(kvr_spec_fields, spec);
    for (size_t i = 0; i < spec->labels.count; i++) {
        free_label(spec->labels.items[i]);
    }
    free(spec->labels.items);
    *spec = (kvr_spec){0};
}

void kvr_specs_free(kvr_specs *specs) {
    for (size_t i = 0; i < specs->count; i++) {
        kvr_spec_free(&specs->items[i]);
    }
    free(specs->items);
    *specs = (kvr_specs){0};
}

bool kvr_spec_copy(kvr_spec *copy, const kvr_spec *spec) {
    bool ok = true;
    *copy = *spec;
    copy->labels = (kvr_labels){0};
    for (size_t i = 0; i < KVR_COUNT(fields); i++) {
        char **string = (void *)((char *)copy + fields[i].offset);
        if (fields[i].type == KVR_FIELD_STRING && *string) {
            *string = strdup(*string);
            ok = ok && *string;
        }
    }
    for (size_t i = 0; ok && i < spec->labels.count; i++) {
        kvr_pair label = spec->labels.items[i];
        kvr_value value = {KVR_VALUE_STRING, label.value};
        ok = put_label(&copy->labels, label.name, value, NULL) == KVR_OK;
    }
    return ok;
}

static bool same_maps(const kvr_spec *a, const kvr_spec *b) {
    bool same = a->labels.count == b->labels.count;
    for (size_t i = 0; same && i < a->labels.count; i++) {
        same = kvr_text_equal(a->labels.items[i].name, b->labels.items[i].name) &&
               kvr_text_equal(a->labels.items[i].value, b->labels.items[i].value);
    }
    for (size_t tier = 0; same && tier < KVR_TIER_COUNT; tier++) {
        same = a->options.expiry_s[tier] == b->options.expiry_s[tier];
    }
    return same;
}

bool kvr_spec_equal(const kvr_spec *a, const kvr_spec *b) {
    bool same = a->has_instance_id == b->has_instance_id && a->has_dp_rank == b->has_dp_rank;
    for (size_t i = 0; same && i < KVR_COUNT(fields); i++) {
        same = fields[i].type == KVR_FIELD_MAP || kvr_field_equal(&fields[i], a, b);
    }
    return same && same_maps(a, b);
}

uint64_t kvr_derive_instance_id(const char *name) {
    return kvr_hash(name, strlen(name), 0) >> (64 - DERIVED_ID_BITS);
}

uint64_t kvr_spec_instance_id(const kvr_spec *spec) {
    bool given = spec->has_instance_id || !spec->url;
    return given ? spec->instance_id : kvr_derive_instance_id(spec->url);
}

const char *kvr_spec_group(const kvr_spec *spec) {
    return spec->routing_group && *spec->routing_group ? spec->routing_group : "default";
}

static kvr_status set_word(kvr_spec *spec, kvr_text path, kvr_text word, kvr_error *error) {
    kvr_text key = path;
    const kvr_field *field = kvr_fields_find(kvr_spec_fields, kvr_text_cut(&key, '.'), error);
    if (!field) {
        return KVR_EINVAL;
    }
    if (field->type == KVR_FIELD_MAP && !key.data) {
        return kvr_fail(error, KVR_EINVAL, "write each entry as %s.NAME=VALUE", field->name);
    }
    if (!word.data && field->type != KVR_FIELD_BOOL) {
        return kvr_fail(error, KVR_EINVAL, "%s needs a value: %s=...", field->name, field->name);
    }
    kvr_error cause;
    kvr_value value = {KVR_VALUE_WORD, word.data ? word : kvr_text_of("true")};
    kvr_status status = kvr_spec_assign(spec, field, key, value, &cause);
    return status == KVR_OK
               ? status
               : kvr_fail(error, status, "%.*s: %s", KVR_TEXT_ARG(path), cause.message);
}

kvr_status kvr_spec_set(kvr_spec *spec, const char *name, kvr_text value, kvr_error *error) {
    return set_word(spec, kvr_text_of(name), value, error);
}

static kvr_text trimmed(kvr_text text) {
    while (text.size > 0 && text.data[0] == ' ') {
        text = (kvr_text){text.data + 1, text.size - 1};
    }
    while (text.size > 0 && text.data[text.size - 1] == ' ') {
        text.size--;
    }
    return text;
}

kvr_status kvr_spec_parse(kvr_spec *spec, kvr_text text, kvr_error *error) {
    kvr_status status = KVR_OK;
    for (bool first = true; status == KVR_OK && text.data; first = false) {
        kvr_text item = trimmed(kvr_text_cut(&text, ','));
        kvr_text word = item;
        kvr_text name = kvr_text_cut(&word, '=');
        bool is_url = first && (!word.data || (name.size > 0 && memchr(name.data, ':', name.size)));
        if (!first && !word.data && memchr(item.data, ':', item.size)) {
            return kvr_fail(error, KVR_EINVAL, "it has two addresses; give each worker by itself");
        }
        status =
            is_url ? kvr_spec_set(spec, "url", item, error) : set_word(spec, name, word, error);
    }
    return status;
}

static const char *missing_field(const kvr_spec *spec) {
    if (spec->bind && !spec->endpoint) {
        return "endpoint: missing, and `bind` needs one to listen at";
    }
    if (spec->store_tier && !spec->store) {
        return "store: missing, and `store_tier` needs one";
    }
    if (spec->url) {
        return NULL;
    }
    if (!spec->has_instance_id) {
        return "instance_id: missing, and there is no url to derive it from";
    }
    if (!spec->model_name) {
        return "model_name: missing, and there is no url to ask for it";
    }
    return spec->endpoint ? NULL : "endpoint: missing, and there is no url to ask for it";
}

kvr_status kvr_spec_check(const kvr_spec *spec, kvr_error *error) {
    const char *missing = missing_field(spec);
    if (missing) {
        return kvr_fail(error, KVR_ENOTFOUND, "%s", missing);
    }
    kvr_url url;
    kvr_error cause;
    if (spec->url && kvr_url_parse(kvr_text_of(spec->url), &url, &cause) != KVR_OK) {
        return kvr_fail(error, KVR_EINVAL, "url: %s", cause.message);
    }
    if (spec->endpoint && kvr_endpoint_check(spec->endpoint, spec->bind, &cause) != KVR_OK) {
        return kvr_fail(error, KVR_EINVAL, "endpoint: %s", cause.message);
    }
    if (spec->replay_endpoint &&
        kvr_endpoint_check(spec->replay_endpoint, false, &cause) != KVR_OK) {
        return kvr_fail(error, KVR_EINVAL, "replay_endpoint: %s", cause.message);
    }
    if (spec->ca_file && !spec->url) {
        return kvr_fail(error, KVR_EINVAL, "ca_file: there is no url to verify");
    }
    if (spec->ca_file && kvr_url_set_ca_file(&url, spec->ca_file, &cause) != KVR_OK) {
        return kvr_fail(error, KVR_EINVAL, "ca_file: %s", cause.message);
    }
    if (spec->key_file && !spec->url) {
        return kvr_fail(error, KVR_EINVAL, "key_file: there is no url to send the key to");
    }
    return KVR_OK;
}
