/* The mock engine as a process, with a second port for the controls that tests need.
 * Its argument is its settings as JSON. Its first line of output says where it listens.
 * tests/support/engine.lua is the way to use it. */
#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "io/json/writer.h"
#include "sim/mock_engine/rank.h"
#include "sim/mock_engine/request.h"

static kvr_mock_engine *engine;
static kvr_mock_engine_settings settings;
static kvr_buf last_request; /* as JSON */

static const struct {
    const char *name;
    bool *flag;
    uint32_t *count;
    double *number;
} scalars[] = {
    {"ranks", .count = &settings.ranks},
    {"block_size", .count = &settings.block_size},
    {"blocks", .count = &settings.blocks},
    {"host_blocks", .count = &settings.host_blocks},
    {"max_model_len", .count = &settings.max_model_len},
    {"replay_batches", .count = &settings.replay_batches},
    {"events", .flag = &settings.events},
    {"replay", .flag = &settings.replay},
    {"discovery", .flag = &settings.discovery},
    {"render", .flag = &settings.render},
    {"tokenize", .flag = &settings.tokenize},
    {"metrics", .flag = &settings.metrics},
    {"healthy", .flag = &settings.healthy},
    {"paused", .flag = &settings.paused},
    {"hang", .flag = &settings.hang},
    {"fail_status", .count = &settings.fail_status},
    {"fail_in_stream", .flag = &settings.fail_in_stream},
    {"echo_session", .flag = &settings.echo_session},
    {"nixl", .flag = &settings.nixl},
    {"lease_s", .number = &settings.lease_s},
    {"tokenize_ms", .number = &settings.tokenize_ms},
    {"prefill_ms", .number = &settings.prefill_ms},
    {"prefill_us_per_token", .number = &settings.prefill_us_per_token},
    {"token_ms", .number = &settings.token_ms},
};

static void read_scalar(kvr_json *json, kvr_text name) {
    for (size_t i = 0; i < KVR_COUNT(scalars); i++) {
        if (!kvr_text_is(name, scalars[i].name)) {
            continue;
        }
        if (scalars[i].flag) {
            *scalars[i].flag = kvr_json_bool(json);
        } else if (scalars[i].count) {
            *scalars[i].count = kvr_json_u32(json);
        } else {
            *scalars[i].number = kvr_json_double(json);
        }
        return;
    }
    kvr_json_peek(json);
    kvr_json_reject(json, "is no setting");
}

static const char *read_string(kvr_json *json, kvr_buf *storage) {
    kvr_buf_clear(storage);
    kvr_json_append_text(json, storage);
    return kvr_buf_string(storage);
}

static void read_adapters(kvr_json *json) {
    static kvr_buf names[KVR_MOCK_ENGINE_MAX_ADAPTERS];
    memset(settings.adapters, 0, sizeof settings.adapters);
    kvr_json_array(json);
    for (size_t i = 0; kvr_json_element(json) && i < KVR_COUNT(names); i++) {
        settings.adapters[i] = read_string(json, &names[i]);
    }
}

static void read_ports(kvr_json *json, uint32_t *ports) {
    kvr_json_array(json);
    for (size_t i = 0; kvr_json_element(json) && i < KVR_MOCK_ENGINE_MAX_RANKS; i++) {
        ports[i] = kvr_json_u32(json);
    }
}

static kvr_status read_settings(kvr_text text, kvr_error *error) {
    static kvr_buf model, api_key, host;
    kvr_json json;
    kvr_json_start(&json, text);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        if (kvr_text_is(name, "model")) {
            settings.model = read_string(&json, &model);
        } else if (kvr_text_is(name, "api_key")) {
            settings.api_key = kvr_json_null(&json) ? NULL : read_string(&json, &api_key);
        } else if (kvr_text_is(name, "host")) {
            snprintf(settings.address.host, sizeof settings.address.host, "%s",
                     read_string(&json, &host));
        } else if (kvr_text_is(name, "port")) {
            settings.address.port = (uint16_t)kvr_json_u32(&json);
        } else if (kvr_text_is(name, "adapters")) {
            read_adapters(&json);
        } else if (kvr_text_is(name, "event_ports")) {
            read_ports(&json, settings.event_ports);
        } else if (kvr_text_is(name, "replay_ports")) {
            read_ports(&json, settings.replay_ports);
        } else {
            read_scalar(&json, name);
        }
    }
    return kvr_json_finish(&json, error);
}

