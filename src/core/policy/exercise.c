/* exercise.c: the sample events and requests that a policy must survive before it is used. */
#include <math.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/blame.h"
#include "core/policy/state.h"

#define TEXT(literal)                                                                              \
    { (literal), sizeof(literal) - 1 }

enum { PROMPT_TOKENS = 1024, WORKER_COUNT = 4 };

static const kvr_pair headers[] = {{TEXT("user-agent"), TEXT("kvroute-check")}};
static const uint32_t tokens[PROMPT_TOKENS] = {1, 2, 3};

static const kvr_event events[] = {
    {.type = KVR_EVENT_STORED, .hash_count = 2, .block_size = 16},
    {.type = KVR_EVENT_REMOVED, .hash_count = 1},
    {.type = KVR_EVENT_STORED,
     .hash_count = 1,
     .block_size = 16,
     .medium = TEXT("GPU"),
     .locality = TEXT("LOCAL"),
     .lora_name = TEXT("adapter"),
     .has_group = true,
     .kind = TEXT("full_attention")},
    {.type = KVR_EVENT_STORED,
     .hash_count = 1,
     .block_size = 16,
     .medium = TEXT("GPU"),
     .has_group = true,
     .group_idx = 1,
     .kind = TEXT("sliding_window"),
     .sliding_window = 128},
    {.type = KVR_EVENT_STORED,
     .hash_count = 1,
     .block_size = 16,
     .medium = TEXT("GPU"),
     .has_group = true,
     .group_idx = 2,
     .kind = TEXT("mamba")},
    {.type = KVR_EVENT_STORED, .hash_count = 1, .medium = TEXT("CPU"), .ownership = TEXT("kvcr")},
    {.type = KVR_EVENT_REMOVED,
     .hash_count = 1,
     .medium = TEXT("STORAGE"),
     .locality = TEXT("REMOTE")},
};

static const kvr_worker_facts new_facts = {.traits = {.max_model_len = NAN, .engine_booked = NAN}};
static const kvr_worker_facts known_facts = {.traits = {.max_model_len = 32768, .engine_booked = 3},
                                             .has_adapter = true};

/* A worker that has just joined: all that can be unknown is. */
static kvr_candidate new_worker(uint32_t index) {
    return (kvr_candidate){.worker = (kvr_worker *)&new_facts,
                           .serial = index + 1,
                           .instance_id = index + 1,
                           .capacity_tokens = NAN,
                           .evicted_age_s = NAN,
                           .engine_running = NAN,
                           .engine_waiting = NAN,
                           .engine_kv_usage = NAN,
                           .engine_age_s = NAN};
}

/* Load and the match both grow with `index`, from none to the whole prompt. */
static kvr_candidate known_worker(uint32_t index) {
    double share = (double)index / (WORKER_COUNT - 1);
    double slower_tokens = index == 1 ? 64 : 0;
    return (kvr_candidate){.worker = (kvr_worker *)&known_facts,
                           .serial = WORKER_COUNT + index + 1,
                           .instance_id = index + 1,
                           .gpu_tokens = floor(PROMPT_TOKENS * share),
                           .cpu_tokens = slower_tokens,
                           .disk_tokens = slower_tokens,
                           .external_tokens = slower_tokens,
                           .cached_tokens = floor(PROMPT_TOKENS * share) + 3 * slower_tokens,
                           .guessed_tokens = slower_tokens,
                           .active_requests = 3 * index,
                           .active_tokens = 6000 * index,
                           .pending_prefill_tokens = 500 * index,
                           .resident_tokens = 100000 * index,
                           .capacity_tokens = 400000,
                           .evicted_age_s = 60,
                           .engine_running = 2 * index,
                           .engine_waiting = index,
                           .engine_kv_usage = 0.9 * share,
                           .engine_age_s = 0.1};
}

static void try_events(kvr_policy *policy) {
    kvr_candidate worker = new_worker(0);
    kvr_gate_result results[KVR_COUNT(events)];
    for (size_t i = 0; i < KVR_COUNT(events); i++) {
        results[i] = (kvr_gate_result){.ask = true};
        kvr_medium_tier(events[i].medium, &results[i].tier);
    }
    kvr_policy_judge(policy, &worker, events, results, KVR_COUNT(events));
    if (results[0].reason && !policy->wants_labels) {
        kvr_error_set(&policy->warning,
                      "%s: gate refused a plain store on the GPU (%s), where an absent "
                      "locality or medium is nil",
                      policy->own.vm.locations[KVR_HOOK_GATE], results[0].reason);
    }
}

