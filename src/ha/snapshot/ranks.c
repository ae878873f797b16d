#include "ha/snapshot/ranks.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/table.h"
#include "core/base/text.h"
#include "fleet/events/source.h"
#include "io/loop/task.h"

static const double POLL_S = 0.05;
static const double READY_WAIT_S = 3; /* for an engine to say where its events are */

typedef enum { KEPT, UNPROVED, CHANGED, UNREADABLE, OUTCOME_COUNT } outcome;
static const char *const OUTCOME_NAMES[] = {"kept", "unproved", "changed", "unreadable"};

/* A rank whose source is paused, or is proving a restored cache. */
typedef struct {
    kvr_link link;
    kvr_list *list; /* that it is in */
    kvr_fleet_rank *rank;
} claim;

struct kvr_ranks {
    kvr_fleet *fleet;
    kvr_fleet_observer observer;
    kvr_task step;
    kvr_waiting *waiting;
    double released_s;
    kvr_table claims; /* by their rank's address */
    double checked_s; /* when the proofs last were */
    kvr_list paused;
    kvr_restoring *restoring; /* of the first that is paused */
    kvr_waiting_rank from;    /* which is pinned meanwhile */
    kvr_list proving;
    bool held;
    uint64_t outcomes[OUTCOME_COUNT];
};

static uint64_t unix_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* A bound endpoint is this replica's own address, which a peer does not share. */
static kvr_rank_fingerprint fingerprint_of(const kvr_fleet_rank *rank) {
    return (kvr_rank_fingerprint){.instance_id = rank->instance->id,
                                  .dp_rank = rank->dp_rank,
                                  .model = kvr_text_of(rank->instance->model),
                                  .endpoint = kvr_text_of(rank->bind ? NULL : rank->endpoint),
                                  .topic = kvr_text_of(rank->topic),
                                  .options = rank->spec->options};
}

void kvr_ranks_describe(const kvr_fleet_rank *rank, kvr_saved_rank *saved) {
    kvr_source_status status;
    kvr_source_get_status(rank->source, &status);
    *saved = (kvr_saved_rank){.fingerprint = fingerprint_of(rank),
                              .followed = status.connected && status.trusted && status.caught_up,
                              .saved_unix_ms = unix_ms(),
                              .position = *kvr_source_position(rank->source)};
}

static void move_claim(claim *moved, kvr_list *list) {
    if (moved->list) {
        kvr_list_remove(moved->list, &moved->link);
    }
    moved->list = list;
    kvr_list_append(list, &moved->link);
}

static void end_claim(kvr_ranks *ranks, claim *ended) {
    kvr_table_delete(&ranks->claims, (uintptr_t)ended->rank);
    kvr_list_remove(ended->list, &ended->link);
    free(ended);
}

static void drop(kvr_ranks *ranks, const kvr_fleet_rank *rank, outcome why, const char *reason) {
    ranks->outcomes[why]++;
    kvr_log(KVR_LOG_WARN, "worker %s rank %u: dropped its saved cache: %s", rank->instance->name,
            rank->dp_rank, reason);
}

static void stop_restoring(kvr_ranks *ranks) {
    if (ranks->from.saved) {
        kvr_restoring_free(ranks->restoring);
        kvr_waiting_pin(ranks->waiting, false);
        ranks->restoring = NULL;
        ranks->from.saved = NULL;
    }
}

/* Sets `from`, if a saved rank fits the rank. */
static void begin_restoring(kvr_ranks *ranks, const kvr_fleet_rank *rank) {
    kvr_waiting_rank from = kvr_waiting_find(ranks->waiting, rank->instance->id, rank->dp_rank);
    kvr_rank_fingerprint fingerprint = fingerprint_of(rank);
    if (from.saved && !kvr_rank_fingerprint_equal(&fingerprint, &from.saved->fingerprint)) {
        drop(ranks, rank, CHANGED, "its model, event endpoint or matching settings have changed");
        kvr_waiting_remove(ranks->waiting, from.saved);
    } else if (from.saved) {
        uint64_t saved_ms = from.saved->saved_unix_ms;
        double age_s = (double)(KVR_MAX(unix_ms(), saved_ms) - saved_ms) / 1000;
        ranks->from = from;
        ranks->restoring = kvr_restoring_new(rank->worker, from.saved->cache, age_s);
        kvr_waiting_pin(ranks->waiting, true);
    }
}

