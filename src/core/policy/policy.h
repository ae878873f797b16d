/* policy.h: how the router asks a policy for its opinions.
 * No call fails: a hook that goes wrong is counted, and gets the shipped default's answer. */
#ifndef KVR_POLICY_POLICY_H
#define KVR_POLICY_POLICY_H

#include "kvroute.h"

/* What the policy makes of one event. */
typedef struct {
    bool ask;      /* in: a well-formed store or removal on a known medium. Others are skipped */
    kvr_tier tier; /* in */
    kvr_group_rule rule; /* out, for an admitted store */
    const char *reason;  /* out: NULL if admitted; else it lasts until the next judgement */
} kvr_judgement;

/* A request, and what the router worked out about it. */
typedef struct {
    const kvr_request *request;
    uint32_t prompt_tokens;
    uint32_t common_tokens;
} kvr_question;

typedef struct {
    bool refused;
    uint32_t index;     /* of the chosen candidate */
    const char *reason; /* of a refusal; it lasts until the policy's next use */
} kvr_choice;

typedef struct {
    kvr_outcome outcome;
    uint32_t prompt_tokens;
    uint32_t predicted_tokens; /* cached and guessed, at the pick */
    double ttft_s;             /* NaN if there was no output */
    double latency_s;
    kvr_text session;
} kvr_ending;

/* The time that hooks see, and that limits their logging. They count from the first that is set, so
 * a policy's files, which run before that, read the right time too. It costs next to nothing. */
void kvr_policy_set_time(kvr_policy *policy, double now_s);

/* Runs `gate` on each event that asks, and `group` on each store that it admits. */
void kvr_policy_judge(kvr_policy *policy, const kvr_candidate *worker, const kvr_event *events,
                      kvr_judgement *judgements, uint32_t count);

/* Runs `key`, and returns a hash of its string. */
uint64_t kvr_policy_key(kvr_policy *policy, kvr_text model, kvr_text lora_name,
                        kvr_text cache_salt);

/* Runs `weight`, `score` and `pick` on 1 to KVR_MAX_WORKERS candidates, and fills in each one's
 * `credit_tokens` and `score`. */
kvr_choice kvr_policy_choose(kvr_policy *policy, const kvr_question *question,
                             kvr_candidate *candidates, uint32_t count);

/* Runs `finish`, if the policy has one. */
void kvr_policy_finish(kvr_policy *policy, const kvr_candidate *worker, const kvr_ending *ending);

/* The policy's `version` in kvr_policy_info, at no cost. It lasts as long as the policy. */
const char *kvr_policy_version(const kvr_policy *policy);

#endif