/* The rest of a request's life, from its first try. */
static void try_placements(kvr_policy *policy, kvr_request_view *view,
                           const kvr_outcome_view *outcome,
                           kvr_candidate (*make_worker)(uint32_t)) {
    kvr_candidate workers[WORKER_COUNT];
    for (uint32_t i = 0; i < WORKER_COUNT; i++) {
        workers[i] = make_worker(i);
    }
    const kvr_request *request = &view->request;
    kvr_policy_key(policy, request->model, request->prompt.lora_name, request->prompt.cache_salt);
    kvr_choice choice = kvr_policy_choose(policy, view, workers, WORKER_COUNT, true);
    kvr_policy_order(policy, (const kvr_request_view *[]){view}, &(double){0}, 1);
    if (!choice.refused) {
        kvr_policy_split(policy, &workers[choice.index], view);
        kvr_policy_start(policy, &workers[choice.index], view);
        kvr_policy_finish(policy, &workers[choice.index], outcome);
    } else if (isnan(workers[0].score) && !policy->wants_labels) {
        kvr_error_set(&policy->warning,
                      "%s: score excluded every worker of a sample request; is a "
                      "`return` missing?",
                      policy->own.vm.locations[KVR_HOOK_SCORE]);
    }
    kvr_policy_choose(policy, view, workers, 1, true);
    if (policy->defined[KVR_HOOK_HOLD]) { /* the branch for a full fleet */
        kvr_policy_choose(policy, view, &workers[WORKER_COUNT - 1], 1, true);
    }
}

static void try_request(kvr_policy *policy, kvr_request_view view, kvr_outcome_view outcome,
                        kvr_candidate (*make_worker)(uint32_t)) {
    static const kvr_tenant_load tenant_load = {2, 4096};
    view.serial = ++policy->samples;
    view.path = (kvr_text)TEXT("/v1/chat/completions");
    view.id = (kvr_text)TEXT("sample");
    view.request.prompt.tokens = tokens;
    view.request.prompt.token_count = PROMPT_TOKENS;
    kvr_phase phase = view.phase;
    view.phase = KVR_PHASE_WHOLE;
    policy->sample_refused = kvr_policy_accept(policy, &view).refused;
    view.phase = outcome.phase = phase;
    view.tenant_load = &tenant_load;
    view.try_number = 1;
    view.prompt_tokens = outcome.prompt_tokens = PROMPT_TOKENS;
    outcome.view = &view;
    try_placements(policy, &view, &outcome, make_worker);
    kvr_policy_done(policy, &outcome);
    policy->sample_refused = false;
    kvr_request_view_free(&view);
}

static const kvr_request_view full_request = {
    .request = {.model = TEXT("model"),
                .prompt = {.lora_name = TEXT("adapter"), .cache_salt = TEXT("salt")},
                .max_tokens = 256,
                .session = TEXT("session"),
                .headers = headers,
                .header_count = KVR_COUNT(headers)},
    .tenant = TEXT("tenant"),
    .stream = true,
    .has_tokens = true};
static const kvr_outcome_view success = {
    .outcome = {.http_status = 200, .cached_tokens = 512, .output_tokens = 100},
    .predicted_tokens = 512,
    .ttft_s = 0.1,
    .latency_s = 2};

static void try_full_request(kvr_policy *policy) {
    try_request(policy, full_request, success, known_worker);
}

static void try_bare_request(kvr_policy *policy) {
    kvr_outcome_view failure = {
        .outcome = {.result = KVR_RESULT_ENGINE_ERROR, .cached_tokens = NAN, .output_tokens = NAN},
        .ttft_s = NAN,
        .latency_s = 2};
    try_request(policy, (kvr_request_view){.request.model = TEXT("model")}, failure, new_worker);
}

/* Reaches the branches that refuse: it has waited an hour, and every bucket is empty. */
static void try_starved_request(kvr_policy *policy) {
    kvr_request_view view = full_request;
    view.waited_s = 3600;
    policy->host.sample_wait_s = 1;
    try_request(policy, view, success, known_worker);
    policy->host.sample_wait_s = 0;
}

static void try_pair(kvr_policy *policy) {
    kvr_request_view view = full_request;
    for (view.phase = KVR_PHASE_PREFILL; view.phase <= KVR_PHASE_DECODE; view.phase++) {
        try_request(policy, view, success, known_worker);
    }
}

bool kvr_policy_exercise(kvr_policy *policy) {
    static const struct {
        void (*run)(kvr_policy *policy);
        const char *sample;
    } trials[] = {
        {try_events, "on a sample event; a field that the engine left out is nil"},
        {try_full_request, "on a sample request, whose names and headers are made up"},
        {try_bare_request, "on a sample in which every optional field is nil"},
        {try_starved_request, "on a sample request that waited long, with every bucket empty"},
        {try_pair, "on a sample prefill/decode pair"},
    };
    kvr_error *error = &policy->last_error;
    for (size_t i = 0; i < KVR_COUNT(trials) && !error->message[0]; i++) {
        trials[i].run(policy);
        if (kvr_is_about_nil(error)) {
            kvr_error_set(error, "%s (%s)", error->message, trials[i].sample);
        }
    }
    return !error->message[0];
}
