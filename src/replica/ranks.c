#include "replica/ranks.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/table.h"
#include "base/text.h"
#include "base/timer.h"
#include "source/source.h"

static const double POLL_S = 0.05;
static const double READY_WAIT_S = 3;   /* for an engine to say where its events are */
static const double CLAIM_WAIT_S = 120; /* before an unclaimed rank's memory is returned */

typedef enum { KEPT, UNPROVED, UNCLAIMED, CHANGED, UNREADABLE, FATE_COUNT } fate;
static const char *const FATE_NAMES[] = {"kept", "unproved", "unclaimed", "changed", "unreadable"};

typedef struct {
    kvr_snapshot snapshot;
    kvr_buf bytes;
} stock;

/* A member whose source is paused, or is proving a restored cache. */
typedef struct {
    kvr_link link;
    kvr_member *member;
} claim;

struct kvr_ranks {
    kvr_fleet *fleet;
    kvr_fleet_observer observer;
    struct event *step;
    struct event *expiry;
    KVR_ARRAY(stock) stocks;
    KVR_ARRAY(const kvr_saved_rank *) waiting; /* NULL once claimed */
    kvr_table places;                          /* from a rank's key to its place there, plus 1 */
    double adopted_s;
    kvr_list paused;
    kvr_list proving;
    bool held;
    uint64_t fates[FATE_COUNT];
};

static uint64_t unix_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* A bound endpoint is this replica's own address, which a peer does not share. */
static kvr_subject subject_of(const kvr_member *member) {
    return (kvr_subject){.instance_id = member->instance->id,
                         .dp_rank = member->dp_rank,
                         .model = kvr_text_of(member->instance->model),
                         .endpoint = kvr_text_of(member->bind ? NULL : member->endpoint),
                         .topic = kvr_text_of(member->topic),
                         .options = member->spec->options};
}

/* ---- Ranks that wait ---------------------------------------------------------------------- */

static void forget_waiting(kvr_ranks *ranks) {
    for (size_t i = 0; i < ranks->stocks.count; i++) {
        kvr_snapshot_free(&ranks->stocks.items[i].snapshot);
        kvr_buf_free(&ranks->stocks.items[i].bytes);
    }
    ranks->stocks.count = 0;
    ranks->waiting.count = 0;
    kvr_table_free(&ranks->places);
}

static void on_expiry(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_ranks *ranks = context;
    if (ranks->places.count > 0) {
        kvr_log(KVR_LOG_INFO, "dropped %zu saved ranks that no worker has claimed",
                ranks->places.count);
        ranks->fates[UNCLAIMED] += ranks->places.count;
    }
    forget_waiting(ranks);
}

static kvr_slot *find_place(const kvr_ranks *ranks, const kvr_member *member) {
    return kvr_table_find(&ranks->places, kvr_hash_pair(member->instance->id, member->dp_rank));
}

static bool add_waiting(kvr_ranks *ranks, const kvr_saved_rank *saved) {
    if (!KVR_PUSH(ranks->waiting, NULL)) {
        return false;
    }
    uint64_t key = kvr_hash_pair(saved->subject.instance_id, saved->subject.dp_rank);
    kvr_slot *place = kvr_table_insert(&ranks->places, key, (uint32_t)ranks->waiting.count);
    if (place) {
        ranks->waiting.items[place->value - 1] = saved;
    }
    return place != NULL;
}

void kvr_ranks_adopt(kvr_ranks *ranks, kvr_snapshot *snapshot, kvr_buf *bytes) {
    bool ok = KVR_PUSH(ranks->stocks, (stock){*snapshot, *bytes});
    if (ok) {
        for (size_t i = 0; ok && i < snapshot->ranks.count; i++) {
            ok = add_waiting(ranks, &snapshot->ranks.items[i]);
        }
        *snapshot = (kvr_snapshot){0};
        *bytes = (kvr_buf){0};
    }
    if (!ok) {
        kvr_log(KVR_LOG_WARN, "out of memory: some saved ranks start empty");
    }
    kvr_snapshot_free(snapshot);
    kvr_buf_free(bytes);
    ranks->adopted_s = kvr_now_s();
    kvr_timer_set(ranks->expiry, ranks->places.count > 0 ? CLAIM_WAIT_S : 0);
}

