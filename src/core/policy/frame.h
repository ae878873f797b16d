/* frame.h: the memory that C and the sandbox (lua/kvroute/sandbox) share.
 * The sandbox reads it through the FFI: after a change here, run tools/ffi-declarations. */
#ifndef KVR_CORE_POLICY_FRAME_H
#define KVR_CORE_POLICY_FRAME_H

#include "core/policy/arguments.h"

typedef struct {
    kvr_text model;
    kvr_text lora_name;
    kvr_text cache_salt;
} kvr_key_args;

/* An event that `gate` or `group` is asked about, and where the answer goes. */
typedef struct {
    const kvr_event *event;
    kvr_gate_result *result;
} kvr_gate_item;

typedef struct kvr_frame kvr_frame;

struct kvr_frame {
    /* The arguments of the call in progress. Between calls they are NULL and 0, so that a view that
     * a policy has kept raises an error and reads no stale memory. */
    kvr_candidate *candidates;
    int32_t count;
    const kvr_gate_item *items;
    const kvr_key_args *subject;
    const kvr_request_view *view;
    kvr_request_view *editable; /* the same as `view`, during `accept` */
    const kvr_outcome_view *outcome;
    const kvr_request_view *const *held; /* for `order`, which answers in `orders` */
    double *orders;

    /* The items, candidates or held requests that one call covers. The sandbox moves `at` along
     * them, so after a failure it is the one that failed. */
    int32_t at;
    int32_t last;

    double now_s;   /* since the policy was first told the time */
    double clock_s; /* the router's own */
    double fleet_requests;
    double idle_credit_tokens;
    bool answer;          /* of `hold` or `split` */
    uint32_t http_status; /* of a refusal */
    double retry_after_s;
    int32_t picked;    /* the index that `pick` chose, or -1 for the best */
    bool missed_label; /* the call has asked for a label that its worker lacks */

    /* What the sandbox calls. Unlike Lua's C functions, these can be called from compiled code. */
    void (*refuse)(kvr_frame *frame, const char *reason); /* the item at `at` */
    bool (*may_log)(kvr_frame *frame);
    void (*log)(kvr_frame *frame, const char *message);
    kvr_policy_counter *counters;
    int32_t (*find_counter)(kvr_frame *frame, const char *name);
    int32_t (*find_header)(const kvr_frame *frame, const char *name); /* -1 if absent */
    /* The text lasts until the next call. */
    const char *(*worker_name)(kvr_frame *frame, int32_t index, bool with_rank);
    double (*hash_string)(const char *data, size_t size, double seed);
    double (*hash_number)(double number, double seed);
    double (*hash_prefix)(kvr_frame *frame, double tokens);
    /* A NULL `data` makes the text absent. False if memory ran out. */
    bool (*edit)(kvr_frame *frame, kvr_request_edit which, const char *data, size_t size);
    /* The value lasts until the next call. */
    const kvr_scalar *(*read_field)(kvr_frame *frame, const char *path, size_t size);
    /* NaN if it is unknown. */
    double (*read_metric)(const kvr_frame *frame, int32_t index, const char *name, size_t size);
    /* As kvr_token_buckets_take. */
    double (*take)(kvr_frame *frame, const char *key, size_t size, double amount, double per_s,
                   double burst);
};

#endif
