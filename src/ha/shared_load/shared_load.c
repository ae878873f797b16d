#include "ha/shared_load/shared_load.h"

#include <event2/util.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/table.h"
#include "core/base/timer.h"
#include "ha/shared_load/load_report.h"
#include "ha/shared_load/store.h"

static const double HEARTBEAT_S = 0.25;
static const double EXPIRY_S = 3;

/* At most one load for each rank. */
typedef struct {
    kvr_load_report report;
    kvr_table places; /* from a rank's key to its place in the report, plus 1 */
} load_set;

typedef struct {
    uint64_t id;
    double heard_s;
    load_set loads;
} other_replica;

struct kvr_shared_load {
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_store *store;
    struct event *heartbeat;
    struct event *flush;
    load_set unsent; /* its report has this replica's id, and the kind that is due */
    kvr_load_report received;
    kvr_buf text;
    other_replica others[KVR_MAX_OTHER_REPLICAS];
    size_t other_count;
    uint64_t sent_count;
    uint64_t taken_count;
    uint64_t refused_count;
    uint64_t expired_count;
    kvr_limiter limiter;
};

static uint64_t key_of(const kvr_booked_load *rank) {
    return kvr_hash_pair(rank->instance_id, rank->dp_rank);
}

static kvr_booked_load *set_find(const load_set *set, const kvr_booked_load *rank) {
    const kvr_slot *place = kvr_table_find(&set->places, key_of(rank));
    return place && set->report.ranks.items ? &set->report.ranks.items[place->value - 1] : NULL;
}

/* A load that finds no room is left out. The next heartbeat brings it again. */
static void set_put(load_set *set, const kvr_booked_load *rank) {
    kvr_load_report *report = &set->report;
    kvr_booked_load *known = set_find(set, rank);
    if (known) {
        *known = *rank;
    } else if (report->ranks.count < KVR_MAX_WORKERS && KVR_PUSH(report->ranks, *rank) &&
               !kvr_table_insert(&set->places, key_of(rank), (uint32_t)report->ranks.count)) {
        report->ranks.count--;
    }
}

static void set_free(load_set *set) {
    free(set->report.ranks.items);
    kvr_table_free(&set->places);
}

static kvr_worker *find_worker(const kvr_shared_load *shared, const kvr_booked_load *rank) {
    const kvr_instance *instance = kvr_fleet_find(shared->fleet, rank->instance_id);
    const kvr_fleet_rank *fleet_rank = instance ? kvr_instance_rank(instance, rank->dp_rank) : NULL;
    return fleet_rank ? fleet_rank->worker : NULL;
}

/* ---- Telling the others ------------------------------------------------------------------- */

static void note_load(kvr_shared_load *shared, kvr_worker *worker, bool even_if_idle) {
    kvr_worker_info info;
    kvr_worker_get_info(worker, &info);
    if (even_if_idle || info.load.active_requests > 0) {
        set_put(&shared->unsent, &(kvr_booked_load){info.instance_id, info.dp_rank, info.load});
    }
}

