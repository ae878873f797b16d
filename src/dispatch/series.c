/* series.c: the kvroute_proxy_* series, which count requests from every port but POST /route. */
#include "dispatch/tokens/tokens.h"

kvr_hit_totals kvr_dispatch_get_hits(const kvr_dispatch *dispatch) {
    return dispatch->tokens.hits;
}

const char *kvr_dispatch_warning(const kvr_instance *instance) {
    return kvr_upstream_of(instance)->hits.warning;
}

/* Two instances can share a URL, so the id is a label too. */
#define WORKER "worker", instance->name, "instance_id", instance->id_text

static void write_tries(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_upstream *upstream = kvr_upstream_of(instance);
    for (kvr_try i = 0; i < KVR_TRY_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS(WORKER, "outcome", kvr_try_name(i)),
                        (double)upstream->tries[i]);
    }
}

static void write_prompts(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_upstream *upstream = kvr_upstream_of(instance);
    kvr_prom_sample(prom, KVR_LABELS(WORKER), (double)upstream->hits.totals.prompt_tokens);
}

static void write_hits(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_upstream *upstream = kvr_upstream_of(instance);
    const kvr_hit_totals *hits = &upstream->hits.totals;
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "best"), (double)hits->best_tokens);
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "predicted"), (double)hits->predicted_tokens);
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "reported"), (double)hits->reported_tokens);
    kvr_prom_sample(prom, KVR_LABELS(WORKER, "kind", "observed"), (double)hits->observed_tokens);
}

static void write_warning(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_upstream *upstream = kvr_upstream_of(instance);
    kvr_prom_sample(prom, KVR_LABELS(WORKER), upstream->hits.warning != NULL);
}

static void write_first_outputs(kvr_prom *prom, const kvr_instance *instance) {
    const kvr_upstream *upstream = kvr_upstream_of(instance);
    for (size_t streamed = 0; streamed < KVR_COUNT(upstream->first_output_s); streamed++) {
        if (upstream->first_output_s[streamed].sum > 0) {
            kvr_prom_histogram(prom, KVR_LABELS(WORKER, "streamed", streamed ? "true" : "false"),
                               &upstream->first_output_s[streamed]);
        }
    }
}

static const kvr_instance_family worker_families[] = {
    {"kvroute_proxy_requests_total", KVR_COUNTER, write_tries,
     "Requests sent to a worker, by how they ended."},
    {"kvroute_proxy_prompt_tokens_total", KVR_COUNTER, write_prompts,
     "Prompt tokens of the requests whose hit the engine reported, in its reply or its events."},
    {"kvroute_proxy_cached_tokens_total", KVR_COUNTER, write_hits,
     "Their cached tokens: on the best candidate, predicted on this worker, and reported by it. "
     "Also those observed in its events, of any request."},
    {"kvroute_proxy_overpredicting", KVR_GAUGE, write_warning,
     "1 while the worker keeps reporting fewer cached tokens than were predicted."},
    {"kvroute_proxy_time_to_first_token_seconds", KVR_HISTOGRAM, write_first_outputs,
     "From a request's arrival to its first output, which is all of it unless streamed."},
};

const kvr_instance_families kvr_dispatch_families = {worker_families, KVR_COUNT(worker_families)};

static void write_errors(const kvr_dispatch *dispatch, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_proxy_errors_total", KVR_COUNTER,
                    "Errors that the proxy itself answered with, by code.");
    for (kvr_rejection i = 0; i < KVR_REJECT_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("code", kvr_rejection_name(i)),
                        (double)dispatch->rejections[i]);
    }
}

static void write_pairs(const kvr_dispatch *dispatch, kvr_prom *prom) {
    static const char *const names[] = {"remote",   "skipped",  "unsplittable",
                                        "fallback", "released", "lapsed"};
    for (kvr_pair_event i = 0; i < KVR_PAIR_EVENT_COUNT; i++) {
        bool is_handle = i >= KVR_PAIR_HANDLE_RELEASED;
        if (i == KVR_PAIR_REMOTE) {
            kvr_prom_family(
                prom, "kvroute_pair_prefills_total", KVR_COUNTER,
                "Tries in a fleet with roles: remote prefills, and local ones by reason.");
        } else if (i == KVR_PAIR_HANDLE_RELEASED) {
            kvr_prom_family(prom, "kvroute_pair_unused_handles_total", KVR_COUNTER,
                            "Prefills that no decoder took, by how their blocks were freed.");
        }
        kvr_prom_sample(prom, KVR_LABELS(is_handle ? "result" : "kind", names[i]),
                        (double)dispatch->pairs[i]);
    }
}

void kvr_dispatch_write_totals(const kvr_dispatch *dispatch, kvr_prom *prom) {
    kvr_tokens_write_totals(dispatch, prom);
    write_errors(dispatch, prom);
    write_pairs(dispatch, prom);
    kvr_prom_single(prom, "kvroute_proxy_active_requests", KVR_GAUGE, "Requests in the proxy now.",
                    (double)dispatch->active_requests);
    kvr_prom_single(prom, "kvroute_proxy_retries_total", KVR_COUNTER,
                    "Requests sent again, to another worker.", (double)dispatch->retries);
}
