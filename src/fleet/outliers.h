/* outliers.h: judges each rank by the outcomes of its requests, as Envoy's outlier detection does.
 *
 *   healthy ── keeps failing ──▶ resting ── its rest ends ──▶ probing ── one success ──▶ healthy
 *                                   ▲                            │
 *                                   └── a failure: twice as long ┘
 *
 * While a rank rests, kvr_fleet_rank_state calls it down, and the router chooses it only for a
 * request that has no other candidate. */
#ifndef KVR_FLEET_OUTLIERS_H
#define KVR_FLEET_OUTLIERS_H

#include "kvroute.h"

struct kvr_fleet_rank;

/* Zero is the default of each. */
typedef struct {
    uint32_t failures;        /* in a row, that rest a rank; 0 is 5 */
    uint32_t failure_percent; /* of its last 32 tries, that do so too; 0 is 50 */
    uint32_t max_percent;     /* of a model's ranks that may rest at once; 0 is 50 */
    double rest_s;            /* the first rest; 0 is 5 */
    double max_rest_s;        /* 0 is 300 */
    double hang_s;            /* the least wait after which a client's leaving counts; 0 is 1 */
    bool disabled;
} kvr_outlier_options;

typedef enum {
    KVR_OUTLIER_SUCCESS,   /* real output: a stream's first, or a whole 2xx reply */
    KVR_OUTLIER_FAILURE,   /* 5xx, an error event, or a connection that broke or was refused */
    KVR_OUTLIER_OVERLOAD,  /* 429 */
    KVR_OUTLIER_HANG,      /* the limit on the time to first output passed */
    KVR_OUTLIER_ABANDONED, /* the client left before any output; this file decides if it hung */
    KVR_OUTLIER_NEUTRAL    /* not the engine's fault: another 4xx, or the router's own lack */
} kvr_outlier_signal;

typedef enum {
    KVR_REST_FAILURES,
    KVR_REST_OVERLOAD,
    KVR_REST_HANGS,
    KVR_REST_CAUSE_COUNT
} kvr_rest_cause;

/* "failures", "overload" or "hangs". */
const char *kvr_rest_cause_name(kvr_rest_cause cause);

/* A rank's record. Zeroed, it is healthy. */
typedef struct {
    uint32_t failures;    /* in a row */
    uint32_t history;     /* a bit for each of the last tries, set if it failed */
    uint32_t level;       /* how many times the next rest is doubled */
    bool resting;         /* also while its probe is in flight */
    bool probing;         /* it has had no success since its last rest began */
    kvr_rest_cause cause; /* of its last rest */
    uint64_t rests;       /* ever */
    double judged_s;      /* when its last rest began */
    double until_s;       /* when that ends, or ended */
    double probe_s;       /* when its last probe was sent */
    double output_s;      /* when it last gave any request output */
    struct event *timer;
} kvr_outlier;

/* Call it as a try is sent. A probing rank then gets no other until this one is reported. */
void kvr_outlier_begin(struct kvr_fleet_rank *rank, double now_s);

/* Call it as soon as a try's outcome is known. `sent_s` is what kvr_outlier_begin was given. A
 * stream that fails after its first output may be reported again. */
void kvr_outlier_report(struct kvr_fleet_rank *rank, kvr_outlier_signal signal, double sent_s,
                        double now_s);

#endif
