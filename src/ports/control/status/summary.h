/* summary.h: what the status page says of recent traffic: totals, latencies and tenants. */
#ifndef KVR_PORTS_CONTROL_STATUS_SUMMARY_H
#define KVR_PORTS_CONTROL_STATUS_SUMMARY_H

#include "core/base/table.h"
#include "dispatch/record.h"

enum { KVR_SUMMARY_TIMES = 1024, KVR_SUMMARY_TENANTS = 256 };

/* Since the start. */
typedef struct {
    uint64_t ended;
    uint64_t failed;              /* by an engine */
    uint64_t refused;             /* by kvroute or its policy */
    uint64_t streams;             /* that had a first output */
    double ttft_s;                /* their sum */
    uint64_t route_prompt_tokens; /* these three are of the calls of POST /route */
    uint64_t route_best_tokens;
    uint64_t route_predicted_tokens;
} kvr_request_totals;

/* The last few of one kind of duration, and when each was taken. */
typedef struct {
    double taken_s[KVR_SUMMARY_TIMES];
    float seconds[KVR_SUMMARY_TIMES];
    uint64_t added;
} kvr_recent_times;

typedef struct {
    char *name;
    double seen_s;
    uint64_t requests;
    uint64_t failed;
    uint64_t refused;
    double prompt_tokens;
    double output_tokens;
    uint64_t active; /* these two are counted anew for each reply */
    uint64_t queued;
} kvr_tenant_totals;

/* Zeroed, it is empty. Once `tenants` is full, a new one replaces the least recently seen. */
typedef struct {
    kvr_request_totals totals;
    kvr_recent_times ttft;
    kvr_recent_times latency;
    KVR_ARRAY(kvr_tenant_totals) tenants;
    kvr_table positions; /* in `tenants`, by the hash of a name */
} kvr_summary;

void kvr_summary_free(kvr_summary *summary);

/* Counts a request that has ended. */
void kvr_summary_add(kvr_summary *summary, const kvr_record *record);

/* Appends its members to an open JSON object. `open` is from kvr_decisions_open. */
void kvr_summary_write(kvr_summary *summary, const kvr_list *open, double now_s, kvr_buf *out);

#endif
