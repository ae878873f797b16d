/* The HTML report: one file of markup and SVG, with no script. */
#include <math.h>
#include <stdlib.h>

#include "core/base/assets.h"
#include "core/base/text.h"
#include "sim/report/plot.h"
#include "sim/report/report.h"

typedef struct {
    kvr_buf *out;
    const kvr_study *study;
    const kvr_sim_result *results;
    size_t count;
    kvr_buf *names; /* of the results, terminated */
} page;

/* Something that is measured on each worker. */
typedef struct {
    const char *title;
    const char *unit;
    int decimals;
    double (*of)(const kvr_sim_result *result, const kvr_worker_result *worker);
} measure;

/* Appends what was written to `text`, and frees that. */
static void add_text(kvr_buf *out, kvr_buf *text) {
    kvr_html_escape(out, kvr_buf_string(text));
    out->failed |= text->failed;
    kvr_buf_free(text);
}

static void add_key(const page *to, size_t index, const char *name) {
    kvr_buf_printf(to->out, "<span class='key s%zu'>", index % KVR_PLOT_COLOURS);
    kvr_html_escape(to->out, name);
    kvr_buf_puts(to->out, "</span>");
}

static void add_cell(const page *to, const kvr_figure *figure, const kvr_sim_result *result) {
    double value = figure->of(result), best = kvr_report_best(to->study, figure);
    kvr_buf_puts(to->out,
                 kvr_report_is_best(to->study, figure, result) ? "<td class='best'>" : "<td>");
    kvr_report_value(to->out, figure, value);
    if (value != best && isfinite(value / best)) {
        bool points = figure->unit == KVR_UNIT_SHARE;
        kvr_buf_printf(to->out, "<small>%+.1f%s</small>",
                       100 * (points ? value - best : value / best - 1), points ? " points" : "%");
    }
    kvr_buf_puts(to->out, "</td>");
}

static void add_summary_row(const page *to, size_t index) {
    const kvr_sim_result *result = &to->results[index];
    bool sizing = to->study->targets.count > 0;
    kvr_buf_puts(to->out, sizing && kvr_study_is_smallest(to->study, result)
                              ? "<tr class='best'><th>"
                              : "<tr><th>");
    if (sizing) {
        kvr_html_escape(to->out, to->names[index].data);
    } else {
        add_key(to, index, to->names[index].data);
    }
    kvr_buf notes = {0};
    kvr_report_notes(&notes, result);
    kvr_buf_puts(to->out, "<small>");
    add_text(to->out, &notes);
    kvr_buf_puts(to->out, "</small></th>");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        if (kvr_report_shows(to->study, &kvr_figures[i])) {
            add_cell(to, &kvr_figures[i], result);
        }
    }
    kvr_buf_puts(to->out, "</tr>\n");
}

static void add_summary(const page *to) {
    kvr_buf_puts(to->out, "<div class='scroll'><table><thead><tr><th>policy</th>");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        if (kvr_report_shows(to->study, &kvr_figures[i])) {
            kvr_buf_printf(to->out, "<th>%s</th>", kvr_figures[i].title);
        }
    }
    kvr_buf_puts(to->out, "</tr></thead><tbody>\n");
    for (size_t i = 0; i < to->count; i++) {
        add_summary_row(to, i);
    }
    kvr_buf_puts(to->out, "</tbody></table></div>\n<p><span class='best'>Green</span> marks ");
    kvr_buf_puts(to->out,
                 to->study->targets.count > 0
                     ? "each policy's smallest fleet that meets the target. "
                     : "the best in each column, and the small figures say how far the others are "
                       "from it. A policy that refused requests had less to do, so it is never "
                       "marked. ");
    kvr_buf_puts(to->out,
                 "The hit rate counts prompt tokens. TTFT is the time to the first token, and "
                 "latency the time to the last; both include any wait in the router. "
                 "&lsquo;Busiest&rsquo; is the largest share of the requests on one worker.");
    if (kvr_report_shows(to->study, kvr_figure_find(kvr_text_of("split_share")))) {
        kvr_buf_puts(to->out, " TPOT is a request's mean time per output token, and "
                              "&lsquo;split&rsquo; the share that a prefill worker computed.");
    }
    kvr_buf_puts(to->out, "</p>\n");
}

/* ---- Plots ---- */

static void open_plots(const page *to, const char *title, const char *about) {
    kvr_buf_printf(to->out, "<section><h2>%s</h2><p>%s</p><div class='legend'>", title, about);
    for (size_t i = 0; i < to->count; i++) {
        add_key(to, i, to->names[i].data);
    }
    kvr_buf_puts(to->out, "</div><div class='pair'>\n");
}

