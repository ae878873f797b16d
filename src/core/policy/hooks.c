#include <math.h>
#include <stdio.h>

#include "core/base/hash.h"
#include "core/policy/state.h"

/* Entering Lua costs ten times what a compiled hook does, so one call covers many items. LuaJIT
 * gives up for good on a loop that keeps ending while it is recorded, so a few go one by one. */
enum { LEAST_LOOP = 4, MOST_CASES = 128 };

enum { FIRST_FLUSH_CANDIDATES = 1 << 17 };

static const kvr_text *attempt(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook) {
    if (!hooks->active[hook]) {
        return NULL;
    }
    policy->host.frame.missed_label = false;
    kvr_run run = kvr_vm_call(&hooks->vm, hook);
    policy->wants_labels |= policy->host.frame.missed_label;
    if (run != KVR_RUN_OK) {
        kvr_policy_recover(policy, hooks, hook, run);
        return NULL;
    }
    return &hooks->vm.text;
}

/* Covers the items from `first` to before `end`. Returns the one that it failed on, or `end`. */
static int32_t attempt_each(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook, int32_t first,
                            int32_t end) {
    kvr_frame *frame = &policy->host.frame;
    for (frame->at = first; frame->at < end; frame->at = frame->last + 1) {
        frame->last = end - frame->at < LEAST_LOOP ? frame->at : end - 1;
        if (!attempt(policy, hooks, hook)) {
            break;
        }
    }
    return frame->at;
}

static kvr_frame *show_workers(kvr_policy *policy, const kvr_candidate *workers, uint32_t count) {
    kvr_frame *frame = &policy->host.frame;
    frame->candidates = (kvr_candidate *)workers; /* only `weight` and `score` write to them */
    frame->count = (int32_t)count;
    return frame;
}

void kvr_policy_set_time(kvr_policy *policy, double now_s) {
    policy->epoch_s = isnan(policy->epoch_s) ? now_s : policy->epoch_s;
    policy->host.frame.now_s = now_s - policy->epoch_s;
}

/* The default answers each case that the directory's hook fails on. If it fails too, which takes a
 * machine that is out of memory, the event is refused. */
static void decide(kvr_policy *policy, kvr_hook hook, const kvr_case *cases, int32_t count) {
    for (int32_t at = 0; at < count;) {
        at = attempt_each(policy, &policy->own, hook, at, count);
        int32_t end = policy->own.active[hook] && at < count ? at + 1 : count;
        if (at < end) { /* the hook may have run out of time after it answered */
            cases[at].judgement->reason = NULL;
        }
        for (at = attempt_each(policy, &policy->shipped, hook, at, end); at < end; at++) {
            cases[at].judgement->reason = "policy_error";
        }
    }
}

static void judge_cases(kvr_policy *policy, kvr_case *cases, int32_t count) {
    decide(policy, KVR_HOOK_GATE, cases, count);
    int32_t stores = 0;
    for (int32_t i = 0; i < count; i++) {
        if (!cases[i].judgement->reason && cases[i].event->type == KVR_EVENT_STORED) {
            cases[stores++] = cases[i];
        }
    }
    decide(policy, KVR_HOOK_GROUP, cases, stores);
}

void kvr_policy_judge(kvr_policy *policy, const kvr_candidate *worker, const kvr_event *events,
                      kvr_judgement *judgements, uint32_t count) {
    kvr_case cases[MOST_CASES];
    show_workers(policy, worker, 1)->cases = cases;
    for (uint32_t i = 0; i < count;) {
        int32_t asked = 0;
        for (; i < count && asked < MOST_CASES; i++) {
            if (judgements[i].ask) {
                judgements[i].reason = NULL;
                cases[asked++] = (kvr_case){&events[i], &judgements[i]};
            }
        }
        judge_cases(policy, cases, asked);
    }
    show_workers(policy, NULL, 0)->cases = NULL;
}

uint64_t kvr_policy_key(kvr_policy *policy, kvr_text model, kvr_text lora_name,
                        kvr_text cache_salt) {
    kvr_subject subject = {model, lora_name, cache_salt};
    policy->host.frame.subject = &subject;
    const kvr_text *key = attempt(policy, &policy->own, KVR_HOOK_KEY);
    key = key ? key : attempt(policy, &policy->shipped, KVR_HOOK_KEY);
    policy->host.frame.subject = NULL;
    if (!key) { /* it shares with nothing else */
        return kvr_hash(cache_salt.data, cache_salt.size,
                        kvr_hash(lora_name.data, lora_name.size, 1));
    }
    return kvr_hash(key->data, key->size, 0);
}

