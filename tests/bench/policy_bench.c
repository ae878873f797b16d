/* What the hooks of a policy cost. Usage: policy_bench [DIR] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/array.h"
#include "base/text.h"
#include "policy/policy.h"
#include "policy/watchdog.h"
#include "support/policies.h"

enum { ROUNDS = 9, MOST_EVENTS = 32, MOST_WORKERS = 1000 };

static const char *directory;
static kvr_policy *policy;
static kvr_candidate workers[MOST_WORKERS];
static kvr_event events[MOST_EVENTS];

static void judge(uint32_t count) {
    kvr_judgement judgements[MOST_EVENTS];
    for (uint32_t i = 0; i < count; i++) {
        judgements[i] = (kvr_judgement){.ask = true};
    }
    kvr_policy_judge(policy, workers, events, judgements, count);
}

static void key(uint32_t salted) {
    kvr_text salt = kvr_text_of(salted ? "a-tenant's-salt" : NULL);
    kvr_policy_key(policy, kvr_text_of("meta-llama/Llama-3.1-8B-Instruct"), (kvr_text){0}, salt);
}

static void choose(uint32_t count) {
    kvr_request request = {.model = kvr_text_of("m")};
    kvr_policy_choose(policy, &(kvr_question){&request, 10000, 2048}, workers, count);
}

static void load(uint32_t unused) {
    (void)unused;
    kvr_policy_free(
        kvr_policy_load(directory ? directory : KVR_SOURCE_DIR "/policies", NULL, NULL));
}

static double cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

/* The best of several rounds, since a shared machine only ever adds time. */
static double measure(void (*step)(uint32_t), uint32_t size, int calls) {
    double best_ns = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double start_ns = cpu_ns();
        for (int i = 0; i < calls; i++) {
            step(size);
        }
        best_ns = fmin(best_ns, (cpu_ns() - start_ns) / calls);
    }
    return best_ns;
}

static void make_input(void) {
    for (uint32_t i = 0; i < MOST_WORKERS; i++) {
        workers[i] = busy_candidate(i);
    }
    for (uint32_t i = 0; i < MOST_EVENTS; i++) {
        events[i] = (kvr_event){.type = KVR_EVENT_STORED,
                                .medium = kvr_text_of("GPU"),
                                .kind = kvr_text_of("full_attention")};
    }
}

int main(int argc, char **argv) {
    directory = argc > 1 ? argv[1] : NULL;
    kvr_watchdog_arm();
    kvr_error error;
    policy = kvr_policy_load(directory, NULL, &error);
    if (!policy) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    make_input();
    printf("gate and group, batches of 1   %8.0f ns/store\n", measure(judge, 1, 50000));
    printf("gate and group, batches of 32  %8.0f ns/store\n", measure(judge, 32, 2000) / 32);
    printf("key                            %8.0f ns\n", measure(key, false, 50000));
    printf("key, with a salt               %8.0f ns\n", measure(key, true, 50000));
    static const uint32_t fleets[] = {2, 16, 128, MOST_WORKERS};
    for (size_t i = 0; i < KVR_COUNT(fleets); i++) {
        printf("choosing among %-4u workers    %8.0f ns\n", fleets[i],
               measure(choose, fleets[i], 2000));
    }
    printf("loading a directory            %8.0f us\n", measure(load, 0, 10) / 1e3);
    kvr_policy_free(policy);
    return 0;
}
