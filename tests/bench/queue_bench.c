/* What the queue costs with 10,000 requests held on 100 workers, and what a job costs with no
 * `hold`. Usage: queue_bench */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "support/policies.h"
#include "support/stopwatch.h"

enum { WORKERS = 100, HELD = 10000, TENANTS = 20, RELEASES = 2000, SWEEPS = 8, JOBS = 20000 };

/* Every worker holds one shared prefix. The rest of a prompt is its own. */
enum { BLOCK = 16, SHARED_TOKENS = 1024, PROMPT_TOKENS = 2048 };

static const kvr_text MODEL = {"m", 1};

typedef struct {
    uint32_t tokens[PROMPT_TOKENS];
    char tenant[16];
    kvr_job *job;
} client;

static kvr_router *router;
static client clients[WORKERS + HELD];
static client *in_flight[WORKERS]; /* a ring, oldest first */
static size_t sent;
static uint64_t seed;

static void require(bool condition) {
    if (!condition) {
        abort();
    }
}

static void send_try(client *from, const kvr_placement *placement) {
    require(placement->status == KVR_OK);
    kvr_router_start(router, placement->decision.reservation_id);
    in_flight[sent++ % WORKERS] = from;
}

static void write_prompt(client *from) {
    for (uint32_t i = 0; i < PROMPT_TOKENS; i++) {
        from->tokens[i] = i < SHARED_TOKENS ? i : (uint32_t)(kvr_random(&seed) % 128000);
    }
    snprintf(from->tenant, sizeof from->tenant, "tenant-%u",
             (unsigned)(kvr_random(&seed) % TENANTS));
}

static void submit(client *from) {
    kvr_job_config config = {.size = sizeof config,
                             .context = from,
                             .model = MODEL,
                             .tenant = kvr_text_of(from->tenant),
                             .priority = (double)(kvr_random(&seed) % 3)};
    kvr_job_prompt prompt = {.size = sizeof prompt,
                             .model = MODEL,
                             .prompt = {.tokens = from->tokens, .token_count = PROMPT_TOKENS}};
    kvr_placement placement;
    require(kvr_job_begin(router, &config, &from->job, NULL) == KVR_OK);
    kvr_job_set_prompt(from->job, &prompt);
    kvr_job_place(from->job, NULL, &placement);
    if (!placement.held) {
        send_try(from, &placement);
    }
}

/* Returns the longest call, in nanoseconds. */
static double drain(void) {
    double longest_ns = 0;
    while (kvr_router_release_due(router)) {
        kvr_placement placement;
        double start_ns = cpu_ns();
        kvr_job *job = kvr_router_release(router, &placement);
        longest_ns = fmax(longest_ns, cpu_ns() - start_ns);
        if (job) {
            kvr_job_info info;
            kvr_job_get_info(job, &info);
            send_try(info.context, &placement);
        }
    }
    return longest_ns;
}

static void start_fleet(void) {
    router = kvr_router_new(NULL);
    uint64_t hashes[SHARED_TOKENS / BLOCK];
    for (size_t i = 0; i < KVR_COUNT(hashes); i++) {
        hashes[i] = i + 1;
    }
    kvr_event store = {.hashes = hashes,
                       .hash_count = KVR_COUNT(hashes),
                       .tokens = clients[0].tokens,
                       .token_count = SHARED_TOKENS,
                       .block_size = BLOCK};
    for (uint32_t id = 1; id <= WORKERS; id++) {
        kvr_worker *worker;
        kvr_worker_config config = {.instance_id = id, .model = MODEL};
        require(kvr_router_add_worker(router, &config, &worker, NULL) == KVR_OK);
        kvr_worker_apply(worker, &(kvr_batch){.events = &store, .event_count = 1}, NULL);
    }
}

static void measure_jobs(void) {
    double start_ns = cpu_ns();
    for (int i = 0; i < JOBS; i++) {
        submit(&clients[i % WORKERS]);
        kvr_job_end(clients[i % WORKERS].job, &(kvr_job_outcome){.size = sizeof(kvr_job_outcome),
                                                                 .result = KVR_RESULT_CANCELLED});
    }
    printf("a job from begin to end, no `hold`  %6.1f us\n", (cpu_ns() - start_ns) / JOBS / 1e3);
    sent = 0;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A release is all that follows from one request's end, until the queue has nothing more to do. */
static void measure_releases(void) {
    static double costs_ns[RELEASES];
    for (size_t i = 0; i < RELEASES; i++) {
        client *ended = in_flight[sent % WORKERS];
        size_t before = sent;
        double start_ns = cpu_ns();
        kvr_job_end(ended->job, NULL);
        drain();
        costs_ns[i] = cpu_ns() - start_ns;
        require(sent == before + 1);
        write_prompt(ended);
        submit(ended);
    }
    qsort(costs_ns, RELEASES, sizeof *costs_ns, by_value);
    printf("a release, %d held on %d workers %6.0f us, and %.0f us at the 99th percentile\n", HELD,
           WORKERS, costs_ns[RELEASES / 2] / 1e3, costs_ns[RELEASES * 99 / 100] / 1e3);
}

static void measure_sweeps(void) {
    double start_ns = cpu_ns();
    double longest_ns = 0;
    for (int sweep = 1; sweep <= SWEEPS; sweep++) {
        kvr_router_set_time(router, sweep);
        longest_ns = fmax(longest_ns, drain());
    }
    printf("a sweep of them all                 %6.0f us, in slices of at most %.0f us\n",
           (cpu_ns() - start_ns) / SWEEPS / 1e3, longest_ns / 1e3);
}

int main(void) {
    kvr_watchdog_arm();
    for (size_t i = 0; i < KVR_COUNT(clients); i++) {
        write_prompt(&clients[i]);
    }
    start_fleet();
    measure_jobs();
    static const char ONE_EACH[] = "return { hold = function(_, request)\n"
                                   "  return request.fleet_requests >= request.worker_count end }";
    kvr_router_set_policy(router, load_policy_text("queue.lua", ONE_EACH, NULL, NULL));
    for (size_t i = 0; i < KVR_COUNT(clients); i++) {
        submit(&clients[i]);
    }
    kvr_job_stats stats;
    kvr_router_get_job_stats(router, &stats);
    require(stats.held == HELD);
    measure_releases();
    measure_sweeps();
    kvr_router_free(router);
    return 0;
}
