/* Requests' records, with their tries and candidates, as JSON. */
#include <inttypes.h>
#include <math.h>

#include "core/base/text.h"
#include "ports/control/handlers.h"

enum { DEFAULT_LISTED = 50, MOST_LISTED = 1024, DECIMALS = 6 };

#define INPUT(field)                                                                               \
    { #field, offsetof(kvr_candidate, field) }

static const struct {
    const char *name;
    size_t offset;
} inputs[] = {
    INPUT(gpu_tokens),      INPUT(cpu_tokens),
    INPUT(disk_tokens),     INPUT(external_tokens),
    INPUT(cached_tokens),   INPUT(guessed_tokens),
    INPUT(credit_tokens),   INPUT(active_requests),
    INPUT(active_tokens),   INPUT(pending_prefill_tokens),
    INPUT(resident_tokens), INPUT(capacity_tokens),
    INPUT(evicted_age_s),   INPUT(engine_running),
    INPUT(engine_waiting),  INPUT(engine_kv_usage),
    INPUT(engine_age_s),
};

static void put_string(kvr_buf *out, const char *name, const char *value) {
    kvr_json_put_string(kvr_json_key(out, name), value);
}

static void put_seconds(kvr_buf *out, const char *name, double seconds) {
    kvr_json_put_rounded(kvr_json_key(out, name), seconds, DECIMALS);
}

static void put_tokens(kvr_buf *out, const char *name, double tokens) {
    kvr_json_put_rounded(kvr_json_key(out, name), tokens, 0);
}

static void put_status(kvr_buf *out, int status) {
    kvr_put_known(kvr_json_key(out, "status"), status != 0, (uint64_t)status);
}

static void write_identity(const kvr_candidate *candidate, const char *name, kvr_buf *out) {
    kvr_json_put_u64(kvr_json_key(out, "instance_id"), candidate->instance_id);
    kvr_json_put_u64(kvr_json_key(out, "dp_rank"), candidate->dp_rank);
    put_string(out, "worker", name);
    kvr_json_put_double(kvr_json_key(out, "score"), candidate->score);
}

static void write_candidate(const kvr_fleet *fleet, const kvr_record_try *attempt,
                            const kvr_candidate *candidate, kvr_buf *out) {
    const kvr_instance *instance = kvr_fleet_find(fleet, candidate->instance_id);
    const kvr_fleet_rank *rank = instance ? kvr_instance_rank(instance, candidate->dp_rank) : NULL;
    kvr_json_open(out, '{');
    write_identity(candidate, instance ? instance->name : NULL, out);
    kvr_json_put_bool(kvr_json_key(out, "chosen"),
                      attempt->has_worker && candidate->serial == attempt->chosen.serial);
    for (size_t i = 0; i < KVR_COUNT(inputs); i++) {
        const double *value = (const void *)((const char *)candidate + inputs[i].offset);
        kvr_json_put_rounded(kvr_json_key(out, inputs[i].name), *value, DECIMALS);
    }
    kvr_labels_write_json(rank ? &rank->spec->labels : &(kvr_labels){0},
                          kvr_json_key(out, "labels"));
    kvr_json_close(out, '}');
}

void kvr_write_candidates(const kvr_control_call *call, const kvr_record_try *attempt) {
    const kvr_fleet *fleet = call->control->fleet;
    kvr_json_open(kvr_json_key(call->out, "candidates"), '[');
    size_t count = 0;
    for (const kvr_candidate *candidate;
         attempt && (candidate = kvr_decisions_candidate(call->control->decisions, attempt, count));
         count++) {
        write_candidate(fleet, attempt, candidate, call->out);
    }
    if (count == 0 && attempt && attempt->has_worker) {
        write_candidate(fleet, attempt, &attempt->chosen, call->out);
    }
    kvr_json_close(call->out, ']');
}

/* `attempt` may be NULL. */
static void write_choice(const kvr_record *record, const kvr_record_try *attempt, kvr_buf *out) {
    put_string(out, "policy_version", attempt ? attempt->policy_version : "");
    kvr_json_put_u64(kvr_json_key(out, "common_tokens"), attempt ? attempt->common_tokens : 0);
    kvr_json_put_u64(kvr_json_key(out, "candidate_count"), attempt ? attempt->candidate_count : 0);
    if (attempt && attempt->has_worker) {
        write_identity(&attempt->chosen, kvr_record_worker(record, attempt), out);
        put_tokens(out, "cached_tokens", attempt->chosen.cached_tokens);
        put_tokens(out, "guessed_tokens", attempt->chosen.guessed_tokens);
    }
}

/* The try that a record is summed up by: the one that served it, or else the last. */
static const kvr_record_try *main_try(const kvr_record *record) {
    const kvr_record_try *served = kvr_record_last_try(record, false);
    size_t count = record->tries.count;
    return served || count == 0 ? served : &record->tries.items[count - 1];
}

static void write_tries(const kvr_control_call *call, const kvr_record *record,
                        bool with_candidates) {
    kvr_buf *out = call->out;
    kvr_json_open(kvr_json_key(out, "tries"), '[');
    for (size_t i = 0; i < record->tries.count; i++) {
        const kvr_record_try *attempt = &record->tries.items[i];
        kvr_json_open(out, '{');
        put_string(out, "phase", attempt->phase);
        put_string(out, "outcome", attempt->outcome);
        put_status(out, attempt->status);
        put_seconds(out, "started_s", attempt->started_s);
        put_seconds(out, "ended_s", attempt->ended_s);
        write_choice(record, attempt, out);
        if (with_candidates && attempt != main_try(record)) {
            kvr_write_candidates(call, attempt);
        }
        kvr_json_close(out, '}');
    }
    kvr_json_close(out, ']');
}

static void write_request(const kvr_record *record, double now_s, kvr_buf *out) {
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(record->id, id);
    const char *model = kvr_record_get(record, KVR_RECORD_MODEL);
    const char *base_model = kvr_record_get(record, KVR_RECORD_BASE_MODEL);
    put_string(out, "id", id);
    put_string(out, "client_id", kvr_record_get(record, KVR_RECORD_CLIENT_ID));
    kvr_json_put_rounded(kvr_json_key(out, "age_s"), now_s - record->arrived_s, 3);
    put_string(out, "via", record->via);
    put_string(out, "tenant", kvr_record_get(record, KVR_RECORD_TENANT));
    kvr_json_put_double(kvr_json_key(out, "priority"), record->priority);
    kvr_json_put_bool(kvr_json_key(out, "stream"), record->stream);
    put_string(out, "model", model);
    put_string(out, "model_name", base_model ? base_model : model ? model : "");
    put_string(out, "lora_name", kvr_record_get(record, KVR_RECORD_ADAPTER));
    kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), record->prompt_tokens);
    put_string(out, "token_source", record->token_source);
    put_string(out, "blind", record->blind);
}

