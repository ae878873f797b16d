/* upstream.h: what dispatch knows of one engine: how its requests have gone. */
#ifndef KVR_DISPATCH_UPSTREAM_H
#define KVR_DISPATCH_UPSTREAM_H

#include "core/base/log.h"
#include "core/base/prom.h"
#include "dispatch/tokens/engine.h"
#include "fleet/fleet.h"
#include "io/http/client.h"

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

/* Its label in the metrics, such as "ok". */
const char *kvr_try_name(kvr_try outcome);

/* It outlives its instance until its last user lets go, so removing a worker cuts no stream. */
typedef struct {
    kvr_instance *instance; /* NULL once that is removed */
    char *name;
    kvr_http_client *client; /* for kvroute's own calls */
    size_t users;

    kvr_tokenizer_health tokenizer;
    kvr_engine_hits hits;

    double pushback_s; /* when it last answered 429 */
    uint64_t tries[KVR_TRY_COUNT];
    kvr_histogram first_output_s[2]; /* of whole replies, and of streams */
    kvr_limiter failure_limiter;
} kvr_upstream;

/* For reading. An instance that has had no request yet gets one that is all zeros. */
const kvr_upstream *kvr_upstream_of(const kvr_instance *instance);

/* Finds or makes the instance's upstream, and holds it for the caller. NULL if memory ran out. */
kvr_upstream *kvr_upstream_hold(struct event_base *base, kvr_instance *instance);

/* Accepts NULL. */
void kvr_upstream_release(kvr_upstream *upstream);

/* The instance, or dispatch, is going away. */
void kvr_upstream_detach(kvr_instance *instance);

/* Logs a request's failure, and has the engine's health checked. */
void kvr_upstream_suspect(kvr_upstream *upstream, const kvr_http_response *failure);

#endif