static void add_sweep_plot(const page *to, const kvr_figure *figure, double target) {
    static const kvr_axis_kind kinds[] = {[KVR_UNIT_SECONDS] = KVR_AXIS_SECONDS,
                                          [KVR_UNIT_SHARE] = KVR_AXIS_PERCENT,
                                          [KVR_UNIT_RATE] = KVR_AXIS_COUNT};
    bool sizing = to->study->targets.count > 0;
    kvr_plot plot = {figure->title,  sizing ? "workers" : "prefill workers",
                     KVR_AXIS_COUNT, kinds[figure->unit],
                     target,         .dots = true};
    for (size_t i = 0, line = 0; i < to->count; i++) {
        const kvr_sim_result *result = &to->results[i];
        line += i > 0 && result->policy != result[-1].policy;
        kvr_plot_add(&plot,
                     (kvr_plot_point){result->policy, line,
                                      sizing ? result->worker_count : result->prefill_workers,
                                      figure->of(result)});
    }
    kvr_plot_write(to->out, &plot);
}

static void add_sweep(const page *to) {
    const kvr_study *study = to->study;
    kvr_buf_puts(to->out, "<section><h2>By fleet</h2><div class='legend'>");
    for (size_t i = 0; i < study->policies.count; i++) {
        add_key(to, i, study->policies.items[i]);
    }
    kvr_buf_puts(to->out, "</div><div class='pair'>\n");
    for (size_t i = 0; i < study->targets.count; i++) {
        add_sweep_plot(to, study->targets.items[i].figure, study->targets.items[i].limit);
    }
    if (study->targets.count == 0) {
        add_sweep_plot(to, kvr_figure_find(kvr_text_of("ttft_p99_s")), 0);
        add_sweep_plot(to, kvr_figure_find(kvr_text_of("latency_mean_s")), 0);
    }
    kvr_buf_puts(to->out, "</div></section>\n");
}

static void add_timeline(const page *to, const char *title, bool is_ttft) {
    kvr_plot plot = {title, "arrival time", KVR_AXIS_CLOCK, .y_kind = KVR_AXIS_SECONDS};
    for (size_t i = 0; i < to->count; i++) {
        const kvr_sim_result *result = &to->results[i];
        for (int step = 0; step < KVR_TIMELINE_STEPS; step++) {
            const kvr_sim_sums *sums = &result->timeline[step];
            double time_s =
                result->start_s + result->duration_s * (step + 0.5) / KVR_TIMELINE_STEPS;
            double mean_s = kvr_mean(is_ttft ? sums->ttft_s : sums->latency_s, sums->served);
            kvr_plot_add(&plot, (kvr_plot_point){to->names[i].data, i, time_s, mean_s});
        }
    }
    kvr_plot_write(to->out, &plot);
}

static void add_distribution(const page *to, const char *title, bool is_ttft) {
    kvr_plot plot = {title, "time", KVR_AXIS_SECONDS, .y_kind = KVR_AXIS_PERCENT};
    for (size_t i = 0; i < to->count; i++) {
        const kvr_distribution *times = is_ttft ? &to->results[i].ttft : &to->results[i].latency;
        for (int step = 1; step < KVR_QUANTILE_STEPS; step++) {
            kvr_plot_add(&plot, (kvr_plot_point){to->names[i].data, i, times->quantiles_s[step],
                                                 (double)step / KVR_QUANTILE_STEPS});
        }
    }
    kvr_plot_write(to->out, &plot);
}

static void add_times(const page *to) {
    open_plots(to, "Over time",
               "The mean for the requests that arrived at each time. Lower is better.");
    add_timeline(to, "Time to first token", true);
    add_timeline(to, "Latency", false);
    kvr_buf_puts(to->out, "</div></section>\n");
    open_plots(to, "Distributions",
               "The share of requests that took at most each time. Further left is better.");
    add_distribution(to, "Time to first token", true);
    add_distribution(to, "Latency", false);
    kvr_buf_puts(to->out, "</div></section>\n");
}

/* ---- Workers ---- */

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : 0;
}

static double requests_of(const kvr_sim_result *result, const kvr_worker_result *worker) {
    (void)result;
    return (double)worker->requests;
}

static double hit_rate_of(const kvr_sim_result *result, const kvr_worker_result *worker) {
    (void)result;
    return 100 * ratio((double)worker->cached_tokens, (double)worker->prompt_tokens);
}

