/* internal.h: what the files of this folder share. */
#ifndef KVR_DISPATCH_TOKENS_INTERNAL_H
#define KVR_DISPATCH_TOKENS_INTERNAL_H

#include "dispatch/tokens/tokens.h"

/* ---- tagging.c ---- */

/* Gives the ticket a digest, unless its stores could not teach where its text lies. */
void kvr_tagging_begin(kvr_ticket *ticket, kvr_text lora_name);

/* Sends the leg's tag, and keeps a client's value from passing for one. */
void kvr_tagging_edit_leg(kvr_ticket *ticket, const kvr_leg *leg, kvr_leg_draft *draft);

/* ---- tokenizer.c ---- */

/* Why tokens could not help the request on this pool, or KVR_NOT_BLIND if they could. */
kvr_blindness kvr_tokenizer_obstacle(const kvr_ticket *ticket, const kvr_model_pool *pool);

/* Chooses an engine that gives the request's true tokens, and writes the call; or says why not. */
kvr_blindness kvr_tokenizer_prepare(kvr_tokenizer_call *call, kvr_ticket *ticket,
                                    const kvr_model_pool *pool);

/* `body` is the client's, and must last. False if memory ran out, and then no callback follows. */
bool kvr_tokenizer_send(kvr_tokenizer_call *call, kvr_text body, double timeout_s,
                        kvr_http_callback callback, void *context);

typedef enum {
    KVR_TOKENIZED,
    KVR_TOKENIZER_LATE,
    KVR_TOKENIZER_REFUSED,
    KVR_TOKENIZER_MISSING /* another engine or route could do better */
} kvr_tokenizer_result;

/* Call it from the callback. It replaces the content of `tokens`. */
kvr_tokenizer_result kvr_tokenizer_read(kvr_tokenizer_call *call, const kvr_http_response *response,
                                        kvr_tokens *tokens);

/* Cancels the call if it is running, and zeroes it. */
void kvr_tokenizer_close(kvr_tokenizer_call *call);

/* ---- behind.c ---- */

/* Keeps a copy of the request, if it may turn out that no store teaches its text. */
void kvr_behind_prepare(kvr_ticket *ticket, const kvr_fleet_rank *rank);

/* Makes the call, if there is such a copy and that has turned out. */
void kvr_behind_send_if_due(kvr_ticket *ticket);

/* Frees the ticket's digest, or leaves it to a call that is still running. */
void kvr_behind_end(kvr_ticket *ticket);

void kvr_behind_cancel_all(kvr_dispatch *dispatch);

/* ---- hits.c ---- */

/* The router's kvr_observe_fn. */
void kvr_hit_observe(void *context, const kvr_observation *observation);

/* ---- series.c ---- */

void kvr_token_series_start(kvr_token_state *state);

/* Settles which source placed the request, just after a decision, and counts the first. */
void kvr_token_series_add_placement(kvr_ticket *ticket);

#endif
