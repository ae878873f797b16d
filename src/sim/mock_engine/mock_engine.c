#include <stdlib.h>
#include <sys/random.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

static void reset_prefix_cache(kvr_mock_call *call) {
    bool success = true;
    for (uint32_t rank = 0; rank < call->engine->settings->ranks; rank++) {
        success &= kvr_mock_engine_rank_reset(&call->engine->ranks[rank]);
    }
    kvr_buf_printf(&call->out, "{\"success\":%s}", success ? "true" : "false");
    kvr_mock_call_reply(call, 200);
}

static void embed(kvr_mock_call *call) {
    if (call->engine->settings->fail_status) {
        kvr_mock_call_fail(call);
        return;
    }
    call->engine->stats.requests++;
    call->engine->stats.completed++;
    kvr_buf_puts(&call->out, "{\"object\":\"list\",\"data\":[{\"index\":0,\"object\":\"embedding\","
                             "\"embedding\":[0.6,0.8]}]");
    kvr_json_put_string(kvr_json_key(&call->out, "model"), call->engine->settings->model);
    kvr_json_close(&call->out, '}');
    kvr_mock_call_reply(call, 200);
}

typedef struct {
    const char *method;
    const char *path;
    void (*handle)(kvr_mock_call *call);
    kvr_mock_api kind;
} route;

static const route routes[] = {
    {"GET", "/health", kvr_mock_engine_health, KVR_MOCK_ANY},
    {"GET", "/version", kvr_mock_engine_version, KVR_MOCK_ANY},
    {"GET", "/metrics", kvr_mock_engine_metrics, KVR_MOCK_ANY},
    {"GET", "/v1/models", kvr_mock_engine_models, KVR_MOCK_ANY},
    {"GET", "/kv_event_sources", kvr_mock_engine_event_sources, KVR_MOCK_ANY},
    {"POST", "/reset_prefix_cache", reset_prefix_cache, KVR_MOCK_ANY},
    {"POST", "/nixl", kvr_mock_nixl_serve, KVR_MOCK_ANY},
    {"POST", "/tokenize", kvr_mock_engine_tokenize, KVR_MOCK_TOKENIZE},
    {"POST", "/v1/embeddings", embed, KVR_MOCK_ANY},
    {"POST", "/v1/completions", kvr_mock_engine_generate, KVR_MOCK_COMPLETION},
    {"POST", "/v1/chat/completions", kvr_mock_engine_generate, KVR_MOCK_CHAT},
    {"POST", "/v1/responses", kvr_mock_engine_generate, KVR_MOCK_RESPONSE},
    {"POST", "/v1/messages", kvr_mock_engine_generate, KVR_MOCK_MESSAGE},
    {"POST", "/v1/completions/render", kvr_mock_engine_render, KVR_MOCK_COMPLETION},
    {"POST", "/v1/chat/completions/render", kvr_mock_engine_render, KVR_MOCK_CHAT},
    {"POST", "/v1/responses/render", kvr_mock_engine_render, KVR_MOCK_RESPONSE},
    {"POST", "/v1/messages/render", kvr_mock_engine_render, KVR_MOCK_MESSAGE},
};

static bool is_on(const kvr_mock_engine_settings *settings, const route *candidate) {
    return (settings->nixl || candidate->handle != kvr_mock_nixl_serve) &&
           (settings->metrics || candidate->handle != kvr_mock_engine_metrics) &&
           (settings->discovery || candidate->handle != kvr_mock_engine_event_sources) &&
           (settings->tokenize || candidate->handle != kvr_mock_engine_tokenize);
}

static const route *find_route(const kvr_mock_engine *engine, const kvr_http_request *request) {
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

static void on_request(void *context, kvr_http_call *http, const kvr_http_request *request) {
    kvr_mock_engine *engine = context;
    const kvr_mock_engine_settings *settings = engine->settings;
    const route *found = find_route(engine, request);
    kvr_mock_call call = {engine, http, request, found ? found->kind : KVR_MOCK_ANY, {0}};
    if (!is_authorized(settings->api_key, request)) {
        kvr_mock_call_refuse(&call, 401, "Unauthorized");
    } else if (!found) {
        kvr_buf_puts(&call.out, "{\"detail\":\"Not Found\"}");
        kvr_mock_call_reply(&call, 404);
    } else {
        if (settings->on_request &&
            (found->handle == kvr_mock_engine_generate || found->handle == embed)) {
            settings->on_request(settings->context, request);
        }
        found->handle(&call);
    }
    kvr_buf_free(&call.out);
}

kvr_mock_engine_settings kvr_mock_engine_defaults(void) {
    return (kvr_mock_engine_settings){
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
        .echo_session = true,
        .lease_s = 30,
    };
}

static kvr_status start(kvr_mock_engine *engine, kvr_sockets *sockets, kvr_error *error) {
    const kvr_mock_engine_settings *settings = engine->settings;
    if (settings->ranks == 0 || settings->ranks > KVR_MOCK_ENGINE_MAX_RANKS) {
        return kvr_fail(error, KVR_EINVAL, "ranks must be from 1 to %d", KVR_MOCK_ENGINE_MAX_RANKS);
    }
    if (getentropy(&engine->random, sizeof engine->random) != 0) {
        return kvr_fail(error, KVR_EIO, "no random numbers for reply ids");
    }
    for (uint32_t rank = 0; rank < settings->ranks; rank++) {
        kvr_status status =
            kvr_mock_engine_rank_open(&engine->ranks[rank], rank, sockets, settings, error);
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

kvr_mock_engine *kvr_mock_engine_new(struct event_base *base, kvr_sockets *sockets,
                                     const kvr_mock_engine_settings *settings, kvr_error *error) {
    kvr_mock_engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        kvr_error_set(error, "out of memory");
        return NULL;
    }
    engine->base = base;
    engine->settings = settings;
    if (start(engine, sockets, error) != KVR_OK) {
        kvr_mock_engine_free(engine);
        return NULL;
    }
    return engine;
}

void kvr_mock_engine_free(kvr_mock_engine *engine) {
    if (!engine) {
        return;
    }
    kvr_http_server_free(engine->server);
    kvr_mock_nixl_free(engine);
    for (size_t rank = 0; rank < KVR_MOCK_ENGINE_MAX_RANKS; rank++) {
        kvr_mock_engine_rank_close(&engine->ranks[rank]);
    }
    for (size_t i = 0; i < KVR_MOCK_ENGINE_STORED_RESPONSES; i++) {
        free(engine->responses[i].tokens.items);
    }
    free(engine);
}

const kvr_address *kvr_mock_engine_address(const kvr_mock_engine *engine) {
    return kvr_http_server_address(engine->server);
}

const kvr_mock_engine_stats *kvr_mock_engine_get_stats(const kvr_mock_engine *engine) {
    return &engine->stats;
}

kvr_mock_engine_rank *kvr_mock_engine_rank_at(kvr_mock_engine *engine, uint32_t rank) {
    return &engine->ranks[rank];
}