/* The result lasts until the loop's next turn. */
static const kvr_saved_rank *take_waiting(kvr_ranks *ranks, const kvr_member *member) {
    kvr_slot *place = find_place(ranks, member);
    if (!place) {
        return NULL;
    }
    const kvr_saved_rank *saved = ranks->waiting.items[place->value - 1];
    ranks->waiting.items[place->value - 1] = NULL;
    kvr_table_remove(&ranks->places, place);
    if (ranks->places.count == 0) {
        kvr_timer_set(ranks->expiry, 0);
    }
    return saved;
}

/* ---- Restoring and proving ---------------------------------------------------------------- */

static void drop(kvr_ranks *ranks, const kvr_member *member, fate why, const char *reason) {
    ranks->fates[why]++;
    kvr_log(KVR_LOG_WARN, "worker %s rank %u: dropped its saved cache: %s", member->instance->name,
            member->dp_rank, reason);
}

static bool restore(kvr_ranks *ranks, kvr_member *member, const kvr_saved_rank *saved) {
    kvr_subject subject = subject_of(member);
    if (!kvr_subject_equal(&subject, &saved->subject)) {
        drop(ranks, member, CHANGED, "its model, event endpoint or matching settings have changed");
        return false;
    }
    uint64_t now_ms = KVR_MAX(unix_ms(), saved->saved_unix_ms);
    double age_s = (double)(now_ms - saved->saved_unix_ms) / 1000;
    kvr_error error;
    if (kvr_worker_restore(member->worker, saved->cache.data, saved->cache.size, age_s, &error) !=
        KVR_OK) {
        drop(ranks, member, UNREADABLE, error.message);
        return false;
    }
    return true;
}

static void resume(kvr_ranks *ranks, claim *next) {
    kvr_member *member = next->member;
    const kvr_saved_rank *saved = member->source ? take_waiting(ranks, member) : NULL;
    kvr_list_remove(&ranks->paused, &next->link);
    if (saved && restore(ranks, member, saved)) {
        kvr_worker_set_hidden(member->worker, true); /* until the source says to trust it */
        kvr_source_resume(member->source, &saved->position);
        kvr_list_append(&ranks->proving, &next->link);
        return;
    }
    if (member->source) {
        kvr_source_resume(member->source, NULL);
    }
    free(next);
}

/* A source that the fleet has closed took the cache with it. */
static kvr_source_status status_of(const kvr_member *member) {
    kvr_source_status status = {.caught_up = true, .trusted = true, .counts.restarts = 1};
    if (member->source) {
        kvr_source_get_status(member->source, &status);
    }
    return status;
}

static void check_proof(kvr_ranks *ranks, claim *pending) {
    kvr_member *member = pending->member;
    kvr_source_status status = status_of(member);
    if (!status.trusted) {
        return;
    }
    if (status.counts.restarts > 0) {
        drop(ranks, member, UNPROVED, "the engine has restarted");
    } else if (status.counts.losses > 0) {
        drop(ranks, member, UNPROVED,
             member->replay_endpoint ? "replay could not show what happened since the save"
                                     : "events may have been missed; give it a replay endpoint");
    } else {
        ranks->fates[KEPT]++;
    }
    kvr_list_remove(&ranks->proving, &pending->link);
    free(pending);
}

/* Restores one rank for each turn of the loop, so that the ports answer meanwhile. */
static void on_step(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_ranks *ranks = context;
    for (kvr_link *link = ranks->proving.first, *next; link; link = next) {
        next = link->next;
        check_proof(ranks, KVR_OWNER(link, claim, link));
    }
    if (!ranks->held && ranks->paused.first) {
        resume(ranks, KVR_OWNER(ranks->paused.first, claim, link));
        kvr_timer_set(ranks->step, 0);
    } else if (ranks->proving.first) {
        kvr_timer_set(ranks->step, POLL_S);
    }
}

/* Removes the member's claim, or with NULL every claim. Returns true if there was one. */
static bool withdraw(kvr_list *list, const kvr_member *member) {
    bool found = false;
    for (kvr_link *link = list->first, *next; link; link = next) {
        next = link->next;
        claim *each = KVR_OWNER(link, claim, link);
        if (!member || each->member == member) {
            kvr_list_remove(list, link);
            free(each);
            found = true;
        }
    }
    return found;
}

static void forget_member(void *context, kvr_member *member) {
    kvr_ranks *ranks = context;
    withdraw(&ranks->paused, member);
    ranks->fates[CHANGED] += withdraw(&ranks->proving, member);
}

