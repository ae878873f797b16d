/* state.h: what the mock engine's own files share. */
#ifndef KVR_SIM_MOCK_ENGINE_STATE_H
#define KVR_SIM_MOCK_ENGINE_STATE_H

#include "io/http/client.h"
#include "sim/mock_engine/rank.h"
#include "sim/mock_engine/request.h"

enum { KVR_MOCK_ENGINE_STORED_RESPONSES = 256 };

/* What a later request's `previous_response_id` continues. */
typedef struct {
    char id[32];
    kvr_tokens tokens;
} kvr_stored_response;

/* A prefill worker that this engine has pulled from. */
typedef struct {
    kvr_address address;
    kvr_http_client *client;
} kvr_mock_peer;

struct kvr_mock_engine {
    struct event_base *base;
    const kvr_mock_engine_settings *settings;
    kvr_http_server *server;
    kvr_mock_engine_rank ranks[KVR_MOCK_ENGINE_MAX_RANKS];
    kvr_mock_engine_stats stats;
    uint64_t random;
    kvr_stored_response responses[KVR_MOCK_ENGINE_STORED_RESPONSES];
    size_t response_count;
    KVR_ARRAY(struct kvr_mock_lease *) leases;
    KVR_ARRAY(kvr_mock_peer) peers;
};

/* One request in its handler. */
typedef struct {
    kvr_mock_engine *engine;
    kvr_http_call *http;
    const kvr_http_request *request;
    kvr_mock_api kind; /* of its route */
    kvr_buf out;       /* for the reply's body */
} kvr_mock_call;

/* Each finishes the call: with `out` as JSON, or with an error in vLLM's shape. */
void kvr_mock_call_reply(kvr_mock_call *call, int status);
void kvr_mock_call_refuse(kvr_mock_call *call, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Refuses with the setting `fail_status`. */
void kvr_mock_call_fail(kvr_mock_call *call);

/* Appends an error's body. */
void kvr_mock_put_error(kvr_buf *out, kvr_mock_api kind, int status, kvr_text message);

/* Reads the body and checks its model. Returns false, with `input` freed, if it had to refuse. */
bool kvr_mock_call_read(kvr_mock_call *call, kvr_mock_request *input);

/* Routes that describe the engine, in describe.c. */
void kvr_mock_engine_health(kvr_mock_call *call);
void kvr_mock_engine_version(kvr_mock_call *call);
void kvr_mock_engine_models(kvr_mock_call *call);
void kvr_mock_engine_event_sources(kvr_mock_call *call);
void kvr_mock_engine_metrics(kvr_mock_call *call);

/* Routes that take time, in tokenize.c and generate.c. */
void kvr_mock_engine_tokenize(kvr_mock_call *call);
void kvr_mock_engine_render(kvr_mock_call *call);
void kvr_mock_engine_generate(kvr_mock_call *call);

/* Prefill/decode pairs, in nixl.c. The side channel between two mock engines is a route. */
void kvr_mock_nixl_serve(kvr_mock_call *call);
void kvr_mock_nixl_free(kvr_mock_engine *engine);

/* Holds a computed prompt's blocks for a decoder, and writes the handle to them. */
void kvr_mock_nixl_hold(kvr_mock_engine *engine, kvr_mock_engine_rank *rank,
                        const kvr_prompt *prompt, uint32_t cached_tokens, kvr_buf *handle);

/* Reads the blocks of the request's handle, which frees them. The reply is 200 only if they were
 * still this prompt's. NULL if the read could not start. */
kvr_http_fetch *kvr_mock_nixl_pull(kvr_mock_engine *engine, const kvr_mock_request *input,
                                   kvr_http_callback callback, void *context);

/* Frees the blocks of the request's handle unread, if it has one. */
void kvr_mock_nixl_release(kvr_mock_engine *engine, const kvr_mock_request *input);

#endif
