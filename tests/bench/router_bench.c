/* What the library spends on events and queries, by kind of model and by size of index. It covers
 * decoding, the default policy and the index, and no socket. Usage: router_bench [SCENARIO] */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "support/scene.h"
#include "support/stopwatch.h"
#include "support/traffic.h"

enum { QUERIES = 2000, CHURN_BLOCKS = 3000000 };

typedef struct {
    const char *name;
    traffic_model model;
    uint64_t blocks;
} scenario;

static const scenario SCENARIOS[] = {
    {"dense", TRAFFIC_DENSE, 1000000},   {"dense-10m", TRAFFIC_DENSE, 10000000},
    {"window", TRAFFIC_WINDOW, 1000000}, {"mamba", TRAFFIC_MAMBA, 1000000},
    {"host", TRAFFIC_HOST, 1000000},     {"pages", TRAFFIC_PAGES, 10000000},
};

typedef struct {
    traffic *fleet;
    kvr_router *router;
    kvr_worker *workers[TRAFFIC_WORKERS];
    uint64_t resident; /* prompts */
    uint64_t sent;
} bench;

/* Returns nanoseconds for each block stored. */
static double ingest(bench *run, uint64_t prompts) {
    double total_ns = 0;
    for (uint64_t end = run->sent + prompts; run->sent < end; run->sent++) {
        kvr_text message = traffic_message(run->fleet, run->sent, run->resident);
        double start_ns = cpu_ns();
        kvr_worker_ingest(run->workers[run->sent % TRAFFIC_WORKERS], message.data, message.size);
        total_ns += cpu_ns() - start_ns;
    }
    return total_ns / (double)(prompts * traffic_prompt_blocks(run->fleet));
}

/* Returns microseconds for each query of a resident prompt. A wrong answer ends the program. */
static double query(const bench *run) {
    double total_ns = 0;
    for (uint64_t i = 0; i < QUERIES; i++) {
        uint64_t number = run->sent - 1 - i * 7919 % run->resident;
        kvr_request request = {kvr_text_of("m"), .prompt = traffic_prompt(run->fleet, number)};
        double start_ns = cpu_ns();
        uint32_t tokens =
            credited(run->router, run->workers[number % TRAFFIC_WORKERS], request, KVR_TIER_GPU);
        total_ns += cpu_ns() - start_ns;
        if (tokens != TRAFFIC_PROMPT_TOKENS) {
            fprintf(stderr, "a resident prompt got %u tokens\n", tokens);
            exit(1);
        }
    }
    return total_ns / QUERIES / 1e3;
}

static void measure(const scenario *plan) {
    bench run = {traffic_new(plan->model), .router = kvr_router_new(NULL)};
    for (uint32_t i = 0; i < TRAFFIC_WORKERS; i++) {
        run.workers[i] = add_worker(run.router, i, NULL);
    }
    uint32_t blocks = traffic_prompt_blocks(run.fleet);
    run.resident = plan->blocks / blocks / TRAFFIC_WORKERS * TRAFFIC_WORKERS;
    double fill_ns = ingest(&run, run.resident);
    double churn_ns = ingest(&run, CHURN_BLOCKS / blocks);
    kvr_router_stats stats;
    kvr_router_get_stats(run.router, &stats);
    printf("%-10s %10.1f %14.0f %15.0f %12.1f %9.1f\n", plan->name, (double)plan->blocks / 1e6,
           fill_ns, churn_ns, (double)stats.index.bytes / (double)(run.resident * blocks),
           query(&run));
    kvr_router_free(run.router);
    traffic_free(run.fleet);
}

int main(int argc, char **argv) {
    kvr_watchdog_arm();
    printf("%-10s %10s %14s %15s %12s %9s\n", "scenario", "M blocks", "fill ns/block",
           "churn ns/block", "bytes/block", "query us");
    bool found = false;
    for (size_t i = 0; i < KVR_COUNT(SCENARIOS); i++) {
        if (argc < 2 || strcmp(argv[1], SCENARIOS[i].name) == 0) {
            measure(&SCENARIOS[i]);
            found = true;
        }
    }
    if (!found) {
        fprintf(stderr, "there is no scenario named %s\n", argv[1]);
    }
    return !found;
}
