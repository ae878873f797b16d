/* report.h: a study's results as a table for a terminal, as JSON, and as a page. */
#ifndef KVR_SIM_REPORT_REPORT_H
#define KVR_SIM_REPORT_REPORT_H

#include "core/base/buf.h"
#include "sim/replay/study.h"

/* `setting` describes the workload and the fleet, in a few lines. The page needs no other file. */
void kvr_report_table(kvr_buf *out, const kvr_study *study, const char *setting);
void kvr_report_html(kvr_buf *out, const kvr_study *study, const char *setting);
void kvr_report_json(kvr_buf *out, const kvr_study *study);

/* ---- The wording that the table and the page share. It holds users' text, unescaped. ---- */

/* The policy, and the count of workers if the study varies it. */
void kvr_report_name(kvr_buf *out, const kvr_study *study, const kvr_sim_result *result);

/* Such as "14.7%" or "0.640 s". */
void kvr_report_value(kvr_buf *out, const kvr_figure *figure, double value);

/* What was held, refused or failed; often nothing. */
void kvr_report_notes(kvr_buf *out, const kvr_sim_result *result);

/* The answer to the study's question, in sentences that each end a line. */
void kvr_report_verdict(kvr_buf *out, const kvr_study *study);

bool kvr_report_shows(const kvr_study *study, const kvr_figure *figure);

/* The best value among the results that shed no load. NaN if there is none, or no comparison. */
double kvr_report_best(const kvr_study *study, const kvr_figure *figure);

/* Whether the result has that value, and beats some rival. */
bool kvr_report_is_best(const kvr_study *study, const kvr_figure *figure,
                        const kvr_sim_result *result);

#endif
