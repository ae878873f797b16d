/* vLLM, behind its Python frontend or its Rust one. */
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/engines/traits.h"

static bool is_loopback(const char *host) {
    kvr_address address = {0};
    kvr_text name = kvr_text_truncate(kvr_text_of(host), sizeof address.host - 1);
    memcpy(address.host, name.data, name.size);
    return kvr_address_is_loopback(&address);
}

/* Makes a reported endpoint one to connect to, or NULL. Returns true if it named a host.
 *
 * vLLM binds a wildcard, which its HTTP host reaches. It connects out to a named host, unless that
 * is the node's own address, which it reports after binding port 0. The reply does not say
 * which, so a named host is dialled, and the connection decides. Another machine's loopback address
 * is not: here it could be some other engine's stream. */
static bool resolve_endpoint(kvr_json *json, char **endpoint, const char *engine_host) {
    kvr_text text = kvr_text_of(*endpoint);
    if (kvr_text_starts(text, "ipc://")) {
        return false;
    }
    kvr_address address = {0};
    uint64_t port = 0;
    bool names_host = false;
    const char *colon = kvr_text_starts(text, "tcp://") ? strrchr(text.data + 6, ':') : NULL;
    if (colon) {
        kvr_text_to_u64(kvr_text_of(colon + 1), &port);
        names_host =
            !kvr_is_wildcard_host((kvr_text){text.data + 6, (size_t)(colon - text.data) - 6});
    }
    if (names_host && (kvr_address_parse(kvr_text_of(text.data + 6), &address, NULL) != KVR_OK ||
                       (kvr_address_is_loopback(&address) && !is_loopback(engine_host)))) {
        port = 0;
    }
    kvr_facts_set_endpoint(json, endpoint, names_host ? address.host : engine_host, port);
    return names_host;
}

static void read_source(kvr_json *json, kvr_facts *facts, kvr_engine_rank *rank, const char *host) {
    bool enabled = true;
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "endpoint")) {
            kvr_facts_read_string(json, &rank->endpoint);
        } else if (kvr_text_is(name, "replay_endpoint")) {
            kvr_facts_read_string(json, &rank->replay_endpoint);
        } else if (kvr_text_is(name, "topic")) {
            kvr_facts_read_string(json, &rank->topic);
        } else if (kvr_text_is(name, "enable_kv_cache_events")) {
            enabled &= kvr_json_bool(json);
        } else if (kvr_text_is(name, "publisher")) {
            enabled &= kvr_text_is(kvr_json_raw_text(json), "zmq");
        } else {
            kvr_json_skip(json);
        }
    }
    if (!enabled) {
        kvr_facts_set_string(json, &rank->endpoint, (kvr_text){0});
        kvr_facts_set_string(json, &rank->replay_endpoint, (kvr_text){0});
    }
    facts->connects_out |= resolve_endpoint(json, &rank->endpoint, host);
    resolve_endpoint(json, &rank->replay_endpoint, host);
}

static kvr_status read_event_sources(kvr_facts *facts, kvr_text reply, const char *host,
                                     kvr_error *error) {
    kvr_json json;
    kvr_json_start(&json, reply);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        uint64_t number;
        bool is_rank = kvr_text_to_u64(name, &number) && number <= UINT32_MAX;
        kvr_engine_rank *rank = is_rank ? kvr_facts_rank(facts, (uint32_t)number) : NULL;
        if (!rank) {
            return kvr_fail(error, KVR_EINVAL, "its keys must be ranks, at most %d of them",
                            KVR_MAX_ENGINE_RANKS);
        }
        read_source(&json, facts, rank, host);
    }
    return kvr_json_finish(&json, error);
}

static const kvr_series series[] = {
    {"vllm:num_requests_running", KVR_FIGURE_RUNNING},
    {"vllm:num_requests_waiting", KVR_FIGURE_WAITING},
    {"vllm:kv_cache_usage_perc", KVR_FIGURE_KV_USAGE},
    {"vllm:gpu_cache_usage_perc", KVR_FIGURE_KV_USAGE},
    {"vllm:cache_config_info", KVR_FIGURE_CACHE_CONFIG},
    {"vllm:engine_sleep_state", KVR_FIGURE_SLEEP_STATE},
    {"vllm:lora_requests_info", KVR_FIGURE_ADAPTERS},
    {0},
};

#define BOTH_FRONTENDS                                                                             \
    .checks_model_name = true, .may_resolve_adapters = true, .lists_aliases = true,                \
    .takes_trial_prompt = true,                                                                    \
    .tokenize_ignores = KVR_PROMPT_REASONING | KVR_PROMPT_TOOL_CHOICE | KVR_PROMPT_EXTRAS,         \
    .untokenizable_chats = "gpt-oss", .session_id_via = KVR_SESSION_ID_HEADER,                     \
    .events_list_all_ranks = true, .connector = KVR_CONNECTOR_NIXL,                                \
    .facts_routes = {{"/kv_event_sources", read_event_sources}}, .metrics_path = "/metrics",       \
    .series = series, .pause_path = "/is_paused",                                                  \
    .events_advice = "Start it with --kv-events-config '{\"enable_kv_cache_events\":true,"         \
                     "\"publisher\":\"zmq\",\"endpoint\":\"tcp://*:5557\","                        \
                     "\"replay_endpoint\":\"tcp://*:5657\"}', and before vLLM 0.32 also add "      \
                     "events=tcp://HOST:5557,replay=tcp://HOST:5657 to the worker",                \
    .render_advice = "Start it with --enable-scale-out to get every request's tokens"

const kvr_engine_traits kvr_vllm_traits = {
    .name = "vllm", .owner = "vllm", .counts_ranks_locally = true, BOTH_FRONTENDS};

const kvr_engine_traits kvr_vllm_rust_traits = {
    .name = "vllm-rust", .owner = "vllm-frontend-rs", BOTH_FRONTENDS};
