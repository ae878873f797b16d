/* reply_scan.h: follows an engine's reply as it passes, for a port's reports. Any thread may use
 * it. */
#ifndef KVR_DISPATCH_REPLY_SCAN_H
#define KVR_DISPATCH_REPLY_SCAN_H

#include "dispatch/port.h"
#include "dispatch/preamble.h"
#include "dispatch/usage.h"

typedef struct {
    int status;
    bool is_stream;
    /* The reply is a success, and a stream has gone past its preamble: comments, a role-only
     * chunk, `message_start` and the like. */
    bool has_output;
    int error_status; /* 0, or that of a stream's error event */
    bool is_unframed;
    kvr_preamble preamble;
    kvr_usage_scan usage; /* `has_ending` says that a stream's last event has come */
} kvr_reply_scan;

/* `is_unframed` says that only the connection's close ends the body. */
void kvr_reply_scan_start(kvr_reply_scan *scan, kvr_api api, int status, kvr_text content_type,
                          bool is_unframed);
void kvr_reply_scan_read(kvr_reply_scan *scan, kvr_text piece);

/* Accepts a zeroed scan, as does kvr_reply_scan_report. */
void kvr_reply_scan_free(kvr_reply_scan *scan);

/* A report with all that the reply has shown so far. A CANCEL after a stream's last event becomes a
 * LEG_DONE, since clients close their connection there. */
kvr_port_report kvr_reply_scan_report(const kvr_reply_scan *scan, kvr_port_report_type type,
                                      uint32_t leg);

#endif
