/* trace.h: the requests to replay, with block ids in place of text. */
#ifndef KVR_SIM_TRACE_H
#define KVR_SIM_TRACE_H

#include <stdio.h>

#include "core/base/array.h"
#include "kvroute.h"

enum {
    KVR_MAX_TRACE_REQUESTS = 1 << 24,
    KVR_MAX_TRACE_BLOCKS = 1 << 28, /* over all its requests */
    KVR_MAX_TRACE_LINE_BYTES = 64 << 20,
    KVR_MAX_OUTPUT_TOKENS = 1 << 24
};

typedef struct {
    double time_s; /* from the first request */
    uint32_t prompt_tokens;
    uint32_t output_tokens;
    uint32_t first_block; /* where the ids of its whole blocks start in `blocks` */
    uint32_t session;     /* 0 for none */
    uint32_t order;       /* in which it was added, which settles ties in time */
} kvr_trace_request;

/* Zeroed, it is empty. */
typedef struct {
    uint32_t block_size;
    KVR_ARRAY(kvr_trace_request) requests; /* in order of time */
    KVR_ARRAY(uint32_t) blocks;
} kvr_trace;

/* Reads JSON lines in Mooncake's form. The error names the file and the line. Whatever the result,
 * free the trace. */
kvr_status kvr_trace_read(kvr_trace *trace, FILE *file, const char *name, kvr_error *error);

/* Puts the requests, one or more, in order of time, and makes the first time 0. */
void kvr_trace_sort(kvr_trace *trace);

void kvr_trace_free(kvr_trace *trace);

#endif
