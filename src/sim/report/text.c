/* The results for a terminal, and as JSON. */

#include "core/base/text.h"
#include "core/base/log.h"
#include "io/json/writer.h"
#include "sim/report/report.h"

enum { COLUMN_WIDTH = 14, BAR_WIDTH = 40, DECIMALS = 6 };

/* Appends text that may hold control characters, line by line. */
static void add_lines(kvr_buf *out, const char *text) {
    while (*text) {
        size_t size = strcspn(text, "\n");
        kvr_log_escape(out, (kvr_text){text, size});
        kvr_buf_puts(out, "\n");
        text += size + (text[size] == '\n');
    }
}

static size_t name_width(const kvr_study *study) {
    size_t width = strlen("policy");
    kvr_buf name = {0};
    for (size_t i = 0; i < study->results.count; i++) {
        kvr_buf_clear(&name);
        kvr_report_name(&name, study, &study->results.items[i]);
        width = KVR_MAX(width, name.size);
    }
    kvr_buf_free(&name);
    return width;
}

static void add_name(kvr_buf *out, const kvr_study *study, const kvr_sim_result *result) {
    size_t start = out->size, width = name_width(study);
    kvr_buf name = {0};
    kvr_report_name(&name, study, result);
    kvr_log_escape(out, kvr_buf_text(&name));
    kvr_buf_printf(out, "%*s", (int)(width - KVR_MIN(width, out->size - start)), "");
    kvr_buf_free(&name);
}

static void add_tenants(kvr_buf *out, const kvr_sim_result *result) {
    for (size_t i = 0; result->tenants.count > 1 && i < result->tenants.count; i++) {
        const kvr_sim_sums *sums = &result->tenants.items[i].sums;
        kvr_buf_puts(out, "  tenant ");
        kvr_log_escape(out, kvr_text_of(result->tenants.items[i].name));
        kvr_buf_printf(out, ": %zu served, %zu held, %zu refused", (size_t)sums->served,
                       (size_t)sums->held, (size_t)sums->refused);
        if (sums->served > 0) {
            kvr_buf_printf(out, "; TTFT mean %.3f s, latency mean %.3f s",
                           kvr_mean(sums->ttft_s, sums->served),
                           kvr_mean(sums->latency_s, sums->served));
        }
        kvr_buf_puts(out, "\n");
    }
}

static void add_row(kvr_buf *out, const kvr_study *study, const kvr_sim_result *result) {
    add_name(out, study, result);
    kvr_buf cell = {0};
    for (const kvr_figure *figure = kvr_figures; figure < kvr_figures + kvr_figure_count;
         figure++) {
        if (kvr_report_shows(study, figure)) {
            kvr_buf_clear(&cell);
            kvr_buf_puts(&cell, kvr_report_is_best(study, figure, result) ? "* " : "");
            kvr_report_value(&cell, figure, figure->of(result));
            kvr_buf_printf(out, " %*s", COLUMN_WIDTH - 1, kvr_buf_string(&cell));
        }
    }
    kvr_buf_clear(&cell);
    kvr_report_notes(&cell, result);
    kvr_buf_puts(out, cell.size > 0 ? "  " : "");
    kvr_log_escape(out, kvr_buf_text(&cell));
    kvr_buf_puts(out, "\n");
    kvr_buf_free(&cell);
    add_tenants(out, result);
}

/* A bar for each fleet, with the target at half the width. */
static void add_bars(kvr_buf *out, const kvr_study *study, const kvr_sim_target *target) {
    kvr_buf_printf(out, "\n%s, where | is the target:\n", target->figure->title);
    for (size_t i = 0; i < study->results.count; i++) {
        const kvr_sim_result *result = &study->results.items[i];
        double length = target->figure->of(result) / target->limit * BAR_WIDTH / 2;
        add_name(out, study, result);
        kvr_buf_puts(out, "  ");
        for (int x = 0; x < BAR_WIDTH; x++) {
            kvr_buf_puts(out, x == BAR_WIDTH / 2 ? "|" : "");
            kvr_buf_puts(out, x < length ? "#" : " ");
        }
        kvr_buf_puts(out, length > BAR_WIDTH ? "> " : "  ");
        kvr_report_value(out, target->figure, target->figure->of(result));
        kvr_buf_puts(out, "\n");
    }
}

