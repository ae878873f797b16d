/* frame.h: the memory that C and the sandbox (lua/kvroute/sandbox) share.
 * The sandbox reads it through the FFI: after a change here, run tools/ffi-declarations. */
#ifndef KVR_POLICY_FRAME_H
#define KVR_POLICY_FRAME_H

#include "policy/policy.h"

typedef struct {
    kvr_text model;
    kvr_text lora_name;
    kvr_text cache_salt;
} kvr_subject;

typedef struct kvr_frame kvr_frame;

struct kvr_frame {
    /* The arguments of the call in progress. Between calls they are NULL and 0, so that a view that
     * a policy has kept raises an error and reads no stale memory. */
    kvr_candidate *candidates;
    int32_t count;
    int32_t tier;
    const kvr_event *event;
    const kvr_subject *subject;
    const kvr_question *question;
    const kvr_ending *ending;

    double now_s;
    double fleet_requests; /* summed while the candidates are weighed */
    int32_t answer; /* `group`'s rule; or the index that `pick` chose, or -1 for the best */
    bool missed_label; /* a hook has asked for a label that its worker lacks */

    /* What policies call. Unlike Lua's C functions, these can be called from compiled code. */
    bool (*may_log)(kvr_frame *frame);
    void (*log)(kvr_frame *frame, const char *message);
    kvr_policy_counter *counters;
    int32_t (*find_counter)(kvr_frame *frame, const char *name);
    int32_t (*find_header)(const kvr_frame *frame, const char *name); /* -1 if absent */
    double (*hash_string)(const char *data, size_t size, double seed);
    double (*hash_number)(double number, double seed);
    double (*hash_prefix)(kvr_frame *frame, double tokens);
};

#endif
