#include "dispatch/upstream.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"

static const double FIRST_OUTPUT_BOUNDS_S[] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                               2.5,  5,     10,   30,  60,   120};

const char *kvr_try_name(kvr_try outcome) {
    static const char *const names[] = {"ok",        "client_error", "engine_error",
                                        "cancelled", "truncated",    "unanswered"};
    return names[outcome];
}

static void destroy(kvr_upstream *upstream) {
    kvr_http_client_free(upstream->client);
    free(upstream->name);
    free(upstream);
}

static kvr_upstream *attach(struct event_base *base, kvr_instance *instance) {
    kvr_url url;
    kvr_upstream *upstream = calloc(1, sizeof *upstream);
    if (!upstream || kvr_url_parse(kvr_text_of(instance->url), &url, NULL) != KVR_OK ||
        kvr_url_set_ca_file(&url, instance->ca_file, NULL) != KVR_OK) {
        free(upstream);
        return NULL;
    }
    upstream->name = strdup(instance->name);
    upstream->client = kvr_http_client_new(base, &url);
    if (!upstream->name || !upstream->client) {
        destroy(upstream);
        return NULL;
    }
    for (size_t i = 0; i < KVR_COUNT(upstream->first_output_s); i++) {
        upstream->first_output_s[i].bounds = FIRST_OUTPUT_BOUNDS_S;
        upstream->first_output_s[i].bound_count = KVR_COUNT(FIRST_OUTPUT_BOUNDS_S);
    }
    upstream->instance = instance;
    upstream->users = 1; /* the instance */
    instance->proxy_state = upstream;
    return upstream;
}

const kvr_upstream *kvr_upstream_of(const kvr_instance *instance) {
    static const kvr_upstream unused;
    return instance->proxy_state ? instance->proxy_state : &unused;
}

kvr_upstream *kvr_upstream_hold(struct event_base *base, kvr_instance *instance) {
    kvr_upstream *upstream = instance->proxy_state ? instance->proxy_state : attach(base, instance);
    if (upstream) {
        upstream->users++;
    }
    return upstream;
}

void kvr_upstream_release(kvr_upstream *upstream) {
    if (upstream && --upstream->users == 0) {
        destroy(upstream);
    }
}

void kvr_upstream_detach(kvr_instance *instance) {
    kvr_upstream *upstream = instance->proxy_state;
    if (upstream) {
        instance->proxy_state = NULL;
        upstream->instance = NULL;
        kvr_upstream_release(upstream);
    }
}

void kvr_upstream_suspect(kvr_upstream *upstream, const kvr_http_response *failure) {
    kvr_log_limited(&upstream->failure_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "%s: a request failed (%s); %s", upstream->name, failure->failure,
                    failure->result == KVR_FETCH_EXHAUSTED ? "raise `ulimit -n`, or add memory"
                                                           : "see the engine's log");
    if (upstream->instance && upstream->instance->probe) {
        kvr_probe_suspect(upstream->instance->probe, failure);
    }
}
