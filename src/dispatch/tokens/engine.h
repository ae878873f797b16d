/* engine.h: what this folder keeps for each engine. Zeroed, nothing has happened. */
#ifndef KVR_DISPATCH_TOKENS_ENGINE_H
#define KVR_DISPATCH_TOKENS_ENGINE_H

#include "core/base/log.h"
#include "dispatch/paths.h"
#include "dispatch/tokens/options.h"

typedef struct {
    unsigned open_calls;
    unsigned late_calls; /* in a row */
    double rests_until_s;
    double no_render_until_s[KVR_API_BY_LOAD];
} kvr_tokenizer_health;

/* The latest predicted hits, and how much of them failed to come. */
typedef struct {
    unsigned requests;
    double predicted_tokens;
    double guessed_tokens;
    double missing_tokens;
    unsigned bad_windows; /* in a row */
} kvr_shortfall;

typedef struct {
    kvr_hit_totals totals;
    bool is_in_usage[KVR_API_BY_LOAD]; /* replies of this API have had a count of cached tokens */
    kvr_shortfall shortfall;
    const char *warning; /* NULL, or static */
    kvr_limiter warning_limiter;
} kvr_engine_hits;

#endif
