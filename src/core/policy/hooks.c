#include <math.h>
#include <stdio.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/policy/state.h"

/* Entering Lua costs ten times what a compiled hook does, so one call covers many items. LuaJIT
 * gives up for good on a loop that keeps ending while it is recorded, so a few go one by one. */
enum { LEAST_LOOP = 4, MOST_ITEMS = 128, MOST_HELD = 512 };

enum { FIRST_FLUSH_CANDIDATES = 1 << 17, HTTP_UNAVAILABLE = 503 };

/* Ten of the watchdog's ticks, so that one tick that lands in a quick call means nothing. */
static const double ENOUGH_SAMPLED_S = 0.05;

static const kvr_text *attempt(kvr_policy *policy, kvr_hooks *hooks, kvr_hook_id hook) {
    if (!hooks->active[hook]) {
        return NULL;
    }
    policy->host.frame.missed_label = false;
    kvr_call_result run = kvr_vm_call(&hooks->vm, hook);
    policy->wants_labels |= policy->host.frame.missed_label;
    if (run != KVR_RUN_OK) {
        kvr_policy_recover(policy, hooks, hook, run);
        return NULL;
    }
    if (hooks == &policy->own) {
        kvr_hook_cost *cost = &policy->costs[hook];
        cost->calls++;
        cost->sampled_s += hooks->vm.sampled_s;
        if (cost->sampled_s >= ENOUGH_SAMPLED_S) {
            kvr_policy_judge_cost(policy, hook);
        }
    }
    return &hooks->vm.text;
}

/* Returns the text that the directory's hook or else the default returned, or NULL if neither ran.
 */
static const kvr_text *ask(kvr_policy *policy, kvr_hook_id hook) {
    const kvr_text *text = attempt(policy, &policy->own, hook);
    return text ? text : attempt(policy, &policy->shipped, hook);
}

/* Covers the items from `first` to before `end`. Returns the one that it failed on, or `end`. */
static int32_t attempt_each(kvr_policy *policy, kvr_hooks *hooks, kvr_hook_id hook, int32_t first,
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

static void show_request(kvr_policy *policy, const kvr_request_view *view) {
    policy->host.frame.view = view;
    policy->host.prefix_view = NULL;
}

static void clear_frame(kvr_policy *policy) {
    show_workers(policy, NULL, 0)->view = NULL;
    policy->host.frame.outcome = NULL;
}

void kvr_policy_set_buckets(kvr_policy *policy, kvr_token_buckets *buckets, bool peek) {
    policy->host.buckets = buckets;
    policy->host.peeks = peek;
}

bool kvr_policy_has(const kvr_policy *policy, kvr_hook_id hook) {
    return policy->defined[hook] || policy->shipped.active[hook];
}

void kvr_policy_set_time(kvr_policy *policy, double now_s) {
    policy->epoch_s = isnan(policy->epoch_s) ? now_s : policy->epoch_s;
    policy->host.frame.now_s = now_s - policy->epoch_s;
    policy->host.frame.clock_s = now_s;
}

/* The default answers each item that the directory's hook fails on. If it fails too, which takes a
 * machine that is out of memory, the event is refused. */
static void decide(kvr_policy *policy, kvr_hook_id hook, const kvr_gate_item *items,
                   int32_t count) {
    for (int32_t at = 0; at < count;) {
        at = attempt_each(policy, &policy->own, hook, at, count);
        int32_t end = policy->own.active[hook] && at < count ? at + 1 : count;
        if (at < end) { /* the hook may have run out of time after it answered */
            items[at].result->reason = NULL;
        }
        for (at = attempt_each(policy, &policy->shipped, hook, at, end); at < end; at++) {
            items[at].result->reason = "policy_error";
        }
    }
}

static void judge_items(kvr_policy *policy, kvr_gate_item *items, int32_t count) {
    decide(policy, KVR_HOOK_GATE, items, count);
    int32_t stores = 0;
    for (int32_t i = 0; i < count; i++) {
        if (!items[i].result->reason && items[i].event->type == KVR_EVENT_STORED) {
            items[stores++] = items[i];
        }
    }
    decide(policy, KVR_HOOK_GROUP, items, stores);
}

void kvr_policy_judge(kvr_policy *policy, const kvr_candidate *worker, const kvr_event *events,
                      kvr_gate_result *results, uint32_t count) {
    kvr_gate_item items[MOST_ITEMS];
    show_workers(policy, worker, 1)->items = items;
    for (uint32_t i = 0; i < count;) {
        int32_t asked = 0;
        for (; i < count && asked < MOST_ITEMS; i++) {
            if (results[i].ask) {
                results[i].reason = NULL;
                items[asked++] = (kvr_gate_item){&events[i], &results[i]};
            }
        }
        judge_items(policy, items, asked);
    }
    show_workers(policy, NULL, 0)->items = NULL;
}

uint64_t kvr_policy_key(kvr_policy *policy, kvr_text model, kvr_text lora_name,
                        kvr_text cache_salt) {
    kvr_key_args subject = {model, lora_name, cache_salt};
    policy->host.frame.subject = &subject;
    const kvr_text *key = ask(policy, KVR_HOOK_KEY);
    policy->host.frame.subject = NULL;
    if (!key) { /* it shares with nothing else */
        return kvr_hash(cache_salt.data, cache_salt.size,
                        kvr_hash(lora_name.data, lora_name.size, 1));
    }
    return kvr_hash(key->data, key->size, 0);
}

/* Two formulas' figures cannot be compared, so after a failure the default answers for all. */
static bool ask_of_all(kvr_policy *policy, kvr_hook_id hook) {
    int32_t count = policy->host.frame.count;
    return attempt_each(policy, &policy->own, hook, 0, count) == count ||
           attempt_each(policy, &policy->shipped, hook, 0, count) == count;
}

static double idle_credit_tokens(const kvr_candidate *candidates, uint32_t count) {
    double most = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (candidates[i].credit_tokens > most && candidates[i].active_requests == 0) {
            most = candidates[i].credit_tokens;
        }
    }
    return most;
}

