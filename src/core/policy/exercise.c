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

/* A worker that has just joined: all that can be unknown is. */
static kvr_candidate new_worker(uint32_t index) {
    return (kvr_candidate){.serial = index + 1,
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
    return (kvr_candidate){.serial = WORKER_COUNT + index + 1,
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
    kvr_judgement judgements[KVR_COUNT(events)];
    for (size_t i = 0; i < KVR_COUNT(events); i++) {
        judgements[i] = (kvr_judgement){.ask = true};
        kvr_medium_tier(events[i].medium, &judgements[i].tier);
    }
    kvr_policy_judge(policy, &worker, events, judgements, KVR_COUNT(events));
    if (judgements[0].reason && !policy->wants_labels) {
        kvr_error_set(&policy->doubt,
                      "%s: gate refused a plain store on the GPU (%s), where an absent "
                      "locality or medium is nil",
                      policy->own.vm.places[KVR_HOOK_GATE], judgements[0].reason);
    }
}

static void try_request(kvr_policy *policy, const kvr_request *request, const kvr_ending *ending,
                        kvr_candidate (*make_worker)(uint32_t)) {
    kvr_candidate workers[WORKER_COUNT];
    for (uint32_t i = 0; i < WORKER_COUNT; i++) {
        workers[i] = make_worker(i);
    }
    kvr_question question = {request, PROMPT_TOKENS, 0};
    kvr_policy_key(policy, request->model, request->prompt.lora_name, request->prompt.cache_salt);
    kvr_choice choice = kvr_policy_choose(policy, &question, workers, WORKER_COUNT);
    if (!choice.refused) {
        kvr_policy_finish(policy, &workers[choice.index], ending);
    } else if (isnan(workers[0].score) && !policy->wants_labels) {
        kvr_error_set(&policy->doubt,
                      "%s: score excluded every worker of a sample request; is a "
                      "`return` missing?",
                      policy->own.vm.places[KVR_HOOK_SCORE]);
    }
    kvr_policy_choose(policy, &question, workers, 1);
}

static void try_full_request(kvr_policy *policy) {
    kvr_request request = {.model = TEXT("model"),
                           .prompt = {.tokens = tokens,
                                      .token_count = PROMPT_TOKENS,
                                      .lora_name = TEXT("adapter"),
                                      .cache_salt = TEXT("salt")},
                           .max_tokens = 256,
                           .session = TEXT("session"),
                           .headers = headers,
                           .header_count = KVR_COUNT(headers)};
    kvr_ending ending = {{true, 512, 100}, PROMPT_TOKENS, 512, 0.1, 2, request.session};
    try_request(policy, &request, &ending, known_worker);
}

static void try_bare_request(kvr_policy *policy) {
    kvr_request request = {.model = TEXT("model"),
                           .prompt = {.tokens = tokens, .token_count = PROMPT_TOKENS}};
    kvr_ending ending = {{false, NAN, NAN}, PROMPT_TOKENS, 0, NAN, 2, {0}};
    try_request(policy, &request, &ending, new_worker);
}

bool kvr_policy_exercise(kvr_policy *policy) {
    static const struct {
        void (*run)(kvr_policy *policy);
        const char *sample;
    } trials[] = {
        {try_events, "on a sample event; a field that the engine left out is nil"},
        {try_full_request, "on a sample request, whose names and headers are made up"},
        {try_bare_request, "on a sample in which every optional field is nil"},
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
