#include "sim/replay/result.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "io/json/writer.h"

enum { P99 = KVR_QUANTILE_STEPS * 99 / 100, COLUMN_WIDTH = 14 };

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

void kvr_distribution_of(kvr_distribution *distribution, double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, ascending);
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += samples[i];
    }
    distribution->mean_s = count > 0 ? sum / (double)count : NAN;
    for (size_t step = 0; step <= KVR_QUANTILE_STEPS; step++) {
        /* The nearest rank: the least sample that this share of them does not exceed. */
        size_t rank = (count * step + KVR_QUANTILE_STEPS - 1) / KVR_QUANTILE_STEPS;
        distribution->quantiles_s[step] = count > 0 ? samples[rank > 0 ? rank - 1 : 0] : NAN;
    }
}

static double share(uint64_t part, uint64_t whole) {
    return whole > 0 ? (double)part / (double)whole : NAN;
}

static double hit_rate(const kvr_result *result) {
    uint64_t cached = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < result->worker_count; i++) {
        cached += result->workers[i].cached_tokens;
        all += result->workers[i].prompt_tokens;
    }
    return share(cached, all);
}

static double busiest_share(const kvr_result *result) {
    uint64_t most = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < result->worker_count; i++) {
        most = KVR_MAX(most, result->workers[i].requests);
        all += result->workers[i].requests;
    }
    return share(most, all);
}

static double ttft_mean(const kvr_result *result) {
    return result->ttft.mean_s;
}

static double ttft_p99(const kvr_result *result) {
    return result->ttft.quantiles_s[P99];
}

static double latency_mean(const kvr_result *result) {
    return result->latency.mean_s;
}

static double latency_p99(const kvr_result *result) {
    return result->latency.quantiles_s[P99];
}

const kvr_figure kvr_figures[] = {
    {"hit_rate", "hit rate", true, 1, hit_rate},
    {"ttft_mean_s", "TTFT mean", false, -1, ttft_mean},
    {"ttft_p99_s", "TTFT p99", false, -1, ttft_p99},
    {"latency_mean_s", "latency mean", false, -1, latency_mean},
    {"latency_p99_s", "latency p99", false, -1, latency_p99},
    {"busiest_share", "busiest", true, 0, busiest_share},
};
const size_t kvr_figure_count = KVR_COUNT(kvr_figures);

void kvr_figure_print(kvr_buf *out, const kvr_figure *figure, const kvr_result *result) {
    double value = figure->of(result);
    if (isnan(value)) {
        kvr_buf_puts(out, "-");
    } else if (figure->is_share) {
        kvr_buf_printf(out, "%.1f%%", 100 * value);
    } else {
        kvr_buf_printf(out, "%.3f s", value);
    }
}

bool kvr_figure_is_best(const kvr_figure *figure, const kvr_result *result,
                        const kvr_result *results, size_t count) {
    bool beats_one = false;
    for (size_t i = 0; i < count; i++) {
        double lead = (figure->of(result) - figure->of(&results[i])) * figure->better;
        if (results[i].refused == 0) {
            if (lead < 0) {
                return false;
            }
            beats_one |= lead > 0;
        }
    }
    return beats_one && result->refused == 0;
}

static void add_row(kvr_buf *out, const kvr_result *result, size_t name_width,
                    const kvr_result *results, size_t count) {
    size_t start = out->size;
    kvr_log_escape(out, kvr_text_of(result->policy));
    kvr_buf_printf(out, "%*s", (int)(name_width - KVR_MIN(name_width, out->size - start)), "");
    kvr_buf cell = {0};
    for (const kvr_figure *figure = kvr_figures; figure < kvr_figures + kvr_figure_count;
         figure++) {
        kvr_buf_clear(&cell);
        kvr_buf_puts(&cell, kvr_figure_is_best(figure, result, results, count) ? "* " : "");
        kvr_figure_print(&cell, figure, result);
        kvr_buf_printf(out, " %*s", COLUMN_WIDTH - 1, kvr_buf_string(&cell));
    }
    kvr_buf_free(&cell);
    kvr_result_print_troubles(out, result, "  ");
    kvr_buf_puts(out, "\n");
}

void kvr_result_print_troubles(kvr_buf *out, const kvr_result *result, const char *before) {
    if (result->refused > 0) {
        kvr_buf_printf(out, "%s%" PRIu64 " refused", before, result->refused);
        before = ", ";
    }
    if (result->policy_errors > 0) {
        kvr_buf_printf(out, "%s%" PRIu64 " hook errors", before, result->policy_errors);
    }
}

void kvr_results_table(kvr_buf *out, const kvr_result *results, size_t count, const char *setting) {
    size_t name_width = strlen("policy");
    for (size_t i = 0; i < count; i++) {
        name_width = KVR_MAX(name_width, strlen(results[i].policy));
    }
    kvr_log_escape(out, kvr_text_of(setting));
    kvr_buf_printf(out, "\n\n%-*s", (int)name_width, "policy");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        kvr_buf_printf(out, "%*s", COLUMN_WIDTH, kvr_figures[i].title);
    }
    kvr_buf_puts(out, "\n");
    for (size_t i = 0; i < count; i++) {
        add_row(out, &results[i], name_width, results, count);
    }
    kvr_buf_printf(out, "\n%s'busiest' is the largest share of the requests on one worker.\n",
                   count > 1 ? "* marks the best. " : "");
}

void kvr_results_json(kvr_buf *out, const kvr_result *results, size_t count) {
    kvr_json_open(out, '[');
    for (const kvr_result *result = results; result < results + count; result++) {
        kvr_buf_puts(out, result > results ? ",\n" : "\n");
        kvr_json_open(out, '{');
        kvr_json_put_string(kvr_json_key(out, "policy"), result->policy);
        for (size_t i = 0; i < kvr_figure_count; i++) {
            kvr_json_put_rounded(kvr_json_key(out, kvr_figures[i].key), kvr_figures[i].of(result),
                                 6);
        }
        kvr_json_put_u64(kvr_json_key(out, "refused"), result->refused);
        kvr_json_put_u64(kvr_json_key(out, "policy_errors"), result->policy_errors);
        kvr_json_close(out, '}');
    }
    kvr_buf_puts(out, "\n]\n");
}

void kvr_result_free(kvr_result *result) {
    free(result->workers);
    result->workers = NULL;
}
