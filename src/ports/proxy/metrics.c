/* metrics.c: what the proxy shows of itself. */
#include "ports/proxy/exchange.h"

kvr_proxy_hits kvr_proxy_get_hits(const kvr_proxy *proxy, const kvr_instance *instance) {
    return instance ? kvr_backend_of(instance)->hits : proxy->hits;
}

const char *kvr_proxy_warning(const kvr_instance *instance) {
    return kvr_backend_of(instance)->warning;
}

/* Two instances can share a URL, so the id is a label too. */
#define WORKER "worker", instance->name, "instance_id", instance->id_text

static void write_tries(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_backend *backend = kvr_backend_of(instance);
    static const char *const outcomes[] = {"ok",        "client_error", "engine_error",
                                           "cancelled", "truncated",    "unanswered"};
    for (size_t i = 0; i < KVR_TRY_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS(WORKER, "outcome", outcomes[i]),
                        (double)backend->tries[i]);
    }
}

static void write_prompts(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_backend *backend = kvr_backend_of(instance);
    kvr_prom_sample(prom, KVR_LABELS(WORKER), (double)backend->hits.prompt_tokens);
}

static void write_hits(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_backend *backend = kvr_backend_of(instance);
    const kvr_proxy_hits *hits = &backend->hits;
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "best"), (double)hits->best_tokens);
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "predicted"), (double)hits->predicted_tokens);
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "reported"), (double)hits->reported_tokens);
}

static void write_warning(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_backend *backend = kvr_backend_of(instance);
    kvr_prom_sample(prom, KVR_LABELS(WORKER), backend->warning != NULL);
}

static void write_first_outputs(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_backend *backend = kvr_backend_of(instance);
    for (size_t streamed = 0; streamed < KVR_COUNT(backend->first_output_s); streamed++) {
        if (backend->first_output_s[streamed].sum > 0) {
            kvr_prom_histogram(prom, KVR_LABELS(WORKER, "streamed", streamed ? "true" : "false"),
                               &backend->first_output_s[streamed]);
        }
    }
}

static const kvr_instance_family worker_families[] = {
    {"kvroute_proxy_requests_total", KVR_COUNTER, write_tries,
     "Requests sent to a worker, by how they ended."},
    {"kvroute_proxy_prompt_tokens_total", KVR_COUNTER, write_prompts,
     "Prompt tokens of the requests whose hit the engine reported."},
    {"kvroute_proxy_cached_tokens_total", KVR_COUNTER, write_hits,
     "Their cached tokens: on the best candidate, predicted on this worker, and reported by it."},
    {"kvroute_proxy_overpredicting", KVR_GAUGE, write_warning,
     "1 while the worker keeps reporting fewer cached tokens than were predicted."},
    {"kvroute_proxy_time_to_first_token_seconds", KVR_HISTOGRAM, write_first_outputs,
     "From a request's arrival to its first output, which is all of it unless streamed."},
};

const kvr_instance_families kvr_proxy_families = {worker_families, KVR_COUNT(worker_families)};

static void write_reasons(const kvr_proxy *proxy, kvr_prom *prom) {
    static const char *const sources[] = {"render", "tokenize", "memory"};
    kvr_prom_family(prom, "kvroute_proxy_blind_requests_total", KVR_COUNTER,
                    "Requests placed without their tokens, by reason.");
    for (kvr_blindness i = KVR_SIGHTED + 1; i < KVR_BLIND_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("reason", kvr_blindness_name(i)), (double)proxy->blind[i]);
    }
    kvr_prom_family(prom, "kvroute_proxy_tokenizations_total", KVR_COUNTER,
                    "Requests whose tokens were found, by source.");
    for (size_t i = 0; i < KVR_FROM_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("source", sources[i]), (double)proxy->tokenizations[i]);
    }
    kvr_prom_family(prom, "kvroute_proxy_errors_total", KVR_COUNTER,
                    "Errors that the proxy itself answered with, by code.");
    for (kvr_fault i = 0; i < KVR_FAULT_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("code", kvr_fault_name(i)), (double)proxy->faults[i]);
    }
}

void kvr_proxy_write_totals(const kvr_proxy *proxy, kvr_prom *prom) {
    write_reasons(proxy, prom);
    kvr_prom_single(prom, "kvroute_proxy_active_requests", KVR_GAUGE, "Requests in the proxy now.",
                    (double)proxy->exchange_count);
    kvr_prom_single(prom, "kvroute_proxy_retries_total", KVR_COUNTER,
                    "Requests sent again, to another worker.", (double)proxy->retries);
    if (proxy->recorder) {
        kvr_prom_single(prom, "kvroute_proxy_trace_dropped_total", KVR_COUNTER,
                        "Requests left out of the trace, as its file fell behind.",
                        (double)kvr_recorder_dropped(proxy->recorder));
    }
}
