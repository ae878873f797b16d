/* kube_workers.h: turns pods into the fleet's workers. */
#ifndef KVR_FLEET_DISCOVERY_KUBE_WORKERS_H
#define KVR_FLEET_DISCOVERY_KUBE_WORKERS_H

#include "core/base/log.h"
#include "core/base/table.h"
#include "fleet/discovery/kube_object.h"
#include "fleet/fleet.h"

/* The workers of one pass over the pods. Set the first four, and zero the rest. */
typedef struct {
    kvr_fleet *fleet;
    const kvr_spec *base; /* an event endpoint with the host "pod" moves to each pod */
    bool is_https;
    kvr_limiter *limiter;
    kvr_specs specs;
    KVR_ARRAY(kvr_text) created; /* of each spec's pod */
    kvr_table by_url;            /* positions in `specs` */
    bool failed;
} kvr_kube_workers;

/* Adds a worker for one port of `pod`, which is `object` itself or one of its endpoints. `index` is
 * the port's position in its pool. */
void kvr_kube_workers_add(kvr_kube_workers *workers, const kvr_kube_object *object,
                          const kvr_kube_pod *pod, uint32_t port, uint32_t index);

/* Makes them all of `owner`'s workers, unless memory ran out, and frees them. Returns how many. */
size_t kvr_kube_workers_apply(kvr_kube_workers *workers, const void *owner);

#endif
