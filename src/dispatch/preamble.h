/* preamble.h: finds where a stream's real output starts. What comes before says nothing of the
 * answer, so a request that has had only that can still move to another engine. */
#ifndef KVR_DISPATCH_PREAMBLE_H
#define KVR_DISPATCH_PREAMBLE_H

#include "core/base/buf.h"

/* Zeroed, it is at the start of a stream. */
typedef struct {
    bool has_output;
    int error_status; /* 0, or that of an error event that came before any output */
    enum { KVR_SSE_UNNAMED, KVR_SSE_PREAMBLE, KVR_SSE_ERROR } event;
    kvr_buf line; /* the last one, while it is incomplete */
} kvr_preamble;

/* Reads server-sent events until there is output or an error. Bytes that could be the start of
 * output count as output, so that output never waits for the rest of its line. */
void kvr_preamble_read(kvr_preamble *preamble, kvr_text piece);

void kvr_preamble_free(kvr_preamble *preamble);

#endif