static void rate(kvr_policy *policy, kvr_candidate *candidates, uint32_t count) {
    double requests = 0;
    for (uint32_t i = 0; i < count; i++) {
        requests += candidates[i].active_requests;
    }
    policy->host.frame.fleet_requests = requests;
    policy->host.frame.idle_credit_tokens = 0;
    if (!ask_of_all(policy, KVR_HOOK_WEIGHT)) {
        for (uint32_t i = 0; i < count; i++) {
            candidates[i].credit_tokens = 0;
        }
    }
    policy->host.frame.idle_credit_tokens = idle_credit_tokens(candidates, count);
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
    reason = kvr_text_truncate(reason, sizeof policy->refusal - 1);
    snprintf(policy->refusal, sizeof policy->refusal, "%.*s", KVR_TEXT_ARG(reason));
    const kvr_frame *frame = &policy->host.frame;
    uint32_t status = frame->http_status > 0 ? frame->http_status : HTTP_UNAVAILABLE;
    return (kvr_choice){.refused = true,
                        .refusal = {.reason = policy->refusal,
                                    .http_status = status,
                                    .retry_after_s = frame->retry_after_s}};
}

static kvr_choice refuse_plainly(const char *reason) {
    return (kvr_choice){
        .refused = true,
        .refusal = {.reason = reason, .http_status = HTTP_UNAVAILABLE, .retry_after_s = NAN}};
}

kvr_choice kvr_policy_accept(kvr_policy *policy, kvr_request_view *view) {
    if (!kvr_policy_has(policy, KVR_HOOK_ACCEPT)) {
        return (kvr_choice){0};
    }
    show_request(policy, view);
    policy->host.frame.editable = view;
    kvr_hooks *hooks = policy->defined[KVR_HOOK_ACCEPT] ? &policy->own : &policy->shipped;
    const kvr_text *reason = attempt(policy, hooks, KVR_HOOK_ACCEPT);
    policy->host.frame.editable = NULL;
    clear_frame(policy);
    if (!reason) {
        return refuse_plainly("policy_error");
    }
    return reason->data ? refuse(policy, *reason) : (kvr_choice){0};
}

