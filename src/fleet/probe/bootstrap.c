#include "fleet/probe/bootstrap.h"

#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/status.h"
#include "fleet/engines/facts.h"
#include "fleet/probe/ask.h"

static const double PERIOD_S = 5; /* ranks register one by one, and a restart changes their ids */
static const double RETRY_S = 0.5;

typedef struct {
    uint64_t dp_rank;
    char *id;
} engine_id;

typedef KVR_ARRAY(engine_id) engine_ids;

struct kvr_bootstrap {
    kvr_address address;
    kvr_http_client *client;
    struct event *timer;
    engine_ids ids;
    kvr_limiter limiter;
};

static void free_ids(engine_ids *ids) {
    for (size_t i = 0; i < ids->count; i++) {
        free(ids->items[i].id);
    }
    free(ids->items);
}

/* Reads {"RANK": {"engine_id": "...", ...}, ...}. */
static kvr_status read_ids(engine_ids *ids, kvr_text reply, kvr_error *error) {
    kvr_json json;
    kvr_json_start(&json, reply);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_member(&json, &name);) {
        uint64_t dp_rank;
        if (!kvr_text_to_u64(name, &dp_rank) || ids->count == KVR_MAX_ENGINE_RANKS ||
            !KVR_PUSH(*ids, (engine_id){.dp_rank = dp_rank})) {
            return kvr_fail(error, KVR_EINVAL, "its keys must be ranks, at most %d of them",
                            KVR_MAX_ENGINE_RANKS);
        }
        for (kvr_json_object(&json); kvr_json_find(&json, "engine_id");) {
            kvr_facts_read_string(&json, &ids->items[ids->count - 1].id);
        }
    }
    kvr_status status = kvr_json_finish(&json, error);
    return status == KVR_OK && ids->count == 0 ? kvr_fail(error, KVR_ENOTFOUND, "it lists no rank")
                                               : status;
}

static void on_reply(void *context, const kvr_http_response *response) {
    kvr_bootstrap *bootstrap = context;
    engine_ids ids = {0};
    kvr_error error;
    kvr_status status = response->failure ? kvr_fail(&error, KVR_EIO, "%s", response->failure)
                        : response->status != KVR_HTTP_OK
                            ? kvr_fail(&error, KVR_EIO, "it answers %d", response->status)
                            : read_ids(&ids, response->body, &error);
    kvr_timer_set(bootstrap->timer, status == KVR_OK ? PERIOD_S : RETRY_S);
    if (status == KVR_OK) {
        free_ids(&bootstrap->ids);
        bootstrap->ids = ids;
        return;
    }
    free_ids(&ids);
    kvr_log_limited(
        &bootstrap->limiter, kvr_now_s(), KVR_LOG_WARN,
        "Mooncake's bootstrap server on %s, port %u, gave no engine ids (%s); check the "
        "worker's bootstrap_port=",
        bootstrap->address.host, bootstrap->address.port, error.message);
}

static void on_due(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_bootstrap *bootstrap = context;
    if (!kvr_ask(bootstrap->client, NULL, "/query", KVR_ENGINE_ANSWER_S, on_reply, bootstrap)) {
        kvr_timer_set(bootstrap->timer, RETRY_S);
    }
}

kvr_bootstrap *kvr_bootstrap_new(struct event_base *base, const kvr_address *address) {
    kvr_bootstrap *bootstrap = calloc(1, sizeof *bootstrap);
    if (!bootstrap) {
        return NULL;
    }
    bootstrap->address = *address;
    bootstrap->client = kvr_http_client_new(base, &(kvr_url){.address = *address});
    bootstrap->timer = evtimer_new(base, on_due, bootstrap);
    if (!bootstrap->client || !bootstrap->timer) {
        kvr_bootstrap_free(bootstrap);
        return NULL;
    }
    kvr_timer_set(bootstrap->timer, 0);
    return bootstrap;
}

void kvr_bootstrap_free(kvr_bootstrap *bootstrap) {
    if (bootstrap) {
        kvr_http_client_free(bootstrap->client);
        kvr_event_free(bootstrap->timer);
        free_ids(&bootstrap->ids);
        free(bootstrap);
    }
}

const char *kvr_bootstrap_engine_id(const kvr_bootstrap *bootstrap, uint32_t dp_rank) {
    for (size_t i = 0; i < bootstrap->ids.count; i++) {
        if (bootstrap->ids.items[i].dp_rank == dp_rank) {
            return bootstrap->ids.items[i].id;
        }
    }
    return NULL;
}
