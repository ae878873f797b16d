#include "support/policies.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/hash.h"
#include "core/policy/state.h"

kvr_policy *load_policy_texts(const policy_text *files, size_t count,
                              const kvr_policy_options *options, kvr_error *error) {
    char directory[] = "/tmp/kvroute-policy-XXXXXX";
    const char *made = mkdtemp(directory) ? directory : "/nonexistent";
    char path[256];
    for (size_t i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/%s", made, files[i].file);
        FILE *out = fopen(path, "w");
        if (!out || fputs(files[i].text, out) < 0 || fclose(out) != 0) {
            perror(path);
            abort();
        }
    }
    kvr_policy *policy = kvr_policy_load(directory, options, error);
    for (size_t i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/%s", directory, files[i].file);
        unlink(path);
    }
    rmdir(directory);
    return policy;
}

kvr_policy *load_policy_text(const char *file, const char *text, const kvr_policy_options *options,
                             kvr_error *error) {
    return load_policy_texts(&(policy_text){file, text}, 1, options, error);
}

kvr_candidate busy_candidate(uint32_t index) {
    static kvr_worker_facts facts = {.traits = {.max_model_len = NAN, .engine_booked = NAN}};
    uint64_t random = kvr_mix(index + 1);
    double requests = (double)(random % 24);
    double gpu_tokens = index % 16 == 1 ? 9984 : 2048;
    return (kvr_candidate){.worker = (kvr_worker *)&facts,
                           .serial = index + 1,
                           .instance_id = index + 1,
                           .gpu_tokens = gpu_tokens,
                           .cached_tokens = gpu_tokens,
                           .active_requests = requests,
                           .active_tokens = requests * 8000,
                           .pending_prefill_tokens = (double)(random >> 52),
                           .resident_tokens = 300000,
                           .capacity_tokens = 430000,
                           .evicted_age_s = NAN,
                           .engine_running = NAN,
                           .engine_waiting = NAN,
                           .engine_kv_usage = NAN,
                           .engine_age_s = NAN};
}

kvr_choice choose_among(kvr_policy *policy, kvr_candidate *candidates, uint32_t count,
                        uint32_t prompt_tokens) {
    for (uint32_t i = 0; i < count; i++) {
        candidates[i] = busy_candidate(i);
    }
    kvr_request_view view = {.request.model = {"m", 1}, .prompt_tokens = prompt_tokens};
    return kvr_policy_choose(policy, &view, candidates, count, true);
}

kvr_policy_info policy_info(kvr_policy *policy) {
    kvr_policy_info info;
    kvr_policy_get_info(policy, &info);
    return info;
}
