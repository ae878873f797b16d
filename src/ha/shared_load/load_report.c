#include "ha/shared_load/load_report.h"

#include "core/base/bounds.h"
#include "core/base/cut.h"

static const char *const KIND_NAMES[] = {"hello", "all", "some"};
static const uint64_t MAX_FIGURE = ((uint64_t)1 << 48) - 1;

static void put_number(kvr_buf *out, uint64_t value, char end) {
    kvr_buf_put_u64(out, value);
    kvr_buf_add(out, &end, 1);
}

void kvr_load_report_write(const kvr_load_report *report, kvr_buf *out) {
    kvr_buf_puts(out, "kvroute-load 1 ");
    put_number(out, report->sender, ' ');
    kvr_buf_puts(out, KIND_NAMES[report->kind]);
    kvr_buf_puts(out, "\n");
    for (size_t i = 0; i < report->ranks.count; i++) {
        const kvr_booked_load *rank = &report->ranks.items[i];
        put_number(out, rank->instance_id, ' ');
        put_number(out, rank->dp_rank, ' ');
        put_number(out, rank->load.active_requests, ' ');
        put_number(out, rank->load.active_tokens, ' ');
        put_number(out, rank->load.pending_prefill_tokens, '\n');
    }
}

/* Absent unless `end` follows it, so that a report that was cut short is noticed. */
static kvr_text take_word(kvr_text *rest, char end) {
    kvr_text word = kvr_text_cut(rest, end);
    return rest->data ? word : (kvr_text){0};
}

static bool take_number(kvr_text *rest, char end, uint64_t max, uint64_t *value) {
    return kvr_text_to_u64(take_word(rest, end), value) && *value <= max;
}

static bool take_kind(kvr_text *rest, kvr_report_kind *kind) {
    kvr_text word = take_word(rest, '\n');
    for (size_t i = 0; i < KVR_COUNT(KIND_NAMES); i++) {
        if (kvr_text_is(word, KIND_NAMES[i])) {
            *kind = (kvr_report_kind)i;
            return true;
        }
    }
    return false;
}

static bool take_rank(kvr_text *rest, kvr_booked_load *rank) {
    uint64_t dp_rank = 0;
    bool ok = take_number(rest, ' ', UINT64_MAX, &rank->instance_id) &&
              take_number(rest, ' ', UINT32_MAX, &dp_rank) &&
              take_number(rest, ' ', MAX_FIGURE, &rank->load.active_requests) &&
              take_number(rest, ' ', MAX_FIGURE, &rank->load.active_tokens) &&
              take_number(rest, '\n', MAX_FIGURE, &rank->load.pending_prefill_tokens);
    rank->dp_rank = (uint32_t)dp_rank;
    return ok;
}

bool kvr_load_report_read(kvr_load_report *report, kvr_text text) {
    report->ranks.count = 0;
    bool ok = kvr_text_is(take_word(&text, ' '), "kvroute-load") &&
              kvr_text_is(take_word(&text, ' '), "1") &&
              take_number(&text, ' ', UINT64_MAX, &report->sender) &&
              take_kind(&text, &report->kind);
    while (ok && text.size > 0) {
        kvr_booked_load rank = {0};
        ok = report->ranks.count < KVR_MAX_WORKERS && take_rank(&text, &rank) &&
             KVR_PUSH(report->ranks, rank);
    }
    return ok;
}
