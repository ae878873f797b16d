/* history.h: the last ten minutes of traffic, so that the status page opens on its charts. */
#ifndef KVR_PORTS_CONTROL_STATUS_HISTORY_H
#define KVR_PORTS_CONTROL_STATUS_HISTORY_H

#include "ports/control/status/summary.h"

enum { KVR_HISTORY_SAMPLES = 600 };

/* Totals since the start. */
typedef struct {
    double time_s;
    kvr_request_totals all;
    uint64_t requests; /* this and the rest are of the proxied requests whose hit is known */
    uint64_t prompt_tokens;
    uint64_t best_tokens;
    uint64_t predicted_tokens;
    uint64_t reported_tokens;
} kvr_sample;

/* Zeroed, it is empty. */
typedef struct {
    kvr_sample samples[KVR_HISTORY_SAMPLES];
    uint64_t added;
} kvr_history;

/* Call it once a second. */
void kvr_history_add(kvr_history *history, kvr_sample sample);

/* Appends a JSON array, oldest first, of objects with `age_s` and the totals above. */
void kvr_history_write(const kvr_history *history, double now_s, kvr_buf *out);

#endif