static void on_source_opened(void *context, kvr_member *member) {
    kvr_ranks *ranks = context;
    forget_member(ranks, member);
    claim *added = ranks->held || find_place(ranks, member) ? malloc(sizeof *added) : NULL;
    if (added) {
        added->member = member;
        kvr_source_pause(member->source);
        kvr_list_append(&ranks->paused, &added->link);
        kvr_timer_set(ranks->step, 0);
    }
}

void kvr_ranks_hold(kvr_ranks *ranks, bool held) {
    ranks->held = held;
    if (!held) {
        ranks->adopted_s = kvr_now_s();
        kvr_timer_set(ranks->step, 0);
    }
}

/* Without replay only the next batch can prove a rank, and an idle engine sends none. So that one
 * counts as caught up, though it is still hidden. */
bool kvr_ranks_settled(const kvr_ranks *ranks) {
    if (ranks->paused.first) {
        return false;
    }
    for (kvr_link *link = ranks->proving.first; link; link = link->next) {
        const kvr_member *member = KVR_OWNER(link, claim, link)->member;
        kvr_source_status status = status_of(member);
        if (!status.caught_up || status.trusted) { /* if trusted, the next step will count it */
            return false;
        }
    }
    bool patient = kvr_now_s() < ranks->adopted_s + READY_WAIT_S;
    for (size_t i = 0; patient && i < ranks->waiting.count; i++) {
        const kvr_saved_rank *saved = ranks->waiting.items[i];
        if (saved && kvr_fleet_find(ranks->fleet, saved->subject.instance_id)) {
            return false;
        }
    }
    return true;
}

/* ---- Saving ------------------------------------------------------------------------------- */

static void put_member(kvr_snapshot_writer *writer, const kvr_member *member, kvr_buf *cache) {
    if (writer->failed || !member->source || kvr_source_position(member->source)->next_seq == 0) {
        return;
    }
    kvr_buf_clear(cache);
    writer->failed = kvr_worker_save(member->worker, kvr_write_to_buf, cache) != KVR_OK;
    kvr_snapshot_put_rank(writer, &(kvr_saved_rank){subject_of(member), unix_ms(),
                                                    *kvr_source_position(member->source),
                                                    kvr_buf_text(cache)});
}

void kvr_ranks_put(const kvr_ranks *ranks, kvr_snapshot_writer *writer) {
    for (size_t i = 0; i < ranks->waiting.count; i++) {
        if (ranks->waiting.items[i]) {
            kvr_snapshot_put_rank(writer, ranks->waiting.items[i]);
        }
    }
    kvr_buf cache = {0};
    for (size_t i = 0; i < kvr_fleet_count(ranks->fleet); i++) {
        const kvr_instance *instance = kvr_fleet_at(ranks->fleet, i);
        for (size_t j = 0; j < instance->members.count; j++) {
            put_member(writer, instance->members.items[j], &cache);
        }
    }
    kvr_buf_free(&cache);
}

void kvr_ranks_write_metrics(const kvr_ranks *ranks, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_ranks_total", KVR_COUNTER,
                    "Ranks read from snapshots, by what became of their caches.");
    for (size_t i = 0; i < FATE_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("outcome", FATE_NAMES[i]), (double)ranks->fates[i]);
    }
}

kvr_ranks *kvr_ranks_new(struct event_base *base, kvr_fleet *fleet) {
    kvr_ranks *ranks = calloc(1, sizeof *ranks);
    if (!ranks) {
        return NULL;
    }
    ranks->fleet = fleet;
    ranks->observer = (kvr_fleet_observer){
        .context = ranks, .source_opened = on_source_opened, .member_removing = forget_member};
    kvr_fleet_observe(fleet, &ranks->observer);
    ranks->step = evtimer_new(base, on_step, ranks);
    ranks->expiry = evtimer_new(base, on_expiry, ranks);
    if (!ranks->step || !ranks->expiry) {
        kvr_ranks_free(ranks);
        return NULL;
    }
    return ranks;
}

void kvr_ranks_free(kvr_ranks *ranks) {
    if (!ranks) {
        return;
    }
    kvr_fleet_unobserve(ranks->fleet, &ranks->observer);
    withdraw(&ranks->paused, NULL);
    withdraw(&ranks->proving, NULL);
    forget_waiting(ranks);
    free(ranks->stocks.items);
    free(ranks->waiting.items);
    kvr_event_free(ranks->step);
    kvr_event_free(ranks->expiry);
    free(ranks);
}
