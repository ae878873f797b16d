#include "fleet/metrics.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "fleet/internal.h"

enum { UP, CONNECTED, EXACT, REQUESTS, PREFILL, EVENT_AGE, FIGURE_COUNT };

static const char *const families[FIGURE_COUNT][2] = {
    {"kvroute_worker_up", "1 if the rank takes requests, and 0 if it is down or draining."},
    {"kvroute_worker_connected", "1 if its event stream is connected."},
    {"kvroute_worker_exact", "1 if its cache is known from events, and 0 if it is guessed."},
    {"kvroute_worker_active_requests", "Requests in flight through this replica."},
    {"kvroute_worker_pending_prefill_tokens", "Their uncached tokens that await prefill."},
    {"kvroute_worker_last_event_age_seconds", "Time since its last event."},
};

typedef struct {
    const kvr_instance *instance;
    char dp_rank[12];
    double figures[FIGURE_COUNT];
    uint64_t blocks[KVR_TIER_COUNT];
    uint32_t warnings;
} row;

#define ROW_LABELS(row)                                                                            \
    "worker", (row)->instance->name, "instance_id", (row)->instance->id_text, "dp_rank",           \
        (row)->dp_rank

static row measure(const kvr_member *member, double now_s) {
    kvr_worker_info info;
    kvr_source_status source = {0};
    kvr_worker_get_info(member->worker, &info);
    if (member->source) {
        kvr_source_get_status(member->source, &source);
    }
    row result = {.instance = member->instance,
                  .figures = {[UP] = kvr_member_state(member) == KVR_WORKER_UP,
                              [CONNECTED] = member->source ? (double)source.connected : NAN,
                              [EXACT] = !info.blind,
                              [REQUESTS] = (double)info.load.active_requests,
                              [PREFILL] = (double)info.load.pending_prefill_tokens,
                              [EVENT_AGE] = floor(now_s - info.last_event_s)},
                  .warnings = kvr_member_warnings(member, &info, now_s)};
    snprintf(result.dp_rank, sizeof result.dp_rank, "%" PRIu32, member->dp_rank);
    memcpy(result.blocks, info.blocks, sizeof result.blocks);
    return result;
}

static void write_blocks(kvr_prom *prom, const row *rows, size_t count) {
    kvr_prom_family(prom, "kvroute_worker_blocks", KVR_GAUGE,
                    "Its indexed blocks by tier. An empty tier below the GPU has no series.");
    for (size_t i = 0; i < count; i++) {
        for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
            if (tier == KVR_TIER_GPU || rows[i].blocks[tier] > 0) {
                kvr_prom_sample(prom, KVR_LABELS(ROW_LABELS(&rows[i]), "tier", kvr_tier_name(tier)),
                                (double)rows[i].blocks[tier]);
            }
        }
    }
}

static void write_warnings(kvr_prom *prom, const row *rows, size_t count) {
    kvr_prom_family(prom, "kvroute_worker_warnings", KVR_GAUGE,
                    "Ranks that have each warning. GET /workers says which, and what to do.");
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        double ranks = 0;
        for (size_t i = 0; i < count; i++) {
            ranks += rows[i].warnings >> reason & 1;
        }
        kvr_prom_sample(prom, KVR_LABELS("reason", kvr_warning_of(reason).reason), ranks);
    }
}

void kvr_fleet_write_metrics(const kvr_fleet *fleet, double now_s, kvr_prom *prom) {
    KVR_ARRAY(row) rows = {0};
    double pending = 0;
    for (size_t i = 0; i < fleet->instances.count; i++) {
        const kvr_instance *instance = fleet->instances.items[i];
        pending += instance->members.count == 0;
        for (size_t at = 0; at < instance->members.count; at++) {
            prom->out->failed |= !KVR_PUSH(rows, measure(instance->members.items[at], now_s));
        }
    }
    kvr_prom_single(prom, "kvroute_workers", KVR_GAUGE, "Registered ranks.", (double)rows.count);
    kvr_prom_single(prom, "kvroute_workers_pending", KVR_GAUGE,
                    "Engines that have not yet said which model they serve.", pending);
    for (size_t figure = 0; figure < FIGURE_COUNT; figure++) {
        kvr_prom_family(prom, families[figure][0], KVR_GAUGE, families[figure][1]);
        for (size_t i = 0; i < rows.count; i++) {
            kvr_prom_sample(prom, KVR_LABELS(ROW_LABELS(&rows.items[i])),
                            rows.items[i].figures[figure]);
        }
    }
    write_blocks(prom, rows.items, rows.count);
    write_warnings(prom, rows.items, rows.count);
    free(rows.items);
}
