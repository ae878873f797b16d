#include "ports/control/status/summary.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "io/json/writer.h"

static const double WINDOW_S = 60;

void kvr_summary_free(kvr_summary *summary) {
    for (size_t i = 0; i < summary->tenants.count; i++) {
        free(summary->tenants.items[i].name);
    }
    free(summary->tenants.items);
    kvr_table_free(&summary->positions);
}

static uint64_t tenant_key(const char *name) {
    return kvr_text_hash(kvr_text_of(name), 0);
}

static void drop_least_recent(kvr_summary *summary) {
    kvr_tenant_totals *rows = summary->tenants.items;
    size_t last = --summary->tenants.count;
    size_t oldest = last;
    for (size_t i = 0; i < last; i++) {
        oldest = rows[i].seen_s < rows[oldest].seen_s ? i : oldest;
    }
    kvr_table_find(&summary->positions, tenant_key(rows[last].name))->value = (uint32_t)oldest;
    kvr_table_delete(&summary->positions, tenant_key(rows[oldest].name));
    free(rows[oldest].name);
    rows[oldest] = rows[last];
}

/* Returns its row, which may be new. NULL if it has no tenant, or there is no room. Only a request
 * that has ended may push another tenant out. */
static kvr_tenant_totals *tenant_of(kvr_summary *summary, const kvr_record *record, double now_s) {
    const char *name = kvr_record_get(record, KVR_RECORD_TENANT);
    if (!name) {
        return NULL;
    }
    const kvr_slot *slot = kvr_table_find(&summary->positions, tenant_key(name));
    if (slot) {
        summary->tenants.items[slot->value].seen_s = now_s;
        return &summary->tenants.items[slot->value];
    }
    if (summary->tenants.count == KVR_SUMMARY_TENANTS && record->result) {
        drop_least_recent(summary);
    }
    size_t at = summary->tenants.count;
    char *copy = at < KVR_SUMMARY_TENANTS ? strdup(name) : NULL;
    if (!copy || !KVR_RESERVE(summary->tenants, at + 1) ||
        !kvr_table_insert(&summary->positions, tenant_key(name), (uint32_t)at)) {
        free(copy);
        return NULL;
    }
    summary->tenants.items[summary->tenants.count++] =
        (kvr_tenant_totals){.name = copy, .seen_s = now_s};
    return &summary->tenants.items[at];
}

static void add_time(kvr_recent_times *times, double seconds, double now_s) {
    size_t at = times->added++ % KVR_SUMMARY_TIMES;
    times->taken_s[at] = now_s;
    times->seconds[at] = (float)seconds;
}

static void add_route(kvr_request_totals *totals, const kvr_record *record) {
    const kvr_record_try *choice = kvr_record_last_try(record, false);
    if (choice) {
        totals->route_prompt_tokens += record->prompt_tokens;
        totals->route_best_tokens += (uint64_t)choice->best_tokens;
        totals->route_predicted_tokens +=
            (uint64_t)(choice->chosen.cached_tokens + choice->chosen.guessed_tokens);
    }
}

static void add_times(kvr_summary *summary, const kvr_record *record, double now_s) {
    if (record->stream && !isnan(record->ttft_s)) {
        summary->totals.streams++;
        summary->totals.ttft_s += record->ttft_s;
        add_time(&summary->ttft, record->ttft_s, now_s);
    }
    if (strcmp(record->result, "ok") == 0) {
        add_time(&summary->latency, record->latency_s, now_s);
    }
}

void kvr_summary_add(kvr_summary *summary, const kvr_record *record) {
    double now_s = record->arrived_s + record->latency_s;
    bool failed = strcmp(record->result, "engine_error") == 0;
    bool refused = kvr_record_was_refused(record);
    bool served = record->status / 100 == 2 && record->tries.count > 0;
    summary->totals.ended++;
    summary->totals.failed += failed;
    summary->totals.refused += refused;
    if (kvr_record_is_route(record)) {
        add_route(&summary->totals, record);
    } else if (served) {
        add_times(summary, record, now_s);
    }
    kvr_tenant_totals *tenant = tenant_of(summary, record, now_s);
    if (tenant) {
        tenant->requests++;
        tenant->failed += failed;
        tenant->refused += refused;
        tenant->prompt_tokens += served ? kvr_record_prompt_tokens(record) : 0;
        tenant->output_tokens += isnan(record->output_tokens) ? 0 : record->output_tokens;
    }
}

