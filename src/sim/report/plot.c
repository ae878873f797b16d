#include "sim/report/plot.h"

#include <math.h>
#include <stdlib.h>

/* The plot, and the margins around it. */
enum { WIDTH = 470, HEIGHT = 250, LEFT = 56, TOP = 10, RIGHT = 24, BOTTOM = 44, MOST_TICKS = 6 };

static const double LEAST_PLOTTED_S = 1e-4;

/* Ticks are at whole multiples of `step`, in units that grow evenly along the axis. */
typedef struct {
    kvr_axis_kind kind;
    double low;
    double high;
    double step;
    double unit_s; /* of a clock's labels */
} axis;

void kvr_html_escape(kvr_buf *out, const char *text) {
    for (; *text; text++) {
        if (strchr("<>&\"'", *text)) {
            kvr_buf_printf(out, "&#%d;", *text);
        } else {
            kvr_buf_add(out, text, 1);
        }
    }
}

void kvr_plot_add(kvr_plot *plot, kvr_plot_point point) {
    plot->failed |= !isnan(point.x) && !isnan(point.y) && !KVR_PUSH(plot->points, point);
}

static double in_units(const axis *scale, double value) {
    return scale->kind == KVR_AXIS_SECONDS ? log10(fmax(value, LEAST_PLOTTED_S))
                                           : value / scale->unit_s;
}

/* 1, 2 or 5 times a power of ten. */
static double round_step(double span) {
    double least = fmax(span, 1e-9) / MOST_TICKS, power = pow(10, floor(log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

static axis axis_for(kvr_axis_kind kind, double least, double most) {
    axis scale = {kind, 0, 1, 0.25, kind == KVR_AXIS_CLOCK && most >= 600 ? 60 : 1};
    if (kind != KVR_AXIS_PERCENT && least <= most) {
        least = kind == KVR_AXIS_COUNT ? 0 : in_units(&scale, least);
        most = in_units(&scale, most);
        scale.step = fmax(round_step(most - least), kind == KVR_AXIS_CLOCK ? 0 : 1);
        scale.low = floor(least / scale.step) * scale.step;
        scale.high = fmax(scale.low + scale.step, ceil(most / scale.step) * scale.step);
    }
    return scale;
}

static double along(const axis *scale, double units) {
    return (units - scale->low) / (scale->high - scale->low);
}

static double x_of(const axis *scale, double value) {
    return LEFT + WIDTH * along(scale, in_units(scale, value));
}

static double y_of(const axis *scale, double value) {
    return TOP + HEIGHT * (1 - along(scale, in_units(scale, value)));
}

static void add_label(kvr_buf *out, const axis *scale, double units) {
    if (scale->kind == KVR_AXIS_SECONDS) {
        kvr_buf_printf(out, "%g s", pow(10, units));
    } else if (scale->kind == KVR_AXIS_CLOCK) {
        kvr_buf_printf(out, "%g %s", units, scale->unit_s > 1 ? "min" : "s");
    } else {
        kvr_buf_printf(out, scale->kind == KVR_AXIS_PERCENT ? "%g%%" : "%g",
                       scale->kind == KVR_AXIS_PERCENT ? 100 * units : units);
    }
}

static void add_ticks(kvr_buf *out, const axis *scale, bool upright) {
    for (int tick = 0; tick <= (int)round((scale->high - scale->low) / scale->step); tick++) {
        double units = scale->low + tick * scale->step;
        double x = LEFT + WIDTH * along(scale, units), y = TOP + HEIGHT * (1 - along(scale, units));
        if (upright) {
            kvr_buf_printf(out, "<line x1='%d' x2='%d' y1='%.1f' y2='%.1f'/>", LEFT, LEFT + WIDTH,
                           y, y);
            kvr_buf_printf(out, "<text class='left' x='%d' y='%.1f'>", LEFT - 6, y + 4);
        } else {
            kvr_buf_printf(out, "<line x1='%.1f' x2='%.1f' y1='%d' y2='%d'/>", x, x, TOP,
                           TOP + HEIGHT);
            kvr_buf_printf(out, "<text x='%.1f' y='%d'>", x, TOP + HEIGHT + 18);
        }
        add_label(out, scale, units);
        kvr_buf_puts(out, "</text>\n");
    }
}

static void add_line(kvr_buf *out, const kvr_plot *plot, const axis *axes, size_t first,
                     size_t end) {
    const kvr_plot_point *points = plot->points.items;
    kvr_buf_printf(out, "<g class='s%zu'><title>", points[first].line % KVR_PLOT_COLOURS);
    kvr_html_escape(out, points[first].name);
    kvr_buf_puts(out, "</title><polyline points='");
    for (size_t i = first; i < end; i++) {
        kvr_buf_printf(out, "%.1f,%.1f ", x_of(&axes[0], points[i].x), y_of(&axes[1], points[i].y));
    }
    kvr_buf_puts(out, "'/>");
    for (size_t i = first; i < end && (plot->dots || end == first + 1); i++) {
        kvr_buf_printf(out, "<circle r='3.5' cx='%.1f' cy='%.1f'/>", x_of(&axes[0], points[i].x),
                       y_of(&axes[1], points[i].y));
    }
    kvr_buf_puts(out, "</g>\n");
}

void kvr_plot_write(kvr_buf *out, kvr_plot *plot) {
    const kvr_plot_point *points = plot->points.items;
    double marked = plot->target > 0 ? plot->target : NAN;
    double left = NAN, right = NAN, bottom = marked, top = marked;
    for (size_t i = 0; i < plot->points.count; i++) {
        left = fmin(left, points[i].x), right = fmax(right, points[i].x);
        bottom = fmin(bottom, points[i].y), top = fmax(top, points[i].y);
    }
    axis axes[] = {axis_for(plot->x_kind, left, right), axis_for(plot->y_kind, bottom, top)};
    kvr_buf_printf(out,
                   "<figure><figcaption>%s</figcaption>"
                   "<svg viewBox='0 0 %d %d' role='img' aria-label='%s'>\n"
                   "<text x='%d' y='%d'>%s</text>\n",
                   plot->title, LEFT + WIDTH + RIGHT, TOP + HEIGHT + BOTTOM, plot->title,
                   LEFT + WIDTH / 2, TOP + HEIGHT + BOTTOM - 6, plot->x_title);
    add_ticks(out, &axes[0], false);
    add_ticks(out, &axes[1], true);
    if (plot->target > 0) {
        double y = y_of(&axes[1], plot->target);
        kvr_buf_printf(out,
                       "<line class='target' x1='%d' x2='%d' y1='%.1f' y2='%.1f'/>"
                       "<text class='left' x='%d' y='%.1f'>target</text>\n",
                       LEFT, LEFT + WIDTH, y, y, LEFT + WIDTH - 4, y + 14);
    }
    for (size_t end = plot->points.count, first = end; first-- > 0;) {
        if (first == 0 || points[first - 1].line != points[first].line) {
            add_line(out, plot, axes, first, end);
            end = first;
        }
    }
    kvr_buf_puts(out, "</svg></figure>\n");
    out->failed |= plot->failed;
    free(plot->points.items);
}
