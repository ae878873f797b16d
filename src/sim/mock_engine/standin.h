/* standin.h: a simulated vLLM on real sockets, for the demo and for tests.
 *
 * It has vLLM's HTTP routes, event stream and prefix cache, and no model: every reply is the same
 * sentence. Its ports are on the host of `address` alone. */
#ifndef KVR_DEMO_STANDIN_STANDIN_H
#define KVR_DEMO_STANDIN_STANDIN_H

#include "fleet/events/publisher.h"
#include "io/http/server.h"

enum { KVR_STANDIN_MAX_RANKS = 16, KVR_STANDIN_MAX_ADAPTERS = 16 };

typedef struct kvr_standin kvr_standin;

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
    uint32_t event_ports[KVR_STANDIN_MAX_RANKS]; /* 0 takes a free one */
    uint32_t replay_ports[KVR_STANDIN_MAX_RANKS];
    bool events;
    bool replay;

    /* The rest may change while it runs. */
    const char *adapters[KVR_STANDIN_MAX_ADAPTERS]; /* NULL where unused */
    const char *api_key;                            /* if set, the /v1 routes need it */
    bool discovery;                                 /* these four say which routes it has */
    bool render;
    bool tokenize;
    bool metrics;
    bool healthy;
    bool paused; /* requests are taken, but get no token */
    double tokenize_ms;
    double prefill_ms;
    double prefill_us_per_token; /* that is not cached */
    double token_ms;
    /* If set, sees each inference request as it arrives. */
    void (*on_request)(void *context, const kvr_http_request *request);
    void *context;
} kvr_standin_settings;

typedef struct {
    uint64_t requests; /* inference requests that it took */
    uint64_t completed;
    uint64_t aborted;
    uint64_t tokenizations;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
} kvr_standin_stats;

/* One rank with every route, on a free loopback port, that answers without delay. */
kvr_standin_settings kvr_standin_defaults(void);

/* `settings` must outlive the engine. NULL on failure. */
kvr_standin *kvr_standin_new(struct event_base *base, kvr_sockets *sockets,
                             const kvr_standin_settings *settings, kvr_error *error);

/* Accepts NULL. */
void kvr_standin_free(kvr_standin *engine);

const kvr_address *kvr_standin_address(const kvr_standin *engine);
const kvr_standin_stats *kvr_standin_get_stats(const kvr_standin *engine);

/* `rank` must exist. */
struct kvr_standin_rank *kvr_standin_rank_at(kvr_standin *engine, uint32_t rank);

#endif
