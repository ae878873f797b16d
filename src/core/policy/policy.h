/* policy.h: how the router calls a policy's hooks.
 * No call fails: a hook that goes wrong is counted, and gets the shipped default's answer. The
 * exception is `accept`, whose failure refuses the request. */
#ifndef KVR_CORE_POLICY_POLICY_H
#define KVR_CORE_POLICY_POLICY_H

#include "core/policy/arguments.h"
#include "core/policy/buckets.h"
#include "core/policy/hook_list.h"

typedef struct {
    bool refused;
    bool held;
    uint32_t index;          /* of the chosen candidate */
    kvr_job_refusal refusal; /* its reason lasts until the policy's next use */
} kvr_choice;

/* The time that hooks see, and that limits their logging. They count from the first that is set, so
 * a policy's files, which run before that, read the right time too. It costs next to nothing. */
void kvr_policy_set_time(kvr_policy *policy, double now_s);

/* The buckets of kvroute.take. A shadow only peeks. With NULL, every bucket is always full. */
void kvr_policy_set_buckets(kvr_policy *policy, kvr_token_buckets *buckets, bool peek);

/* Names the policy's Lua state: no other policy has this number, and it changes when a runaway
 * hook forces a restart. Never 0. */
uint64_t kvr_policy_generation(const kvr_policy *policy);

/* Whether the directory or the default defines the hook. */
bool kvr_policy_has(const kvr_policy *policy, kvr_hook_id hook);

/* Runs `gate` on each event that asks, and `group` on each store that it admits. */
void kvr_policy_judge(kvr_policy *policy, const kvr_candidate *worker, const kvr_event *events,
                      kvr_gate_result *results, uint32_t count);

/* Runs `key`, and returns a hash of its string. */
uint64_t kvr_policy_key(kvr_policy *policy, kvr_text model, kvr_text lora_name,
                        kvr_text cache_salt);

/* Runs `accept`, which may edit the view. Whatever the answer, kvr_request_view_free it later. */
kvr_choice kvr_policy_accept(kvr_policy *policy, kvr_request_view *view);
void kvr_request_view_free(kvr_request_view *view);

/* Runs `weight`, `score` and `pick` on 1 to KVR_MAX_WORKERS candidates, and fills in each one's
 * `credit_tokens` and `score`. Then it runs `hold` on the choice, if `may_hold`. */
kvr_choice kvr_policy_choose(kvr_policy *policy, const kvr_request_view *view,
                             kvr_candidate *candidates, uint32_t count, bool may_hold);

/* Runs `order` on each view. */
void kvr_policy_order(kvr_policy *policy, const kvr_request_view *const *views, double *orders,
                      uint32_t count);

/* Each runs the hook of its name, if the policy has one. */
bool kvr_policy_split(kvr_policy *policy, const kvr_candidate *decoder,
                      const kvr_request_view *view);
void kvr_policy_start(kvr_policy *policy, const kvr_candidate *worker,
                      const kvr_request_view *view);
void kvr_policy_finish(kvr_policy *policy, const kvr_candidate *worker,
                       const kvr_outcome_view *outcome);
void kvr_policy_done(kvr_policy *policy, const kvr_outcome_view *outcome);

/* The policy's `version` in kvr_policy_info, at no cost. It lasts as long as the policy. */
const char *kvr_policy_version(const kvr_policy *policy);

/* How often a hook was found slow, though under the time limit. */
uint64_t kvr_policy_slow_warnings(const kvr_policy *policy);

#endif
