/* usage.h: what a reply says of itself, picked from its bytes as they pass.
 *
 * It looks for a few keys rather than parsing, so it holds nothing back and needs no more memory
 * for a long reply. The model's words cannot pose as a key, since their quotes are escaped. */
#ifndef KVR_DISPATCH_USAGE_H
#define KVR_DISPATCH_USAGE_H

#include "dispatch/paths.h"

enum { KVR_USAGE_TAIL_BYTES = 160, KVR_MAX_RESPONSE_ID_BYTES = 128 };

/* The counts are NaN while unknown. */
typedef struct {
    kvr_api api;
    double input_tokens;
    double output_tokens;
    double cached_tokens;
    double created_tokens; /* /v1/messages leaves these and the cached ones out of the input */
    uint64_t piece_count;
    bool has_error;     /* a stream has had an error event */
    bool has_ending;    /* the event that ends a stream has come */
    uint64_t id_digest; /* of a response's id; 0 until that has come */
    size_t tail_size;   /* 0 at the start of a line */
    char tail[KVR_USAGE_TAIL_BYTES];
} kvr_usage_scan;

void kvr_usage_start(kvr_usage_scan *usage, kvr_api api);

/* Only `piece_count` depends on how the reply is cut into pieces. */
void kvr_usage_read(kvr_usage_scan *usage, kvr_text piece);

/* The whole prompt's length, or NaN. */
double kvr_usage_prompt_tokens(const kvr_usage_scan *usage);

uint64_t kvr_response_id_digest(kvr_text id);

#endif