void kvr_report_table(kvr_buf *out, const kvr_study *study, const char *setting) {
    add_lines(out, setting);
    kvr_buf_printf(out, "\n%-*s", (int)name_width(study), "policy");
    for (size_t i = 0; i < kvr_figure_count; i++) {
        if (kvr_report_shows(study, &kvr_figures[i])) {
            kvr_buf_printf(out, "%*s", COLUMN_WIDTH, kvr_figures[i].title);
        }
    }
    kvr_buf_puts(out, "\n");
    for (size_t i = 0; i < study->results.count; i++) {
        add_row(out, study, &study->results.items[i]);
    }
    bool compares = study->results.count > 1 && study->targets.count == 0;
    kvr_buf_printf(out, "\n%s'busiest' is the largest share of the requests on one worker.\n",
                   compares ? "* marks the best. " : "");
    for (size_t i = 0; i < study->targets.count; i++) {
        add_bars(out, study, &study->targets.items[i]);
    }
    kvr_buf verdict = {0};
    if (compares || study->targets.count > 0) {
        kvr_buf_puts(&verdict, "\n");
        kvr_report_verdict(&verdict, study);
    }
    add_lines(out, kvr_buf_string(&verdict));
    kvr_buf_free(&verdict);
}

static void put_tenants(kvr_buf *out, const kvr_sim_result *result) {
    kvr_json_open(out, '{');
    for (size_t i = 0; i < result->tenants.count; i++) {
        const kvr_sim_sums *sums = &result->tenants.items[i].sums;
        kvr_json_open(kvr_json_text_key(out, kvr_text_of(result->tenants.items[i].name)), '{');
        kvr_json_put_u64(kvr_json_key(out, "served"), sums->served);
        kvr_json_put_u64(kvr_json_key(out, "held"), sums->held);
        kvr_json_put_u64(kvr_json_key(out, "refused"), sums->refused);
        kvr_json_put_rounded(kvr_json_key(out, "ttft_mean_s"), kvr_mean(sums->ttft_s, sums->served),
                             DECIMALS);
        kvr_json_put_rounded(kvr_json_key(out, "latency_mean_s"),
                             kvr_mean(sums->latency_s, sums->served), DECIMALS);
        kvr_json_close(out, '}');
    }
    kvr_json_close(out, '}');
}

static void put_result(kvr_buf *out, const kvr_study *study, const kvr_sim_result *result) {
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "policy"), result->policy);
    kvr_json_put_u64(kvr_json_key(out, "workers"), result->worker_count);
    kvr_json_put_u64(kvr_json_key(out, "prefill_workers"), result->prefill_workers);
    if (study->targets.count > 0) {
        kvr_json_put_bool(kvr_json_key(out, "meets_target"), kvr_study_meets(study, result));
        kvr_json_put_bool(kvr_json_key(out, "smallest"), kvr_study_is_smallest(study, result));
    }
    for (const kvr_figure *figure = kvr_figures; figure < kvr_figures + kvr_figure_count;
         figure++) {
        kvr_json_put_rounded(kvr_json_key(out, figure->key), figure->of(result), DECIMALS);
    }
    kvr_json_put_u64(kvr_json_key(out, "served"), result->all.served);
    kvr_json_put_u64(kvr_json_key(out, "refused"), result->all.refused);
    kvr_json_open(kvr_json_key(out, "refusals"), '{');
    for (size_t i = 0; i < result->refusals.count; i++) {
        const kvr_refusal *row = &result->refusals.items[i];
        kvr_json_put_u64(kvr_json_text_key(out, kvr_text_of(row->reason)), row->count);
    }
    kvr_json_close(out, '}');
    put_tenants(kvr_json_key(out, "tenants"), result);
    kvr_json_put_u64(kvr_json_key(out, "preemptions"), result->preemptions);
    kvr_json_put_u64(kvr_json_key(out, "policy_errors"), result->policy_errors);
    kvr_json_close(out, '}');
}

void kvr_report_json(kvr_buf *out, const kvr_study *study) {
    kvr_json_open(out, '[');
    for (size_t i = 0; i < study->results.count; i++) {
        kvr_buf_puts(out, i > 0 ? ",\n" : "\n");
        put_result(out, study, &study->results.items[i]);
    }
    kvr_buf_puts(out, "\n]\n");
}
