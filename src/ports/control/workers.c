/* GET /workers: Dynamo's listing, and all that is known of each rank. */
#include <math.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/events/source.h"
#include "fleet/probe/probe.h"
#include "fleet/warnings.h"
#include "ports/control/listing.h"

static const char *const state_names[] = {"up", "draining", "down"};

static void put_count(kvr_buf *out, const char *name, uint64_t value) {
    kvr_json_put_u64(kvr_json_key(out, name), value);
}

static void put_name(kvr_buf *out, const char *name, const char *value) {
    kvr_json_put_string(kvr_json_key(out, name), value);
}

static void write_warning(kvr_buf *out, kvr_warning warning) {
    kvr_json_open(out, '{');
    put_name(out, "reason", warning.reason);
    put_name(out, "message", warning.message);
    kvr_json_close(out, '}');
}

static void write_stream(kvr_buf *out, const kvr_fleet_rank *rank) {
    kvr_source_status source = {.message_age_s = NAN};
    if (rank->source) {
        kvr_source_get_status(rank->source, &source);
    }
    put_name(out, "endpoint", source.endpoint);
    put_name(out, "replay_endpoint", rank->replay_endpoint);
    put_name(out, "topic", rank->topic);
    kvr_json_put_bool(kvr_json_key(out, "bind"), rank->bind);
    kvr_json_put_bool(kvr_json_key(out, "connected"), source.connected);
    kvr_json_put_bool(kvr_json_key(out, "replaying"), source.replaying);
    kvr_json_put_bool(kvr_json_key(out, "trusted"), source.trusted);
    kvr_put_known(kvr_json_key(out, "last_seq"), source.has_seq, source.last_seq);
    kvr_json_open(kvr_json_key(out, "batches"), '{');
    put_count(out, "received", source.counts.batches);
    put_count(out, "replayed", source.counts.replayed);
    put_count(out, "missed", source.counts.missed);
    put_count(out, "repeated", source.counts.repeated);
    put_count(out, "bad_frames", source.counts.bad_frames);
    kvr_json_close(out, '}');
    put_count(out, "restarts", source.counts.restarts);
    put_count(out, "disconnects", source.counts.disconnects);
    put_count(out, "failed_replays", source.counts.failed_replays);
}

static void write_group(kvr_buf *out, const kvr_group_info *group) {
    static const char *const rules[] = {"prefix", "window", "state", "ignore"};
    kvr_json_open(out, '{');
    put_count(out, "group_idx", group->group_idx);
    put_name(out, "kind", *group->kind ? group->kind : NULL);
    put_name(out, "rule", rules[group->rule]);
    put_count(out, "block_size", group->block_size);
    kvr_put_known(kvr_json_key(out, "sliding_window"), group->sliding_window > 0,
                  group->sliding_window);
    kvr_json_close(out, '}');
}

static void write_cache(kvr_buf *out, const kvr_worker_info *info) {
    kvr_put_known(kvr_json_key(out, "block_size"), info->block_size > 0, info->block_size);
    kvr_json_open(kvr_json_key(out, "groups"), '[');
    for (uint32_t i = 0; i < info->group_count; i++) {
        write_group(out, &info->groups[i]);
    }
    kvr_json_close(out, ']');
    kvr_json_open(kvr_json_key(out, "blocks"), '{');
    for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
        put_count(out, kvr_tier_name(tier), info->blocks[tier]);
    }
    kvr_json_close(out, '}');
    kvr_json_open(kvr_json_key(out, "chunk_tokens"), '{');
    for (kvr_tier tier = KVR_TIER_CPU; tier < KVR_TIER_COUNT; tier++) {
        kvr_put_known(kvr_json_key(out, kvr_tier_name(tier)), info->chunk_tokens[tier] > 0,
                      info->chunk_tokens[tier]);
    }
    kvr_json_close(out, '}');
}

void kvr_write_refusals(const kvr_refusal *refusals, uint32_t count, kvr_buf *out) {
    kvr_json_open(out, '{');
    for (uint32_t i = 0; i < count; i++) {
        kvr_json_put_u64(kvr_json_text_key(out, kvr_text_of(refusals[i].reason)),
                         refusals[i].count);
    }
    kvr_json_close(out, '}');
}

