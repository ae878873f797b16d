/* The HTML report: one file of markup and SVG, with no script. */
#include <math.h>

#include "core/base/array.h"
#include "core/base/assets.h"
#include "core/base/text.h"
#include "sim/replay/result.h"

enum { COLOURS = 12 }; /* as in report.css */

/* The plot of a distribution, and the margins around it. */
enum { PLOT_WIDTH = 480, PLOT_HEIGHT = 260, LEFT = 44, TOP = 10, RIGHT = 24, BOTTOM = 26 };

static const double LEAST_PLOTTED_S = 1e-4;

typedef struct {
    kvr_buf *out;
    const kvr_result *results;
    size_t count;
} page;

typedef const kvr_distribution *distribution_getter(const kvr_result *result);

/* A logarithmic axis, between two powers of ten. */
typedef struct {
    int low;
    int high;
} axis;

/* Something that is measured on each worker. */
typedef struct {
    const char *title;
    const char *unit;
    int decimals;
    double (*of)(const kvr_result *result, const kvr_worker_result *worker);
} measure;

static void add_text(kvr_buf *out, const char *text) {
    for (; *text; text++) {
        if (strchr("<>&\"'", *text)) {
            kvr_buf_printf(out, "&#%d;", *text);
        } else {
            kvr_buf_add(out, text, 1);
        }
    }
}

static void add_key(const page *to, size_t index) {
    kvr_buf_printf(to->out, "<span class='key s%zu'>", index % COLOURS);
    add_text(to->out, to->results[index].policy);
    kvr_buf_puts(to->out, "</span>");
}

static void add_summary_row(const page *to, size_t index) {
    const kvr_result *result = &to->results[index];
    kvr_buf_puts(to->out, "<tr><th>");
    add_key(to, index);
    kvr_buf_puts(to->out, "<small>");
    kvr_result_print_troubles(to->out, result, "");
    kvr_buf_puts(to->out, "</small></th>");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        bool best = kvr_figure_is_best(&kvr_figures[i], result, to->results, to->count);
        kvr_buf_puts(to->out, best ? "<td class='best'>" : "<td>");
        kvr_figure_print(to->out, &kvr_figures[i], result);
        kvr_buf_puts(to->out, "</td>");
    }
    kvr_buf_puts(to->out, "</tr>\n");
}

static void add_summary(const page *to) {
    kvr_buf_puts(to->out, "<div class='scroll'><table><thead><tr><th>policy</th>");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        kvr_buf_printf(to->out, "<th>%s</th>", kvr_figures[i].title);
    }
    kvr_buf_puts(to->out, "</tr></thead><tbody>\n");
    for (size_t i = 0; i < to->count; i++) {
        add_summary_row(to, i);
    }
    kvr_buf_puts(to->out,
                 "</tbody></table></div>\n<p>The hit rate counts prompt tokens. TTFT is the "
                 "time to the first token, and latency the time to the last. "
                 "&lsquo;Busiest&rsquo; is the largest share of the requests on one "
                 "worker.</p>\n");
}

/* fmin and fmax pass over the NaN of a policy that served nothing. */
static axis axis_for(const page *to, distribution_getter *get) {
    double least = NAN;
    double most = LEAST_PLOTTED_S;
    for (size_t i = 0; i < to->count; i++) {
        least = fmin(least, get(&to->results[i])->quantiles_s[1]);
        most = fmax(most, get(&to->results[i])->quantiles_s[KVR_QUANTILE_STEPS - 1]);
    }
    int low = (int)floor(log10(fmax(least, LEAST_PLOTTED_S)));
    return (axis){low, (int)fmax(low + 1, ceil(log10(most)))};
}

static double place(axis scale, double seconds) {
    double along = (log10(seconds) - scale.low) / (scale.high - scale.low);
    return LEFT + PLOT_WIDTH * fmin(1, fmax(0, along));
}

static void add_grid(kvr_buf *out, axis scale) {
    for (int power = scale.low; power <= scale.high; power++) {
        double x = place(scale, pow(10, power));
        kvr_buf_printf(out, "<line x1='%.1f' x2='%.1f' y1='%d' y2='%d'/>", x, x, TOP,
                       TOP + PLOT_HEIGHT);
        kvr_buf_printf(out, "<text x='%.1f' y='%d'>%g s</text>\n", x, TOP + PLOT_HEIGHT + 18,
                       pow(10, power));
    }
    for (int percent = 0; percent <= 100; percent += 25) {
        int y = TOP + PLOT_HEIGHT * (100 - percent) / 100;
        kvr_buf_printf(out, "<line x1='%d' x2='%d' y1='%d' y2='%d'/>", LEFT, LEFT + PLOT_WIDTH, y,
                       y);
        kvr_buf_printf(out, "<text class='share' x='%d' y='%d'>%d%%</text>\n", LEFT - 6, y + 4,
                       percent);
    }
}

