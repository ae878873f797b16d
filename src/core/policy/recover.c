#include "core/base/status.h"
#include "core/policy/blame.h"
#include "core/policy/state.h"

static void set_aside(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook) {
    hooks->active[hook] = false;
    kvr_log(KVR_LOG_ERROR,
            "policy hook %s ran away %d times, so the default stands in until you edit it: %s",
            kvr_hook_name(hook), KVR_MAX_RUNAWAYS, policy->last_error.message);
}

static void restart(kvr_policy *policy, kvr_hooks *hooks) {
    if (!kvr_vm_start(&hooks->vm)) {
        policy->last_error = hooks->vm.failure;
        kvr_vm_close(&hooks->vm);
        kvr_log(KVR_LOG_ERROR, "the policy cannot restart, and is set aside until you edit it: %s",
                policy->last_error.message);
    }
    for (int hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        hooks->active[hook] = hooks->active[hook] && hooks->vm.defined[hook];
    }
}

/* The samples cannot know which labels a fleet has, so a policy may count on its own. */
static void fail_rehearsal(kvr_policy *policy, kvr_hooks *hooks, kvr_run run) {
    const kvr_error *failure = &hooks->vm.failure;
    if (run == KVR_RUN_FAILED && policy->host.frame.missed_label && kvr_is_about_nil(failure)) {
        kvr_error_set(&policy->doubt, "%s (on a sample worker, which has no labels)",
                      failure->message);
    } else {
        policy->last_error = *failure;
        memset(hooks->active, 0, sizeof hooks->active);
    }
}

void kvr_policy_recover(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook, kvr_run run) {
    if (policy->rehearsing) {
        fail_rehearsal(policy, hooks, run);
        return;
    }
    policy->errors[hook]++;
    policy->last_error = hooks->vm.failure;
    kvr_log_limited(&policy->error_lines[hook], policy->host.frame.now_s, KVR_LOG_ERROR,
                    "policy hook %s failed, so the default answered%s; fix %s", kvr_hook_name(hook),
                    run == KVR_RUN_LOST ? " and the policy restarted with empty state" : "",
                    policy->last_error.message);
    /* Nothing could stand in for a shipped hook, so those are never set aside. */
    if (run != KVR_RUN_FAILED && hooks == &policy->own &&
        ++hooks->runaways[hook] == KVR_MAX_RUNAWAYS) {
        set_aside(policy, hooks, hook);
    }
    if (run == KVR_RUN_LOST) {
        restart(policy, hooks);
    }
}
