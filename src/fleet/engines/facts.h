/* facts.h: what an engine says about itself, and reading it from the engine's replies. */
#ifndef KVR_PROBE_FACTS_H
#define KVR_PROBE_FACTS_H

#include "core/base/array.h"
#include "io/net/address.h"

enum { KVR_MAX_ENGINE_MODELS = 4096, KVR_MAX_ENGINE_RANKS = 1024 };

typedef enum { KVR_ENGINE_OTHER, KVR_ENGINE_VLLM, KVR_ENGINE_SGLANG } kvr_engine_kind;

/* An entry of /v1/models. */
typedef struct {
    char *name;
    char *parent; /* NULL, unless it is an adapter */
    char *json;   /* the whole entry, as the engine wrote it */
} kvr_served_model;

/* Its strings are NULL unless the engine named them. */
typedef struct {
    uint32_t dp_rank;
    char *endpoint; /* ready to connect to: a wildcard has become the engine's host */
    char *replay_endpoint;
    char *topic;
} kvr_engine_rank;

/* Zeroed, it is empty. */
typedef struct {
    kvr_engine_kind kind;
    KVR_ARRAY(kvr_served_model) models;
    KVR_ARRAY(kvr_engine_rank) ranks;
    bool connects_out; /* it has events, but sends them to an address instead of listening */
    bool renders;      /* its /render routes give tokens */
    bool tokenizes;    /* its /tokenize does */
} kvr_facts;

void kvr_facts_free(kvr_facts *facts);
bool kvr_facts_equal(const kvr_facts *a, const kvr_facts *b);

/* The first name that is no adapter's, or NULL. Later ones are aliases, or other models. */
const char *kvr_facts_model(const kvr_facts *facts);

/* How X-data-parallel-rank names a rank. vLLM counts from the first rank behind this URL, which
 * under external or hybrid load balancing is not the one that its events and metrics call 0. */
uint32_t kvr_facts_header_rank(const kvr_facts *facts, uint32_t dp_rank);

/* Each adds what one reply says: /v1/models, vLLM's /kv_event_sources, SGLang's /server_info.
 * A failure can leave part of it added. `host` is the engine's. */
kvr_status kvr_facts_read_models(kvr_facts *facts, kvr_text text, kvr_error *error);
kvr_status kvr_facts_read_sources(kvr_facts *facts, kvr_text text, const char *host,
                                  kvr_error *error);
kvr_status kvr_facts_read_server_info(kvr_facts *facts, kvr_text text, const char *host,
                                      kvr_error *error);

/* Finds the rank, or adds it with no endpoint. NULL past the limit, or if memory ran out. */
kvr_engine_rank *kvr_facts_rank(kvr_facts *facts, uint32_t dp_rank);

#endif
