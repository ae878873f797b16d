/* policies.h: policies written in a test, and workers to show them. */
#ifndef KVR_SUPPORT_POLICIES_H
#define KVR_SUPPORT_POLICIES_H

#include "core/policy/policy.h"

typedef struct {
    const char *file;
    const char *text;
} policy_text;

/* Load a temporary directory that holds these files, or this one. */
kvr_policy *load_policy_texts(const policy_text *files, size_t count,
                              const kvr_policy_options *options, kvr_error *error);
kvr_policy *load_policy_text(const char *file, const char *text, const kvr_policy_options *options,
                             kvr_error *error);

/* A worker with instance id `index + 1`, some load and a match, which vary with `index`. */
kvr_candidate busy_candidate(uint32_t index);

/* Asks the policy to choose among `count` busy candidates, which it leaves in `candidates`. */
kvr_choice choose_among(kvr_policy *policy, kvr_candidate *candidates, uint32_t count,
                        uint32_t prompt_tokens);

kvr_policy_info policy_info(kvr_policy *policy);

#endif
