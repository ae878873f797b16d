#include <math.h>
#include <stdio.h>

#include "base/hash.h"
#include "policy/state.h"

static const kvr_text *attempt(kvr_policy *policy, kvr_hooks *hooks, kvr_hook hook) {
    if (!hooks->active[hook]) {
        return NULL;
    }
    policy->host.frame.missed_label = false;
    kvr_run run = kvr_vm_call(&hooks->vm, hook);
    if (run != KVR_RUN_OK) {
        kvr_policy_recover(policy, hooks, hook, run);
        return NULL;
    }
    return &hooks->vm.text;
}

/* The string that the hook returned, which may be absent. NULL if no hook answered: for those that
 * are not optional, that takes a machine that is out of memory. */
static const kvr_text *ask(kvr_policy *policy, kvr_hook hook) {
    const kvr_text *answer = attempt(policy, &policy->own, hook);
    return answer ? answer : attempt(policy, &policy->shipped, hook);
}

static kvr_frame *show_workers(kvr_policy *policy, const kvr_candidate *workers, uint32_t count) {
    kvr_frame *frame = &policy->host.frame;
    frame->candidates = (kvr_candidate *)workers; /* only `weight` and `score` write to them */
    frame->count = (int32_t)count;
    return frame;
}

void kvr_policy_set_time(kvr_policy *policy, double now_s) {
    policy->host.frame.now_s = now_s;
}

static const char *gate(kvr_policy *policy) {
    const kvr_text *reason = ask(policy, KVR_HOOK_GATE);
    if (!reason) {
        return "policy_error";
    }
    if (!reason->data) {
        return NULL;
    }
    const kvr_refusal *kept = kvr_tally_add(&policy->reasons, reason->data);
    return kept ? kept->reason : "other";
}

void kvr_policy_judge(kvr_policy *policy, const kvr_candidate *worker, const kvr_event *events,
                      kvr_judgement *judgements, uint32_t count) {
    /* The loop is in C because most batches are too short for LuaJIT to compile one. */
    kvr_frame *frame = show_workers(policy, worker, 1);
    for (uint32_t i = 0; i < count; i++) {
        kvr_judgement *judgement = &judgements[i];
        if (!judgement->ask) {
            continue;
        }
        frame->event = &events[i];
        frame->tier = (int32_t)judgement->tier;
        judgement->reason = gate(policy);
        if (!judgement->reason && events[i].type == KVR_EVENT_STORED) {
            bool answered = ask(policy, KVR_HOOK_GROUP);
            judgement->rule = answered ? (kvr_group_rule)frame->answer : KVR_GROUP_PREFIX;
        }
    }
    frame->event = NULL;
    show_workers(policy, NULL, 0);
}

uint64_t kvr_policy_key(kvr_policy *policy, kvr_text model, kvr_text lora_name,
                        kvr_text cache_salt) {
    kvr_subject subject = {model, lora_name, cache_salt};
    policy->host.frame.subject = &subject;
    const kvr_text *key = ask(policy, KVR_HOOK_KEY);
    policy->host.frame.subject = NULL;
    if (!key) { /* it shares with nothing else */
        return kvr_hash(cache_salt.data, cache_salt.size,
                        kvr_hash(lora_name.data, lora_name.size, 1));
    }
    return kvr_hash(key->data, key->size, 0);
}

static void rate(kvr_policy *policy, kvr_candidate *candidates, uint32_t count) {
    if (!ask(policy, KVR_HOOK_WEIGHT)) {
        for (uint32_t i = 0; i < count; i++) {
            candidates[i].credit_tokens = 0;
        }
    }
    if (!ask(policy, KVR_HOOK_SCORE)) {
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
    const kvr_text *reason = ask(policy, KVR_HOOK_PICK);
    if (reason && reason->data) {
        return refuse(policy, *reason);
    }
    int32_t picked = reason ? policy->host.frame.answer : -1;
    return (kvr_choice){.index = picked >= 0 ? (uint32_t)picked
                                             : draw_tie(policy, candidates, first, ties)};
}

kvr_choice kvr_policy_choose(kvr_policy *policy, const kvr_question *question,
                             kvr_candidate *candidates, uint32_t count) {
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
    attempt(policy, &policy->shipped, KVR_HOOK_FINISH); /* the shipped score learns from it */
    show_workers(policy, NULL, 0)->ending = NULL;
}
