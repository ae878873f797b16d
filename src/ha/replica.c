#include "ha/replica.h"

#include <stdlib.h>

#include "core/base/status.h"
#include "ha/shared_load/shared_load.h"
#include "ha/snapshot/export.h"
#include "ha/snapshot/join.h"
#include "ha/snapshot/saver.h"

struct kvr_replica {
    kvr_snapshot_context host;
    kvr_exports exports;
    kvr_saver *saver; /* these three are NULL unless their options are set */
    kvr_join *join;
    kvr_shared_load *shared;
};

kvr_status kvr_replica_check(const kvr_replica_options *options, kvr_error *error) {
    if (options->peer_count - options->has_predecessor > KVR_MAX_PEERS) {
        return kvr_fail(error, KVR_ELIMIT, "more than %d peers", KVR_MAX_PEERS);
    }
    kvr_store_url url;
    kvr_status status =
        kvr_join_check(options->peers, options->peer_count, options->peer_ca_file, error);
    if (status == KVR_OK && options->load_store) {
        status = kvr_store_url_parse(options->load_store, &url, error);
    }
    return status;
}

/* False if memory ran out. */
static bool make_parts(kvr_replica *replica, const kvr_replica_options *options) {
    kvr_waiting *waiting = kvr_waiting_new(options->base, options->router);
    replica->host = (kvr_snapshot_context){
        options->base, options->router, options->fleet, waiting,
        waiting ? kvr_ranks_new(options->base, options->fleet, waiting) : NULL};
    replica->exports.host = &replica->host;
    if (!replica->host.ranks) {
        return false;
    }
    /* Until every snapshot is in. */
    kvr_ranks_hold(replica->host.ranks, options->state_path || options->peer_count > 0);
    if (options->peer_count > 0) {
        replica->join = kvr_join_new(&replica->host, options->peers, options->peer_count,
                                     options->peer_ca_file, options->token);
    }
    kvr_store_url url;
    if (options->load_store && kvr_store_url_parse(options->load_store, &url, NULL) == KVR_OK) {
        replica->shared = kvr_shared_load_new(options->base, options->router, options->fleet, &url);
    }
    return (replica->join || options->peer_count == 0) && (replica->shared || !options->load_store);
}

kvr_replica *kvr_replica_new(const kvr_replica_options *options, kvr_error *error) {
    if (kvr_replica_check(options, error) != KVR_OK) {
        return NULL;
    }
    kvr_replica *replica = calloc(1, sizeof *replica);
    bool ok = replica && make_parts(replica, options);
    if (!ok) {
        kvr_error_set(error, "out of memory");
    } else if (options->state_path) {
        replica->saver = kvr_saver_new(&replica->host, options->state_path,
                                       options->state_interval_s, options->has_predecessor, error);
        ok = replica->saver != NULL;
    }
    if (!ok) {
        kvr_replica_free(replica);
        return NULL;
    }
    return replica;
}

void kvr_replica_start(kvr_replica *replica, bool has_workers) {
    if (replica->saver) {
        kvr_saver_start(replica->saver);
    }
    if (replica->join) {
        kvr_join_start(replica->join, !has_workers);
    } else {
        kvr_ranks_hold(replica->host.ranks, false);
    }
}

static bool is_joining(const kvr_replica *replica) {
    return replica->join && !kvr_join_over(replica->join);
}

const char *kvr_replica_waiting_for(const kvr_replica *replica) {
    if (is_joining(replica)) {
        return "a peer's snapshot";
    }
    if (kvr_waiting_is_restoring(replica->host.waiting)) {
        return "learned prompts to be restored";
    }
    return kvr_ranks_settled(replica->host.ranks) ? NULL : "restored ranks to catch up";
}

/* Refusing while it joins keeps replicas that start together from waiting on each other. */
void kvr_replica_serve_snapshot(kvr_replica *replica, kvr_http_call *call,
                                const kvr_http_request *request) {
    if (is_joining(replica)) {
        kvr_exports_refuse(&replica->exports, call, "this replica is still joining");
    } else {
        kvr_exports_serve(&replica->exports, call, request);
    }
}

void kvr_replica_write_metrics(const kvr_replica *replica, kvr_prom *prom) {
    kvr_ranks_write_metrics(replica->host.ranks, prom);
    kvr_exports_write_metrics(&replica->exports, prom);
    if (replica->saver) {
        kvr_saver_write_metrics(replica->saver, prom);
    }
    if (replica->join) {
        kvr_join_write_metrics(replica->join, prom);
    }
    if (replica->shared) {
        kvr_shared_load_write_metrics(replica->shared, prom);
    }
}

void kvr_replica_leave_state(kvr_replica *replica) {
    if (replica->saver) {
        kvr_saver_stop(replica->saver);
    }
}

bool kvr_replica_save(kvr_replica *replica) {
    return !replica->saver || kvr_saver_save_now(replica->saver);
}

void kvr_replica_free(kvr_replica *replica) {
    if (replica) {
        kvr_shared_load_free(replica->shared);
        kvr_join_free(replica->join);
        kvr_saver_free(replica->saver);
        kvr_ranks_free(replica->host.ranks);
        kvr_waiting_free(replica->host.waiting);
        free(replica);
    }
}
