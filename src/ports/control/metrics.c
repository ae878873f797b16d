/* GET /metrics. Every label's values are bounded: by a fixed list, a limit, or the fleet's size. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "core/base/cut.h"
#include "fleet/events/source.h"
#include "fleet/metrics.h"
#include "ports/control/listing.h"

static void counter(kvr_prom *prom, const char *name, const char *help, uint64_t value) {
    kvr_prom_single(prom, name, KVR_COUNTER, help, (double)value);
}

static void gauge(kvr_prom *prom, const char *name, const char *help, uint64_t value) {
    kvr_prom_single(prom, name, KVR_GAUGE, help, (double)value);
}

static void labelled(kvr_prom *prom, const char *label, const char *text, uint64_t value) {
    kvr_prom_sample(prom, KVR_LABELS(label, text), (double)value);
}

static void write_events(kvr_prom *prom, const kvr_router_stats *stats) {
    kvr_prom_family(prom, "kvroute_events_total", KVR_COUNTER, "Engine events, by outcome.");
    labelled(prom, "outcome", "applied", stats->events_applied);
    labelled(prom, "outcome", "filtered", stats->events_filtered);
    kvr_prom_family(prom, "kvroute_events_filtered_total", KVR_COUNTER,
                    "Refused events, by reason.");
    /* The two usual reasons start at zero, so that their first event shows as an increase. */
    const char *unseen[] = {"unknown_medium", "non_local_locality"};
    for (uint32_t i = 0; i < stats->refusal_count; i++) {
        labelled(prom, "reason", stats->refusals[i].reason, stats->refusals[i].count);
        for (size_t at = 0; at < KVR_COUNT(unseen); at++) {
            unseen[at] = kvr_same_string(unseen[at], stats->refusals[i].reason) ? NULL : unseen[at];
        }
    }
    for (size_t at = 0; at < KVR_COUNT(unseen); at++) {
        if (unseen[at]) {
            labelled(prom, "reason", unseen[at], 0);
        }
    }
    counter(prom, "kvroute_orphan_stores_total", "Stores whose parent block was unknown.",
            stats->orphan_stores);
}

static void write_streams(kvr_prom *prom, const kvr_control *control,
                          const kvr_router_stats *stats) {
    kvr_stream_counts totals;
    kvr_source_get_totals(kvr_fleet_sockets(control->fleet), &totals);
    counter(prom, "kvroute_batches_total", "Batches applied, replayed ones included.",
            totals.batches);
    counter(prom, "kvroute_batches_replayed_total", "Batches that a replay brought back.",
            totals.replayed);
    counter(prom, "kvroute_batches_missed_total", "Batches that were never recovered.",
            totals.missed);
    kvr_prom_family(prom, "kvroute_batches_dropped_total", KVR_COUNTER,
                    "Messages that arrived and were not applied, by reason.");
    labelled(prom, "reason", "repeated", totals.repeated);
    labelled(prom, "reason", "bad_frames", totals.bad_frames);
    labelled(prom, "reason", "undecodable", stats->bad_messages);
    labelled(prom, "reason", "unknown_sender", control->unknown_sender_batches);
    counter(prom, "kvroute_engine_restarts_total", "Restarts that the event streams showed.",
            totals.restarts);
    counter(prom, "kvroute_stream_losses_total", "Times that lost events emptied a rank.",
            totals.losses);
    counter(prom, "kvroute_stream_disconnects_total", "Event connections that dropped.",
            totals.disconnects);
    counter(prom, "kvroute_replays_failed_total", "Replays given up at their deadline.",
            totals.failed_replays);
}

static void write_index(kvr_prom *prom, const kvr_router_stats *stats) {
    kvr_prom_family(prom, "kvroute_index_blocks", KVR_GAUGE,
                    "Indexed blocks by tier, once for each rank and group that holds one.");
    for (kvr_tier tier = KVR_TIER_GPU; tier < KVR_TIER_COUNT; tier++) {
        labelled(prom, "tier", kvr_tier_name(tier), stats->index.blocks[tier]);
    }
    gauge(prom, "kvroute_index_bytes", "The index's memory.", stats->index.bytes);
    counter(prom, "kvroute_index_shed_blocks_total", "Blocks left out at the memory limit.",
            stats->index.shed_blocks);
    gauge(prom, "kvroute_guesses", "Guesses held.", stats->guesses);
    gauge(prom, "kvroute_guess_bytes", "The guesses' memory.", stats->guess_bytes);
}

static void write_decisions(kvr_prom *prom, const kvr_router_stats *stats) {
    counter(prom, "kvroute_decisions_total", "Routing decisions.", stats->decisions);
    counter(prom, "kvroute_decisions_refused_total", "Decisions in which the policy chose nobody.",
            stats->refused_decisions);
    gauge(prom, "kvroute_reservations", "Open reservations.", stats->reservations);
    counter(prom, "kvroute_reservations_expired_total", "Reservations that nobody released.",
            stats->reservations_expired);
}

