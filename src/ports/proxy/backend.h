/* backend.h: the proxy's side of one engine: its connections, and how its requests have gone. */
#ifndef KVR_PROXY_BACKEND_H
#define KVR_PROXY_BACKEND_H

#include "core/base/log.h"
#include "dispatch/paths.h"
#include "io/http/client.h"
#include "ports/proxy/proxy.h"

/* How one try at an engine ended. */
typedef enum {
    KVR_TRY_OK,
    KVR_TRY_CLIENT_ERROR,
    KVR_TRY_ENGINE_ERROR,
    KVR_TRY_CANCELLED,
    KVR_TRY_TRUNCATED,
    KVR_TRY_UNANSWERED,
    KVR_TRY_COUNT
} kvr_try;

/* Predicted hits, and how much of them failed to come. */
typedef struct {
    unsigned requests;
    double predicted_tokens;
    double guessed_tokens;
    double missing_tokens;
    unsigned bad_windows; /* in a row */
} kvr_shortfall;

/* It outlives its instance until its last user lets go, so removing a worker cuts no stream. */
typedef struct {
    kvr_instance *instance; /* NULL once that is removed */
    char *name;
    kvr_http_client *client;
    size_t users;

    unsigned tokenizing;
    unsigned late_tokenizations; /* in a row */
    double tokenizer_rests_until_s;
    double no_render_until_s[KVR_API_BY_LOAD];

    bool reports_hits;
    uint64_t tries[KVR_TRY_COUNT];
    kvr_proxy_hits hits;
    kvr_histogram first_output_s[2]; /* of whole replies, and of streams */
    kvr_shortfall shortfall;
    const char *warning;
    kvr_limiter failure_limiter;
    kvr_limiter warning_limiter;
} kvr_backend;

/* What was expected of a request, and what the engine said. */
typedef struct {
    double prompt_tokens;
    double best_tokens;
    double predicted_tokens;
    double guessed_tokens; /* of those */
    double reported_tokens;
} kvr_hit_report;

/* For reading. An instance that has had no request yet gets one that is all zeros. */
const kvr_backend *kvr_backend_of(const kvr_instance *instance);

/* Finds or makes the instance's backend, and holds it for the caller. NULL if memory ran out. */
kvr_backend *kvr_backend_hold(struct event_base *base, kvr_instance *instance);

/* Accepts NULL. */
void kvr_backend_release(kvr_backend *backend);

/* The instance, or the proxy, is going away. */
void kvr_backend_detach(kvr_instance *instance);

/* Logs a request's failure, and has the engine's health checked. */
void kvr_backend_suspect(kvr_backend *backend, const kvr_http_response *failure);

/* Counts it here and in `totals`, and raises or clears the warning. */
void kvr_backend_add_hit(kvr_backend *backend, kvr_proxy_hits *totals,
                         const kvr_hit_report *report);

#endif