/* Two formulas' figures cannot be compared, so after a failure the default answers for all. */
static bool ask_of_all(kvr_policy *policy, kvr_hook hook) {
    int32_t count = policy->host.frame.count;
    return attempt_each(policy, &policy->own, hook, 0, count) == count ||
           attempt_each(policy, &policy->shipped, hook, 0, count) == count;
}

static void rate(kvr_policy *policy, kvr_candidate *candidates, uint32_t count) {
    double requests = 0;
    for (uint32_t i = 0; i < count; i++) {
        requests += candidates[i].active_requests;
    }
    policy->host.frame.fleet_requests = requests;
    if (!ask_of_all(policy, KVR_HOOK_WEIGHT)) {
        for (uint32_t i = 0; i < count; i++) {
            candidates[i].credit_tokens = 0;
        }
    }
    if (!ask_of_all(policy, KVR_HOOK_SCORE)) {
        for (uint32_t i = 0; i < count; i++) {
            candidates[i].score = 0;
        }
    }
}

/* Returns how many share the highest score, and the first of them. NaN is never among them. */
static uint32_t find_highest(const kvr_candidate *candidates, uint32_t count, uint32_t *first) {
    double highest = -INFINITY;
    uint32_t ties = 0;
    for (uint32_t i = 0; i < count; i++) {
        double score = candidates[i].score;
        if (score >= highest) {
            if (score > highest || ties == 0) {
                highest = score;
                ties = 0;
                *first = i;
            }
            ties++;
        }
    }
    return ties;
}

static uint32_t draw_tie(kvr_policy *policy, const kvr_candidate *candidates, uint32_t first,
                         uint32_t ties) {
    uint32_t index = first;
    for (uint64_t left = ties > 1 ? kvr_random(&policy->random) % ties : 0; left > 0;) {
        left -= candidates[++index].score == candidates[first].score;
    }
    return index;
}

static kvr_choice refuse(kvr_policy *policy, kvr_text reason) {
    size_t size = KVR_MIN(reason.size, sizeof policy->refusal - 1);
    while (size > 0 && (reason.data[size] & 0xc0) == 0x80) { /* never cut inside a character */
        size--;
    }
    snprintf(policy->refusal, sizeof policy->refusal, "%.*s", (int)size, reason.data);
    return (kvr_choice){.refused = true, .reason = policy->refusal};
}

static kvr_choice pick(kvr_policy *policy, const kvr_candidate *candidates, uint32_t count) {
    uint32_t first = 0;
    uint32_t ties = find_highest(candidates, count, &first);
    if (ties == 0) {
        return (kvr_choice){.refused = true, .reason = "the policy excluded every worker"};
    }
    const kvr_text *reason = attempt(policy, &policy->own, KVR_HOOK_PICK);
    if (!reason && !policy->own.active[KVR_HOOK_SCORE]) { /* it is written for the shipped score */
        reason = attempt(policy, &policy->shipped, KVR_HOOK_PICK);
    }
    if (reason && reason->data) {
        return refuse(policy, *reason);
    }
    int32_t picked = reason ? policy->host.frame.picked : -1;
    return (kvr_choice){.index = picked >= 0 ? (uint32_t)picked
                                             : draw_tie(policy, candidates, first, ties)};
}

/* LuaJIT builds a loop around the branches that it sees first, on an idle fleet with no history,
 * and any other branch then costs several times as much. So it starts afresh, ever more rarely. */
static void refresh_compiled_code(kvr_policy *policy, uint32_t count) {
    policy->scored += count;
    if (policy->scored >= KVR_MAX(FIRST_FLUSH_CANDIDATES, 8 * policy->scored_at_flush)) {
        policy->scored_at_flush = policy->scored;
        kvr_vm_flush(&policy->own.vm);
        kvr_vm_flush(&policy->shipped.vm);
    }
}

kvr_choice kvr_policy_choose(kvr_policy *policy, const kvr_question *question,
                             kvr_candidate *candidates, uint32_t count) {
    refresh_compiled_code(policy, count);
    show_workers(policy, candidates, count)->question = question;
    policy->host.prefix_count = 0;
    rate(policy, candidates, count);
    kvr_choice choice = pick(policy, candidates, count);
    show_workers(policy, NULL, 0)->question = NULL;
    return choice;
}

void kvr_policy_finish(kvr_policy *policy, const kvr_candidate *worker, const kvr_ending *ending) {
    show_workers(policy, worker, 1)->ending = ending;
    attempt(policy, &policy->own, KVR_HOOK_FINISH);
    if (!policy->own.active[KVR_HOOK_SCORE]) { /* the shipped score learns from it */
        attempt(policy, &policy->shipped, KVR_HOOK_FINISH);
    }
    show_workers(policy, NULL, 0)->ending = NULL;
}
