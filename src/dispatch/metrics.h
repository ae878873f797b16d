/* metrics.h: totals of the requests that have ended, by model and by tenant. A client cannot add a
 * label: a model has its own series only while a worker serves it, and the rest share "other". */
#ifndef KVR_DISPATCH_METRICS_H
#define KVR_DISPATCH_METRICS_H

#include "core/base/prom.h"
#include "dispatch/record.h"
#include "fleet/fleet.h"

enum { KVR_MAX_METRIC_MODELS = 256 };

typedef struct kvr_request_metrics kvr_request_metrics;

/* `fleet` outlives it. NULL if memory ran out. */
kvr_request_metrics *kvr_request_metrics_new(const kvr_fleet *fleet);
void kvr_request_metrics_free(kvr_request_metrics *metrics);

void kvr_request_metrics_add(kvr_request_metrics *metrics, const kvr_record *record);

/* The kvroute_model_* series. `open` is from kvr_decisions_open. */
void kvr_request_metrics_write(kvr_request_metrics *metrics, const kvr_list *open, kvr_prom *prom);

#endif
