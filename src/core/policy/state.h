/* state.h: what a loaded policy consists of. Private to this folder.
 *
 * The shipped hooks run in a VM of their own, so nothing that the directory's hooks do to theirs
 * can spoil the answer that stands in for them. */
#ifndef KVR_POLICY_STATE_H
#define KVR_POLICY_STATE_H

#include "core/policy/host.h"
#include "core/policy/vm.h"

enum { KVR_MAX_RUNAWAYS = 3, KVR_REFUSAL_BYTES = 256 };

/* A VM, and its hooks' standing. */
typedef struct {
    kvr_vm vm;
    bool active[KVR_HOOK_COUNT]; /* defined, and not set aside */
    uint8_t runaways[KVR_HOOK_COUNT];
} kvr_hooks;

struct kvr_policy {
    kvr_host host;
    kvr_hooks own;
    kvr_hooks shipped;
    kvr_sources sources;
    kvr_sources no_sources; /* the shipped VM's, which no file of the directory can shadow */
    bool defined[KVR_HOOK_COUNT];
    bool wants_labels; /* so it may well refuse the samples, which have none */
    bool rehearsing;   /* failures are not logged, and the first one ends the load */
    double epoch_s;    /* the first time that it was told, or NaN */
    uint64_t scored;   /* candidates, in all */
    uint64_t scored_at_flush;
    uint64_t random;
    uint64_t errors[KVR_HOOK_COUNT];
    kvr_limiter error_lines[KVR_HOOK_COUNT];
    kvr_error last_error;
    kvr_error doubt; /* what the samples showed that may be a mistake */
    char refusal[KVR_REFUSAL_BYTES];
    char version[17];
};

/* Counts and logs a call that failed, and restarts its VM or sets its hook aside if need be. */
void kvr_policy_recover(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook, kvr_run run);

/* Calls every hook on sample input. On failure `last_error` has the mistake and the sample. */
bool kvr_policy_exercise(kvr_policy *policy);

#endif
