/* metrics.h: the fleet's series. */
#ifndef KVR_FLEET_METRICS_H
#define KVR_FLEET_METRICS_H

#include "core/base/prom.h"
#include "fleet/fleet.h"

/* A family that has samples for each instance. A large fleet's are written a few at a time. */
typedef struct {
    const char *name;
    kvr_metric_type type;
    void (*write)(kvr_prom *prom, const kvr_instance *instance);
    const char *help;
} kvr_instance_family;

typedef struct {
    const kvr_instance_family *items;
    size_t count;
} kvr_instance_families;

extern const kvr_instance_families kvr_fleet_families;

/* The series that are not by instance. */
void kvr_fleet_write_metrics(const kvr_fleet *fleet, kvr_prom *prom);

#endif
