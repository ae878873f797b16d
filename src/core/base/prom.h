/* prom.h: writing metrics in Prometheus's text format.
 *
 *   kvr_prom prom = {.out = &buf};
 *   kvr_prom_family(&prom, "kvroute_events_total", KVR_COUNTER, "Events, by outcome.");
 *   kvr_prom_sample(&prom, KVR_LABELS("outcome", "applied"), 12);
 */
#ifndef KVR_CORE_BASE_PROM_H
#define KVR_CORE_BASE_PROM_H

#include "core/base/buf.h"

typedef enum { KVR_COUNTER, KVR_GAUGE, KVR_HISTOGRAM } kvr_metric_type;

typedef struct {
    kvr_buf *out;
    const char *family;
} kvr_prom;

/* Names and values in turn. A value may hold any bytes, but is never NULL. */
#define KVR_LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Starts the family that later samples belong to. `help` is one plain line. */
void kvr_prom_family(kvr_prom *prom, const char *name, kvr_metric_type type, const char *help);

/* `labels` may be NULL. A NaN stands for unknown, and writes nothing. */
void kvr_prom_sample(kvr_prom *prom, const char *const *labels, double value);

/* A whole family that has one sample and no labels. */
void kvr_prom_single(kvr_prom *prom, const char *name, kvr_metric_type type, const char *help,
                     double value);

enum { KVR_MAX_BUCKETS = 16 };

/* Set `bounds`, which rise, and `bound_count`; zero the rest. */
typedef struct {
    const double *bounds;
    size_t bound_count;
    uint64_t counts[KVR_MAX_BUCKETS + 1];
    double sum;
} kvr_histogram;

static inline void kvr_histogram_add(kvr_histogram *histogram, double value) {
    size_t bucket = 0;
    while (bucket < histogram->bound_count && value > histogram->bounds[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += value;
}

void kvr_prom_histogram(kvr_prom *prom, const char *const *labels, const kvr_histogram *histogram);

#endif
