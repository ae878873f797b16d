/* trace.h: recording traffic in the form that `kvroute sim` reads: lengths and block ids. The
 * ids are hashes under a key that is never written down, so no text can be had or confirmed from
 * them.
 */
#ifndef KVR_DISPATCH_TRACE_H
#define KVR_DISPATCH_TRACE_H

#include "dispatch/record.h"

enum { KVR_TRACE_BLOCK_TOKENS = 64 };

typedef struct {
    uint64_t key;
    /* Cut the text even where there are tokens. Set it if only some requests have tokens, since ids
     * of the two kinds share no prefix. */
    bool by_text;
} kvr_trace_options;

/* Starts `record->trace_line`, with the prompt's ids. */
void kvr_trace_begin(const kvr_trace_options *options, kvr_record *record,
                     const kvr_request *request);

/* Completes that line for a record that has ended. False if it has none, or no engine served it. */
bool kvr_trace_end(kvr_record *record);

#endif