static double prefilling_of(const kvr_sim_result *result, const kvr_worker_result *worker) {
    (void)result;
    return 100 * worker->prefill_share;
}

static double in_flight_of(const kvr_sim_result *result, const kvr_worker_result *worker) {
    return ratio(worker->latency_s, result->duration_s);
}

static const measure measures[] = {
    {"requests", "", 0, requests_of},
    {"hit rate", "%", 1, hit_rate_of},
    {"time in prefill", "%", 1, prefilling_of},
    {"mean in flight", "", 1, in_flight_of},
};

static double highest(const page *to, const measure *what) {
    double most = 0;
    for (const kvr_sim_result *result = to->results; result < to->results + to->count; result++) {
        for (size_t i = 0; i < result->worker_count; i++) {
            most = fmax(most, what->of(result, &result->workers[i]));
        }
    }
    return most;
}

static void add_bars(kvr_buf *out, const kvr_sim_result *result, const measure *what, double most) {
    kvr_buf_printf(out, "<td><svg viewBox='0 0 %u 100' preserveAspectRatio='none'>",
                   result->worker_count);
    for (size_t i = 0; i < result->worker_count; i++) {
        double value = what->of(result, &result->workers[i]);
        double height = 100 * ratio(value, most);
        kvr_buf_printf(out,
                       "<rect x='%zu' y='%.1f' width='.85' height='%.1f'>"
                       "<title>worker %zu: %.*f%s</title></rect>",
                       i, 100 - height, height, i + 1, what->decimals, value, what->unit);
    }
    kvr_buf_puts(out, "</svg></td>\n");
}

static void add_workers(const page *to) {
    kvr_buf_puts(to->out,
                 "<h2>Workers</h2><p>One bar for each worker, on one scale for each column. "
                 "Point at a bar for its value.</p>"
                 "<div class='scroll'><table class='workers'><thead><tr><th>policy</th>");
    double most[KVR_COUNT(measures)];
    for (size_t m = 0; m < KVR_COUNT(measures); m++) {
        most[m] = highest(to, &measures[m]);
        kvr_buf_printf(to->out, "<th>%s, 0 to %.*f%s</th>", measures[m].title, measures[m].decimals,
                       most[m], measures[m].unit);
    }
    kvr_buf_puts(to->out, "</tr></thead><tbody>\n");
    for (size_t i = 0; i < to->count; i++) {
        kvr_buf_printf(to->out, "<tr class='s%zu'><th>", i % KVR_PLOT_COLOURS);
        add_key(to, i, to->names[i].data);
        kvr_buf_puts(to->out, "</th>");
        for (size_t m = 0; m < KVR_COUNT(measures); m++) {
            add_bars(to->out, &to->results[i], &measures[m], most[m]);
        }
        kvr_buf_puts(to->out, "</tr>\n");
    }
    kvr_buf_puts(to->out, "</tbody></table></div>\n");
}

static void add_body(const page *to, const char *setting) {
    kvr_buf verdict = {0};
    kvr_report_verdict(&verdict, to->study);
    kvr_buf_puts(to->out, "<h1>kvroute sim</h1><p class='verdict'>");
    add_text(to->out, &verdict);
    kvr_buf_puts(to->out, "</p>\n<p class='setting'>All figures are simulated. ");
    kvr_html_escape(to->out, setting);
    kvr_buf_puts(to->out, "</p>\n");
    add_summary(to);
    if (to->study->targets.count > 0 || to->study->prefill_workers.count > 1) {
        add_sweep(to);
    }
    add_times(to);
    add_workers(to);
}

void kvr_report_html(kvr_buf *out, const kvr_study *study, const char *setting) {
    size_t count = study->results.count;
    page to = {out, study, study->results.items, count, calloc(count, sizeof *to.names)};
    out->failed |= !to.names;
    for (size_t i = 0; to.names && i < count; i++) {
        kvr_report_name(&to.names[i], study, &to.results[i]);
        kvr_buf_add(&to.names[i], "", 1);
        out->failed |= to.names[i].failed;
    }
    kvr_buf_printf(out,
                   "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>"
                   "<meta name='viewport' content='width=device-width, initial-scale=1'>"
                   "<title>kvroute sim</title><style>\n%.*s</style></head>\n<body>",
                   KVR_TEXT_ARG(kvr_asset_find("src/sim/report/assets/report.css")));
    if (to.names && !out->failed) {
        add_body(&to, setting);
    }
    kvr_buf_puts(out, "</body></html>\n");
    for (size_t i = 0; to.names && i < count; i++) {
        kvr_buf_free(&to.names[i]);
    }
    free(to.names);
}