/* Whether a peer was following the engine at a time when this source was too. */
static bool overlaps(const kvr_fleet_rank *rank, kvr_waiting_rank from) {
    kvr_source_status status;
    kvr_source_get_status(rank->source, &status);
    return from.saved->followed && status.connected &&
           kvr_now_s() - status.link_age_s <= from.overlap_s;
}

/* Returns true if the rank has its cache back, and its source has gone on from there. */
static bool finish_restoring(kvr_ranks *ranks, const kvr_fleet_rank *rank) {
    kvr_error error;
    kvr_waiting_remove(ranks->waiting, ranks->from.saved);
    if (kvr_restoring_finish(ranks->restoring, rank->worker, &error) != KVR_OK) {
        drop(ranks, rank, UNREADABLE, error.message);
        return false;
    }
    kvr_worker_set_hidden(rank->worker, true);
    kvr_source_resume(rank->source, &ranks->from.saved->position);
    if (overlaps(rank, ranks->from)) {
        kvr_source_vouch(rank->source);
    }
    return true;
}

static void restore_step(kvr_ranks *ranks, claim *first) {
    const kvr_fleet_rank *rank = first->rank;
    if (rank->source && !ranks->from.saved) {
        begin_restoring(ranks, rank);
    }
    if (rank->source && ranks->restoring && kvr_restoring_step(ranks->restoring)) {
        return;
    }
    if (rank->source && ranks->from.saved && finish_restoring(ranks, rank)) {
        move_claim(first, &ranks->proving);
    } else {
        if (rank->source) {
            kvr_source_resume(rank->source, NULL);
        }
        end_claim(ranks, first);
    }
    stop_restoring(ranks);
}

/* A source that the fleet has closed took the cache with it. */
static kvr_source_status status_of(const kvr_fleet_rank *rank) {
    kvr_source_status status = {.caught_up = true, .trusted = true, .counts.restarts = 1};
    if (rank->source) {
        kvr_source_get_status(rank->source, &status);
    }
    return status;
}

static void check_proof(kvr_ranks *ranks, claim *pending) {
    kvr_fleet_rank *rank = pending->rank;
    kvr_source_status status = status_of(rank);
    if (!status.trusted || !status.caught_up) {
        return;
    }
    kvr_worker_set_hidden(rank->worker, false);
    if (status.counts.restarts > 0) {
        drop(ranks, rank, UNPROVED, "the engine has restarted");
    } else if (status.counts.losses > 0) {
        drop(ranks, rank, UNPROVED,
             rank->replay_endpoint ? "replay could not show what happened since the save"
                                   : "events may have been missed; give it a replay endpoint");
    } else {
        ranks->outcomes[KEPT]++;
    }
    end_claim(ranks, pending);
}

static void check_proofs(kvr_ranks *ranks) {
    ranks->checked_s = kvr_now_s();
    for (kvr_link *link = ranks->proving.first, *next; link; link = next) {
        next = link->next;
        check_proof(ranks, KVR_OWNER(link, claim, link));
    }
}

static bool step(void *context, double now_s) {
    kvr_ranks *ranks = context;
    bool restores = !ranks->held && ranks->paused.first;
    if (!restores || now_s >= ranks->checked_s + POLL_S) {
        check_proofs(ranks);
    }
    if (restores) {
        restore_step(ranks, KVR_OWNER(ranks->paused.first, claim, link));
    }
    if (!restores && ranks->proving.first) {
        kvr_task_wake_in(&ranks->step, POLL_S);
    }
    return restores;
}

