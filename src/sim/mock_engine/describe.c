/* The routes from which a router learns about the engine. */
#include <stdio.h>

#include "core/base/prom.h"
#include "io/json/writer.h"
#include "sim/mock_engine/state.h"

void kvr_mock_engine_health(kvr_mock_call *call) {
    int status = call->engine->settings->healthy ? 200 : 503;
    kvr_http_respond(call->http, &(kvr_http_reply){.status = status});
}

void kvr_mock_engine_version(kvr_mock_call *call) {
    kvr_buf_puts(&call->out, "{\"version\":\"0.32.0\"}");
    kvr_mock_call_reply(call, 200);
}

static void put_model(kvr_buf *out, const kvr_mock_engine_settings *settings, const char *adapter) {
    const char *name = adapter ? adapter : settings->model;
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "id"), name);
    kvr_buf_puts(out, ",\"object\":\"model\",\"created\":0,\"owned_by\":\"vllm\"");
    kvr_json_put_string(kvr_json_key(out, "root"), name);
    kvr_json_put_string(kvr_json_key(out, "parent"), adapter ? settings->model : NULL);
    if (adapter) {
        kvr_json_put_null(kvr_json_key(out, "max_model_len"));
    } else {
        kvr_json_put_u64(kvr_json_key(out, "max_model_len"), settings->max_model_len);
    }
    kvr_json_close(out, '}');
}

void kvr_mock_engine_models(kvr_mock_call *call) {
    const kvr_mock_engine_settings *settings = call->engine->settings;
    kvr_buf_puts(&call->out, "{\"object\":\"list\",\"data\":[");
    put_model(&call->out, settings, NULL);
    for (size_t i = 0; i < KVR_MOCK_ENGINE_MAX_ADAPTERS; i++) {
        if (settings->adapters[i]) {
            put_model(&call->out, settings, settings->adapters[i]);
        }
    }
    kvr_buf_puts(&call->out, "]}");
    kvr_mock_call_reply(call, 200);
}

/* vLLM names its endpoints as it bound them, with a wildcard host. */
static void put_endpoint(kvr_buf *out, const char *endpoint) {
    if (endpoint) {
        kvr_buf_printf(out, "\"tcp://*%s\"", strrchr(endpoint, ':'));
    } else {
        kvr_json_put_null(out);
    }
}

void kvr_mock_engine_event_sources(kvr_mock_call *call) {
    const kvr_mock_engine_settings *settings = call->engine->settings;
    kvr_buf *out = &call->out;
    kvr_json_open(out, '{');
    for (uint32_t rank = 0; settings->events && rank < settings->ranks; rank++) {
        kvr_publisher_status status;
        kvr_publisher_get_status(call->engine->ranks[rank].publisher, &status);
        kvr_json_open(kvr_json_u64_key(out, rank), '{');
        kvr_buf_puts(out, "\"enable_kv_cache_events\":true,\"publisher\":\"zmq\",\"topic\":\"\"");
        put_endpoint(kvr_json_key(out, "endpoint"), status.endpoint);
        put_endpoint(kvr_json_key(out, "replay_endpoint"), status.replay_endpoint);
        kvr_json_put_u64(kvr_json_key(out, "buffer_steps"), settings->replay_batches);
        kvr_json_close(out, '}');
    }
    kvr_json_close(out, '}');
    kvr_mock_call_reply(call, 200);
}

static double running(const kvr_mock_engine_rank *rank) {
    return rank->requests - rank->waiting;
}

static double waiting(const kvr_mock_engine_rank *rank) {
    return rank->waiting;
}

/* Blocks that no request holds count as free, so an idle engine reports 0. */
static double usage(const kvr_mock_engine_rank *rank) {
    double capacity = (double)rank->settings->blocks * rank->settings->block_size;
    return KVR_MIN(1, (double)rank->held_tokens / capacity);
}

static void put_gauge(kvr_prom *prom, const kvr_mock_engine *engine, const char *name,
                      double (*read)(const kvr_mock_engine_rank *)) {
    kvr_prom_family(prom, name, KVR_GAUGE, "As in vLLM.");
    for (uint32_t rank = 0; rank < engine->settings->ranks; rank++) {
        char label[16];
        snprintf(label, sizeof label, "%u", rank);
        kvr_prom_sample(prom, KVR_LABELS("engine", label, "model_name", engine->settings->model),
                        read(&engine->ranks[rank]));
    }
}

static void put_geometry(kvr_buf *out, const kvr_mock_engine_settings *settings) {
    kvr_buf_puts(out, "# TYPE vllm:cache_config_info gauge\n");
    for (uint32_t rank = 0; rank < settings->ranks; rank++) {
        kvr_buf_printf(out,
                       "vllm:cache_config_info{block_size=\"%u\",enable_prefix_caching=\"True\","
                       "engine=\"%u\",kv_cache_size_tokens=\"%zu\",num_gpu_blocks=\"%u\"} 1.0\n",
                       settings->block_size, rank, (size_t)settings->blocks * settings->block_size,
                       settings->blocks);
    }
}

void kvr_mock_engine_metrics(kvr_mock_call *call) {
    kvr_prom prom = {.out = &call->out};
    put_gauge(&prom, call->engine, "vllm:num_requests_running", running);
    put_gauge(&prom, call->engine, "vllm:num_requests_waiting", waiting);
    put_gauge(&prom, call->engine, "vllm:kv_cache_usage_perc", usage);
    put_geometry(&call->out, call->engine->settings);
    kvr_http_respond(call->http, &(kvr_http_reply){.status = 200,
                                                   .content_type = "text/plain; version=1.0.0",
                                                   .body = kvr_buf_text(&call->out)});
}