static void write_jobs(kvr_prom *prom, const kvr_job_stats *jobs) {
    gauge(prom, "kvroute_queue_bytes", "The bodies of the requests in the queue.",
          jobs->held_bytes);
    counter(prom, "kvroute_queue_holds_total", "Times that a request entered the queue.",
            jobs->holds);
    counter(prom, "kvroute_queue_shed_total", "Requests refused at one of the queue's limits.",
            jobs->shed);
    gauge(prom, "kvroute_policy_buckets", "Token buckets of kvroute.take.", jobs->buckets);
    counter(prom, "kvroute_policy_buckets_evicted_total",
            "Buckets dropped before they had refilled, for lack of room.", jobs->buckets_evicted);
    counter(prom, "kvroute_policy_slow_total", "Times that the policy was found to be slow.",
            jobs->slow_policy_warnings);
}

static void write_shadow(kvr_prom *prom, const kvr_router_stats *stats, const kvr_job_stats *jobs) {
    counter(prom, "kvroute_shadow_holds_total", "Requests that the shadow policy would have held.",
            jobs->shadow_holds);
    kvr_prom_family(prom, "kvroute_shadow_refusals_total", KVR_COUNTER,
                    "Requests that it would have refused, by reason.");
    for (uint32_t i = 0; i < jobs->shadow_refusal_count; i++) {
        labelled(prom, "reason", jobs->shadow_refusals[i].reason, jobs->shadow_refusals[i].count);
    }
    counter(prom, "kvroute_shadow_decisions_total", "Requests that the shadow policy also scored.",
            stats->shadow_decisions);
    counter(prom, "kvroute_shadow_disagreements_total", "Those for which it chose otherwise.",
            stats->shadow_disagreements);
    kvr_prom_family(prom, "kvroute_shadow_cached_tokens_total", KVR_COUNTER,
                    "Cached tokens on the worker that each policy chose, for those requests.");
    labelled(prom, "policy", "live", stats->shadow_live_cached_tokens);
    labelled(prom, "policy", "shadow", stats->shadow_cached_tokens);
}

static void write_policy(kvr_prom *prom, kvr_router *router) {
    kvr_policy *policy = kvr_router_policy(router);
    kvr_hook_info hook;
    kvr_prom_family(prom, "kvroute_policy_errors_total", KVR_COUNTER,
                    "Calls of a hook that failed.");
    for (uint32_t i = 0; kvr_policy_get_hook(policy, i, &hook); i++) {
        labelled(prom, "hook", hook.name, kvr_router_hook_errors(router, i));
    }
    kvr_policy_info info;
    kvr_policy_get_info(policy, &info);
    kvr_prom_family(prom, "kvroute_policy_info", KVR_GAUGE, "The running policy.");
    labelled(prom, "version", info.version, 1);
    gauge(prom, "kvroute_policy_memory_bytes", "The policy's memory.", info.memory_bytes);
    kvr_prom_family(prom, "kvroute_policy_hook_set_aside", KVR_GAUGE,
                    "1 while a runaway hook is replaced by the default.");
    for (uint32_t i = 0; kvr_policy_get_hook(policy, i, &hook); i++) {
        labelled(prom, "hook", hook.name, hook.set_aside);
    }
    kvr_prom_family(prom, "kvroute_policy_custom_total", KVR_COUNTER,
                    "What the policy counts for itself, since it was loaded.");
    for (uint32_t i = 0; i < info.counter_count; i++) {
        kvr_prom_sample(prom, KVR_LABELS("name", info.counters[i].name), info.counters[i].value);
    }
}

/* The "FILE:LINE" that an error starts with, less the directory; or "". The rest of it could quote
 * the file, and this route is open to all. */
static void find_place(const char *error, char *place, size_t room) {
    const char *colon = strchr(error, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    const char *slash = digits > 0 ? memrchr(error, '/', (size_t)(colon - error)) : NULL;
    const char *start = slash ? slash + 1 : error;
    snprintf(place, room, "%.*s", digits > 0 ? (int)(colon + 1 + digits - start) : 0, start);
}

static void write_reloads(kvr_prom *prom, const kvr_control *control) {
    static const char *const families[] = {
        "kvroute_policy_reloads_total", "kvroute_shadow_reloads_total",
        "kvroute_config_reloads_total", "kvroute_keys_reloads_total"};
    static const char *const targets[] = {"policy", "shadow", "config", "keys"};
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        kvr_prom_family(prom, families[target], KVR_COUNTER, "Reloads, by result.");
        labelled(prom, "result", "ok", control->reloads[target].successes);
        labelled(prom, "result", "error", control->reloads[target].failures);
    }
    kvr_prom_family(prom, "kvroute_reload_failed", KVR_GAUGE,
                    "1 while the files have an error, with its file and line.");
    for (kvr_reload_target target = 0; target < KVR_RELOAD_TARGET_COUNT; target++) {
        const char *error = control->reloads[target].error.message;
        char place[128];
        find_place(error, place, sizeof place);
        kvr_prom_sample(prom, KVR_LABELS("subject", targets[target], "place", place),
                        *error != '\0');
    }
}

