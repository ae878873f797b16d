/* options.h: what the daemon sets, and reads, of how requests get their tokens. */
#ifndef KVR_DISPATCH_TOKENS_OPTIONS_H
#define KVR_DISPATCH_TOKENS_OPTIONS_H

#include <stdint.h>

typedef enum {
    KVR_TOKENS_LEARN, /* tag requests, and ask a tokenizer only where tags cannot serve */
    KVR_TOKENS_ASK,   /* ask before each request, and send no tag */
    KVR_TOKENS_NEVER  /* tag requests, and never ask */
} kvr_token_mode;

/* Zero is the default of each. */
typedef struct {
    kvr_token_mode mode;
    double tokenize_s;      /* how long a request waits for its tokens; 1 */
    uint64_t learned_bytes; /* as for kvr_router_set_learned_bytes */
} kvr_token_options;

/* Tokens of the requests whose hit is known, from the engine's reply or else from its events. */
typedef struct {
    uint64_t requests;
    uint64_t prompt_tokens;
    uint64_t best_tokens;      /* cached on the best candidate, guesses included */
    uint64_t predicted_tokens; /* on the chosen one */
    uint64_t reported_tokens;
    uint64_t observed_tokens; /* of every request whose stores showed its hit */
} kvr_hit_totals;

#endif
