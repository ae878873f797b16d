/* load_report.h: what replicas tell each other of the load that they have booked. It is text:
 *
 *   kvroute-load 1 SENDER hello|all|some
 *   INSTANCE RANK REQUESTS TOKENS PREFILL_TOKENS
 *   ...
 *
 * The figures are totals, never differences, so a lost report leaves no lasting error. */
#ifndef KVR_HA_SHARED_LOAD_LOAD_REPORT_H
#define KVR_HA_SHARED_LOAD_LOAD_REPORT_H

#include "core/base/array.h"
#include "core/base/buf.h"

typedef enum {
    KVR_REPORT_HELLO, /* as the next, and it asks the others for theirs */
    KVR_REPORT_ALL,   /* a rank that it omits has no load */
    KVR_REPORT_SOME   /* a rank that it omits has not changed */
} kvr_report_kind;

typedef struct {
    uint64_t instance_id;
    uint32_t dp_rank;
    kvr_load load;
} kvr_booked_load;

/* Zeroed, it is empty. Its owner frees `ranks.items`. */
typedef struct {
    uint64_t sender;
    kvr_report_kind kind;
    KVR_ARRAY(kvr_booked_load) ranks;
} kvr_load_report;

void kvr_load_report_write(const kvr_load_report *report, kvr_buf *out);

/* Replaces `report`. False unless all of `text` is valid, with at most KVR_MAX_WORKERS ranks and no
 * figure of 2^48 or more, so that sums of figures cannot overflow. */
bool kvr_load_report_read(kvr_load_report *report, kvr_text text);

#endif
