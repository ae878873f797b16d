#include "sim/replay/result.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"

enum { P50 = KVR_QUANTILE_STEPS / 2, P99 = KVR_QUANTILE_STEPS * 99 / 100 };

double kvr_mean(double sum, uint64_t count) {
    return count > 0 ? sum / (double)count : NAN;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static void distribution_of(kvr_distribution *distribution, double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, ascending);
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += samples[i];
    }
    distribution->mean_s = kvr_mean(sum, count);
    for (size_t step = 0; step <= KVR_QUANTILE_STEPS; step++) {
        /* The nearest rank: the least sample that this share of them does not exceed. */
        size_t rank = (count * step + KVR_QUANTILE_STEPS - 1) / KVR_QUANTILE_STEPS;
        distribution->quantiles_s[step] = count > 0 ? samples[rank > 0 ? rank - 1 : 0] : NAN;
    }
}

static double ttft_of(const kvr_sim_sample *sample) {
    return sample->ttft_s;
}

static double latency_of(const kvr_sim_sample *sample) {
    return sample->latency_s;
}

static double token_of(const kvr_sim_sample *sample) {
    return kvr_mean(sample->latency_s - sample->ttft_s, sample->output_tokens - 1);
}

static bool distribute(kvr_distribution *distribution, double (*of)(const kvr_sim_sample *),
                       const kvr_sim_sample *samples, size_t count) {
    double *values = malloc((count + 1) * sizeof *values);
    if (!values) {
        return false;
    }
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        values[kept] = isnan(samples[i].latency_s) ? NAN : of(&samples[i]);
        kept += isnan(values[kept]) ? 0 : 1;
    }
    distribution_of(distribution, values, kept);
    free(values);
    return true;
}

static void add_sample(kvr_sim_sums *sums, const kvr_sim_sample *sample) {
    sums->held += sample->held_s > 0;
    sums->held_s += sample->held_s;
    if (isnan(sample->latency_s)) {
        sums->refused++;
        return;
    }
    sums->served++;
    sums->split += sample->was_split;
    sums->ttft_s += sample->ttft_s;
    sums->latency_s += sample->latency_s;
}

bool kvr_result_summarize(kvr_sim_result *result, const kvr_sim_sample *samples, size_t count) {
    for (const kvr_sim_sample *sample = samples; sample < samples + count; sample++) {
        double along = (sample->arrival_s - result->start_s) / fmax(result->duration_s, 1e-9);
        add_sample(&result->all, sample);
        add_sample(&result->timeline[(int)fmin(along * KVR_TIMELINE_STEPS, KVR_TIMELINE_STEPS - 1)],
                   sample);
        if (sample->tenant > 0) {
            add_sample(&result->tenants.items[sample->tenant - 1].sums, sample);
        }
    }
    return distribute(&result->ttft, ttft_of, samples, count) &&
           distribute(&result->latency, latency_of, samples, count) &&
           distribute(&result->token, token_of, samples, count);
}

bool kvr_result_find_tenant(kvr_sim_result *result, kvr_text name, uint32_t *number) {
    size_t at = 0;
    while (at < result->tenants.count && !kvr_text_is(name, result->tenants.items[at].name)) {
        at++;
    }
    *number = 0;
    if (name.size == 0 || at == KVR_MAX_REPORTED_TENANTS) {
        return true;
    }
    if (at == result->tenants.count) {
        kvr_tenant_result tenant = {.name = kvr_text_dup(name)};
        if (!tenant.name || !KVR_PUSH(result->tenants, tenant)) {
            free(tenant.name);
            return false;
        }
    }
    *number = (uint32_t)at + 1;
    return true;
}

void kvr_result_free(kvr_sim_result *result) {
    for (size_t i = 0; i < result->tenants.count; i++) {
        free(result->tenants.items[i].name);
    }
    free(result->tenants.items);
    free(result->workers);
    kvr_tally_free(&result->refusals);
    *result = (kvr_sim_result){0};
}

/* ---- Figures ---- */

static double hit_rate(const kvr_sim_result *result) {
    uint64_t cached = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < result->worker_count; i++) {
        cached += result->workers[i].cached_tokens;
        all += result->workers[i].prompt_tokens;
    }
    return kvr_mean((double)cached, all);
}

