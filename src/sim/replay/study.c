#include "sim/replay/study.h"

#include <stdlib.h>

#include "core/base/status.h"

bool kvr_study_meets(const kvr_study *study, const kvr_sim_result *result) {
    bool meets = !kvr_result_shed_load(result);
    for (size_t i = 0; i < study->targets.count; i++) {
        const kvr_sim_target *target = &study->targets.items[i];
        meets &= (target->figure->of(result) - target->limit) * target->figure->better >= 0;
    }
    return meets;
}

bool kvr_study_is_smallest(const kvr_study *study, const kvr_sim_result *result) {
    for (const kvr_sim_result *other = study->results.items; other < result; other++) {
        if (other->policy == result->policy && kvr_study_meets(study, other)) {
            return false;
        }
    }
    return kvr_study_meets(study, result);
}

static kvr_status run_one(kvr_study *study, const char *name, uint32_t workers, uint32_t prefill,
                          kvr_error *error) {
    kvr_sim_group groups[] = {{.count = workers - prefill,
                               .slowdown = 1,
                               .role = prefill > 0 ? KVR_ROLE_DECODE : KVR_ROLE_BOTH},
                              {.count = prefill, .slowdown = 1, .role = KVR_ROLE_PREFILL}};
    kvr_sim_options options = study->options;
    if (options.group_count == 0) {
        options.groups = groups;
        options.group_count = KVR_COUNT(groups);
    }
    if (!KVR_PUSH(study->results, (kvr_sim_result){.policy = name})) {
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_policy *policy = study->load(options.context, name, error);
    kvr_sim_result *result = &study->results.items[study->results.count - 1];
    return policy ? kvr_sim(study->trace, &options, policy, result, error) : KVR_EINVAL;
}

static int by_workers(const void *left, const void *right) {
    const kvr_sim_result *a = left, *b = right;
    return (a->worker_count > b->worker_count) - (a->worker_count < b->worker_count);
}

/* Doubles the fleet until it meets the targets, then bisects. That assumes that more workers are
 * never worse. */
static kvr_status find_smallest(kvr_study *study, const char *name, kvr_error *error) {
    size_t first = study->results.count;
    uint32_t too_few = 0, enough = 0, workers = study->workers;
    kvr_status status = KVR_OK;
    while (workers > too_few && (status = run_one(study, name, workers, 0, error)) == KVR_OK) {
        bool meets = kvr_study_meets(study, &study->results.items[study->results.count - 1]);
        *(meets ? &enough : &too_few) = workers;
        workers = enough > 0 ? (too_few + enough) / 2 : KVR_MIN(2 * workers, KVR_MAX_SWEPT_WORKERS);
    }
    qsort(study->results.items + first, study->results.count - first, sizeof *study->results.items,
          by_workers);
    return status;
}

kvr_status kvr_study_run(kvr_study *study, kvr_error *error) {
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < study->policies.count && status == KVR_OK; i++) {
        const char *name = study->policies.items[i];
        if (study->targets.count > 0) {
            status = find_smallest(study, name, error);
        } else if (study->prefill_workers.count == 0) {
            status = run_one(study, name, study->workers, 0, error);
        }
        for (size_t n = 0; n < study->prefill_workers.count && status == KVR_OK; n++) {
            status = run_one(study, name, study->workers, study->prefill_workers.items[n], error);
        }
    }
    return status;
}

void kvr_study_free(kvr_study *study) {
    for (size_t i = 0; i < study->results.count; i++) {
        kvr_result_free(&study->results.items[i]);
    }
    for (size_t i = 0; i < study->policies.count; i++) {
        free(study->policies.items[i]);
    }
    free(study->results.items);
    free(study->policies.items);
    free(study->targets.items);
    free(study->prefill_workers.items);
}
