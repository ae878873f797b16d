/* result.h: what one policy made of a workload, on one fleet. */
#ifndef KVR_SIM_REPLAY_RESULT_H
#define KVR_SIM_REPLAY_RESULT_H

#include "core/base/tally.h"

enum { KVR_QUANTILE_STEPS = 200, KVR_TIMELINE_STEPS = 60, KVR_MAX_REPORTED_TENANTS = 64 };

/* One measured request. */
typedef struct {
    double arrival_s;
    double held_s;
    double ttft_s;
    double latency_s; /* NaN if it was refused */
    uint32_t output_tokens;
    uint32_t tenant; /* in `tenants`, from 1; or 0 */
    bool was_split;
} kvr_sim_sample;

/* All NaN if there were no samples. */
typedef struct {
    double mean_s;
    double quantiles_s[KVR_QUANTILE_STEPS + 1]; /* evenly spaced, from the least to the most */
} kvr_distribution;

/* Sums over some of the requests. */
typedef struct {
    uint64_t served;
    uint64_t refused;
    uint64_t held;
    uint64_t split;
    double held_s;
    double ttft_s;
    double latency_s;
} kvr_sim_sums;

typedef struct {
    char *name;
    kvr_sim_sums sums;
} kvr_tenant_result;

typedef struct {
    uint64_t requests;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    double prefill_share; /* of its time */
    double latency_s;     /* summed over its requests */
} kvr_worker_result;

typedef struct {
    const char *policy; /* borrowed */
    double start_s;     /* of the measured time */
    double duration_s;
    uint64_t finished; /* in that time */
    kvr_sim_sums all;
    kvr_distribution ttft;
    kvr_distribution latency;
    kvr_distribution token;                    /* each request's mean time between output tokens */
    kvr_sim_sums timeline[KVR_TIMELINE_STEPS]; /* by arrival, in equal parts of the measured time */
    kvr_tally refusals;                        /* refused requests count in no time or hit rate */
    uint64_t unservable;                       /* those of them that no policy could have placed */
    uint64_t preemptions;
    uint64_t policy_errors;
    KVR_ARRAY(kvr_tenant_result) tenants;
    kvr_worker_result *workers;
    uint32_t worker_count;
    uint32_t prefill_workers;
} kvr_sim_result;

typedef enum { KVR_UNIT_SECONDS, KVR_UNIT_SHARE, KVR_UNIT_RATE } kvr_figure_unit;

/* When a table has room for a figure. JSON has them all. */
typedef enum { KVR_SHOWN, KVR_SHOWN_FOR_AGENTS, KVR_SHOWN_FOR_PAIRS, KVR_NOT_SHOWN } kvr_figure_use;

/* A figure by which results are compared. */
typedef struct {
    const char *key; /* in JSON */
    const char *title;
    kvr_figure_unit unit;
    int better; /* 1 if more is better, -1 if less, 0 if neither */
    kvr_figure_use use;
    double (*of)(const kvr_sim_result *result);
} kvr_figure;

extern const kvr_figure kvr_figures[];
extern const size_t kvr_figure_count;

/* NULL if no figure has this key. */
const kvr_figure *kvr_figure_find(kvr_text key);

/* NaN for 0 of 0. */
double kvr_mean(double sum, uint64_t count);

/* Whether the policy refused requests that it could have placed, and so had less to do. */
static inline bool kvr_result_shed_load(const kvr_sim_result *result) {
    return result->all.refused > result->unservable;
}

/* Numbers a tenant for a sample: 0 if it has no name, or is past the limit. Each of these two
 * returns false if memory ran out. */
bool kvr_result_find_tenant(kvr_sim_result *result, kvr_text name, uint32_t *number);
bool kvr_result_summarize(kvr_sim_result *result, const kvr_sim_sample *samples, size_t count);

void kvr_result_free(kvr_sim_result *result);

#endif
