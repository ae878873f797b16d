/* Recent decisions and their candidates, as JSON. */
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

/* Returns the instance, or NULL if it has left since. */
static const kvr_instance *write_identity(const kvr_fleet *fleet, const kvr_candidate *candidate,
                                          kvr_buf *out) {
    const kvr_instance *instance = kvr_fleet_find(fleet, candidate->instance_id);
    kvr_json_put_u64(kvr_json_key(out, "instance_id"), candidate->instance_id);
    kvr_json_put_u64(kvr_json_key(out, "dp_rank"), candidate->dp_rank);
    kvr_json_put_string(kvr_json_key(out, "worker"), instance ? instance->name : NULL);
    kvr_json_put_double(kvr_json_key(out, "score"), candidate->score);
    return instance;
}

static void write_candidate(const kvr_fleet *fleet, const kvr_candidate *candidate, bool chosen,
                            kvr_buf *out) {
    kvr_json_open(out, '{');
    const kvr_instance *instance = write_identity(fleet, candidate, out);
    const kvr_member *member = instance ? kvr_instance_member(instance, candidate->dp_rank) : NULL;
    kvr_json_put_bool(kvr_json_key(out, "chosen"), chosen);
    for (size_t i = 0; i < KVR_COUNT(inputs); i++) {
        const double *value = (const void *)((const char *)candidate + inputs[i].offset);
        kvr_json_put_rounded(kvr_json_key(out, inputs[i].name), *value, DECIMALS);
    }
    kvr_labels_write_json(member ? &member->spec->labels : &(kvr_labels){0},
                          kvr_json_key(out, "labels"));
    kvr_json_close(out, '}');
}

void kvr_write_candidates(const kvr_fleet *fleet, const kvr_record *record, kvr_buf *out) {
    kvr_json_open(kvr_json_key(out, "candidates"), '[');
    for (size_t i = 0; i < record->candidates.count; i++) {
        write_candidate(fleet, &record->candidates.items[i], i == record->chosen, out);
    }
    kvr_json_close(out, ']');
}

static const char *unless_empty(const char *string) {
    return *string ? string : NULL;
}

static void write_summary(const kvr_exchange *exchange, const kvr_record *record) {
    kvr_buf *out = exchange->out;
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(record->id, id);
    kvr_json_put_string(kvr_json_key(out, "id"), id);
    kvr_json_put_rounded(kvr_json_key(out, "age_s"), exchange->now_s - record->time_s, 3);
    kvr_json_put_string(kvr_json_key(out, "via"), record->via);
    kvr_json_put_string(kvr_json_key(out, "model_name"), record->model);
    kvr_json_put_string(kvr_json_key(out, "lora_name"), unless_empty(record->lora_name));
    kvr_json_put_string(kvr_json_key(out, "policy_version"), record->policy_version);
    kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), record->prompt_tokens);
    kvr_json_put_u64(kvr_json_key(out, "common_tokens"), record->common_tokens);
    kvr_json_put_u64(kvr_json_key(out, "candidate_count"), record->candidate_count);
    if (record->chosen < record->candidates.count) {
        const kvr_candidate *chosen = &record->candidates.items[record->chosen];
        write_identity(exchange->daemon->fleet, chosen, out);
        kvr_json_put_rounded(kvr_json_key(out, "cached_tokens"), chosen->cached_tokens, 0);
        kvr_json_put_rounded(kvr_json_key(out, "guessed_tokens"), chosen->guessed_tokens, 0);
    }
    kvr_json_put_string(kvr_json_key(out, "refusal"), unless_empty(record->refusal));
    kvr_json_put_string(kvr_json_key(out, "blind"), record->blind);
    kvr_put_known(kvr_json_key(out, "status"), record->status != 0, (uint64_t)record->status);
    kvr_json_put_rounded(kvr_json_key(out, "delivered_tokens"), record->delivered_tokens, 0);
    kvr_json_put_rounded(kvr_json_key(out, "ttft_s"), record->ttft_s, DECIMALS);
}

int kvr_serve_decisions(kvr_exchange *exchange) {
    kvr_text given = kvr_parameter(exchange, "limit", &exchange->daemon->scratch.texts[0]);
    uint64_t limit = DEFAULT_LISTED;
    if (given.data && (!kvr_text_to_u64(given, &limit) || limit > MOST_LISTED)) {
        return kvr_refuse(exchange, 400, "limit: expected a whole number up to %d", MOST_LISTED);
    }
    kvr_json_open(exchange->out, '[');
    const kvr_record *record;
    for (size_t back = 0;
         back < limit && (record = kvr_decisions_recent(exchange->daemon->decisions, back));
         back++) {
        kvr_json_open(exchange->out, '{');
        write_summary(exchange, record);
        kvr_json_close(exchange->out, '}');
    }
    kvr_json_close(exchange->out, ']');
    return 200;
}

int kvr_serve_decision(kvr_exchange *exchange) {
    uint64_t id;
    const kvr_record *record = kvr_decision_id_parse(exchange->id, &id)
                                   ? kvr_decisions_find(exchange->daemon->decisions, id)
                                   : NULL;
    if (!record) {
        return kvr_refuse(exchange, 404,
                          "no such decision: a replica keeps only its own, and of those the last "
                          "`kept_decisions`");
    }
    kvr_json_open(exchange->out, '{');
    write_summary(exchange, record);
    kvr_write_candidates(exchange->daemon->fleet, record, exchange->out);
    kvr_json_close(exchange->out, '}');
    return 200;
}