static void forget_rank(void *context, kvr_fleet_rank *rank) {
    kvr_ranks *ranks = context;
    claim *found = kvr_table_get(&ranks->claims, (uintptr_t)rank);
    if (!found) {
        return;
    }
    if (ranks->paused.first == &found->link) {
        stop_restoring(ranks);
    }
    ranks->outcomes[CHANGED] += found->list == &ranks->proving;
    end_claim(ranks, found);
}

/* Without memory the rank starts empty. */
static void on_source_opened(void *context, kvr_fleet_rank *rank) {
    kvr_ranks *ranks = context;
    forget_rank(ranks, rank);
    bool awaited = kvr_waiting_find(ranks->waiting, rank->instance->id, rank->dp_rank).saved;
    claim *added = ranks->held || awaited ? malloc(sizeof *added) : NULL;
    if (!added || !kvr_table_put(&ranks->claims, (uintptr_t)rank, added)) {
        free(added);
        return;
    }
    *added = (claim){.rank = rank};
    move_claim(added, &ranks->paused);
    kvr_source_pause(rank->source);
    kvr_task_wake(&ranks->step);
}

void kvr_ranks_hold(kvr_ranks *ranks, bool held) {
    ranks->held = held;
    if (!held) {
        ranks->released_s = kvr_now_s();
        kvr_task_wake(&ranks->step);
    }
}

/* Without replay only the next batch can prove a rank, and an idle engine sends none. So that one
 * counts as caught up, though it is still hidden. */
bool kvr_ranks_settled(const kvr_ranks *ranks) {
    if (ranks->paused.first) {
        return false;
    }
    for (kvr_link *link = ranks->proving.first; link; link = link->next) {
        const kvr_fleet_rank *rank = KVR_OWNER(link, claim, link)->rank;
        kvr_source_status status = status_of(rank);
        if (!status.caught_up || status.trusted) { /* if trusted, the next step will count it */
            return false;
        }
    }
    size_t cursor = 0;
    for (const kvr_saved_rank *saved; kvr_now_s() < ranks->released_s + READY_WAIT_S &&
                                      (saved = kvr_waiting_next(ranks->waiting, &cursor).saved);) {
        if (kvr_fleet_find(ranks->fleet, saved->fingerprint.instance_id)) {
            return false;
        }
    }
    return true;
}

void kvr_ranks_write_metrics(const kvr_ranks *ranks, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_snapshot_ranks_total", KVR_COUNTER,
                    "Ranks read from snapshots, by what became of their caches.");
    for (size_t i = 0; i < OUTCOME_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("outcome", OUTCOME_NAMES[i]), (double)ranks->outcomes[i]);
    }
    kvr_prom_sample(prom, KVR_LABELS("outcome", "unclaimed"),
                    (double)kvr_waiting_unclaimed(ranks->waiting));
}

kvr_ranks *kvr_ranks_new(struct event_base *base, kvr_fleet *fleet, kvr_waiting *waiting) {
    kvr_ranks *ranks = calloc(1, sizeof *ranks);
    if (!ranks) {
        return NULL;
    }
    ranks->fleet = fleet;
    ranks->waiting = waiting;
    ranks->observer = (kvr_fleet_observer){
        .context = ranks, .source_opened = on_source_opened, .rank_removing = forget_rank};
    kvr_fleet_observe(fleet, &ranks->observer);
    ranks->step = (kvr_task){base, step, .context = ranks};
    return ranks;
}

void kvr_ranks_free(kvr_ranks *ranks) {
    if (!ranks) {
        return;
    }
    kvr_fleet_unobserve(ranks->fleet, &ranks->observer);
    while (ranks->paused.first || ranks->proving.first) {
        kvr_link *link = ranks->paused.first ? ranks->paused.first : ranks->proving.first;
        end_claim(ranks, KVR_OWNER(link, claim, link));
    }
    stop_restoring(ranks);
    kvr_task_cancel(&ranks->step);
    free(ranks);
}