static double busiest_share(const kvr_sim_result *result) {
    uint64_t most = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < result->worker_count; i++) {
        most = KVR_MAX(most, result->workers[i].requests);
        all += result->workers[i].requests;
    }
    return kvr_mean((double)most, all);
}

static double ttft_mean(const kvr_sim_result *result) {
    return result->ttft.mean_s;
}

static double ttft_p99(const kvr_sim_result *result) {
    return result->ttft.quantiles_s[P99];
}

static double latency_mean(const kvr_sim_result *result) {
    return result->latency.mean_s;
}

static double latency_p99(const kvr_sim_result *result) {
    return result->latency.quantiles_s[P99];
}

static double ttft_p50(const kvr_sim_result *result) {
    return result->ttft.quantiles_s[P50];
}

static double ttft_max(const kvr_sim_result *result) {
    return result->ttft.quantiles_s[KVR_QUANTILE_STEPS];
}

static double token_mean(const kvr_sim_result *result) {
    return result->token.mean_s;
}

static double token_p99(const kvr_sim_result *result) {
    return result->token.quantiles_s[P99];
}

static double request_rate(const kvr_sim_result *result) {
    return result->duration_s > 0 ? (double)result->finished / result->duration_s : NAN;
}

static double held_share(const kvr_sim_result *result) {
    return kvr_mean((double)result->all.held, result->all.served + result->all.refused);
}

static double held_mean(const kvr_sim_result *result) {
    return kvr_mean(result->all.held_s, result->all.held);
}

static double refused_share(const kvr_sim_result *result) {
    return kvr_mean((double)result->all.refused, result->all.served + result->all.refused);
}

static double split_share(const kvr_sim_result *result) {
    return kvr_mean((double)result->all.split, result->all.served);
}

const kvr_figure kvr_figures[] = {
    {"hit_rate", "hit rate", KVR_UNIT_SHARE, 1, KVR_SHOWN, hit_rate},
    {"ttft_mean_s", "TTFT mean", KVR_UNIT_SECONDS, -1, KVR_SHOWN, ttft_mean},
    {"ttft_p50_s", "TTFT p50", KVR_UNIT_SECONDS, -1, KVR_NOT_SHOWN, ttft_p50},
    {"ttft_p99_s", "TTFT p99", KVR_UNIT_SECONDS, -1, KVR_SHOWN, ttft_p99},
    {"ttft_max_s", "TTFT max", KVR_UNIT_SECONDS, -1, KVR_NOT_SHOWN, ttft_max},
    {"latency_mean_s", "latency mean", KVR_UNIT_SECONDS, -1, KVR_SHOWN, latency_mean},
    {"latency_p99_s", "latency p99", KVR_UNIT_SECONDS, -1, KVR_SHOWN, latency_p99},
    {"tpot_mean_s", "TPOT mean", KVR_UNIT_SECONDS, -1, KVR_NOT_SHOWN, token_mean},
    {"tpot_p99_s", "TPOT p99", KVR_UNIT_SECONDS, -1, KVR_SHOWN_FOR_PAIRS, token_p99},
    {"requests_per_s", "requests/s", KVR_UNIT_RATE, 1, KVR_SHOWN_FOR_AGENTS, request_rate},
    {"busiest_share", "busiest", KVR_UNIT_SHARE, 0, KVR_SHOWN, busiest_share},
    {"held_share", "held", KVR_UNIT_SHARE, 0, KVR_NOT_SHOWN, held_share},
    {"held_mean_s", "mean hold", KVR_UNIT_SECONDS, 0, KVR_NOT_SHOWN, held_mean},
    {"refused_share", "refused", KVR_UNIT_SHARE, 0, KVR_NOT_SHOWN, refused_share},
    {"split_share", "split", KVR_UNIT_SHARE, 0, KVR_SHOWN_FOR_PAIRS, split_share},
};
const size_t kvr_figure_count = KVR_COUNT(kvr_figures);

const kvr_figure *kvr_figure_find(kvr_text key) {
    for (size_t i = 0; i < kvr_figure_count; i++) {
        if (kvr_text_is(key, kvr_figures[i].key)) {
            return &kvr_figures[i];
        }
    }
    return NULL;
}
