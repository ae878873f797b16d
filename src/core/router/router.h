/* router.h: the router's state, shared by the files of this folder. */
#ifndef KVR_CORE_ROUTER_ROUTER_H
#define KVR_CORE_ROUTER_ROUTER_H

#include "core/base/bounds.h"
#include "core/base/tally.h"
#include "core/index/change.h"
#include "core/policy/policy.h"
#include "core/router/guess.h"
#include "core/router/queue.h"

/* The workers of one model and routing group. */
typedef struct {
    kvr_model_tree *tree;
    KVR_ARRAY(kvr_worker *) workers; /* by instance, then by rank */
} kvr_partition;

struct kvr_worker {
    kvr_worker_facts facts; /* it must come first */
    kvr_rank *rank;
    kvr_guesser *guesser; /* NULL until its first guess */
    kvr_partition *partition;
    kvr_worker_state state;
    bool implicit; /* known only from another worker's batches */
    bool eventless;
    bool hidden;
    bool feeder_hidden;
    double report_s;
    double peak_requests; /* of `view.active_requests`, since the last report */
    kvr_candidate view;   /* the fields that do not depend on the request or the time */

    kvr_router *router;
    void *context;
    KVR_ARRAY(uint32_t) feeds; /* other ranks of its instance that its stream has named */
    kvr_load load;
    kvr_load outside_load;
    kvr_list reservations;

    uint64_t events_applied;
    uint64_t events_filtered;
    uint64_t bad_messages;
    kvr_tally refusals;
    double last_event_s;
    kvr_limiter stream_warning;
};

typedef struct {
    kvr_text name;
    kvr_tier tier;
} kvr_mapped_medium;

typedef struct {
    kvr_table open; /* by id */
    kvr_list expiring;
    uint64_t last_id;
    kvr_load_fn watcher;
    void *watcher_context;
    kvr_limiter expiry_warning;
} kvr_ledger;

typedef struct {
    kvr_list open;
    size_t count;
    uint64_t last_serial;
    KVR_ARRAY(uint32_t) free_slots; /* for `state_slot` */
} kvr_jobs;

struct kvr_router {
    kvr_router_options options;
    kvr_index *index;
    kvr_decoder *decoder;
    kvr_policy *policy;
    kvr_policy *shadow;

    kvr_table partitions; /* by their tree's name */
    kvr_table instances;  /* to their partition */
    uint64_t last_serial;
    KVR_ARRAY(kvr_mapped_medium) media;
    kvr_jobs jobs;
    kvr_queue queue;
    kvr_tenants tenants;
    kvr_token_buckets buckets;
    kvr_ledger ledger;
    kvr_guesses guesses;
    struct kvr_learner *learner;

    /* The counters of its stats. Those that policies keep are added when a policy is replaced. */
    kvr_router_stats totals;
    kvr_job_stats job_totals;
    uint64_t hook_errors[KVR_ALL_HOOKS];
    kvr_tally shadow_refusals;
    kvr_tally refusals;
    kvr_limiter refusal_warnings[KVR_MAX_REASONS + 1]; /* by row of `refusals` */

    /* Memory that calls reuse. */
    KVR_ARRAY(kvr_change) changes;
    KVR_ARRAY(kvr_gate_result) judgements;
    char refused_tenant[KVR_MAX_NAME_BYTES];
    size_t refused_tenant_size;
    KVR_ARRAY(kvr_worker *) eligible;
    KVR_ARRAY(kvr_candidate) candidates;
    KVR_ARRAY(kvr_candidate) shadow_candidates;
    KVR_ARRAY(kvr_overlap) overlaps;
};

static inline double kvr_router_now(const kvr_router *router) {
    return router->index->now_s;
}

#endif
