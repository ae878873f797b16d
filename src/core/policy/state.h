/* state.h: what a loaded policy consists of. Private to this folder.
 *
 * The shipped hooks run in a VM of their own, so nothing that the directory's hooks do to theirs
 * can spoil the answer that stands in for them. */
#ifndef KVR_CORE_POLICY_STATE_H
#define KVR_CORE_POLICY_STATE_H

#include "core/policy/host.h"
#include "core/policy/policy.h"
#include "core/policy/vm.h"

enum { KVR_MAX_RUNAWAYS = 3, KVR_REFUSAL_BYTES = 256 };

/* A VM, and which of its hooks are in use. */
typedef struct {
    kvr_vm vm;
    bool active[KVR_ALL_HOOKS]; /* defined, and not set aside */
    uint8_t runaways[KVR_ALL_HOOKS];
} kvr_hooks;

/* The cost of one of the directory's hooks, since it was last judged. */
typedef struct {
    uint64_t calls;
    double sampled_s;
    kvr_limiter warning;
} kvr_hook_cost;

struct kvr_policy {
    kvr_policy_host host;
    kvr_hooks own;
    kvr_hooks shipped;
    kvr_policy_files sources;
    kvr_policy_files no_sources; /* the shipped VM's, which no file of the directory can shadow */
    bool defined[KVR_ALL_HOOKS];
    bool wants_labels;   /* so it may well refuse the samples, which have none */
    bool sample_refused; /* by `accept`, so the other hooks would never have seen it */
    bool in_dry_run;     /* failures are not logged, and the first one ends the load */
    uint32_t samples;    /* requests that the dry run has tried */
    double epoch_s;      /* the first time that it was told, or NaN */
    uint64_t scored;     /* candidates, in all */
    uint64_t scored_at_flush;
    uint64_t random;
    uint64_t generation;
    uint64_t slow_warnings;
    kvr_hook_cost costs[KVR_ALL_HOOKS];
    uint64_t errors[KVR_ALL_HOOKS];
    kvr_limiter error_lines[KVR_ALL_HOOKS];
    kvr_error last_error;
    kvr_error warning; /* what the samples showed that may be an error */
    char refusal[KVR_REFUSAL_BYTES];
    char version[17];
};

uint64_t kvr_policy_next_generation(void);

/* Warns if the hook's recent calls were slow, and starts its cost afresh. */
void kvr_policy_judge_cost(kvr_policy *policy, kvr_hook_id hook);

/* Counts and logs a call that failed, and restarts its VM or sets its hook aside if need be. */
void kvr_policy_recover(kvr_policy *policy, kvr_hooks *hooks, kvr_hook_id hook,
                        kvr_call_result run);

/* Calls every hook on sample input. On failure `last_error` has the error and the sample. */
bool kvr_policy_exercise(kvr_policy *policy);

#endif
