#include "dispatch/reply_scan.h"

#include <math.h>

#include "core/base/text.h"

void kvr_reply_scan_start(kvr_reply_scan *scan, kvr_api api, int status, kvr_text content_type,
                          bool is_unframed) {
    *scan = (kvr_reply_scan){.status = status,
                             .is_stream = kvr_text_starts(content_type, "text/event-stream"),
                             .is_unframed = is_unframed};
    kvr_usage_start(&scan->usage, api);
}

void kvr_reply_scan_read(kvr_reply_scan *scan, kvr_text piece) {
    if (scan->status >= 400) {
        return;
    }
    kvr_usage_read(&scan->usage, piece);
    if (!scan->is_stream) {
        scan->has_output = true;
    } else if (!scan->has_output) {
        kvr_preamble_read(&scan->preamble, piece);
        scan->has_output = scan->preamble.has_output;
        scan->error_status = scan->preamble.error_status;
    }
    if (scan->is_stream && scan->has_output && scan->usage.has_error) {
        scan->error_status = 500; /* the engine had accepted the request */
    }
}

void kvr_reply_scan_free(kvr_reply_scan *scan) {
    kvr_preamble_free(&scan->preamble);
}

kvr_port_report kvr_reply_scan_report(const kvr_reply_scan *scan, kvr_port_report_type type,
                                      uint32_t leg) {
    const kvr_usage_scan *usage = &scan->usage;
    bool is_whole = scan->is_stream && scan->has_output && usage->has_ending;
    kvr_port_report report = {.type = type == KVR_REPORT_CANCEL && is_whole ? KVR_REPORT_LEG_DONE
                                                                            : type,
                              .leg = leg,
                              .status = scan->status,
                              .error_status = scan->error_status,
                              .is_stream = scan->is_stream,
                              .response_digest = usage->id_digest,
                              .usage = {NAN, NAN, NAN, usage->piece_count}};
    if (scan->status > 0) {
        report.usage = (kvr_reply_usage){kvr_usage_prompt_tokens(usage), usage->cached_tokens,
                                         usage->output_tokens, usage->piece_count};
    }
    if (type == KVR_REPORT_LEG_DONE && scan->is_stream && scan->is_unframed && !usage->has_ending &&
        scan->error_status == 0) {
        report.end = KVR_LEG_BROKEN;
        report.failure = "its stream was cut short";
    }
    return report;
}
