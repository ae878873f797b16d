#include <stdlib.h>
#include <sys/random.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

static void reset_prefix_cache(kvr_visit *visit) {
    bool success = true;
    for (uint32_t rank = 0; rank < visit->engine->settings->ranks; rank++) {
        success &= kvr_standin_rank_reset(&visit->engine->ranks[rank]);
    }
    kvr_buf_printf(&visit->out, "{\"success\":%s}", success ? "true" : "false");
    kvr_visit_reply(visit, 200);
}

static void embed(kvr_visit *visit) {
    visit->engine->stats.requests++;
    visit->engine->stats.completed++;
    kvr_buf_puts(&visit->out,
                 "{\"object\":\"list\",\"data\":[{\"index\":0,\"object\":\"embedding\","
                 "\"embedding\":[0.6,0.8]}]");
    kvr_json_put_string(kvr_json_key(&visit->out, "model"), visit->engine->settings->model);
    kvr_json_close(&visit->out, '}');
    kvr_visit_reply(visit, 200);
}

typedef struct {
    const char *method;
    const char *path;
    void (*handle)(kvr_visit *visit);
    kvr_ask_kind kind;
} route;

static const route routes[] = {
    {"GET", "/health", kvr_standin_health, KVR_ASK_ANY},
    {"GET", "/version", kvr_standin_version, KVR_ASK_ANY},
    {"GET", "/metrics", kvr_standin_metrics, KVR_ASK_ANY},
    {"GET", "/v1/models", kvr_standin_models, KVR_ASK_ANY},
    {"GET", "/kv_event_sources", kvr_standin_event_sources, KVR_ASK_ANY},
    {"POST", "/reset_prefix_cache", reset_prefix_cache, KVR_ASK_ANY},
    {"POST", "/tokenize", kvr_standin_tokenize, KVR_ASK_TOKENIZE},
    {"POST", "/v1/embeddings", embed, KVR_ASK_ANY},
    {"POST", "/v1/completions", kvr_standin_generate, KVR_ASK_COMPLETION},
    {"POST", "/v1/chat/completions", kvr_standin_generate, KVR_ASK_CHAT},
    {"POST", "/v1/responses", kvr_standin_generate, KVR_ASK_RESPONSE},
    {"POST", "/v1/messages", kvr_standin_generate, KVR_ASK_MESSAGE},
    {"POST", "/v1/completions/render", kvr_standin_render, KVR_ASK_COMPLETION},
    {"POST", "/v1/chat/completions/render", kvr_standin_render, KVR_ASK_CHAT},
    {"POST", "/v1/responses/render", kvr_standin_render, KVR_ASK_RESPONSE},
    {"POST", "/v1/messages/render", kvr_standin_render, KVR_ASK_MESSAGE},
};

static bool is_on(const kvr_standin_settings *settings, const route *candidate) {
    return (settings->metrics || candidate->handle != kvr_standin_metrics) &&
           (settings->discovery || candidate->handle != kvr_standin_event_sources) &&
           (settings->tokenize || candidate->handle != kvr_standin_tokenize);
}

static const route *find_route(const kvr_standin *engine, const kvr_http_request *request) {
    for (size_t i = 0; i < KVR_COUNT(routes); i++) {
        if (kvr_text_is(request->path, routes[i].path) &&
            strcmp(request->method, routes[i].method) == 0 && is_on(engine->settings, &routes[i])) {
            return &routes[i];
        }
    }
    return NULL;
}

static bool is_authorized(const char *key, const kvr_http_request *request) {
    static const char scheme[] = "Bearer ";
    const size_t skip = sizeof scheme - 1;
    kvr_text given = kvr_http_header(request->headers, "authorization");
    return !key || !kvr_text_starts(request->path, "/v1/") ||
           (kvr_text_starts(given, scheme) &&
            kvr_text_is((kvr_text){given.data + skip, given.size - skip}, key));
}

static void on_request(void *context, kvr_http_call *call, const kvr_http_request *request) {
    kvr_standin *engine = context;
    const kvr_standin_settings *settings = engine->settings;
    const route *found = find_route(engine, request);
    kvr_visit visit = {engine, call, request, found ? found->kind : KVR_ASK_ANY, {0}};
    if (!is_authorized(settings->api_key, request)) {
        kvr_visit_refuse(&visit, 401, "Unauthorized");
    } else if (!found) {
        kvr_buf_puts(&visit.out, "{\"detail\":\"Not Found\"}");
        kvr_visit_reply(&visit, 404);
    } else {
        if (settings->on_request &&
            (found->handle == kvr_standin_generate || found->handle == embed)) {
            settings->on_request(settings->context, request);
        }
        found->handle(&visit);
    }
    kvr_buf_free(&visit.out);
}

kvr_standin_settings kvr_standin_defaults(void) {
    return (kvr_standin_settings){
        .model = "m",
        .address = {.host = "127.0.0.1"},
        .ranks = 1,
        .block_size = 16,
        .blocks = 4096,
        .max_model_len = 131072,
        .replay_batches = 10000,
        .events = true,
        .replay = true,
        .discovery = true,
        .render = true,
        .tokenize = true,
        .metrics = true,
        .healthy = true,
    };
}

static kvr_status start(kvr_standin *engine, kvr_sockets *sockets, kvr_error *error) {
    const kvr_standin_settings *settings = engine->settings;
    if (settings->ranks == 0 || settings->ranks > KVR_STANDIN_MAX_RANKS) {
        return kvr_fail(error, KVR_EINVAL, "ranks must be from 1 to %d", KVR_STANDIN_MAX_RANKS);
    }
    if (getentropy(&engine->random, sizeof engine->random) != 0) {
        return kvr_fail(error, KVR_EIO, "no random numbers for reply ids");
    }
    for (uint32_t rank = 0; rank < settings->ranks; rank++) {
        kvr_status status =
            kvr_standin_rank_open(&engine->ranks[rank], rank, sockets, settings, error);
        if (status != KVR_OK) {
            return status;
        }
    }
    /* vLLM closes an idle connection after five seconds, and says nothing of it. */
    kvr_http_server_options options = {
        .address = settings->address, .handler = on_request, .context = engine, .idle_s = 5};
    engine->server = kvr_http_server_new(engine->base, &options, error);
    return engine->server ? KVR_OK : KVR_EIO;
}

kvr_standin *kvr_standin_new(struct event_base *base, kvr_sockets *sockets,
                             const kvr_standin_settings *settings, kvr_error *error) {
    kvr_standin *engine = calloc(1, sizeof *engine);
    if (!engine) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    engine->base = base;
    engine->settings = settings;
    if (start(engine, sockets, error) != KVR_OK) {
        kvr_standin_free(engine);
        return NULL;
    }
    return engine;
}

void kvr_standin_free(kvr_standin *engine) {
    if (!engine) {
        return;
    }
    kvr_http_server_free(engine->server);
    for (size_t rank = 0; rank < KVR_STANDIN_MAX_RANKS; rank++) {
        kvr_standin_rank_close(&engine->ranks[rank]);
    }
    for (size_t i = 0; i < KVR_STANDIN_STORED_RESPONSES; i++) {
        free(engine->responses[i].tokens.items);
    }
    free(engine);
}

const kvr_address *kvr_standin_address(const kvr_standin *engine) {
    return kvr_http_server_address(engine->server);
}

const kvr_standin_stats *kvr_standin_get_stats(const kvr_standin *engine) {
    return &engine->stats;
}

kvr_standin_rank *kvr_standin_rank_at(kvr_standin *engine, uint32_t rank) {
    return &engine->ranks[rank];
}
