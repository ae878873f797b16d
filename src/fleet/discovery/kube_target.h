/* kube_target.h: one InferencePool, label selector or Service, and the workers that it stands for.
 */
#ifndef KVR_FLEET_DISCOVERY_KUBE_TARGET_H
#define KVR_FLEET_DISCOVERY_KUBE_TARGET_H

#include "core/base/log.h"
#include "fleet/discovery/kube_url.h"
#include "fleet/discovery/kube_watch.h"

/* It is open for reading. */
typedef struct {
    kvr_discovery_context *context;
    kvr_spec spec;
    kvr_kube_url url;
    kvr_kube_watch *pool;
    kvr_kube_watch *objectives[2]; /* under their API's name, and its former one */
    kvr_kube_watch *members;       /* pods, or a Service's EndpointSlices */
    kvr_buf selector;              /* the pool's, that `members` follows */
    struct event *timer;
    bool is_due;
    bool answered; /* the first lists have ended, well or badly */
    size_t worker_count;
    kvr_limiter limiter;
} kvr_kube_target;

/* Checks the URL and the other fields, and asks no server. */
kvr_status kvr_kube_target_check(const kvr_spec *spec, kvr_error *error);

/* `spec` has passed that check. NULL on failure. */
kvr_kube_target *kvr_kube_target_new(kvr_discovery_context *context, const kvr_spec *spec,
                                     kvr_error *error);

/* Takes a spec with the same URL. False if memory ran out. */
bool kvr_kube_target_edit(kvr_kube_target *target, const kvr_spec *spec);

/* With `remove_workers`, its workers leave the fleet. */
void kvr_kube_target_free(kvr_kube_target *target, bool remove_workers);

/* The InferenceObjective of that name for the target's pool, or NULL. */
const kvr_kube_object *kvr_kube_target_objective(const kvr_kube_target *target, kvr_text name);

#endif