static void add_curve(const page *to, size_t index, axis scale, const kvr_distribution *curve) {
    kvr_buf_printf(to->out, "<polyline class='s%zu' points='", index % COLOURS);
    for (int step = 1; step < KVR_QUANTILE_STEPS && !isnan(curve->mean_s); step++) {
        double y = TOP + PLOT_HEIGHT * (1 - (double)step / KVR_QUANTILE_STEPS);
        kvr_buf_printf(to->out, "%.1f,%.1f ", place(scale, curve->quantiles_s[step]), y);
    }
    kvr_buf_puts(to->out, "'><title>");
    add_text(to->out, to->results[index].policy);
    kvr_buf_puts(to->out, "</title></polyline>\n");
}

static void add_plot(const page *to, const char *title, distribution_getter *get) {
    axis scale = axis_for(to, get);
    kvr_buf_printf(to->out,
                   "<figure><figcaption>%s</figcaption>"
                   "<svg viewBox='0 0 %d %d' role='img' aria-label='%s'>\n",
                   title, LEFT + PLOT_WIDTH + RIGHT, TOP + PLOT_HEIGHT + BOTTOM, title);
    add_grid(to->out, scale);
    for (size_t i = to->count; i-- > 0;) { /* so that the first is on top */
        add_curve(to, i, scale, get(&to->results[i]));
    }
    kvr_buf_puts(to->out, "</svg></figure>\n");
}

static const kvr_distribution *ttft_of(const kvr_result *result) {
    return &result->ttft;
}

static const kvr_distribution *latency_of(const kvr_result *result) {
    return &result->latency;
}

static void add_distributions(const page *to) {
    kvr_buf_puts(to->out, "<h2>Distributions</h2><p>The share of requests that took at most each "
                          "time. Further left is better.</p><div class='pair'>\n");
    add_plot(to, "Time to first token", ttft_of);
    add_plot(to, "Latency", latency_of);
    kvr_buf_puts(to->out, "</div><div class='legend'>");
    for (size_t i = 0; i < to->count; i++) {
        add_key(to, i);
    }
    kvr_buf_puts(to->out, "</div>\n");
}

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : 0;
}

static double requests_of(const kvr_result *result, const kvr_worker_result *worker) {
    (void)result;
    return (double)worker->requests;
}

static double hit_rate_of(const kvr_result *result, const kvr_worker_result *worker) {
    (void)result;
    return 100 * ratio((double)worker->cached_tokens, (double)worker->prompt_tokens);
}

static double prefilling_of(const kvr_result *result, const kvr_worker_result *worker) {
    return 100 * ratio(worker->prefill_s, result->duration_s);
}

static double in_flight_of(const kvr_result *result, const kvr_worker_result *worker) {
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
    for (const kvr_result *result = to->results; result < to->results + to->count; result++) {
        for (size_t i = 0; i < result->worker_count; i++) {
            most = fmax(most, what->of(result, &result->workers[i]));
        }
    }
    return most;
}

static void add_bars(kvr_buf *out, const kvr_result *result, const measure *what, double most) {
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
        kvr_buf_printf(to->out, "<tr class='s%zu'><th>", i % COLOURS);
        add_key(to, i);
        kvr_buf_puts(to->out, "</th>");
        for (size_t m = 0; m < KVR_COUNT(measures); m++) {
            add_bars(to->out, &to->results[i], &measures[m], most[m]);
        }
        kvr_buf_puts(to->out, "</tr>\n");
    }
    kvr_buf_puts(to->out, "</tbody></table></div>\n");
}

void kvr_results_html(kvr_buf *out, const kvr_result *results, size_t count, const char *setting) {
    page to = {out, results, count};
    kvr_buf_printf(out,
                   "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>"
                   "<meta name='viewport' content='width=device-width, initial-scale=1'>"
                   "<title>kvroute sim</title><style>\n%.*s</style></head>\n"
                   "<body><h1>kvroute sim</h1><p>",
                   KVR_TEXT_ARG(kvr_asset_find("src/sim/report/assets/report.css")));
    add_text(out, setting);
    kvr_buf_puts(out, "</p>\n");
    add_summary(&to);
    add_distributions(&to);
    add_workers(&to);
    kvr_buf_puts(out, "</body></html>\n");
}
