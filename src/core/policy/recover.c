/* recover.c: what happens after a hook fails, or turns out to be slow. */
#include <stdatomic.h>

#include "core/base/status.h"
#include "core/policy/blame.h"
#include "core/policy/state.h"

/* One thread runs every request's hooks, so this caps a router at about 1,000 requests a second. */
static const double SLOW_CALL_S = 1e-3;

uint64_t kvr_policy_next_generation(void) {
    static atomic_uint_least64_t last;
    return ++last;
}

void kvr_policy_judge_cost(kvr_policy *policy, kvr_hook_id hook) {
    kvr_hook_cost *cost = &policy->costs[hook];
    double mean_s = cost->sampled_s / (double)cost->calls;
    if (mean_s >= SLOW_CALL_S && !policy->in_dry_run) {
        policy->slow_warnings++;
        kvr_log_limited(&cost->warning, policy->host.frame.now_s, KVR_LOG_WARN,
                        "policy hook %s is slow: a call takes about %.0f ms, during which nothing "
                        "else is routed; make %s cheaper",
                        kvr_hook_list[hook].name, mean_s * 1e3, policy->own.vm.locations[hook]);
    }
    cost->calls = 0;
    cost->sampled_s = 0;
}

static void set_aside(kvr_policy *policy, kvr_hooks *hooks, kvr_hook_id hook) {
    hooks->active[hook] = false;
    kvr_log(KVR_LOG_ERROR,
            "policy hook %s ran away %d times, so the default stands in until you edit it: %s",
            kvr_hook_list[hook].name, KVR_MAX_RUNAWAYS, policy->last_error.message);
}

static void restart(kvr_policy *policy, kvr_hooks *hooks) {
    policy->generation = kvr_policy_next_generation();
    if (!kvr_vm_start(&hooks->vm)) {
        policy->last_error = hooks->vm.failure;
        kvr_vm_close(&hooks->vm);
        kvr_log(KVR_LOG_ERROR, "the policy cannot restart, and is set aside until you edit it: %s",
                policy->last_error.message);
    }
    for (int hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        hooks->active[hook] = hooks->active[hook] && hooks->vm.defined[hook];
    }
}

/* The samples cannot know which labels a fleet has, so a policy may count on its own. */
static void fail_dry_run(kvr_policy *policy, kvr_hooks *hooks, kvr_call_result run) {
    const kvr_error *failure = &hooks->vm.failure;
    if (run == KVR_RUN_FAILED && policy->host.frame.missed_label && kvr_is_about_nil(failure)) {
        kvr_error_set(&policy->warning, "%s (on a sample worker, which has no labels)",
                      failure->message);
    } else if (run == KVR_RUN_FAILED && policy->sample_refused && kvr_is_about_nil(failure)) {
        return; /* the hook counts on what `accept` sets or demands */
    } else {
        policy->last_error = *failure;
        memset(hooks->active, 0, sizeof hooks->active);
    }
}

void kvr_policy_recover(kvr_policy *policy, kvr_hooks *hooks, kvr_hook_id hook,
                        kvr_call_result run) {
    if (policy->in_dry_run) {
        fail_dry_run(policy, hooks, run);
        return;
    }
    policy->errors[hook]++;
    policy->last_error = hooks->vm.failure;
    kvr_log_limited(&policy->error_lines[hook], policy->host.frame.now_s, KVR_LOG_ERROR,
                    "policy hook %s failed, so %s%s; fix %s", kvr_hook_list[hook].name,
                    hook == KVR_HOOK_ACCEPT ? "the request was refused" : "the default answered",
                    run == KVR_RUN_LOST ? " and the policy restarted with empty state" : "",
                    policy->last_error.message);
    /* Nothing could stand in for a shipped hook or for `accept`, so those are never set aside. */
    if (run != KVR_RUN_FAILED && hooks == &policy->own && hook != KVR_HOOK_ACCEPT &&
        ++hooks->runaways[hook] == KVR_MAX_RUNAWAYS) {
        set_aside(policy, hooks, hook);
    }
    if (run == KVR_RUN_LOST) {
        restart(policy, hooks);
    }
}