static kvr_choice pick(kvr_policy *policy, const kvr_candidate *candidates, uint32_t count) {
    uint32_t first = 0;
    uint32_t ties = find_highest(candidates, count, &first);
    if (ties == 0) {
        return refuse_plainly("the policy excluded every worker");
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

static kvr_choice hold(kvr_policy *policy, kvr_choice choice) {
    policy->host.frame.at = (int32_t)choice.index;
    const kvr_text *reason = ask(policy, KVR_HOOK_HOLD);
    if (reason && reason->data) {
        return refuse(policy, *reason);
    }
    choice.held = reason && policy->host.frame.answer;
    return choice;
}

kvr_choice kvr_policy_choose(kvr_policy *policy, const kvr_request_view *view,
                             kvr_candidate *candidates, uint32_t count, bool may_hold) {
    refresh_compiled_code(policy, count);
    show_workers(policy, candidates, count);
    show_request(policy, view);
    rate(policy, candidates, count);
    kvr_choice choice = pick(policy, candidates, count);
    if (may_hold && !choice.refused) {
        choice = hold(policy, choice);
    }
    clear_frame(policy);
    return choice;
}

/* A call covers a bounded number, so that a long queue does not pass for a runaway. */
static bool order_all(kvr_policy *policy, kvr_hooks *hooks, int32_t count) {
    for (int32_t first = 0; first < count; first += MOST_HELD) {
        int32_t end = KVR_MIN(first + MOST_HELD, count);
        if (attempt_each(policy, hooks, KVR_HOOK_ORDER, first, end) < end) {
            return false;
        }
    }
    return true;
}

void kvr_policy_order(kvr_policy *policy, const kvr_request_view *const *views, double *orders,
                      uint32_t count) {
    kvr_frame *frame = &policy->host.frame;
    show_request(policy, NULL);
    frame->held = views;
    frame->orders = orders;
    if (!order_all(policy, &policy->own, (int32_t)count) &&
        !order_all(policy, &policy->shipped, (int32_t)count)) {
        memset(orders, 0, count * sizeof *orders);
    }
    frame->held = NULL;
    frame->orders = NULL;
    clear_frame(policy);
}

static void show_try(kvr_policy *policy, const kvr_candidate *worker,
                     const kvr_request_view *view) {
    show_workers(policy, worker, 1)->fleet_requests = worker->active_requests;
    policy->host.frame.idle_credit_tokens = idle_credit_tokens(worker, 1);
    show_request(policy, view);
}

bool kvr_policy_split(kvr_policy *policy, const kvr_candidate *decoder,
                      const kvr_request_view *view) {
    show_try(policy, decoder, view);
    bool remote = !ask(policy, KVR_HOOK_SPLIT) || policy->host.frame.answer;
    clear_frame(policy);
    return remote;
}

/* The shipped `score` and `hold` learn from the shipped `start` and `finish`, so those also run
 * while either is in use. */
static void notify(kvr_policy *policy, kvr_hook_id hook) {
    attempt(policy, &policy->own, hook);
    if (!policy->own.active[KVR_HOOK_SCORE] ||
        (policy->shipped.active[KVR_HOOK_HOLD] && !policy->own.active[KVR_HOOK_HOLD])) {
        attempt(policy, &policy->shipped, hook);
    }
    clear_frame(policy);
}

void kvr_policy_start(kvr_policy *policy, const kvr_candidate *worker,
                      const kvr_request_view *view) {
    show_try(policy, worker, view);
    notify(policy, KVR_HOOK_START);
}

void kvr_policy_finish(kvr_policy *policy, const kvr_candidate *worker,
                       const kvr_outcome_view *outcome) {
    show_workers(policy, worker, 1)->outcome = outcome;
    notify(policy, KVR_HOOK_FINISH);
}

void kvr_policy_done(kvr_policy *policy, const kvr_outcome_view *outcome) {
    show_request(policy, outcome->view);
    policy->host.frame.outcome = outcome;
    ask(policy, KVR_HOOK_DONE);
    clear_frame(policy);
}
