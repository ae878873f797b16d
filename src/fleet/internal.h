/* internal.h: what the fleet's files share. */
#ifndef KVR_FLEET_INTERNAL_H
#define KVR_FLEET_INTERNAL_H

#include "core/base/log.h"
#include "fleet/events/source.h"
#include "fleet/warnings.h"
#include "io/loop/task.h"

/* What an instance's `specs` really point to. */
typedef struct {
    kvr_spec spec;
    const void *owner;           /* of kvr_fleet_sync, or NULL */
    bool leaving;                /* it goes when its last request ends */
    KVR_ARRAY(uint32_t) dropped; /* ranks that were unregistered one by one */
} kvr_registration;

struct kvr_fleet {
    kvr_fleet_options options;
    kvr_sockets *sockets;
    KVR_ARRAY(kvr_instance *) instances;
    kvr_list observers;
    kvr_task departures; /* runs while a registration is leaving */
    uint64_t version;
    kvr_limiter failures;
    uint64_t rests[KVR_REST_CAUSE_COUNT];
    uint64_t rests_refused;
    uint64_t adapters_forgotten;
    kvr_limiter rest_log, refused_rest_log, recovery_log, adapter_log;
    kvr_limiter warnings[KVR_WARNING_COUNT];
    uint32_t warned_ranks[KVR_WARNING_COUNT];
    size_t last_inspected; /* a position in `instances` */
};

static inline kvr_registration *kvr_registration_of(const kvr_spec *spec) {
    return KVR_OWNER(spec, kvr_registration, spec);
}

/* Runs one callback of every observer that has it. */
#define KVR_NOTIFY(fleet, callback, subject)                                                       \
    for (kvr_link *at = (fleet)->observers.first; at; at = at->next) {                             \
        kvr_fleet_observer *observer = KVR_OWNER(at, kvr_fleet_observer, link);                    \
        if (observer->callback) {                                                                  \
            observer->callback(observer->context, subject);                                        \
        }                                                                                          \
    }

/* ---- ranks.c ---- */

/* The registration that names this rank, as opposed to covering it with the whole engine. */
kvr_registration *kvr_instance_claim(const kvr_instance *instance, uint32_t dp_rank);

/* Makes the ranks what the registrations and the engine's facts call for. It goes on past a
 * failure, and returns the first. */
kvr_status kvr_fleet_ranks_settle(kvr_instance *instance, kvr_error *error);

/* Gives the router what `spec` may change while the rank keeps its cache. */
kvr_status kvr_fleet_rank_apply(const kvr_fleet_rank *rank, const kvr_spec *spec);

/* Frees the ranks that came from `spec`, or with NULL all. */
void kvr_fleet_ranks_drop(kvr_instance *instance, const kvr_spec *spec);
void kvr_fleet_rank_drop(kvr_fleet_rank *rank);

/* ---- state.c ---- */

/* Each tells the router what it is to know of a rank, besides its cache. */
void kvr_fleet_rank_show_state(const kvr_fleet_rank *rank);
void kvr_fleet_ranks_show_state(const kvr_instance *instance);

/* ---- outliers.c ---- */

/* Fills in the defaults. */
void kvr_outlier_options_complete(kvr_outlier_options *options);

/* Frees its timer and forgets all but the count of its rests. */
void kvr_outlier_clear(kvr_outlier *outlier, double now_s);

/* ---- instance.c ---- */

/* Gives the instance its URL, and starts asking the engine there. */
kvr_status kvr_instance_attach(kvr_instance *instance, const kvr_spec *spec, kvr_error *error);
void kvr_instance_detach(kvr_instance *instance);

/* Works out its role, connector and bootstrap port again. */
void kvr_instance_settle_role(kvr_instance *instance);

/* Logs whether routing to it is exact or guessed, if that is known and has changed. */
void kvr_instance_announce(kvr_instance *instance, double now_s);

/* ---- fleet.c ---- */

kvr_status kvr_fleet_add_owned(kvr_fleet *fleet, const kvr_spec *spec, const void *owner,
                               kvr_error *error);

/* Frees it and its ranks, but leaves the instance, even if that is now empty. */
void kvr_instance_forget(kvr_instance *instance, kvr_registration *registration);

/* Removes the instance if no registration is left, and else settles its ranks. */
void kvr_instance_tidy(kvr_instance *instance);

/* ---- warnings.c ---- */

/* Keeps the fleet's `warned_ranks` in step. */
void kvr_fleet_rank_set_warned(kvr_fleet_rank *rank, uint32_t bits);

/* ---- sync.c ---- */

/* Removes a few of the leaving registrations that have no request left, and sets a timer for the
 * others. Returns true if more of them may be ready. */
bool kvr_fleet_reap_drained(kvr_fleet *fleet);

#endif
