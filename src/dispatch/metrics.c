#include "dispatch/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/table.h"
#include "core/base/tally.h"
#include "core/base/text.h"

static const double BOUNDS_S[] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                  2.5,   5,    10,    20,   40,  80,   160, 640};

typedef enum { QUEUE_WAIT, FIRST_TOKEN, DURATION, HISTOGRAM_COUNT } histogram_kind;
typedef enum { PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS, TOKEN_KIND_COUNT } token_kind;

typedef struct {
    int status;
    const char *result;
    uint64_t count;
} reply_count;

typedef struct {
    char *name;
    bool is_served;
    KVR_ARRAY(reply_count) replies;
    kvr_tally refusals;
    kvr_histogram histograms[HISTOGRAM_COUNT];
    double tokens[TOKEN_KIND_COUNT];
    uint64_t active; /* these three are counted anew for each scrape */
    uint64_t queued;
    uint64_t workers_up;
} model_totals;

struct kvr_request_metrics {
    const kvr_fleet *fleet;
    uint64_t fleet_version;
    kvr_table by_name;
    size_t count;
    model_totals *models[KVR_MAX_METRIC_MODELS + 1]; /* the first is "other" */
};

/* ---- The set of models ---- */

static uint64_t name_key(const char *name) {
    return kvr_text_hash(kvr_text_of(name), 0);
}

static model_totals *find(const kvr_request_metrics *metrics, const char *name) {
    return name ? kvr_table_get(&metrics->by_name, name_key(name)) : NULL;
}

static void free_model(model_totals *model) {
    if (model) {
        free(model->name);
        free(model->replies.items);
        kvr_tally_free(&model->refusals);
        free(model);
    }
}

/* The commonest reply and refusal start at zero, so that the first shows as an increase. */
static bool add_model(kvr_request_metrics *metrics, const char *name) {
    model_totals *model = calloc(1, sizeof *model);
    if (!model || !(model->name = strdup(name)) ||
        !KVR_PUSH(model->replies, (reply_count){200, "ok", 0}) ||
        !kvr_tally_add(&model->refusals, "no_worker") ||
        !kvr_table_put(&metrics->by_name, name_key(name), model)) {
        free_model(model);
        return false;
    }
    model->refusals.items[0].count = 0;
    model->is_served = true;
    for (size_t i = 0; i < HISTOGRAM_COUNT; i++) {
        model->histograms[i] =
            (kvr_histogram){.bounds = BOUNDS_S, .bound_count = KVR_COUNT(BOUNDS_S)};
    }
    metrics->models[metrics->count++] = model;
    return true;
}

/* A model that has left keeps its series until another needs the room. */
static bool make_room(kvr_request_metrics *metrics) {
    for (size_t i = 1; metrics->count == KVR_COUNT(metrics->models) && i < metrics->count; i++) {
        model_totals *model = metrics->models[i];
        if (!model->is_served) {
            kvr_table_delete(&metrics->by_name, name_key(model->name));
            metrics->models[i] = metrics->models[--metrics->count];
            free_model(model);
        }
    }
    return metrics->count < KVR_COUNT(metrics->models);
}

static void follow_fleet(kvr_request_metrics *metrics) {
    const kvr_fleet *fleet = metrics->fleet;
    if (metrics->fleet_version == kvr_fleet_version(fleet)) {
        return;
    }
    metrics->fleet_version = kvr_fleet_version(fleet);
    for (size_t i = 0; i < metrics->count; i++) {
        metrics->models[i]->is_served = false;
    }
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        model_totals *model = find(metrics, kvr_fleet_at(fleet, i)->model);
        if (model) {
            model->is_served = true;
        }
    }
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        const char *name = kvr_fleet_at(fleet, i)->model;
        if (name && !find(metrics, name) && !(make_room(metrics) && add_model(metrics, name))) {
            return;
        }
    }
}

