/* What a policy's hooks cost, and their share of a routing decision. Usage: policy_bench [DIR] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/policy/policy.h"
#include "support/policies.h"
#include "support/stopwatch.h"

enum { ROUNDS = 9, MOST_EVENTS = 32, MOST_WORKERS = 1000 };

/* Every worker holds one shared prefix and a chat of its own. */
enum { BLOCK = 16, SHARED_TOKENS = 2048, PROMPT_TOKENS = SHARED_TOKENS + 8192 };

static const kvr_text MODEL = {"meta-llama/Llama-3.1-8B-Instruct", 32};

static const char *directory;
static kvr_router *router;
static kvr_event events[MOST_EVENTS];
static uint32_t tokens[PROMPT_TOKENS];
static kvr_request request;
static kvr_candidate candidates[MOST_WORKERS];

static kvr_policy *load_policy(const char *path) {
    kvr_error error;
    kvr_policy *policy = kvr_policy_load(path, NULL, &error);
    if (!policy) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
    return policy;
}

static void judge(uint32_t count) {
    kvr_gate_result judgements[MOST_EVENTS];
    for (uint32_t i = 0; i < count; i++) {
        judgements[i] = (kvr_gate_result){.ask = true};
    }
    kvr_policy_judge(kvr_router_policy(router), candidates, events, judgements, count);
}

static void key(uint32_t unused) {
    (void)unused;
    kvr_policy_key(kvr_router_policy(router), MODEL, (kvr_text){0}, (kvr_text){0});
}

/* What `route` asks of the policy. */
static void hooks(uint32_t count) {
    key(0);
    kvr_request_view view = {
        .request = request, .prompt_tokens = PROMPT_TOKENS, .common_tokens = SHARED_TOKENS};
    kvr_policy_choose(kvr_router_policy(router), &view, candidates, count, true);
}

static void route(uint32_t count) {
    kvr_decision decision;
    kvr_router_route(router, &request, &decision);
    if (decision.candidate_count != count) {
        abort();
    }
}

static void load(uint32_t unused) {
    (void)unused;
    kvr_policy_free(load_policy(directory ? directory : KVR_SOURCE_DIR "/policies"));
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

/* Leaves the worker's chat in `tokens`. */
static void add_worker(uint32_t id) {
    uint64_t hashes[PROMPT_TOKENS / BLOCK];
    for (uint32_t i = 0; i < PROMPT_TOKENS; i++) {
        hashes[i / BLOCK] = kvr_hash_pair(i < SHARED_TOKENS ? 0 : id, i);
        tokens[i] = (uint32_t)(hashes[i / BLOCK] % 128000);
    }
    kvr_event store = {.hashes = hashes,
                       .hash_count = KVR_COUNT(hashes),
                       .tokens = tokens,
                       .token_count = PROMPT_TOKENS,
                       .block_size = BLOCK};
    kvr_worker *worker;
    kvr_worker_config config = {.instance_id = id, .model = MODEL};
    if (kvr_router_add_worker(router, &config, &worker, NULL) != KVR_OK) {
        abort();
    }
    kvr_worker_apply(worker, &(kvr_batch){.events = &store, .event_count = 1}, NULL);
    uint64_t requests = 1 + id % 16;
    kvr_worker_set_outside_load(worker, &(kvr_load){requests, requests * 8000, id % 4096});
}

/* A busy fleet that has finished some requests, since the default score keeps a history. */
static void start_fleet(uint32_t count) {
    kvr_router_free(router);
    router = kvr_router_new(NULL);
    kvr_router_set_policy(router, load_policy(directory));
    for (uint32_t id = 1; id <= count; id++) {
        add_worker(id);
    }
    request = (kvr_request){.model = MODEL,
                            .prompt = {.tokens = tokens, .token_count = PROMPT_TOKENS},
                            .reserve = true};
    kvr_decision decision;
    for (int i = 0; i < 8; i++) {
        kvr_router_route(router, &request, &decision);
        memcpy(candidates, decision.candidates, count * sizeof *candidates);
        kvr_router_finish(router, decision.reservation_id, NULL);
    }
    request.reserve = false;
}

static void measure_routes(uint32_t count) {
    start_fleet(count);
    double route_ns = measure(route, count, 500);
    double hooks_ns = measure(hooks, count, 500);
    printf("hooks of a route, %4u workers %8.0f ns, %2.0f%% of kvr_router_route's %.0f ns\n", count,
           hooks_ns, 100 * hooks_ns / route_ns, route_ns);
}

int main(int argc, char **argv) {
    directory = argc > 1 ? argv[1] : NULL;
    kvr_watchdog_arm();
    static const uint32_t fleets[] = {2, 16, 128, MOST_WORKERS};
    for (size_t i = 0; i < KVR_COUNT(fleets); i++) {
        measure_routes(fleets[i]);
    }
    for (uint32_t i = 0; i < MOST_EVENTS; i++) {
        events[i] = (kvr_event){.type = KVR_EVENT_STORED,
                                .medium = kvr_text_of("GPU"),
                                .kind = kvr_text_of("full_attention")};
    }
    printf("gate and group, batches of 1   %8.0f ns/store\n", measure(judge, 1, 50000));
    printf("gate and group, batches of 32  %8.0f ns/store\n", measure(judge, 32, 2000) / 32);
    printf("key                            %8.0f ns\n", measure(key, 0, 50000));
    printf("loading a directory            %8.0f us\n", measure(load, 0, 10) / 1e3);
    kvr_router_free(router);
    return 0;
}
