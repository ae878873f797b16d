#include "fleet/warnings.h"

#include <inttypes.h>
#include <math.h>

#include "fleet/internal.h"

enum {
    GRACE_S = 2,
    /* An endpoint that the engine itself named is rarely wrong: more likely it is just idle. */
    LEARNED_GRACE_S = 60
};

/* The source, the probe or the router logs each of the others as it happens. */
static const uint32_t LOGGED_HERE = 1U << KVR_WARNING_SILENT | 1U << KVR_WARNING_ORPHANS |
                                    1U << KVR_WARNING_ALL_REFUSED | 1U << KVR_WARNING_STALLED;

kvr_warning kvr_warning_of(kvr_warning_reason reason) {
    static const kvr_warning warnings[KVR_WARNING_COUNT] = {
        {"no_events", "it has no event endpoint, so its cache is guessed; start the engine with "
                      "--kv-events-config, or register the endpoint"},
        {"not_connected",
         "nothing is connected at its endpoint; check the address, and that the engine's "
         "--kv-events-config listens (tcp://*:PORT), or else register with bind and its topic"},
        {"unproven", "its cache gets no credit until its next batch shows that it did not restart; "
                     "a replay_endpoint would tell at once"},
        {"silent", "it has published nothing; if it has served requests, check that prefix caching "
                   "is on, that --kv-events-config has enable_kv_cache_events, and the topic"},
        {"orphans", "most of its stores continue blocks that were never seen, so hits are missed; "
                    "give the engine a replay_endpoint and register it, start kvroute with --state "
                    "or --peer, or reset the engine's prefix cache"},
        {"unknown_medium", "it sends events for an unknown medium, which are refused; to count "
                           "them, map the medium to a tier with --medium NAME=TIER"},
        {"all_refused", "every event of it was refused; /workers lists the reasons, and gate.lua "
                        "decides on locality and ownership"},
        {"bad_messages", "some of its messages could not be read; check that the endpoint is the "
                         "engine's event publisher, with `kvroute tap`"},
        {"missed_batches", "batches were lost, and its cache was forgotten each time; give the "
                           "engine a replay_endpoint and register it"},
        {"stalled",
         "it computes new prompts but publishes no events, so its cache is guessed; check "
         "that the endpoint is this engine's, what lies between them, and that prefix "
         "caching is on"},
        {"resting", "its requests kept failing, hanging or being refused, so it gets only a probe "
                    "now and then; see the engine's log"},
        {"no_engine_id", "its Mooncake bootstrap server has not listed it, so it prefills for no "
                         "other worker; check bootstrap_port="},
    };
    return warnings[reason];
}

static bool refused_for(const kvr_worker_info *info, const char *reason) {
    for (uint32_t i = 0; i < info->refusal_count; i++) {
        if (strcmp(info->refusals[i].reason, reason) == 0) {
            return true;
        }
    }
    return false;
}

static uint32_t event_warnings(const kvr_fleet_rank *rank, const kvr_worker_info *info,
                               double now_s) {
    if (kvr_instance_facts(rank->instance)->caches_nothing) {
        return 0;
    }
    if (!rank->source) {
        return 1U << KVR_WARNING_NO_EVENTS;
    }
    kvr_source_status source;
    kvr_source_get_status(rank->source, &source);
    double grace_s = rank->spec->endpoint ? GRACE_S : LEARNED_GRACE_S;
    bool holds[KVR_WARNING_COUNT] = {
        [KVR_WARNING_NOT_CONNECTED] = !source.connected && source.link_age_s > GRACE_S,
        [KVR_WARNING_UNPROVEN] = source.connected && !source.trusted && !source.replaying,
        [KVR_WARNING_SILENT] = source.connected && !source.has_seq && isnan(source.message_age_s) &&
                               now_s - rank->since_s > grace_s,
        [KVR_WARNING_ORPHANS] =
            info->orphan_stores > 0 && ((info->blind && kvr_fleet_rank_has_events(rank)) ||
                                        info->orphan_stores == info->stores),
        [KVR_WARNING_UNKNOWN_MEDIUM] = refused_for(info, "unknown_medium"),
        [KVR_WARNING_ALL_REFUSED] = info->events_filtered > 0 && info->events_applied == 0,
        [KVR_WARNING_BAD_MESSAGES] = info->bad_messages + source.counts.bad_frames > 0,
        [KVR_WARNING_MISSED_BATCHES] = source.counts.missed > 0 && !rank->replay_endpoint,
        [KVR_WARNING_STALLED] = rank->silence.noticed,
    };
    uint32_t bits = 0;
    for (unsigned reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        bits |= (uint32_t)holds[reason] << reason;
    }
    return bits;
}

uint32_t kvr_fleet_rank_warnings(const kvr_fleet_rank *rank, const kvr_worker_info *info,
                                 double now_s) {
    bool lacks_id = rank->instance->bootstrap && !kvr_fleet_rank_engine_id(rank);
    return event_warnings(rank, info, now_s) |
           (uint32_t)rank->outlier.probing << KVR_WARNING_RESTING |
           (uint32_t)lacks_id << KVR_WARNING_NO_ENGINE_ID;
}

void kvr_fleet_rank_set_warned(kvr_fleet_rank *rank, uint32_t bits) {
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        rank->instance->fleet->warned_ranks[reason] +=
            (bits >> reason & 1) - (rank->warned >> reason & 1);
    }
    rank->warned = bits;
}

static void inspect(kvr_fleet_rank *rank, double now_s) {
    kvr_worker_info info;
    kvr_worker_get_info(rank->worker, &info);
    uint32_t bits = kvr_fleet_rank_warnings(rank, &info, now_s);
    for (kvr_warning_reason reason = 0; reason < KVR_WARNING_COUNT; reason++) {
        if ((bits & ~rank->warned & LOGGED_HERE) >> reason & 1) {
            kvr_log_limited(&rank->instance->fleet->warnings[reason], now_s, KVR_LOG_WARN,
                            "worker %s rank %" PRIu32 ": %s", rank->instance->name, rank->dp_rank,
                            kvr_warning_of(reason).message);
        }
    }
    kvr_fleet_rank_set_warned(rank, bits);
}

void kvr_fleet_inspect(kvr_fleet *fleet, size_t count, double now_s) {
    for (size_t left = KVR_MIN(count, fleet->instances.count); left > 0; left--) {
        fleet->last_inspected = (fleet->last_inspected + 1) % fleet->instances.count;
        kvr_instance *instance = fleet->instances.items[fleet->last_inspected];
        kvr_instance_announce(instance, now_s);
        for (size_t at = 0; at < instance->ranks.count; at++) {
            inspect(instance->ranks.items[at], now_s);
        }
    }
}
