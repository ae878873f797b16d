/* history.h: the last ten minutes of the proxy's hits, so that the status page opens on a chart. */
#ifndef KVR_STATUS_HISTORY_H
#define KVR_STATUS_HISTORY_H

#include "core/base/buf.h"

enum { KVR_HISTORY_SAMPLES = 600 };

/* Totals since the start, over the requests for which the engine reported its hit. */
typedef struct {
    double time_s;
    uint64_t requests;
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