static void write_ports(kvr_prom *prom, const kvr_control *control) {
    const char *const names[] = {"control", "proxy", "hook"};
    const kvr_http_server *const servers[] = {control->server, control->proxy, control->hook};
    const char *ports[KVR_COUNT(servers)];
    const kvr_http_server_stats *stats[KVR_COUNT(servers)];
    size_t count = 0;
    for (size_t i = 0; i < KVR_COUNT(servers); i++) {
        if (servers[i]) {
            ports[count] = names[i];
            stats[count++] = kvr_http_server_get_stats(servers[i]);
        }
    }
    kvr_prom_family(prom, "kvroute_http_connections", KVR_GAUGE, "Open client connections.");
    for (size_t i = 0; i < count; i++) {
        labelled(prom, "port", ports[i], stats[i]->connections);
    }
    kvr_prom_family(prom, "kvroute_http_requests_total", KVR_COUNTER, "Requests received.");
    for (size_t i = 0; i < count; i++) {
        labelled(prom, "port", ports[i], stats[i]->requests);
    }
    kvr_prom_family(prom, "kvroute_http_refusals_total", KVR_COUNTER,
                    "Requests and connections that were malformed or past a limit.");
    for (size_t i = 0; i < count; i++) {
        for (kvr_http_refusal why = 0; why < KVR_HTTP_REFUSAL_COUNT; why++) {
            kvr_prom_sample(prom,
                            KVR_LABELS("port", ports[i], "reason", kvr_http_refusal_name(why)),
                            (double)stats[i]->refusals[why]);
        }
    }
}

static void write_process(kvr_prom *prom, const kvr_control *control, double now_s) {
    kvr_prom_family(prom, "kvroute_build_info", KVR_GAUGE, "The version of kvroute.");
    labelled(prom, "version", kvr_version(), 1);
    kvr_prom_single(prom, "kvroute_uptime_seconds", KVR_GAUGE, "Time since the start.",
                    now_s - control->started_s);
    kvr_prom_single(prom, "process_cpu_seconds_total", KVR_COUNTER, "CPU time of all threads.",
                    (double)clock() / CLOCKS_PER_SEC);
    kvr_buf statm = {0};
    uint64_t pages;
    if (kvr_buf_read_file(&statm, "/proc/self/statm", 256, NULL) == KVR_OK) {
        kvr_text fields = kvr_buf_text(&statm);
        kvr_text_cut(&fields, ' ');
        if (kvr_text_to_u64(kvr_text_cut(&fields, ' '), &pages)) {
            gauge(prom, "process_resident_memory_bytes", "Resident memory.",
                  pages * (uint64_t)sysconf(_SC_PAGESIZE));
        }
    }
    kvr_buf_free(&statm);
}

static void write_totals(kvr_prom *prom, kvr_control *control, double now_s) {
    kvr_router_stats stats;
    kvr_router_get_stats(control->router, &stats);
    write_events(prom, &stats);
    write_streams(prom, control, &stats);
    write_index(prom, &stats);
    write_decisions(prom, &stats);
    kvr_job_stats jobs;
    kvr_router_get_job_stats(control->router, &jobs);
    write_jobs(prom, &jobs);
    if (control->reloads[KVR_RELOAD_SHADOW].path) {
        write_shadow(prom, &stats, &jobs);
    }
    write_policy(prom, control->router);
    write_reloads(prom, control);
    write_ports(prom, control);
    kvr_control_write_metrics(control, prom);
    write_process(prom, control, now_s);
    control->write_metrics(control->owner, prom);
    kvr_request_metrics_write(control->request_metrics, kvr_decisions_open(control->decisions),
                              prom);
    kvr_replica_write_metrics(control->replica, prom);
    kvr_discovery_write_metrics(control->discovery, prom);
    if (control->sees_replies) {
        kvr_dispatch_write_totals(control->dispatch, prom);
    }
    kvr_fleet_write_metrics(control->fleet, prom);
}

/* NULL past the last. */
static const kvr_instance_family *family_at(const kvr_control *control, size_t position) {
    if (position < kvr_fleet_families.count) {
        return &kvr_fleet_families.items[position];
    }
    position -= kvr_fleet_families.count;
    return control->sees_replies && position < kvr_dispatch_families.count
               ? &kvr_dispatch_families.items[position]
               : NULL;
}

typedef struct {
    kvr_prom prom;
    const kvr_instance_family *family;
} samples;

static void write_samples(void *context, const kvr_instance *instance) {
    samples *of = context;
    of->family->write(&of->prom, instance);
}

static bool write_slice(kvr_listing *cursor, kvr_buf *out) {
    for (const kvr_instance_family *family; (family = family_at(cursor->control, cursor->section));
         cursor->section++) {
        samples of = {{out, family->name}, family};
        if (!cursor->begun) {
            kvr_prom_family(&of.prom, family->name, family->type, family->help);
        }
        cursor->begun = kvr_listing_walk(cursor, out, write_samples, &of);
        if (cursor->begun) {
            return true;
        }
    }
    return false;
}

int kvr_serve_metrics(kvr_control_call *call) {
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
    write_totals(&(kvr_prom){.out = call->out}, call->control, call->now_s);
    return kvr_serve_listing(call, (kvr_listing){0}, write_slice);
}
