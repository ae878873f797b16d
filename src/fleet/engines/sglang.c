/* SGLang. */
#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "fleet/engines/traits.h"

/* The `kv_events` of /server_info. */
typedef struct {
    uint32_t rank_count;
    uint32_t port;
    uint32_t replay_port;
    bool connects_out;
    char *topic;
} event_settings;

static void read_event_settings(kvr_json *json, event_settings *events) {
    kvr_json_object(json);
    for (kvr_text name; kvr_json_given_member(json, &name);) {
        if (kvr_text_is(name, "endpoint_port_base")) {
            events->port = kvr_json_u32(json);
        } else if (kvr_text_is(name, "replay_endpoint_port_base")) {
            events->replay_port = kvr_json_u32(json);
        } else if (kvr_text_is(name, "endpoint_host")) {
            events->connects_out = !kvr_is_wildcard_host(kvr_json_raw_text(json));
        } else if (kvr_text_is(name, "dp_size")) {
            events->rank_count = kvr_json_u32(json);
        } else if (kvr_text_is(name, "topic")) {
            kvr_facts_read_string(json, &events->topic);
        } else {
            kvr_json_skip(json);
        }
    }
}

static void add_ranks(kvr_json *json, kvr_facts *facts, const event_settings *events,
                      const char *host) {
    for (uint64_t i = 0; i < events->rank_count; i++) {
        kvr_engine_rank *rank = kvr_facts_rank(facts, (uint32_t)i);
        if (!rank) {
            kvr_json_reject(json, "has more than %d ranks", KVR_MAX_ENGINE_RANKS);
            return;
        }
        bool listens = events->port && !events->connects_out;
        kvr_facts_set_endpoint(json, &rank->endpoint, host, listens ? events->port + i : 0);
        kvr_facts_set_endpoint(json, &rank->replay_endpoint, host,
                               events->replay_port ? events->replay_port + i : 0);
        kvr_facts_set_string(json, &rank->topic, kvr_text_of(events->topic));
    }
}

/* Without disaggregation the mode is the string "null". */
static kvr_role read_role(kvr_json *json) {
    kvr_text mode = kvr_json_raw_text(json);
    return kvr_text_is(mode, "prefill")  ? KVR_ROLE_PREFILL
           : kvr_text_is(mode, "decode") ? KVR_ROLE_DECODE
                                         : KVR_ROLE_BOTH;
}

static void read_setting(kvr_json *json, kvr_text name, kvr_facts *facts) {
    if (kvr_text_is(name, "disaggregation_mode")) {
        facts->role = read_role(json);
    } else if (kvr_text_is(name, "disaggregation_bootstrap_port")) {
        facts->bootstrap_port = kvr_json_u32(json);
    } else if (kvr_text_is(name, "tokenizer_worker_num")) {
        facts->has_many_frontends = kvr_json_u32(json) > 1;
    } else if (kvr_text_is(name, "disable_radix_cache")) {
        facts->caches_nothing = kvr_json_bool(json);
    } else if (kvr_text_is(name, "enable_session_radix_cache")) {
        facts->sessions_steer_eviction = kvr_json_bool(json);
    } else {
        kvr_json_skip(json);
    }
}

static kvr_status read_server_info(kvr_facts *facts, kvr_text reply, const char *host,
                                   kvr_error *error) {
    event_settings events = {0};
    uint32_t rank_count = 0;
    kvr_json json;
    kvr_json_start(&json, reply);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "kv_events")) {
            read_event_settings(&json, &events);
        } else if (kvr_text_is(name, "dp_size") || kvr_text_is(name, "attn_dp_size")) {
            uint32_t size = kvr_json_u32(&json); /* attention ranks come with a dp_size of 1 */
            rank_count = KVR_MAX(rank_count, size);
        } else {
            read_setting(&json, name, facts);
        }
    }
    if (events.rank_count == 0) {
        events.rank_count = KVR_MAX(rank_count, events.port > 0 ? 1U : 0U);
    }
    facts->connects_out |= events.connects_out;
    add_ranks(&json, facts, &events, host);
    free(events.topic);
    return kvr_json_finish(&json, error);
}

