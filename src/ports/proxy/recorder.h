/* recorder.h: recording traffic in the form that `kvroute sim` reads: lengths and block ids. The
 * ids are hashes under a key that is never written down, so no text can be had or confirmed from
 * them.
 */
#ifndef KVR_PROXY_RECORDER_H
#define KVR_PROXY_RECORDER_H

#include "core/base/buf.h"

enum { KVR_TRACE_BLOCK_TOKENS = 64, KVR_MAX_TRACE_BACKLOG_BYTES = 16 << 20 };

typedef struct kvr_recorder kvr_recorder;

/* Appends to the file. NULL on failure. */
kvr_recorder *kvr_recorder_open(const char *path, uint64_t key, kvr_error *error);

/* Accepts NULL. */
void kvr_recorder_close(kvr_recorder *recorder);

/* Replaces `line` with all but the end of a request's line. */
void kvr_recorder_describe(const kvr_recorder *recorder, const kvr_request *request,
                           double arrived_s, kvr_buf *line);

/* Queues a line from kvr_recorder_describe. */
void kvr_recorder_add(kvr_recorder *recorder, const kvr_buf *line, uint64_t output_tokens);

/* Writes what the file takes without waiting. */
void kvr_recorder_flush(kvr_recorder *recorder);

/* Lines lost because the file fell too far behind. */
uint64_t kvr_recorder_dropped(const kvr_recorder *recorder);

#endif
