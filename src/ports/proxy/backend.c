#include "ports/proxy/backend.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"

/* An eviction between the choice and the prefill costs a hit now and then. It takes two windows in
 * a row, each missing a quarter of what was predicted, to raise the warning. */
enum { WINDOW_REQUESTS = 10, BAD_WINDOWS = 2, TOLERATED_PERCENT = 25 };

/* The end of a guess from text may lie in a block that the engine never filled. */
enum { LOOSE_TOKENS = 32 };

static const double FIRST_OUTPUT_BOUNDS_S[] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                               2.5,  5,     10,   30,  60,   120};

static void destroy(kvr_backend *backend) {
    kvr_http_client_free(backend->client);
    free(backend->name);
    free(backend);
}

static kvr_backend *attach(struct event_base *base, kvr_instance *instance) {
    kvr_url url;
    kvr_backend *backend = calloc(1, sizeof *backend);
    if (!backend || kvr_url_parse(kvr_text_of(instance->url), &url, NULL) != KVR_OK) {
        free(backend);
        return NULL;
    }
    backend->name = strdup(instance->name);
    backend->client = kvr_http_client_new(base, &url);
    if (!backend->name || !backend->client) {
        destroy(backend);
        return NULL;
    }
    for (size_t i = 0; i < KVR_COUNT(backend->first_output_s); i++) {
        backend->first_output_s[i].bounds = FIRST_OUTPUT_BOUNDS_S;
        backend->first_output_s[i].bound_count = KVR_COUNT(FIRST_OUTPUT_BOUNDS_S);
    }
    backend->instance = instance;
    backend->users = 1; /* the instance */
    instance->proxy_state = backend;
    return backend;
}

const kvr_backend *kvr_backend_of(const kvr_instance *instance) {
    static const kvr_backend unused;
    return instance->proxy_state ? instance->proxy_state : &unused;
}

kvr_backend *kvr_backend_hold(struct event_base *base, kvr_instance *instance) {
    kvr_backend *backend = instance->proxy_state ? instance->proxy_state : attach(base, instance);
    if (backend) {
        backend->users++;
    }
    return backend;
}

void kvr_backend_release(kvr_backend *backend) {
    if (backend && --backend->users == 0) {
        destroy(backend);
    }
}

void kvr_backend_detach(kvr_instance *instance) {
    kvr_backend *backend = instance->proxy_state;
    if (backend) {
        instance->proxy_state = NULL;
        backend->instance = NULL;
        kvr_backend_release(backend);
    }
}

void kvr_backend_suspect(kvr_backend *backend, const kvr_http_response *failure) {
    kvr_log_limited(&backend->failure_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "%s: a request failed (%s); %s", backend->name, failure->failure,
                    failure->result == KVR_FETCH_EXHAUSTED ? "raise `ulimit -n`, or add memory"
                                                           : "see the engine's log");
    if (backend->instance && backend->instance->probe) {
        kvr_probe_suspect(backend->instance->probe, failure);
    }
}

static void judge_window(kvr_backend *backend) {
    kvr_shortfall window = backend->shortfall;
    double missing_percent = 100 * window.missing_tokens / window.predicted_tokens;
    unsigned bad_windows = missing_percent > TOLERATED_PERCENT ? window.bad_windows + 1 : 0;
    backend->shortfall = (kvr_shortfall){.bad_windows = bad_windows};
    backend->warning = NULL;
    if (bad_windows < BAD_WINDOWS) {
        return;
    }
    backend->warning =
        2 * window.guessed_tokens > window.predicted_tokens
            ? "over-prediction: the engine reports fewer cached tokens than were guessed. Give it "
              "KV events and a tokenizer, or shorten the life of guesses"
            : "over-prediction: the engine reports fewer cached tokens than its events promise. "
              "Check that the event endpoint is this engine's, that all engines of the model have "
              "one chat template, and the worker's options for this kind of model";
    kvr_log_limited(&backend->warning_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "%s: %s (%.0f%% of the predicted tokens were missed)", backend->name,
                    backend->warning, missing_percent);
}

static void add_to(kvr_proxy_hits *hits, const kvr_hit_report *report) {
    hits->requests++;
    hits->prompt_tokens += (uint64_t)report->prompt_tokens;
    hits->best_tokens += (uint64_t)report->best_tokens;
    hits->predicted_tokens += (uint64_t)report->predicted_tokens;
    hits->reported_tokens += (uint64_t)report->reported_tokens;
}

void kvr_backend_add_hit(kvr_backend *backend, kvr_proxy_hits *totals,
                         const kvr_hit_report *report) {
    add_to(&backend->hits, report);
    add_to(totals, report);
    if (report->predicted_tokens < 1) {
        return;
    }
    kvr_shortfall *window = &backend->shortfall;
    window->predicted_tokens += report->predicted_tokens;
    window->guessed_tokens += report->guessed_tokens;
    double owed_tokens = report->predicted_tokens - fmin(report->guessed_tokens, LOOSE_TOKENS);
    window->missing_tokens += fmax(owed_tokens - report->reported_tokens, 0);
    if (++window->requests == WINDOW_REQUESTS) {
        judge_window(backend);
    }
}
