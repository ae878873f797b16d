#include "fleet/probe/advice.h"

static void write_event_advice(kvr_buf *out, const kvr_facts *facts) {
    static const char settings[] = "\"publisher\":\"zmq\",\"endpoint\":\"tcp://*:5557\","
                                   "\"replay_endpoint\":\"tcp://*:5657\"";
    if (facts->connects_out) {
        kvr_buf_puts(out, "it connects out with its KV events. Give its --kv-events-config an "
                          "endpoint such as tcp://*:5557, or add events=ENDPOINT,bind=true to the "
                          "worker");
    } else if (facts->kind == KVR_ENGINE_VLLM) {
        kvr_buf_printf(out,
                       "it names no KV events. Start it with --kv-events-config "
                       "'{\"enable_kv_cache_events\":true,%s}', and before vLLM 0.32 also add "
                       "events=tcp://HOST:5557,replay=tcp://HOST:5657 to the worker",
                       settings);
    } else if (facts->kind == KVR_ENGINE_SGLANG) {
        kvr_buf_printf(out,
                       "it names no KV events. Start it with --kv-events-config '{%s}', and before "
                       "SGLang 1.0 also add events=tcp://HOST:5557,replay=tcp://HOST:5657 to the "
                       "worker",
                       settings);
    } else {
        kvr_buf_puts(out, "it names no KV events. If it publishes them, as vLLM and SGLang do with "
                          "--kv-events-config, add events=ENDPOINT to the worker");
    }
}

void kvr_advice_write(kvr_buf *out, const kvr_facts *facts, bool has_events) {
    bool is_vllm = facts->kind == KVR_ENGINE_VLLM;
    if (!has_events) {
        kvr_buf_puts(out, "guessed from text, as ");
        write_event_advice(out, facts);
    } else if (facts->renders) {
        kvr_buf_puts(out, "exact, from its KV events and /render");
    } else if (facts->tokenizes) {
        kvr_buf_puts(out, "exact, from its KV events and /tokenize, except for the requests that "
                          "/tokenize does not follow, which are guessed");
    } else {
        kvr_buf_puts(out, "guessed unless a prompt is token ids, as it has KV events but neither "
                          "/render nor /tokenize");
    }
    if (is_vllm && !facts->renders) {
        kvr_buf_puts(out, ". Start it with --enable-scale-out to get every request's tokens");
    }
}
