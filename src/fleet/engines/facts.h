/* facts.h: what an engine says about itself. Each engine's file reads its own routes into these. */
#ifndef KVR_FLEET_ENGINES_FACTS_H
#define KVR_FLEET_ENGINES_FACTS_H

#include "core/base/array.h"
#include "io/json/reader.h"
#include "io/net/address.h"

enum { KVR_MAX_ENGINE_MODELS = 4096, KVR_MAX_ENGINE_RANKS = 1024 };

/* An index into the table of traits; see kvr_traits_of. */
typedef enum {
    KVR_ENGINE_OTHER,
    KVR_ENGINE_VLLM,
    KVR_ENGINE_VLLM_RUST,
    KVR_ENGINE_SGLANG,
    KVR_ENGINE_TRTLLM,
    KVR_ENGINE_LLAMACPP,
    KVR_ENGINE_OLLAMA
} kvr_engine_kind;

/* The protocol by which a prefill worker hands its KV to a decode worker. */
typedef enum { KVR_CONNECTOR_NIXL, KVR_CONNECTOR_MOONCAKE, KVR_CONNECTOR_SGLANG } kvr_connector;

/* An entry of /v1/models. */
typedef struct {
    char *name;
    char *parent; /* NULL, unless it is an adapter */
    char *root;   /* NULL, or the path of its weights */
    char *json;   /* the whole entry, as the engine wrote it */
} kvr_served_model;

/* Its strings are NULL unless the engine named them. */
typedef struct {
    uint32_t dp_rank;
    char *endpoint; /* ready to connect to: a wildcard has become the engine's host */
    char *replay_endpoint;
    char *topic;
} kvr_engine_rank;

/* Zeroed, it is empty. A number that is 0 is unknown. */
typedef struct {
    kvr_engine_kind kind;
    KVR_ARRAY(kvr_served_model) models;
    KVR_ARRAY(kvr_engine_rank) ranks;
    uint64_t max_model_len;
    kvr_role role;
    uint32_t bootstrap_port;
    bool connects_out;       /* it sends its events to an address instead of listening, or it may */
    bool renders;            /* its /render routes give tokens */
    bool tokenizes;          /* its /tokenize does */
    bool caches_nothing;     /* its prefix cache is off */
    bool has_many_frontends; /* several HTTP processes answer, each with its own start time */
    bool sessions_steer_eviction; /* so a session id is not the router's to set */
} kvr_facts;

void kvr_facts_free(kvr_facts *facts);
bool kvr_facts_equal(const kvr_facts *a, const kvr_facts *b);

/* The first name that is no adapter's, or NULL. Later ones are aliases, or other models. */
const char *kvr_facts_model(const kvr_facts *facts);

/* The entry with this name, or NULL. */
const kvr_served_model *kvr_facts_find_model(const kvr_facts *facts, kvr_text name);

/* How X-data-parallel-rank names a rank. Some engines count from the first rank behind their URL,
 * which under external or hybrid load balancing is not the one that events and metrics call 0. */
uint32_t kvr_facts_header_rank(const kvr_facts *facts, uint32_t dp_rank);

/* Reads /v1/models, as a kvr_facts_route does. */
kvr_status kvr_facts_read_models(kvr_facts *facts, kvr_text reply, const char *host,
                                 kvr_error *error);

/* Finds the rank, or adds it with no endpoint. NULL past the limit, or if memory ran out. */
kvr_engine_rank *kvr_facts_rank(kvr_facts *facts, uint32_t dp_rank);

/* ---- For the engines' readers. Each frees what `field` held, and fails by rejecting `json` ----
 */

/* An empty text leaves `field` NULL. */
void kvr_facts_set_string(kvr_json *json, char **field, kvr_text text);
void kvr_facts_read_string(kvr_json *json, char **field);

/* "tcp://HOST:PORT", or NULL if `port` is no port. */
void kvr_facts_set_endpoint(kvr_json *json, char **field, const char *host, uint64_t port);

/* Whether an endpoint's host stands for every interface. IPv6 may have its brackets. */
bool kvr_is_wildcard_host(kvr_text host);

#endif
