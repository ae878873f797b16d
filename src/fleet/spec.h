/* spec.h: a registration. One table of fields serves POST /register, --worker, the configuration
 * and snapshots, so that all of them take the same names and make the same checks. */
#ifndef KVR_FLEET_SPEC_H
#define KVR_FLEET_SPEC_H

#include "core/base/array.h"
#include "fleet/engines/facts.h"
#include "io/options/fields.h"

/* Who asked for a worker, and so who may take it away again. */
typedef enum {
    KVR_ORIGIN_API,
    KVR_ORIGIN_FLAG,
    KVR_ORIGIN_CONFIG,
    KVR_ORIGIN_DNS,
    KVR_ORIGIN_TOPIC, /* the engine itself, by connecting */
    KVR_ORIGIN_KUBERNETES
} kvr_origin;

/* "api", "flag", "config", "dns", "topic" or "kubernetes". */
const char *kvr_origin_name(kvr_origin origin);

/* "both", "prefill" or "decode". */
const char *kvr_spec_role_name(kvr_role role);

/* "nixl", "mooncake" or "sglang". */
const char *kvr_connector_name(kvr_connector connector);

/* Sorted by name. Their texts have terminators. */
typedef KVR_ARRAY(kvr_pair) kvr_labels;

/* Zeroed, it is empty. It owns its strings, which are NULL unless given. With a `url` and no
 * `dp_rank` it stands for every rank that the engine turns out to have; otherwise for one rank. */
typedef struct {
    kvr_origin origin;
    bool has_instance_id;
    bool has_dp_rank;
    bool bind;  /* listen at `endpoint`, for an engine that connects out */
    bool drain; /* it starts drained */
    uint64_t instance_id;
    uint32_t dp_rank;
    uint32_t block_size; /* only shown, until the events give one */
    uint64_t capacity_tokens;
    char *url;
    char *model_name;
    char *routing_group;
    char *endpoint;
    char *replay_endpoint;
    char *topic;
    char *key_file;
    char *ca_file;
    char *role;      /* a kvr_spec_role_name */
    char *connector; /* a kvr_connector_name */
    uint32_t bootstrap_port;
    char *store;      /* workers that name the same one share the blocks of `store_tier` */
    char *store_tier; /* NULL is "external" */
    kvr_labels labels;
    kvr_rank_options options;
} kvr_spec;

typedef KVR_ARRAY(kvr_spec) kvr_specs;

extern const kvr_fields kvr_spec_fields;

/* kvr_field_set, for one of kvr_spec_fields. */
kvr_status kvr_spec_assign(kvr_spec *spec, const kvr_field *field, kvr_text key, kvr_value value,
                           kvr_error *error);

/* Every function that fills a spec can leave it partly filled, so always free it. */
void kvr_spec_free(kvr_spec *spec);
void kvr_specs_free(kvr_specs *specs);

/* `copy` must be empty. False if memory ran out. */
bool kvr_spec_copy(kvr_spec *copy, const kvr_spec *spec);

bool kvr_spec_equal(const kvr_spec *a, const kvr_spec *b);

/* An id that depends only on `name`, so that replicas agree on it. */
uint64_t kvr_derive_instance_id(const char *name);

/* The given id, or else the one derived from the URL. */
uint64_t kvr_spec_instance_id(const kvr_spec *spec);

/* The given routing group, or else "default". */
const char *kvr_spec_group(const kvr_spec *spec);

/* The given one, or else `otherwise`. */
kvr_role kvr_spec_role(const kvr_spec *spec, kvr_role otherwise);
kvr_tier kvr_spec_store_tier(const kvr_spec *spec, kvr_tier otherwise);
kvr_connector kvr_spec_connector(const kvr_spec *spec, kvr_connector otherwise);

/* Reads "URL[,name=value]...", as in "http://a:8000,events=tcp://a:5557,labels.zone=east". */
kvr_status kvr_spec_parse(kvr_spec *spec, kvr_text text, kvr_error *error);

/* Sets one field from its text, as kvr_spec_parse does: kvr_spec_set(&spec, "url", url, error). */
kvr_status kvr_spec_set(kvr_spec *spec, const char *name, kvr_text value, kvr_error *error);

/* Reads /register's body, and ignores unknown fields. KVR_EIO if it is not JSON, and KVR_EINVAL if
 * a field has the wrong type. */
kvr_status kvr_spec_read_json(kvr_spec *spec, kvr_text json, kvr_error *error);

/* True if a body that was read has a key that is nearly a field's name, and so was ignored
 * though it was surely meant. `warning` names the first. */
bool kvr_spec_find_typo(kvr_text json, kvr_error *warning);

/* Appends an object that kvr_spec_read_json takes back, with every field but `origin`. */
void kvr_spec_write_json(const kvr_spec *spec, kvr_buf *out);
void kvr_labels_write_json(const kvr_labels *labels, kvr_buf *out);

/* KVR_ENOTFOUND if a field that it needs is missing, and KVR_EINVAL for a bad address. */
kvr_status kvr_spec_check(const kvr_spec *spec, kvr_error *error);

#endif