/* After a /pd_role_switch, only this route has the current role. */
static kvr_status read_model_info(kvr_facts *facts, kvr_text reply, const char *host,
                                  kvr_error *error) {
    (void)host;
    kvr_json json;
    kvr_json_start(&json, reply);
    if (kvr_json_object(&json) && kvr_json_find(&json, "disaggregation_mode") &&
        !kvr_json_null(&json)) {
        facts->role = read_role(&json);
    }
    return kvr_json_check(&json, error);
}

/* ---- /v1/loads ---- */

static void read_rank_load(kvr_engine_load *load, kvr_json *json) {
    static const char *const names[] = {[KVR_FIGURE_RUNNING] = "num_running_reqs",
                                        [KVR_FIGURE_WAITING] = "num_waiting_reqs",
                                        [KVR_FIGURE_KV_USAGE] = "token_usage",
                                        [KVR_FIGURE_CAPACITY] = "max_total_num_tokens"};
    double values[KVR_COUNT(names)] = {NAN, NAN, NAN, NAN};
    uint64_t dp_rank = 0;
    kvr_json_object(json);
    for (kvr_text name; kvr_json_member(json, &name);) {
        kvr_text value = kvr_json_skip(json);
        if (kvr_text_is(name, "dp_rank")) {
            kvr_text_to_u64(value, &dp_rank);
        }
        for (size_t i = 0; i < KVR_COUNT(names); i++) {
            values[i] = kvr_text_is(name, names[i]) ? kvr_figure_parse(value) : values[i];
        }
    }
    for (kvr_load_figure figure = 0; json->status == KVR_OK && figure < KVR_COUNT(names);
         figure++) {
        kvr_engine_load_note(load, dp_rank, figure, values[figure]);
    }
}

/* It keeps what comes before an error. */
static void read_loads(kvr_engine_load *load, kvr_text reply) {
    kvr_engine_load_clear(load);
    kvr_json json;
    kvr_json_start(&json, reply);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        if (kvr_text_is(name, "process_start_time")) {
            load->started_s = kvr_figure_parse(kvr_json_skip(&json));
        } else if (kvr_text_is(name, "loads") && kvr_json_array(&json)) {
            while (kvr_json_element(&json)) {
                read_rank_load(load, &json);
            }
        } else {
            kvr_json_skip(&json);
        }
    }
}

static const kvr_series series[] = {
    {"sglang:num_running_reqs", KVR_FIGURE_RUNNING},
    {"sglang:num_queue_reqs", KVR_FIGURE_WAITING},
    {"sglang:token_usage", KVR_FIGURE_KV_USAGE},
    {"sglang:max_total_num_tokens", KVR_FIGURE_CAPACITY},
    {0},
};

const kvr_engine_traits kvr_sglang_traits = {
    .name = "sglang",
    .owner = "sglang",
    .adapter_follows_colon = true,
    .lists_aliases = true,
    .takes_trial_prompt = true,
    .tokenize_refuses_stream = true,
    .tokenize_ignores = KVR_PROMPT_EXTRAS,
    .session_id_via = KVR_SESSION_ID_BODY,
    .rank_field = "routed_dp_rank",
    .connector = KVR_CONNECTOR_SGLANG,
    .facts_routes = {{"/server_info", read_server_info}, {"/model_info", read_model_info}},
    .metrics_path = "/metrics", /* only with --enable-metrics */
    .series = series,
    .loads_path = "/v1/loads",
    .read_loads = read_loads,
    .health_generates = true,
    .events_advice = "Start it with --kv-events-config '{\"publisher\":\"zmq\","
                     "\"endpoint\":\"tcp://*:5557\",\"replay_endpoint\":\"tcp://*:5657\"}', and "
                     "before SGLang 1.0 also add events=tcp://HOST:5557,replay=tcp://HOST:5657 to "
                     "the worker",
};