static void note_all_loads(kvr_shared_load *shared) {
    for (size_t i = 0; i < kvr_fleet_count(shared->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(shared->fleet, i);
        for (size_t j = 0; j < instance->ranks.count; j++) {
            note_load(shared, instance->ranks.items[j]->worker, false);
        }
    }
}

static void clear_unsent(kvr_shared_load *shared) {
    shared->unsent.report.ranks.count = 0;
    kvr_table_free(&shared->unsent.places);
}

static void on_flush(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_shared_load *shared = context;
    kvr_load_report *report = &shared->unsent.report;
    bool whole = report->kind != KVR_REPORT_SOME;
    if (!kvr_store_can_publish(shared->store) || (!whole && report->ranks.count == 0)) {
        return;
    }
    if (whole) {
        clear_unsent(shared);
        note_all_loads(shared);
    }
    kvr_buf_clear(&shared->text);
    kvr_load_report_write(report, &shared->text);
    if (!shared->text.failed) {
        kvr_store_publish(shared->store, kvr_buf_text(&shared->text));
        shared->sent_count++;
        report->kind = KVR_REPORT_SOME;
        clear_unsent(shared);
    }
}

/* Changes that come in one turn of the loop, or while a report is on its way, go out together. */
static void flush_soon(void *context) {
    kvr_shared_load *shared = context;
    event_active(shared->flush, EV_TIMEOUT, 0);
}

static void send_whole(kvr_shared_load *shared, kvr_report_kind kind) {
    if (shared->unsent.report.kind != KVR_REPORT_HELLO) {
        shared->unsent.report.kind = kind;
    }
    flush_soon(shared);
}

static void on_load_changed(void *context, kvr_worker *worker) {
    note_load(context, worker, true);
    flush_soon(context);
}

static void on_up(void *context) {
    send_whole(context, KVR_REPORT_HELLO);
}

/* ---- Hearing from them -------------------------------------------------------------------- */

static kvr_load sum_others(const kvr_shared_load *shared, const kvr_booked_load *rank) {
    kvr_load sum = {0};
    for (size_t i = 0; i < shared->other_count; i++) {
        const kvr_booked_load *known = set_find(&shared->others[i].loads, rank);
        if (known) {
            const kvr_load *load = &known->load;
            sum.active_requests += load->active_requests;
            sum.active_tokens += load->active_tokens;
            sum.pending_prefill_tokens += load->pending_prefill_tokens;
        }
    }
    return sum;
}

/* Sums anew for each rank that `report` names. */
static void update_workers(const kvr_shared_load *shared, const kvr_load_report *report) {
    for (size_t i = 0; i < report->ranks.count; i++) {
        kvr_worker *worker = find_worker(shared, &report->ranks.items[i]);
        if (worker) {
            kvr_load sum = sum_others(shared, &report->ranks.items[i]);
            kvr_worker_set_outside_load(worker, &sum);
        }
    }
}

static void clear_other(kvr_shared_load *shared, other_replica *other) {
    load_set before = other->loads;
    other->loads = (load_set){0};
    update_workers(shared, &before.report);
    set_free(&before);
}

static void forget_other(kvr_shared_load *shared, other_replica *other) {
    clear_other(shared, other);
    *other = shared->others[--shared->other_count];
}

static void forget_others(void *context) {
    kvr_shared_load *shared = context;
    while (shared->other_count > 0) {
        forget_other(shared, &shared->others[0]);
    }
}

/* Adds it if need be. NULL if there are too many. */
static other_replica *find_other(kvr_shared_load *shared, uint64_t id) {
    for (size_t i = 0; i < shared->other_count; i++) {
        if (shared->others[i].id == id) {
            return &shared->others[i];
        }
    }
    if (shared->other_count == KVR_MAX_OTHER_REPLICAS) {
        return NULL;
    }
    shared->others[shared->other_count] = (other_replica){.id = id};
    return &shared->others[shared->other_count++];
}

static void refuse(kvr_shared_load *shared, const char *reason) {
    shared->refused_count++;
    kvr_log_limited(&shared->limiter, kvr_now_s(), KVR_LOG_WARN,
                    "ignored a message from the load store: %s; give each fleet its own channel",
                    reason);
}

static void take_report(kvr_shared_load *shared, const kvr_load_report *report) {
    other_replica *other = find_other(shared, report->sender);
    if (!other) {
        refuse(shared, "too many replicas use the channel");
        return;
    }
    other->heard_s = kvr_now_s();
    shared->taken_count++;
    if (report->kind != KVR_REPORT_SOME) {
        clear_other(shared, other);
    }
    for (size_t i = 0; i < report->ranks.count; i++) {
        set_put(&other->loads, &report->ranks.items[i]);
    }
    update_workers(shared, report);
    if (report->kind == KVR_REPORT_HELLO) {
        send_whole(shared, KVR_REPORT_ALL);
    }
}

static void on_message(void *context, kvr_text message) {
    kvr_shared_load *shared = context;
    if (!kvr_load_report_read(&shared->received, message)) {
        refuse(shared, "it is no load report that this release reads");
    } else if (shared->received.sender != shared->unsent.report.sender) {
        take_report(shared, &shared->received);
    }
}

static void on_heartbeat(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_shared_load *shared = context;
    for (size_t i = shared->other_count; i-- > 0;) {
        if (kvr_now_s() - shared->others[i].heard_s > EXPIRY_S) {
            kvr_log(KVR_LOG_INFO, "another replica has fallen silent; its load no longer counts");
            forget_other(shared, &shared->others[i]);
            shared->expired_count++;
        }
    }
    send_whole(shared, KVR_REPORT_ALL);
}

/* ---- The whole ---------------------------------------------------------------------------- */

kvr_shared_load *kvr_shared_load_new(struct event_base *base, kvr_router *router, kvr_fleet *fleet,
                                     const kvr_store_url *url) {
    kvr_shared_load *shared = calloc(1, sizeof *shared);
    if (!shared) {
        return NULL;
    }
    shared->router = router;
    shared->fleet = fleet;
    evutil_secure_rng_get_bytes(&shared->unsent.report.sender, sizeof(uint64_t));
    shared->heartbeat = event_new(base, -1, EV_PERSIST, on_heartbeat, shared);
    shared->flush = event_new(base, -1, 0, on_flush, shared);
    shared->store = kvr_store_new(
        base, url, &(kvr_store_handler){on_up, forget_others, on_message, flush_soon, shared});
    if (!shared->heartbeat || !shared->flush || !shared->store) {
        kvr_shared_load_free(shared);
        return NULL;
    }
    kvr_timer_set(shared->heartbeat, HEARTBEAT_S);
    kvr_router_watch_load(router, on_load_changed, shared);
    return shared;
}

void kvr_shared_load_free(kvr_shared_load *shared) {
    if (!shared) {
        return;
    }
    kvr_router_watch_load(shared->router, NULL, NULL);
    kvr_store_free(shared->store);
    forget_others(shared);
    kvr_event_free(shared->heartbeat);
    kvr_event_free(shared->flush);
    set_free(&shared->unsent);
    free(shared->received.ranks.items);
    kvr_buf_free(&shared->text);
    free(shared);
}

static uint64_t count_outside_requests(const kvr_shared_load *shared) {
    uint64_t count = 0;
    for (size_t i = 0; i < shared->other_count; i++) {
        const kvr_load_report *report = &shared->others[i].loads.report;
        for (size_t j = 0; j < report->ranks.count; j++) {
            const kvr_booked_load *rank = &report->ranks.items[j];
            count += find_worker(shared, rank) ? rank->load.active_requests : 0;
        }
    }
    return count;
}

void kvr_shared_load_write_metrics(const kvr_shared_load *shared, kvr_prom *prom) {
    kvr_prom_single(prom, "kvroute_load_store_up", KVR_GAUGE,
                    "Whether load is being shared through the store.",
                    kvr_store_works(shared->store));
    kvr_prom_single(prom, "kvroute_load_store_failures_total", KVR_COUNTER,
                    "Connections to the store that failed or were lost.",
                    (double)kvr_store_failures(shared->store));
    kvr_prom_single(prom, "kvroute_other_replicas", KVR_GAUGE, "Other replicas whose load counts.",
                    (double)shared->other_count);
    kvr_prom_single(prom, "kvroute_other_replicas_expired_total", KVR_COUNTER,
                    "Other replicas that fell silent.", (double)shared->expired_count);
    kvr_prom_single(prom, "kvroute_other_replicas_active_requests", KVR_GAUGE,
                    "Requests that other replicas have in flight on this one's workers.",
                    (double)count_outside_requests(shared));
    kvr_prom_family(prom, "kvroute_load_reports_total", KVR_COUNTER,
                    "Reports of load between replicas, by outcome.");
    kvr_prom_sample(prom, KVR_LABELS("outcome", "sent"), (double)shared->sent_count);
    kvr_prom_sample(prom, KVR_LABELS("outcome", "received"), (double)shared->taken_count);
    kvr_prom_sample(prom, KVR_LABELS("outcome", "refused"), (double)shared->refused_count);
}
