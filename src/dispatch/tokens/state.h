/* state.h: what this folder keeps in dispatch, in a ticket and in a leg. */
#ifndef KVR_DISPATCH_TOKENS_STATE_H
#define KVR_DISPATCH_TOKENS_STATE_H

#include "dispatch/memo.h"
#include "dispatch/upstream.h"

/* Why a request went without tokens that might have placed it better. */
typedef enum {
    KVR_NOT_BLIND,
    KVR_BLIND_ONE_WORKER,
    KVR_BLIND_PINNED,
    KVR_BLIND_NO_EVENTS,
    KVR_BLIND_NEVER_ASKS,
    KVR_BLIND_MEDIA,
    KVR_BLIND_EXTRA_KEY,
    KVR_BLIND_UNREADABLE_BODY,
    KVR_BLIND_NO_TOKENIZER,
    KVR_BLIND_NEEDS_RENDER,
    KVR_BLIND_TOKENIZER_BUSY, /* from here on, a tokenizer was at fault */
    KVR_BLIND_TOKENIZER_TIMEOUT,
    KVR_BLIND_TOKENIZER_FAILED,
    KVR_BLIND_COUNT
} kvr_blindness;

/* What placed a request. */
typedef enum {
    KVR_FROM_RENDER,
    KVR_FROM_TOKENIZE,
    KVR_FROM_MEMORY, /* one of those two, for an equal request */
    KVR_FROM_IDS,    /* the prompt was token ids */
    KVR_FROM_LEARNED,
    KVR_FROM_GUESSED,
    KVR_FROM_NEW,  /* none of its text was known, and there was no need to ask */
    KVR_FROM_LOAD, /* it has no prompt */
    KVR_FROM_COUNT
} kvr_token_source;

/* Why a tokenizer was called: a kvr_ask_reason, where KVR_ASK_NO means that it has no digest; or
 * this. */
enum { KVR_ASK_BEHIND = KVR_ASK_LAYOUT + 1, KVR_ASK_COUNT };

typedef struct {
    kvr_memo recent;    /* the tokens of recent requests */
    kvr_memo unmatched; /* by reservation: an ended leg or its observed hit, whichever came first */
    kvr_list behind;    /* of kvr_behind_call */
    size_t behind_bytes;
    uint64_t seed;
    double started_s; /* `recent` is forgotten at intervals from then */
    size_t tokenizer_turn;

    uint64_t blind[KVR_BLIND_COUNT];
    uint64_t asks[KVR_ASK_COUNT];
    uint64_t tokenizations[KVR_FROM_MEMORY + 1];
    uint64_t behind_failures;
    uint64_t replaced_tags;
    kvr_histogram waits_s[KVR_FROM_COUNT];
    kvr_hit_totals hits;
    kvr_limiter blind_limiters[KVR_BLIND_COUNT];
    kvr_limiter behind_limiter;
    kvr_limiter tag_limiter;
} kvr_token_state;

/* One call to an engine's /render or /tokenize. Zeroed, there is none. */
typedef struct {
    kvr_upstream *upstream;
    kvr_token_source source;
    const kvr_path *path; /* of the client's request */
    kvr_buf headers;
    kvr_buf body; /* empty if the client's will do */
    kvr_http_fetch *fetch;
} kvr_tokenizer_call;

typedef struct kvr_behind_call kvr_behind_call;

/* How one request is matched. Zeroed, that has not begun. */
typedef struct {
    double began_s;
    bool is_settled; /* it can be placed */
    bool is_counted;
    kvr_token_source source;
    kvr_blindness blindness;
    kvr_digest *digest;   /* NULL unless it is learned from */
    bool has_own_session; /* the engine gets the client's session id, and so no tag */
    uint64_t memo_key;
    unsigned failures;
    kvr_tokenizer_call call;
    kvr_behind_call *behind;
    bool has_asked_behind;
} kvr_token_job;

/* What a decision predicted for one leg. */
typedef struct {
    bool is_estimate; /* the prompt's length came from its text */
    bool is_comparable;
    double prompt_tokens;
    double best_tokens;
    double predicted_tokens;
    double guessed_tokens; /* of those */
} kvr_leg_hit;

#endif
