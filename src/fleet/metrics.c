#include "fleet/metrics.h"

#include <math.h>

#include "core/base/clock.h"
#include "fleet/internal.h"

#define RANK_LABELS(member)                                                                        \
    "worker", (member)->instance->name, "instance_id", (member)->instance->id_text, "dp_rank",     \
        (member)->rank_text

static kvr_worker_info info_of(const kvr_member *member) {
    kvr_worker_info info;
    kvr_worker_get_info(member->worker, &info);
    return info;
}

static double is_connected(const kvr_member *member) {
    if (!member->source) {
        return NAN;
    }
    kvr_source_status source;
    kvr_source_get_status(member->source, &source);
    return source.connected;
}

/* Defines a family's `write` from its figure, which is an expression of `member`. */
#define BY_RANK(name, figure)                                                                      \
    static void name(kvr_prom *prom, const kvr_instance *instance) {                               \
        for (size_t i = 0; i < instance->members.count; i++) {                                     \
            const kvr_member *member = instance->members.items[i];                                 \
            kvr_prom_sample(prom, KVR_LABELS(RANK_LABELS(member)), (double)(figure));              \
        }                                                                                          \
    }

BY_RANK(write_up, kvr_member_state(member) == KVR_WORKER_UP)
BY_RANK(write_connected, is_connected(member))
BY_RANK(write_exact, !info_of(member).blind)
BY_RANK(write_requests, info_of(member).load.active_requests)
BY_RANK(write_prefill, info_of(member).load.pending_prefill_tokens)
BY_RANK(write_event_age, floor(kvr_now_s() - info_of(member).last_event_s))

static void write_blocks(kvr_prom *prom, const kvr_instance *instance) {
    for (size_t i = 0; i < instance->members.count; i++) {
        const kvr_member *member = instance->members.items[i];
        kvr_worker_info info = info_of(member);
        for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
            if (tier == KVR_TIER_GPU || info.blocks[tier] > 0) {
                kvr_prom_sample(prom, KVR_LABELS(RANK_LABELS(member), "tier", kvr_tier_name(tier)),
                                (double)info.blocks[tier]);
            }
        }
    }
}

static const kvr_instance_family families[] = {
    {"kvroute_worker_up", KVR_GAUGE, write_up,
     "1 if the rank takes requests, and 0 if it is down or draining."},
    {"kvroute_worker_connected", KVR_GAUGE, write_connected, "1 if its event stream is connected."},
    {"kvroute_worker_exact", KVR_GAUGE, write_exact,
     "1 if its cache is known from events, and 0 if it is guessed."},
    {"kvroute_worker_active_requests", KVR_GAUGE, write_requests,
     "Requests in flight through this replica."},
    {"kvroute_worker_pending_prefill_tokens", KVR_GAUGE, write_prefill,
     "Their uncached tokens that await prefill."},
    {"kvroute_worker_last_event_age_seconds", KVR_GAUGE, write_event_age,
     "Time since its last event."},
    {"kvroute_worker_blocks", KVR_GAUGE, write_blocks,
     "Its indexed blocks by tier. An empty tier below the GPU has no series."},
};

const kvr_instance_families kvr_fleet_families = {families, KVR_COUNT(families)};

void kvr_fleet_write_metrics(const kvr_fleet *fleet, kvr_prom *prom) {
    size_t ranks = 0;
    size_t pending = 0;
    for (size_t i = 0; i < fleet->instances.count; i++) {
        ranks += fleet->instances.items[i]->members.count;
        pending += fleet->instances.items[i]->members.count == 0;
    }
    kvr_prom_single(prom, "kvroute_workers", KVR_GAUGE, "Registered ranks.", (double)ranks);
    kvr_prom_single(prom, "kvroute_workers_pending", KVR_GAUGE,
                    "Engines that have not yet said which model they serve.", (double)pending);
    kvr_prom_family(prom, "kvroute_worker_warnings", KVR_GAUGE,
                    "Ranks that have each warning. GET /workers says which, and what to do.");
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        kvr_prom_sample(prom, KVR_LABELS("reason", kvr_warning_of(reason).reason),
                        fleet->warned_ranks[reason]);
    }
}