static void remember_request(void *context, const kvr_http_request *request) {
    kvr_buf *out = context;
    kvr_buf_clear(out);
    kvr_json_open(out, '{');
    kvr_json_put_text(kvr_json_key(out, "path"), request->path);
    kvr_json_put_text(kvr_json_key(out, "body"), request->body);
    kvr_json_open(kvr_json_key(out, "headers"), '{');
    for (uint32_t i = 0; i < request->headers.count; i++) {
        kvr_pair header = request->headers.items[i];
        kvr_json_put_text(kvr_json_text_key(out, header.name), header.value);
    }
    kvr_buf_puts(out, "}}");
}

static void put_rank(kvr_buf *out, const kvr_mock_engine_rank *rank) {
    kvr_publisher_status status = {0};
    if (rank->publisher) {
        kvr_publisher_get_status(rank->publisher, &status);
    }
    kvr_json_open(out, '{');
    kvr_json_put_u64(kvr_json_key(out, "running"), rank->requests);
    kvr_json_put_u64(kvr_json_key(out, "gpu_blocks"), kvr_cache_blocks(rank->cache, KVR_TIER_GPU));
    kvr_json_put_u64(kvr_json_key(out, "cpu_blocks"), kvr_cache_blocks(rank->cache, KVR_TIER_CPU));
    kvr_json_put_i64(kvr_json_key(out, "last_seq"), (int64_t)status.next_seq - 1);
    kvr_json_put_u64(kvr_json_key(out, "subscribers"), status.subscribers);
    kvr_json_put_string(kvr_json_key(out, "events"), status.endpoint);
    kvr_json_put_string(kvr_json_key(out, "replay"), status.replay_endpoint);
    kvr_json_close(out, '}');
}

static void put_stats(kvr_buf *out) {
    const kvr_mock_engine_stats *stats = kvr_mock_engine_get_stats(engine);
    kvr_json_put_u64(kvr_json_key(out, "requests"), stats->requests);
    kvr_json_put_u64(kvr_json_key(out, "completed"), stats->completed);
    kvr_json_put_u64(kvr_json_key(out, "aborted"), stats->aborted);
    kvr_json_put_u64(kvr_json_key(out, "tokenizations"), stats->tokenizations);
    kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), stats->prompt_tokens);
    kvr_json_put_u64(kvr_json_key(out, "cached_tokens"), stats->cached_tokens);
    kvr_json_put_u64(kvr_json_key(out, "failed"), stats->failed);
    kvr_json_put_u64(kvr_json_key(out, "remote_prefills"), stats->remote_prefills);
    kvr_json_put_u64(kvr_json_key(out, "leases"), stats->leases);
    kvr_json_put_u64(kvr_json_key(out, "expired_leases"), stats->expired_leases);
    kvr_json_put_u64(kvr_json_key(out, "pulls"), stats->pulls);
    kvr_json_put_u64(kvr_json_key(out, "corruptions"), stats->corruptions);
    if (last_request.size > 0) {
        kvr_json_put_raw(kvr_json_key(out, "last_request"), kvr_buf_text(&last_request));
    }
    kvr_json_open(kvr_json_key(out, "ranks"), '[');
    for (uint32_t i = 0; i < settings.ranks; i++) {
        put_rank(out, kvr_mock_engine_rank_at(engine, i));
    }
    kvr_json_close(out, ']');
}