static void write_events(kvr_buf *out, const kvr_worker_info *info, double now_s) {
    kvr_json_put_rounded(kvr_json_key(out, "last_event_age_s"), now_s - info->last_event_s, 3);
    kvr_json_open(kvr_json_key(out, "events"), '{');
    put_count(out, "applied", info->events_applied);
    put_count(out, "filtered", info->events_filtered);
    put_count(out, "stores", info->stores);
    put_count(out, "orphan_stores", info->orphan_stores);
    put_count(out, "bad_messages", info->bad_messages);
    kvr_json_close(out, '}');
    kvr_write_refusals(info->refusals, info->refusal_count, kvr_json_key(out, "refused"));
}

static void write_outlier(kvr_buf *out, const kvr_fleet_rank *rank, double now_s) {
    static const char *const conditions[] = {"healthy", "probing", "resting", "unresponsive"};
    const kvr_outlier *outlier = &rank->outlier;
    put_name(out, "condition", conditions[kvr_fleet_rank_condition(rank)]);
    kvr_json_open(kvr_json_key(out, "outlier"), '{');
    put_count(out, "failures", outlier->failures);
    put_count(out, "rests", outlier->rests);
    put_name(out, "cause", outlier->rests > 0 ? kvr_rest_cause_name(outlier->cause) : NULL);
    kvr_json_put_rounded(kvr_json_key(out, "rest_left_s"),
                         outlier->resting ? fmax(outlier->until_s - now_s, 0) : 0, 3);
    kvr_json_close(out, '}');
}

static void write_engine_load(kvr_buf *out, const kvr_fleet_rank *rank, double now_s) {
    if (rank->instance->polled_s == 0) {
        kvr_json_put_null(out);
        return;
    }
    kvr_json_open(out, '{');
    kvr_json_put_rounded(kvr_json_key(out, "running"), rank->load.running, 0);
    kvr_json_put_rounded(kvr_json_key(out, "waiting"), rank->load.waiting, 0);
    kvr_json_put_rounded(kvr_json_key(out, "kv_usage"), rank->load.kv_usage, 4);
    kvr_json_put_rounded(kvr_json_key(out, "age_s"), now_s - rank->instance->polled_s, 3);
    kvr_json_close(out, '}');
}

/* Returns the block size that its events gave, or else the registered one, or 0. */
static uint32_t write_listener(kvr_buf *out, const kvr_fleet_rank *rank, double now_s) {
    kvr_worker_info info;
    kvr_worker_get_info(rank->worker, &info);
    kvr_json_open(kvr_json_u64_key(out, rank->dp_rank), '{');
    put_name(out, "status", "active");
    put_name(out, "state", state_names[kvr_fleet_rank_state(rank)]);
    put_name(out, "routing", info.blind ? "guessed" : "exact");
    kvr_labels_write_json(&rank->spec->labels, kvr_json_key(out, "labels"));
    write_outlier(out, rank, now_s);
    write_engine_load(kvr_json_key(out, "engine_load"), rank, now_s);
    write_stream(out, rank);
    write_events(out, &info, now_s);
    write_cache(out, &info);
    kvr_json_open(kvr_json_key(out, "load"), '{');
    put_count(out, "active_requests", info.load.active_requests);
    put_count(out, "active_tokens", info.load.active_tokens);
    put_count(out, "pending_prefill_tokens", info.load.pending_prefill_tokens);
    kvr_json_close(out, '}');
    uint32_t warnings = kvr_fleet_rank_warnings(rank, &info, now_s);
    kvr_json_open(kvr_json_key(out, "warnings"), '[');
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        if (warnings >> reason & 1) {
            write_warning(out, kvr_warning_of(reason));
        }
    }
    kvr_json_close(out, ']');
    kvr_json_close(out, '}');
    return info.block_size > 0 ? info.block_size : rank->spec->block_size;
}

static void write_ranks(kvr_buf *out, const kvr_instance *instance, double now_s) {
    kvr_json_open(kvr_json_key(out, "endpoints"), '{');
    for (size_t i = 0; i < instance->ranks.count; i++) {
        const kvr_fleet_rank *rank = instance->ranks.items[i];
        if (rank->endpoint) {
            kvr_json_put_string(kvr_json_u64_key(out, rank->dp_rank), rank->endpoint);
        }
    }
    kvr_json_close(out, '}');
    uint32_t block_size = 0;
    kvr_json_open(kvr_json_key(out, "listeners"), '{');
    for (size_t i = 0; i < instance->ranks.count; i++) {
        uint32_t size = write_listener(out, instance->ranks.items[i], now_s);
        block_size = block_size > 0 ? block_size : size;
    }
    kvr_json_close(out, '}');
    kvr_put_known(kvr_json_key(out, "block_size"), block_size > 0, block_size);
}

