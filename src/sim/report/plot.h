/* plot.h: line plots in SVG, and text in HTML. */
#ifndef KVR_SIM_REPORT_PLOT_H
#define KVR_SIM_REPORT_PLOT_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum { KVR_PLOT_COLOURS = 12 }; /* as in report.css */

typedef enum {
    KVR_AXIS_SECONDS, /* logarithmic */
    KVR_AXIS_PERCENT, /* of a share from 0 to 1 */
    KVR_AXIS_CLOCK,   /* seconds into a run */
    KVR_AXIS_COUNT
} kvr_axis_kind;

typedef struct {
    const char *name; /* of its line; borrowed */
    size_t line;
    double x;
    double y;
} kvr_plot_point;

/* The caller fills it. A line's points come together, and the first line is drawn on top. */
typedef struct {
    const char *title;
    const char *x_title;
    kvr_axis_kind x_kind;
    kvr_axis_kind y_kind;
    double target; /* a level to mark, or 0 */
    bool dots;     /* a mark for each point */
    KVR_ARRAY(kvr_plot_point) points;
    bool failed;
} kvr_plot;

/* Passes over a point that is NaN. */
void kvr_plot_add(kvr_plot *plot, kvr_plot_point point);

/* Appends a <figure>, and frees the points. */
void kvr_plot_write(kvr_buf *out, kvr_plot *plot);

void kvr_html_escape(kvr_buf *out, const char *text);

#endif
