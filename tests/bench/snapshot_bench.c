/* How long saving and restoring a large index keep the event loop from its queries. It runs the
 * daemon's own parts, and feeds them over ZMQ meanwhile. Usage: snapshot_bench [MILLION_BLOCKS] */
#include <event2/event.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/events/publisher.h"
#include "fleet/events/source.h"
#include "ha/replica.h"
#include "support/scene.h"
#include "support/stopwatch.h"
#include "support/traffic.h"

enum { SAVES = 3, QUIET_PROMPTS = 2000 };
static const double INTERVAL_S = 0.001;

typedef struct {
    char directory[32];
    char path[64];
    struct event_base *base;
    kvr_sockets *sockets;
    kvr_publisher *engines[TRAFFIC_WORKERS];
    traffic *traffic;
    uint64_t resident; /* prompts */
    uint64_t sent;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_replica *replica;
    double longest_turn_ns;
} bench;

static void must(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "cannot %s\n", what);
        exit(1);
    }
}

static void turn(bench *run) {
    double start_ns = cpu_ns();
    event_base_loop(run->base, EVLOOP_ONCE);
    run->longest_turn_ns = fmax(run->longest_turn_ns, cpu_ns() - start_ns);
}

static void report(bench *run, const char *phase) {
    printf("longest turn of the loop, %-16s %8.2f ms\n", phase, run->longest_turn_ns / 1e6);
    run->longest_turn_ns = 0;
}

static void report_time(const char *phase, double start_s, double start_ns) {
    printf("%-42s %8.2f s, %.2f s of CPU\n", phase, kvr_now_s() - start_s,
           (cpu_ns() - start_ns) / 1e9);
}

static kvr_fleet_rank *member_for(const bench *run, uint64_t prompt) {
    return kvr_fleet_find(run->fleet, prompt % TRAFFIC_WORKERS)->ranks.items[0];
}

static void send_prompt(bench *run) {
    uint64_t number = run->sent++;
    kvr_publisher_send(run->engines[number % TRAFFIC_WORKERS],
                       traffic_message(run->traffic, number, run->resident));
    const kvr_position *position = kvr_source_position(member_for(run, number)->source);
    while (position->next_seq <= number / TRAFFIC_WORKERS) {
        turn(run);
    }
}

static void start_replica(bench *run) {
    kvr_replica_options options = {run->base, run->router, run->fleet, .state_path = run->path,
                                   .state_interval_s = INTERVAL_S};
    run->replica = kvr_replica_new(&options, NULL);
    must(run->replica, "start the replica");
    kvr_replica_start(run->replica, false);
}

static void start_router(bench *run) {
    run->router = kvr_router_new(NULL);
    run->fleet = kvr_fleet_new(&(kvr_fleet_options){run->base, .router = run->router}, NULL);
    must(run->fleet, "make a fleet");
}

static void stop_router(bench *run) {
    kvr_replica_free(run->replica);
    kvr_fleet_free(run->fleet);
    kvr_router_free(run->router);
}

static void start_engine(bench *run, uint32_t id) {
    kvr_publisher_config config = {"tcp://127.0.0.1:*", "tcp://127.0.0.1:*", .buffer_batches = 64};
    must(kvr_publisher_open(run->sockets, &config, &run->engines[id], NULL) == KVR_OK, "publish");
    kvr_publisher_status status;
    kvr_publisher_get_status(run->engines[id], &status);
    kvr_spec spec = {.has_instance_id = true,
                     .instance_id = id,
                     .model_name = strdup("m"),
                     .endpoint = strdup(status.endpoint),
                     .replay_endpoint = strdup(status.replay_endpoint)};
    must(kvr_fleet_add(run->fleet, &spec, NULL) == KVR_OK, "register");
    kvr_spec_free(&spec);
    while (status.subscribers == 0) {
        turn(run);
        kvr_publisher_get_status(run->engines[id], &status);
    }
}

static double metric(const bench *run, const char *series) {
    kvr_buf text = {0};
    kvr_replica_write_metrics(run->replica, &(kvr_prom){.out = &text});
    const char *line = strstr(kvr_buf_string(&text), series);
    double value = line ? strtod(line + strlen(series), NULL) : NAN;
    kvr_buf_free(&text);
    return value;
}

static void measure_saves(bench *run) {
    start_replica(run);
    while (metric(run, "\nkvroute_snapshot_saves_total{result=\"ok\"}") < SAVES) {
        send_prompt(run);
    }
    report(run, "while saving");
    double start_s = kvr_now_s();
    double start_ns = cpu_ns();
    struct stat file;
    must(kvr_replica_save(run->replica) && stat(run->path, &file) == 0, "save");
    report_time("the save at shutdown", start_s, start_ns);
    printf("%-42s %8.0f MB\n", "the file", (double)file.st_size / 1e6);
}

static void measure_restart(bench *run) {
    stop_router(run);
    double start_s = kvr_now_s();
    double start_ns = cpu_ns();
    start_router(run);
    start_replica(run);
    while (kvr_replica_waiting_for(run->replica)) {
        turn(run);
    }
    report_time("from a start to ready", start_s, start_ns);
    report(run, "until ready");
    for (uint64_t number = run->sent - run->resident; number < run->sent; number += 97) {
        kvr_request request = {kvr_text_of("m"), .prompt = traffic_prompt(run->traffic, number)};
        must(credited(run->router, member_for(run, number)->worker, request, KVR_TIER_GPU) ==
                 TRAFFIC_PROMPT_TOKENS,
             "find a resident prompt after the restart");
    }
}

static void clean_up(bench *run) {
    stop_router(run);
    for (size_t i = 0; i < TRAFFIC_WORKERS; i++) {
        kvr_publisher_close(run->engines[i]);
    }
    kvr_sockets_free(run->sockets);
    event_base_free(run->base);
    traffic_free(run->traffic);
    char lock[sizeof run->path + sizeof ".lock"];
    snprintf(lock, sizeof lock, "%s.lock", run->path);
    must(remove(lock) == 0 && remove(run->path) == 0 && remove(run->directory) == 0, "clean up");
}

int main(int argc, char **argv) {
    double millions = argc > 1 ? strtod(argv[1], NULL) : 10;
    must(millions >= 0.1 && millions <= 1000, "use that size: give 0.1 to 1000 million blocks");
    bench run = {"/tmp/kvroute-bench-XXXXXX", .base = event_base_new(),
                 .traffic = traffic_new(TRAFFIC_DENSE)};
    must(mkdtemp(run.directory), "make a directory");
    snprintf(run.path, sizeof run.path, "%s/state", run.directory);
    kvr_watchdog_arm();
    kvr_log_set_sink(log_to_buf, NULL);
    run.sockets = kvr_sockets_new(run.base);
    run.resident = (uint64_t)(millions * 1e6) / traffic_prompt_blocks(run.traffic) /
                   TRAFFIC_WORKERS * TRAFFIC_WORKERS;
    start_router(&run);
    for (uint32_t id = 0; id < TRAFFIC_WORKERS; id++) {
        start_engine(&run, id);
    }
    while (run.sent < run.resident + QUIET_PROMPTS) {
        run.longest_turn_ns = run.sent == run.resident ? 0 : run.longest_turn_ns;
        send_prompt(&run);
    }
    printf("%g million blocks on %d workers\n", millions, TRAFFIC_WORKERS);
    report(&run, "with no save");
    measure_saves(&run);
    measure_restart(&run);
    clean_up(&run);
    return 0;
}
