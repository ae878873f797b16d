/* trace.h: recording traffic in the form that `kvroute sim` reads: lengths and block ids. The ids
 * are hashes under a key that is never written down, so no text can be had or confirmed from them.
 */
#ifndef KVR_PROXY_TRACE_H
#define KVR_PROXY_TRACE_H

#include "base/buf.h"

enum { KVR_TRACE_BLOCK_TOKENS = 64, KVR_MAX_TRACE_BACKLOG_BYTES = 16 << 20 };

typedef struct kvr_trace kvr_trace;

/* Appends to the file. NULL on failure. */
kvr_trace *kvr_trace_open(const char *path, uint64_t key, kvr_error *error);

/* Accepts NULL. */
void kvr_trace_close(kvr_trace *trace);

/* Replaces `line` with all but the end of a request's line. */
void kvr_trace_describe(const kvr_trace *trace, const kvr_request *request, double arrived_s,
                        kvr_buf *line);

/* Queues a line from kvr_trace_describe. */
void kvr_trace_add(kvr_trace *trace, const kvr_buf *line, uint64_t output_tokens);

/* Writes what the file takes without waiting. */
void kvr_trace_flush(kvr_trace *trace);

/* Lines lost because the file fell too far behind. */
uint64_t kvr_trace_dropped(const kvr_trace *trace);

#endif