static void write_outcome(const kvr_record *record, double now_s, kvr_buf *out) {
    bool is_held = !isnan(record->held_since_s);
    put_status(out, record->status);
    put_string(out, "result", record->result);
    put_string(out, "refusal", kvr_record_get(record, KVR_RECORD_REFUSAL));
    put_string(out, "code", record->code);
    put_string(out, "message", kvr_record_get(record, KVR_RECORD_ERROR));
    kvr_json_put_bool(kvr_json_key(out, "queued"), is_held);
    put_seconds(out, "tokenize_s", record->tokenize_s);
    put_seconds(out, "queue_s", record->queue_s + (is_held ? now_s - record->held_since_s : 0));
    put_seconds(out, "ttft_s", record->ttft_s);
    put_seconds(out, "latency_s", record->latency_s);
    put_tokens(out, "input_tokens", record->input_tokens);
    put_tokens(out, "delivered_tokens", record->delivered_tokens);
    put_tokens(out, "output_tokens", record->output_tokens);
}

static void write_record(const kvr_control_call *call, const kvr_record *record,
                         bool with_candidates) {
    kvr_json_open(call->out, '{');
    write_request(record, call->now_s, call->out);
    write_choice(record, main_try(record), call->out);
    write_outcome(record, call->now_s, call->out);
    write_tries(call, record, with_candidates);
    if (with_candidates) {
        kvr_write_candidates(call, main_try(record));
    }
    kvr_json_close(call->out, '}');
}

/* Leaves `value` alone if the parameter is absent. Returns 0, or the status of the refusal. */
static int read_count(kvr_control_call *call, const char *name, uint64_t most, uint64_t *value) {
    kvr_text given = kvr_parameter(call, name, &call->control->scratch.texts[0]);
    if (given.data && (!kvr_text_to_u64(given, value) || *value > most)) {
        return kvr_refuse(call, 400, "%s: expected a whole number up to %" PRIu64, name, most);
    }
    return 0;
}

static bool has_failed(const kvr_record *record) {
    return record->result && strcmp(record->result, "ok") != 0 &&
           strcmp(record->result, "cancelled") != 0;
}

/* Until its first output, or else its end, or else now. */
static double wait_s(const kvr_record *record, double now_s) {
    return fmin(fmin(record->ttft_s, record->latency_s), now_s - record->arrived_s);
}

int kvr_serve_decisions(kvr_control_call *call) {
    uint64_t limit = DEFAULT_LISTED;
    uint64_t min_wait_ms = 0;
    if (read_count(call, "limit", MOST_LISTED, &limit) ||
        read_count(call, "min_wait_ms", UINT32_MAX, &min_wait_ms)) {
        return 400;
    }
    kvr_text failed = kvr_parameter(call, "failed", &call->control->scratch.texts[0]);
    bool only_failed = kvr_text_is(failed, "true");
    if (failed.data && !only_failed && !kvr_text_is(failed, "false")) {
        return kvr_refuse(call, 400, "failed: expected true or false");
    }
    kvr_json_open(call->out, '[');
    kvr_decisions_walk walk = {0};
    for (const kvr_record *record;
         limit > 0 && (record = kvr_decisions_next(call->control->decisions, &walk));) {
        if ((!only_failed || has_failed(record)) &&
            (min_wait_ms == 0 || wait_s(record, call->now_s) * 1e3 >= (double)min_wait_ms)) {
            write_record(call, record, false);
            limit--;
        }
    }
    kvr_json_close(call->out, ']');
    return 200;
}

int kvr_serve_decision(kvr_control_call *call) {
    kvr_decisions *log = call->control->decisions;
    uint64_t id;
    const kvr_record *record =
        kvr_decision_id_parse(call->id, &id) ? kvr_decisions_find(log, id) : NULL;
    if (!record) {
        record = kvr_decisions_find_client(
            log, kvr_url_decode(call->id, false, &call->control->scratch.texts[0]));
    }
    if (!record) {
        return kvr_refuse(call, 404,
                          "no such decision: a replica keeps only its own, and of those the last "
                          "`kept_decisions`");
    }
    write_record(call, record, true);
    return 200;
}