static void write_model_names(kvr_buf *out, const kvr_facts *facts, bool adapters) {
    kvr_json_open(out, '[');
    for (size_t i = 0; i < facts->models.count; i++) {
        if ((facts->models.items[i].parent != NULL) == adapters) {
            kvr_json_put_string(out, facts->models.items[i].name);
        }
    }
    kvr_json_close(out, ']');
}

static void write_engine(kvr_buf *out, const kvr_instance *instance) {
    static const char *const healths[] = {"unknown", "up", "down"};
    const char *reason = instance->probe ? kvr_probe_error(instance->probe) : NULL;
    bool pairs = instance->role != KVR_ROLE_BOTH;
    put_name(out, "url", instance->url);
    put_name(out, "health", healths[instance->health]);
    put_name(out, "engine", instance->url ? kvr_instance_traits(instance)->name : NULL);
    put_name(out, "role", kvr_spec_role_name(instance->role));
    put_name(out, "connector", pairs ? kvr_connector_name(instance->connector) : NULL);
    write_model_names(kvr_json_key(out, "served_names"), kvr_instance_facts(instance), false);
    write_model_names(kvr_json_key(out, "adapters"), kvr_instance_facts(instance), true);
    kvr_json_open(kvr_json_key(out, "warnings"), '[');
    if (reason) {
        write_warning(out, (kvr_warning){"engine", reason});
    } else if (!instance->model && instance->health == KVR_HEALTH_UP) {
        write_warning(out, (kvr_warning){"no_model", "it lists no model; give it model=NAME"});
    }
    const char *mismatch = kvr_dispatch_warning(instance);
    if (mismatch) {
        write_warning(out, (kvr_warning){"over_prediction", mismatch});
    }
    kvr_json_close(out, ']');
}

static void write_instance(kvr_buf *out, const kvr_instance *instance) {
    kvr_worker_state state = instance->draining ? KVR_WORKER_DRAINING : KVR_WORKER_DOWN;
    for (size_t i = 0; i < instance->ranks.count; i++) {
        kvr_worker_state own = kvr_fleet_rank_state(instance->ranks.items[i]);
        state = i == 0 ? own : KVR_MIN(state, own);
    }
    kvr_json_open(out, '{');
    put_count(out, "instance_id", instance->id);
    put_name(out, "name", instance->name);
    put_name(out, "origin", kvr_origin_name(instance->specs.items[0]->origin));
    put_name(out, "source", "zmq");
    put_name(out, "status", instance->ranks.count > 0 ? "active" : "pending");
    put_name(out, "state", state_names[state]);
    kvr_json_put_bool(kvr_json_key(out, "draining"), instance->draining);
    put_name(out, "model_name", instance->model);
    put_name(out, "routing_group", instance->routing_group);
    write_engine(out, instance);
    write_ranks(out, instance, kvr_now_s());
    kvr_json_close(out, '}');
}

static bool passes(kvr_text filter, const char *value) {
    return !filter.data || (value && kvr_text_is(filter, value));
}

static void write_entry(void *context, const kvr_instance *instance) {
    kvr_listing *cursor = context;
    kvr_buf *out = &cursor->control->scratch.reply;
    if (passes(cursor->filters[0], instance->model) &&
        passes(cursor->filters[1], instance->routing_group)) {
        kvr_buf_puts(out, cursor->has_entries ? "," : "");
        cursor->has_entries = true;
        write_instance(out, instance);
    }
}

static bool write_slice(kvr_listing *cursor, kvr_buf *out) {
    kvr_buf_puts(out, cursor->begun ? "" : "[");
    cursor->begun = true;
    bool more = kvr_listing_walk(cursor, out, write_entry, cursor);
    kvr_buf_puts(out, more ? "" : "]");
    return more;
}

int kvr_serve_workers(kvr_control_call *call) {
    kvr_buf *storage = call->control->scratch.texts;
    kvr_listing cursor = {.filters = {kvr_parameter(call, "model_name", &storage[0]),
                                      kvr_parameter(call, "routing_group", &storage[1])}};
    return kvr_serve_listing(call, cursor, write_slice);
}
