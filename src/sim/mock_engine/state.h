/* state.h: what the stand-in's own files share. */
#ifndef KVR_DEMO_STANDIN_STATE_H
#define KVR_DEMO_STANDIN_STATE_H

#include "sim/mock_engine/rank.h"
#include "sim/mock_engine/request.h"

enum { KVR_STANDIN_STORED_RESPONSES = 256 };

/* What a later request's `previous_response_id` continues. */
typedef struct {
    char id[32];
    kvr_tokens tokens;
} kvr_stored_response;

struct kvr_standin {
    struct event_base *base;
    const kvr_standin_settings *settings;
    kvr_http_server *server;
    kvr_standin_rank ranks[KVR_STANDIN_MAX_RANKS];
    kvr_standin_stats stats;
    uint64_t random;
    kvr_stored_response responses[KVR_STANDIN_STORED_RESPONSES];
    size_t response_count;
};

/* One request in its handler. */
typedef struct {
    kvr_standin *engine;
    kvr_http_call *call;
    const kvr_http_request *request;
    kvr_ask_kind kind; /* of its route */
    kvr_buf out;       /* for the reply's body */
} kvr_visit;

/* Each finishes the call: with `out` as JSON, or with an error in vLLM's shape. */
void kvr_visit_reply(kvr_visit *visit, int status);
void kvr_visit_refuse(kvr_visit *visit, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Reads the body and checks its model. Returns false, with `ask` freed, if it had to refuse. */
bool kvr_visit_read(kvr_visit *visit, kvr_ask *ask);

/* Routes that describe the engine, in describe.c. */
void kvr_standin_health(kvr_visit *visit);
void kvr_standin_version(kvr_visit *visit);
void kvr_standin_models(kvr_visit *visit);
void kvr_standin_event_sources(kvr_visit *visit);
void kvr_standin_metrics(kvr_visit *visit);

/* Routes that take time, in tokenize.c and generate.c. */
void kvr_standin_tokenize(kvr_visit *visit);
void kvr_standin_render(kvr_visit *visit);
void kvr_standin_generate(kvr_visit *visit);

#endif
