/* arguments.h: what hooks are given, as C structs.
 * The sandbox reads them through the FFI: after a change here, run tools/ffi-declarations. */
#ifndef KVR_CORE_POLICY_ARGUMENTS_H
#define KVR_CORE_POLICY_ARGUMENTS_H

#include "kvroute.h"

/* What the policy makes of one event. */
typedef struct {
    bool ask;      /* in: a well-formed store or removal on a known medium. Others are skipped */
    kvr_tier tier; /* in */
    kvr_group_rule rule; /* out, for an admitted store */
    const char *reason;  /* out: NULL if admitted; else it lasts until the next call */
} kvr_gate_result;

typedef struct {
    kvr_text name;
    double value;
    double expires_s; /* on the router's clock */
} kvr_engine_metric;

/* The start of every kvr_worker, so that hooks reach it through a kvr_candidate's `worker`. */
typedef struct {
    kvr_worker_traits traits;
    bool has_adapter; /* for the request in hand */
    uint32_t metric_count;
    kvr_engine_metric *metrics;
} kvr_worker_facts;

typedef struct {
    double requests; /* in flight */
    double tokens;   /* served lately */
} kvr_tenant_load;

/* The texts of a request that `accept` may set. */
typedef enum {
    KVR_EDIT_MODEL,
    KVR_EDIT_SALT,
    KVR_EDIT_SESSION,
    KVR_EDIT_TENANT,
    KVR_EDIT_COUNT
} kvr_request_edit;

typedef struct kvr_request_view kvr_request_view;

/* Lua's `request`. Zeroed, it is valid. What the default `order` reads comes first, so that
 * ordering a long queue touches one cache line for each request. */
struct kvr_request_view {
    double priority;
    const kvr_tenant_load *tenant_load; /* NULL until `accept` has named the tenant */
    double waited_s;                    /* before it was last held */
    double held_since_s;                /* on the router's clock */
    bool held;
    bool stream;
    bool dry_run;
    bool has_tokens;
    kvr_phase phase;
    uint32_t try_number; /* 0 before the first placement */
    uint32_t prompt_tokens;
    uint32_t common_tokens;
    /* A VM keeps `request.state` under `state_slot`, which no other open request has, until it is
     * used with another serial. So ending a request needs no call into Lua. */
    uint32_t state_slot;
    double serial;
    kvr_request request;
    kvr_text id;
    kvr_text path;
    kvr_text tenant;
    kvr_field_fn field;
    void *context;
    /* The router's own questions, which may be NULL. The first stands in for `tenant_load` during
     * `accept`, and gives NULL for a new tenant. */
    const kvr_job *job;
    const kvr_tenant_load *(*find_tenant)(const kvr_request_view *view);
    uint32_t (*count_workers)(const kvr_request_view *view, const char *model, size_t size);
    char *edits[KVR_EDIT_COUNT]; /* owned: the texts that `accept` set */
};

/* Lua's `outcome`. */
typedef struct {
    const kvr_request_view *view;
    kvr_job_outcome outcome;
    kvr_phase phase;
    uint32_t prompt_tokens;
    uint32_t predicted_tokens; /* cached and guessed, at the pick */
    double ttft_s;             /* NaN if there was no output */
    double latency_s;
} kvr_outcome_view;

#endif
