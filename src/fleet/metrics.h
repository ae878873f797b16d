/* metrics.h: the fleet's series, one for each rank. */
#ifndef KVR_FLEET_METRICS_H
#define KVR_FLEET_METRICS_H

#include "base/prom.h"
#include "fleet/fleet.h"

void kvr_fleet_write_metrics(const kvr_fleet *fleet, double now_s, kvr_prom *prom);

#endif