kvr_request_metrics *kvr_request_metrics_new(const kvr_fleet *fleet) {
    kvr_request_metrics *metrics = calloc(1, sizeof *metrics);
    if (!metrics || !add_model(metrics, "other")) {
        free(metrics);
        return NULL;
    }
    metrics->fleet = fleet;
    metrics->fleet_version = kvr_fleet_version(fleet) - 1;
    return metrics;
}

void kvr_request_metrics_free(kvr_request_metrics *metrics) {
    if (metrics) {
        for (size_t i = 0; i < metrics->count; i++) {
            free_model(metrics->models[i]);
        }
        kvr_table_free(&metrics->by_name);
        free(metrics);
    }
}

/* ---- Counting ---- */

static model_totals *model_named(const kvr_request_metrics *metrics, const char *name) {
    model_totals *model = find(metrics, name);
    return model ? model : metrics->models[0];
}

static model_totals *model_of(const kvr_request_metrics *metrics, const kvr_record *record) {
    const char *base = kvr_record_get(record, KVR_RECORD_BASE_MODEL);
    return model_named(metrics, base ? base : kvr_record_get(record, KVR_RECORD_MODEL));
}

static void count_reply(model_totals *model, int status, const char *result) {
    for (size_t i = 0; i < model->replies.count; i++) {
        reply_count *row = &model->replies.items[i];
        if (row->status == status && strcmp(row->result, result) == 0) {
            row->count++;
            return;
        }
    }
    (void)KVR_PUSH(model->replies, (reply_count){status, result, 1});
}

static void add_known(double *total, double value) {
    *total += isnan(value) ? 0 : value;
}

/* Quick failures would flatter the latencies, so only what an engine served counts. */
static void count_service(model_totals *model, const kvr_record *record) {
    if (record->was_held || record->tries.count > 0) {
        kvr_histogram_add(&model->histograms[QUEUE_WAIT], record->queue_s);
    }
    if (record->status / 100 != 2 || record->tries.count == 0) {
        return;
    }
    if (record->stream && !isnan(record->ttft_s)) {
        kvr_histogram_add(&model->histograms[FIRST_TOKEN], record->ttft_s);
    }
    if (strcmp(record->result, "ok") == 0) {
        kvr_histogram_add(&model->histograms[DURATION], record->latency_s);
    }
    add_known(&model->tokens[PROMPT_TOKENS], kvr_record_prompt_tokens(record));
    add_known(&model->tokens[CACHED_TOKENS], record->delivered_tokens);
    add_known(&model->tokens[OUTPUT_TOKENS], record->output_tokens);
}

void kvr_request_metrics_add(kvr_request_metrics *metrics, const kvr_record *record) {
    follow_fleet(metrics);
    model_totals *model = model_of(metrics, record);
    count_reply(model, record->status, record->result);
    const char *reason = kvr_record_reason(record);
    if (kvr_record_was_refused(record)) {
        kvr_tally_add(&model->refusals, reason ? reason : "none");
    }
    if (!kvr_record_is_route(record)) {
        count_service(model, record);
    }
}

/* ---- Writing ---- */