/* Gives a request's tokens, and what each rank truly holds of them. */
static kvr_status put_truth(kvr_buf *out, kvr_text body, kvr_error *error) {
    kvr_mock_request input;
    kvr_status status = kvr_mock_request_read(&input, KVR_MOCK_ANY, body, error);
    kvr_prompt prompt = kvr_mock_request_prompt(&input, settings.model);
    kvr_json_put_tokens(kvr_json_key(out, "tokens"), prompt.tokens, prompt.token_count);
    kvr_json_open(kvr_json_key(out, "hits"), '[');
    for (uint32_t i = 0; i < settings.ranks; i++) {
        kvr_cache_hit hit = kvr_cache_peek(kvr_mock_engine_rank_at(engine, i)->cache, &prompt);
        kvr_json_put_tokens(out, (uint32_t[]){hit.gpu_tokens, hit.tokens}, 2);
    }
    kvr_json_close(out, ']');
    kvr_mock_request_free(&input);
    return status;
}

static kvr_status lose_batches(kvr_text body, bool for_good, kvr_error *error) {
    uint64_t count = 0;
    if (!kvr_text_to_u64(body, &count)) {
        return kvr_fail(error, KVR_EINVAL, "the body must be a count of batches");
    }
    for (uint32_t i = 0; i < settings.ranks; i++) {
        kvr_mock_engine_rank_at(engine, i)->batches_to_lose = (uint32_t)count;
        kvr_mock_engine_rank_at(engine, i)->lose_for_good = for_good;
    }
    return KVR_OK;
}

static kvr_status control(kvr_buf *out, const kvr_http_request *request, kvr_error *error) {
    if (kvr_text_is(request->path, "/set")) {
        return read_settings(request->body, error);
    }
    if (kvr_text_is(request->path, "/truth")) {
        return put_truth(out, request->body, error);
    }
    if (kvr_text_starts(request->path, "/lose")) {
        return lose_batches(request->body, kvr_text_is(request->path, "/lose_for_good"), error);
    }
    put_stats(out);
    return KVR_OK;
}

static void on_control(void *context, kvr_http_call *call, const kvr_http_request *request) {
    (void)context;
    kvr_buf out = {0};
    kvr_error error;
    kvr_json_open(&out, '{');
    kvr_status status = control(&out, request, &error);
    if (status != KVR_OK) {
        kvr_json_put_string(kvr_json_key(&out, "error"), error.message);
    }
    kvr_json_close(&out, '}');
    kvr_http_respond(call, &(kvr_http_reply){.status = status == KVR_OK ? 200 : 400,
                                             .content_type = "application/json",
                                             .body = kvr_buf_text(&out)});
    kvr_buf_free(&out);
}

static void on_signal(evutil_socket_t number, short what, void *base) {
    (void)number, (void)what;
    event_base_loopbreak(base);
}

static void serve(struct event_base *base, const kvr_http_server *controls) {
    struct event *term = evsignal_new(base, SIGTERM, on_signal, base);
    event_add(term, NULL);
    printf("engine on port %u, controls on port %u\n", kvr_mock_engine_address(engine)->port,
           kvr_http_server_address(controls)->port);
    fflush(stdout);
    event_base_dispatch(base);
    event_free(term);
}

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN);
    settings = kvr_mock_engine_defaults();
    settings.on_request = remember_request;
    settings.context = &last_request;
    kvr_http_server_options options = {.address = {.host = "127.0.0.1"}, .handler = on_control};
    kvr_http_server *controls = NULL;
    kvr_error error = {"out of memory"};
    struct event_base *base = event_base_new();
    kvr_sockets *sockets = kvr_sockets_new(base);

    if (sockets && read_settings(kvr_text_of(argc > 1 ? argv[1] : "{}"), &error) == KVR_OK) {
        engine = kvr_mock_engine_new(base, sockets, &settings, &error);
        controls = engine ? kvr_http_server_new(base, &options, &error) : NULL;
    }
    int status = controls ? EXIT_SUCCESS : EXIT_FAILURE;
    if (controls) {
        serve(base, controls);
    } else {
        fprintf(stderr, "mock_engine: %s\n", error.message);
    }
    kvr_http_server_free(controls);
    kvr_mock_engine_free(engine);
    kvr_sockets_free(sockets);
    event_base_free(base);
    return status;
}
