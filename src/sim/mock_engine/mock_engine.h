/* mock_engine.h: a simulated vLLM on real sockets, for the demo and for tests.
 *
 * It has vLLM's HTTP routes, event stream and prefix cache, and no model: every reply is the same
 * sentence. Its ports are on the host of `address` alone. */
#ifndef KVR_SIM_MOCK_ENGINE_MOCK_ENGINE_H
#define KVR_SIM_MOCK_ENGINE_MOCK_ENGINE_H

#include "fleet/events/publisher.h"
#include "io/http/server.h"

enum { KVR_MOCK_ENGINE_MAX_RANKS = 16, KVR_MOCK_ENGINE_MAX_ADAPTERS = 16 };

typedef struct kvr_mock_engine kvr_mock_engine;

/* The engine reads these through the caller's pointer, and its strings too. */
typedef struct {
    const char *model;
    kvr_address address;
    uint32_t ranks;
    uint32_t block_size;
    uint32_t blocks;
    uint32_t host_blocks; /* a second tier, which gets a copy of every block */
    uint32_t max_model_len;
    uint32_t replay_batches;
    uint32_t event_ports[KVR_MOCK_ENGINE_MAX_RANKS]; /* 0 takes a free one */
    uint32_t replay_ports[KVR_MOCK_ENGINE_MAX_RANKS];
    bool events;
    bool replay;

    /* The rest may change while it runs. */
    const char *adapters[KVR_MOCK_ENGINE_MAX_ADAPTERS]; /* NULL where unused */
    const char *api_key;                                /* if set, the /v1 routes need it */
    bool discovery;                                     /* these four say which routes it has */
    bool render;
    bool tokenize;
    bool metrics;
    bool healthy;
    bool paused;          /* requests are taken, and a stream gets its head, but no token comes */
    bool hang;            /* as `paused`, but not even a head comes */
    uint32_t fail_status; /* if set, every inference request fails with it */
    bool fail_in_stream;  /* a stream then gets 200 and its opening chunk, and an error event */
    bool echo_session;    /* GPU stores carry their request's session id, as from vLLM 0.32 */
    bool nixl;            /* it honours kv_transfer_params, as either side of a pair */
    double lease_s;       /* how long it holds a remote prefill's blocks for a decoder */
    double tokenize_ms;
    double prefill_ms;
    double prefill_us_per_token; /* that is not cached */
    double token_ms;
    /* If set, sees each inference request as it arrives. */
    void (*on_request)(void *context, const kvr_http_request *request);
    void *context;
} kvr_mock_engine_settings;

typedef struct {
    uint64_t requests; /* inference requests that it took */
    uint64_t completed;
    uint64_t aborted;
    uint64_t failed; /* by `fail_status`, or because a prefill worker was gone */
    uint64_t tokenizations;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t remote_prefills; /* that it computed for a decoder */
    uint64_t leases;          /* those whose blocks it holds now */
    uint64_t expired_leases;
    uint64_t pulls;       /* of another engine's prefill */
    uint64_t corruptions; /* pulls after which vLLM would have answered with wrong text */
} kvr_mock_engine_stats;

/* One rank with every route, on a free loopback port, that answers without delay. */
kvr_mock_engine_settings kvr_mock_engine_defaults(void);

/* `settings` must outlive the engine. NULL on failure. */
kvr_mock_engine *kvr_mock_engine_new(struct event_base *base, kvr_sockets *sockets,
                                     const kvr_mock_engine_settings *settings, kvr_error *error);

/* Accepts NULL. */
void kvr_mock_engine_free(kvr_mock_engine *engine);

const kvr_address *kvr_mock_engine_address(const kvr_mock_engine *engine);
const kvr_mock_engine_stats *kvr_mock_engine_get_stats(const kvr_mock_engine *engine);

/* `rank` must exist. */
struct kvr_mock_engine_rank *kvr_mock_engine_rank_at(kvr_mock_engine *engine, uint32_t rank);

#endif