static void count_present(kvr_request_metrics *metrics, const kvr_list *open) {
    for (size_t i = 0; i < metrics->count; i++) {
        model_totals *model = metrics->models[i];
        model->active = model->queued = model->workers_up = 0;
    }
    for (const kvr_link *link = open->first; link; link = link->next) {
        const kvr_record *record = KVR_OWNER(link, kvr_record, link);
        model_totals *model = model_of(metrics, record);
        ++*(isnan(record->held_since_s) ? &model->active : &model->queued);
    }
    for (size_t i = 0; i < kvr_fleet_count(metrics->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(metrics->fleet, i);
        model_totals *model = model_named(metrics, instance->model);
        for (size_t at = 0; at < instance->ranks.count; at++) {
            model->workers_up += kvr_fleet_rank_state(instance->ranks.items[at]) == KVR_WORKER_UP;
        }
    }
}

static void write_replies(kvr_prom *prom, const model_totals *model) {
    for (size_t i = 0; i < model->replies.count; i++) {
        const reply_count *row = &model->replies.items[i];
        char status[16] = "none";
        if (row->status != 0) {
            snprintf(status, sizeof status, "%d", row->status);
        }
        kvr_prom_sample(prom,
                        KVR_LABELS("model", model->name, "status", status, "result", row->result),
                        (double)row->count);
    }
}

static void write_refusals(kvr_prom *prom, const model_totals *model) {
    for (size_t i = 0; i < model->refusals.count; i++) {
        const kvr_refusal *row = &model->refusals.items[i];
        kvr_prom_sample(prom, KVR_LABELS("model", model->name, "reason", row->reason),
                        (double)row->count);
    }
}

/* Each defines a family's `write` from an expression of `model`. */
#define SAMPLE(function, figure)                                                                   \
    static void function(kvr_prom *prom, const model_totals *model) {                              \
        kvr_prom_sample(prom, KVR_LABELS("model", model->name), (double)(figure));                 \
    }
#define HISTOGRAM(function, kind)                                                                  \
    static void function(kvr_prom *prom, const model_totals *model) {                              \
        kvr_prom_histogram(prom, KVR_LABELS("model", model->name), &model->histograms[kind]);      \
    }

SAMPLE(write_active, model->active)
SAMPLE(write_queued, model->queued)
SAMPLE(write_workers_up, model->workers_up)
SAMPLE(write_prompt_tokens, model->tokens[PROMPT_TOKENS])
SAMPLE(write_cached_tokens, model->tokens[CACHED_TOKENS])
SAMPLE(write_output_tokens, model->tokens[OUTPUT_TOKENS])
HISTOGRAM(write_queue_wait, QUEUE_WAIT)
HISTOGRAM(write_first_token, FIRST_TOKEN)
HISTOGRAM(write_duration, DURATION)

static const struct {
    const char *name;
    kvr_metric_type type;
    void (*write)(kvr_prom *prom, const model_totals *model);
    const char *help;
} families[] = {
    {"kvroute_model_requests_total", KVR_COUNTER, write_replies,
     "Requests that have ended, by the reply's status and the result."},
    {"kvroute_model_refusals_total", KVR_COUNTER, write_refusals,
     "Requests that kvroute refused, by the policy's reason or its own error code."},
    {"kvroute_model_active_requests", KVR_GAUGE, write_active,
     "Requests in flight, other than those in the queue."},
    {"kvroute_model_queued_requests", KVR_GAUGE, write_queued, "Requests in kvroute's queue."},
    {"kvroute_model_workers_up", KVR_GAUGE, write_workers_up, "Ranks that take requests."},
    {"kvroute_model_prompt_tokens_total", KVR_COUNTER, write_prompt_tokens,
     "Prompt tokens of served requests; estimated where the engine reported none."},
    {"kvroute_model_cached_tokens_total", KVR_COUNTER, write_cached_tokens,
     "Those that the engines served from cache, where that is known."},
    {"kvroute_model_output_tokens_total", KVR_COUNTER, write_output_tokens,
     "Output tokens, as the engines reported them."},
    {"kvroute_model_queue_wait_seconds", KVR_HISTOGRAM, write_queue_wait,
     "Time in kvroute's queue, which is 0 for a request that was sent at once."},
    {"kvroute_model_time_to_first_token_seconds", KVR_HISTOGRAM, write_first_token,
     "From a streamed request's arrival to its first output."},
    {"kvroute_model_request_duration_seconds", KVR_HISTOGRAM, write_duration,
     "From a successful request's arrival to its end."},
};

void kvr_request_metrics_write(kvr_request_metrics *metrics, const kvr_list *open, kvr_prom *prom) {
    follow_fleet(metrics);
    count_present(metrics, open);
    for (size_t i = 0; i < KVR_COUNT(families); i++) {
        kvr_prom_family(prom, families[i].name, families[i].type, families[i].help);
        for (size_t at = 0; at < metrics->count; at++) {
            families[i].write(prom, metrics->models[at]);
        }
    }
}
