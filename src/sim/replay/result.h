/* result.h: what one policy made of a trace. */
#ifndef KVR_SIM_RESULT_H
#define KVR_SIM_RESULT_H

#include "core/base/buf.h"

enum { KVR_QUANTILE_STEPS = 200 };

/* All NaN if there were no samples. */
typedef struct {
    double mean_s;
    double quantiles_s[KVR_QUANTILE_STEPS + 1]; /* evenly spaced, from the least to the most */
} kvr_distribution;

typedef struct {
    uint64_t requests;
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    double prefill_s;
    double latency_s; /* summed over its requests */
} kvr_worker_result;

typedef struct {
    const char *policy; /* borrowed */
    kvr_distribution ttft;
    kvr_distribution latency;
    double duration_s;
    uint64_t refused; /* requests, which count in no other figure */
    uint64_t policy_errors;
    kvr_worker_result *workers;
    uint32_t worker_count;
} kvr_result;

/* A figure by which policies are compared. */
typedef struct {
    const char *key; /* in JSON */
    const char *title;
    bool is_share; /* from 0 to 1, and not seconds */
    int better;    /* 1 if more is better, -1 if less, 0 if neither */
    double (*of)(const kvr_result *result);
} kvr_figure;

extern const kvr_figure kvr_figures[];
extern const size_t kvr_figure_count;

/* Sorts `samples`. */
void kvr_distribution_of(kvr_distribution *distribution, double *samples, size_t count);

/* Appends a figure for people to read, such as "14.7%" or "0.64 s". */
void kvr_figure_print(kvr_buf *out, const kvr_figure *figure, const kvr_result *result);

/* Appends `before` and the counts of refusals and hook errors, if there were any. */
void kvr_result_print_troubles(kvr_buf *out, const kvr_result *result, const char *before);

/* Whether the result beats some rival, and none beats it. One that refused requests had less to
 * do, so it does not compete. */
bool kvr_figure_is_best(const kvr_figure *figure, const kvr_result *result,
                        const kvr_result *results, size_t count);

/* Each appends a comparison: as a table for a terminal, as JSON, and as a page that needs no other
 * file. `setting` describes the run in a sentence or two. */
void kvr_results_table(kvr_buf *out, const kvr_result *results, size_t count, const char *setting);
void kvr_results_json(kvr_buf *out, const kvr_result *results, size_t count);
void kvr_results_html(kvr_buf *out, const kvr_result *results, size_t count, const char *setting);

void kvr_result_free(kvr_result *result);

#endif
