#include <inttypes.h>
#include <math.h>

#include "core/base/text.h"
#include "sim/report/report.h"

#define EACH_RESULT(result, study)                                                                 \
    for (const kvr_sim_result *(result) = (study)->results.items;                                  \
         (result) < (study)->results.items + (study)->results.count; (result)++)

void kvr_report_name(kvr_buf *out, const kvr_study *study, const kvr_sim_result *result) {
    kvr_buf_puts(out, result->policy);
    if (study->targets.count > 0) {
        kvr_buf_printf(out, " on %u", result->worker_count);
    } else if (study->prefill_workers.count > 0 && result->prefill_workers == 0) {
        kvr_buf_puts(out, " without pairs");
    } else if (study->prefill_workers.count > 0) {
        kvr_buf_printf(out, " on %uP+%uD", result->prefill_workers,
                       result->worker_count - result->prefill_workers);
    }
}

void kvr_report_value(kvr_buf *out, const kvr_figure *figure, double value) {
    if (isnan(value)) {
        kvr_buf_puts(out, "-");
    } else if (figure->unit == KVR_UNIT_SHARE) {
        kvr_buf_printf(out, "%.1f%%", 100 * value);
    } else {
        kvr_buf_printf(out, figure->unit == KVR_UNIT_SECONDS ? "%.3f s" : "%.2f", value);
    }
}

void kvr_report_notes(kvr_buf *out, const kvr_sim_result *result) {
    const kvr_sim_sums *all = &result->all;
    const char *gap = "";
    if (all->held > 0) {
        kvr_buf_printf(out, "%.1f%% held, for %.1f s on average",
                       100 * kvr_mean((double)all->held, all->served + all->refused),
                       kvr_mean(all->held_s, all->held));
        gap = "; ";
    }
    for (size_t i = 0; i < result->refusals.count; i++, gap = "; ") {
        const kvr_refusal *row = &result->refusals.items[i];
        kvr_buf_printf(out, "%s%" PRIu64 " refused (%s)", gap, row->count, row->reason);
    }
    if (result->policy_errors > 0) {
        kvr_buf_printf(out, "%s%" PRIu64 " hook errors", gap, result->policy_errors);
    }
}

bool kvr_report_shows(const kvr_study *study, const kvr_figure *figure) {
    bool shown = figure->use == KVR_SHOWN ||
                 (figure->use == KVR_SHOWN_FOR_AGENTS && study->options.agents > 0);
    EACH_RESULT(result, study) {
        shown |= figure->use == KVR_SHOWN_FOR_PAIRS && result->prefill_workers > 0;
    }
    for (size_t i = 0; i < study->targets.count; i++) {
        shown |= study->targets.items[i].figure == figure;
    }
    return shown;
}

/* The best result that shed no load, leaving `except` out. */
static const kvr_sim_result *leader(const kvr_study *study, const kvr_figure *figure,
                                    const kvr_sim_result *except) {
    const kvr_sim_result *best = NULL;
    EACH_RESULT(result, study) {
        if (result != except && !kvr_result_shed_load(result) && !isnan(figure->of(result)) &&
            (!best || (figure->of(result) - figure->of(best)) * figure->better > 0)) {
            best = result;
        }
    }
    return best;
}

double kvr_report_best(const kvr_study *study, const kvr_figure *figure) {
    const kvr_sim_result *best = leader(study, figure, NULL);
    return best && figure->better != 0 && study->targets.count == 0 ? figure->of(best) : NAN;
}

bool kvr_report_is_best(const kvr_study *study, const kvr_figure *figure,
                        const kvr_sim_result *result) {
    bool beats_one = false;
    EACH_RESULT(rival, study) {
        beats_one |= !kvr_result_shed_load(rival) &&
                     (figure->of(result) - figure->of(rival)) * figure->better > 0;
    }
    return beats_one && !kvr_result_shed_load(result) &&
           figure->of(result) == kvr_report_best(study, figure);
}

/* Such as "4.560 s, 12% less". */
static void contrast(kvr_buf *out, const char *key, const kvr_sim_result *result,
                     const kvr_sim_result *rival) {
    const kvr_figure *figure = kvr_figure_find(kvr_text_of(key));
    double ratio = figure->of(result) / figure->of(rival);
    kvr_report_value(out, figure, figure->of(result));
    if (ratio >= 2) {
        kvr_buf_printf(out, ", %.1f times", ratio);
    } else {
        kvr_buf_printf(out, ", %.1f%% %s", 100 * fabs(ratio - 1), ratio > 1 ? "above" : "below");
    }
}

static void judge_latency(kvr_buf *out, const kvr_study *study) {
    const kvr_figure *latency = kvr_figure_find(kvr_text_of("latency_mean_s"));
    const kvr_sim_result *best = leader(study, latency, NULL);
    const kvr_sim_result *second = leader(study, latency, best);
    if (!best) {
        kvr_buf_puts(out, "No policy served the whole workload.\n");
        return;
    }
    kvr_report_name(out, study, best);
    if (!second || latency->of(second) == latency->of(best)) {
        kvr_buf_puts(out,
                     second ? " ties for the lowest mean latency: " : " has a mean latency of ");
        kvr_report_value(out, latency, latency->of(best));
        kvr_buf_puts(out, ".\n");
        return;
    }
    kvr_buf_puts(out, " has the lowest mean latency: ");
    contrast(out, "latency_mean_s", best, second);
    kvr_buf_puts(out, " that of the runner-up, ");
    kvr_report_name(out, study, second);
    kvr_buf_puts(out, ".\nIts p99 time to first token is ");
    contrast(out, "ttft_p99_s", best, second);
    kvr_buf_puts(out, " the runner-up's.\n");
}

static void judge_size(kvr_buf *out, const kvr_study *study, const char *policy) {
    const kvr_sim_result *last = NULL;
    EACH_RESULT(result, study) {
        if (result->policy == policy && !(last && kvr_study_meets(study, last))) {
            last = result;
        }
    }
    if (!last) {
        return;
    }
    kvr_buf_printf(out, "%s %s %u worker%s:", policy,
                   kvr_study_meets(study, last) ? "needs" : "misses the target even with",
                   last->worker_count, last->worker_count > 1 ? "s" : "");
    for (size_t i = 0; i < study->targets.count; i++) {
        const kvr_sim_target *target = &study->targets.items[i];
        kvr_buf_printf(out, "%s %s is ", i > 0 ? ";" : "", target->figure->title);
        kvr_report_value(out, target->figure, target->figure->of(last));
        kvr_buf_puts(out, ", for a target of ");
        kvr_report_value(out, target->figure, target->limit);
    }
    kvr_buf_puts(out, kvr_result_shed_load(last) ? "; it refused requests.\n" : ".\n");
}

void kvr_report_verdict(kvr_buf *out, const kvr_study *study) {
    if (study->targets.count == 0) {
        judge_latency(out, study);
    }
    for (size_t i = 0; study->targets.count > 0 && i < study->policies.count; i++) {
        judge_size(out, study, study->policies.items[i]);
    }
}