static bool is_queued(const kvr_link *link) {
    return !isnan(KVR_OWNER(link, kvr_record, link)->held_since_s);
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void write_percentiles(const kvr_recent_times *times, double now_s, kvr_buf *out) {
    float sorted[KVR_SUMMARY_TIMES];
    size_t count = 0;
    for (size_t i = 0; i < KVR_MIN(times->added, (uint64_t)KVR_SUMMARY_TIMES); i++) {
        if (now_s - times->taken_s[i] <= WINDOW_S) {
            sorted[count++] = times->seconds[i];
        }
    }
    qsort(sorted, count, sizeof *sorted, compare_floats);
    kvr_json_open(out, '{');
    kvr_json_put_rounded(kvr_json_key(out, "p50"), count > 0 ? sorted[count / 2] : NAN, 4);
    kvr_json_put_rounded(kvr_json_key(out, "p95"), count > 0 ? sorted[count * 95 / 100] : NAN, 4);
    kvr_json_close(out, '}');
}

static void write_tenant(const kvr_tenant_totals *tenant, kvr_buf *out) {
    kvr_json_open(out, '{');
    kvr_json_put_string(kvr_json_key(out, "tenant"), tenant->name);
    kvr_json_put_u64(kvr_json_key(out, "active"), tenant->active);
    kvr_json_put_u64(kvr_json_key(out, "queued"), tenant->queued);
    kvr_json_put_u64(kvr_json_key(out, "requests"), tenant->requests);
    kvr_json_put_u64(kvr_json_key(out, "failed"), tenant->failed);
    kvr_json_put_u64(kvr_json_key(out, "refused"), tenant->refused);
    kvr_json_put_rounded(kvr_json_key(out, "prompt_tokens"), tenant->prompt_tokens, 0);
    kvr_json_put_rounded(kvr_json_key(out, "output_tokens"), tenant->output_tokens, 0);
    kvr_json_close(out, '}');
}

static void write_open(kvr_summary *summary, const kvr_list *open, double now_s, kvr_buf *out) {
    uint64_t active = 0;
    uint64_t queued = 0;
    double longest_s = 0;
    for (size_t i = 0; i < summary->tenants.count; i++) {
        summary->tenants.items[i].active = summary->tenants.items[i].queued = 0;
    }
    for (const kvr_link *link = open->first; link; link = link->next) {
        const kvr_record *record = KVR_OWNER(link, kvr_record, link);
        kvr_tenant_totals *tenant = tenant_of(summary, record, now_s);
        ++*(is_queued(link) ? &queued : &active);
        longest_s = fmax(longest_s, now_s - record->held_since_s);
        if (tenant) {
            ++*(is_queued(link) ? &tenant->queued : &tenant->active);
        }
    }
    kvr_json_put_u64(kvr_json_key(out, "active"), active);
    kvr_json_put_u64(kvr_json_key(out, "queued"), queued);
    kvr_json_put_rounded(kvr_json_key(out, "longest_wait_s"), longest_s, 3);
}

void kvr_summary_write(kvr_summary *summary, const kvr_list *open, double now_s, kvr_buf *out) {
    write_open(summary, open, now_s, out);
    write_percentiles(&summary->ttft, now_s, kvr_json_key(out, "ttft_s"));
    write_percentiles(&summary->latency, now_s, kvr_json_key(out, "latency_s"));
    kvr_json_open(kvr_json_key(out, "tenants"), '[');
    for (size_t i = 0; i < summary->tenants.count; i++) {
        write_tenant(&summary->tenants.items[i], out);
    }
    kvr_json_close(out, ']');
}
