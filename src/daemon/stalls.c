#include "daemon/stalls.h"

#include "core/base/array.h"
#include "core/base/clock.h"

/* The CPU clock costs a system call, so short turns share one reading. A turn can therefore be
 * charged with this much of those before it. */
static const double READING_GAP_S = 250e-6;

static const double LEAST_STALL_S = 0.001;
static const double BOUNDS_S[] = {0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.3, 1};

void kvr_stalls_start(kvr_stalls *stalls) {
    double now_s = kvr_now_s();
    *stalls = (kvr_stalls){.turn_end_s = now_s,
                           .reading_s = now_s,
                           .cpu_s = kvr_cpu_s(),
                           .histogram = {.bounds = BOUNDS_S, .bound_count = KVR_COUNT(BOUNDS_S)}};
}

void kvr_stalls_end_turn(kvr_stalls *stalls) {
    double now_s = kvr_now_s();
    if (now_s - stalls->reading_s >= READING_GAP_S) {
        double cpu_s = kvr_cpu_s();
        double turn_s = KVR_MIN(cpu_s - stalls->cpu_s, now_s - stalls->turn_end_s);
        stalls->longest_s = KVR_MAX(stalls->longest_s, turn_s);
        if (turn_s > LEAST_STALL_S) {
            kvr_histogram_add(&stalls->histogram, turn_s);
        }
        stalls->reading_s = now_s;
        stalls->cpu_s = cpu_s;
    }
    stalls->turn_end_s = now_s;
}

void kvr_stalls_write_metrics(const kvr_stalls *stalls, kvr_prom *prom) {
    kvr_prom_single(prom, "kvroute_loop_longest_stall_seconds", KVR_GAUGE,
                    "CPU time of the event loop's longest turn since the start.",
                    stalls->longest_s);
    kvr_prom_family(prom, "kvroute_loop_stall_seconds", KVR_HISTOGRAM,
                    "CPU time of the event loop's turns that took over a millisecond.");
    kvr_prom_histogram(prom, NULL, &stalls->histogram);
}
