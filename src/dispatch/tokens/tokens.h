/* tokens.h: how a request is matched to the caches, and whether the predicted hit came.
 *
 *   seek.c       chooses between what was learned and asking a tokenizer first
 *   tagging.c    gives the request its digest, and each leg its tag
 *   tokenizer.c  one call to /render or /tokenize
 *   behind.c     such a call behind the request, for the sake of its next turn
 *   hits.c       holds predictions to the hits that engines report or that their events show
 *   series.c     names, counts and metrics */
#ifndef KVR_DISPATCH_TOKENS_TOKENS_H
#define KVR_DISPATCH_TOKENS_TOKENS_H

#include "dispatch/ticket.h"

void kvr_tokens_start(kvr_dispatch *dispatch);
void kvr_tokens_stop(kvr_dispatch *dispatch);

/* Returns true once the request can be placed. After false, the ticket is woken to call again. */
bool kvr_tokens_seek(kvr_ticket *ticket, const kvr_model_pool *pool, kvr_text lora_name);

/* Adds the tokens and the text to a prompt that has its model, adapter and salt. */
void kvr_tokens_describe(kvr_ticket *ticket, kvr_job_prompt *prompt);

/* Runs for each leg as it is sent. */
void kvr_tokens_edit_leg(kvr_ticket *ticket, kvr_leg *leg, kvr_leg_draft *draft);

/* Runs at a leg's first output, or at a prefill leg's success. The request's body may be gone. */
void kvr_tokens_on_prefill(kvr_ticket *ticket, kvr_leg *leg);

/* Runs for every ticket, after its job has ended. */
void kvr_tokens_end(kvr_ticket *ticket);

void kvr_tokens_write_totals(const kvr_dispatch *dispatch, kvr_prom *prom);

/* The names of the headers that kvr_hit_put_headers writes. */
#define KVR_HIT_HEADERS "x-kvroute-cached-tokens", "x-kvroute-guessed-tokens", "x-kvroute-tokens"

/* Notes what the decision predicts, as the leg is booked. */
void kvr_hit_expect(kvr_ticket *ticket, kvr_leg *leg, const kvr_decision *decision);

void kvr_hit_put_headers(const kvr_ticket *ticket, const kvr_leg *leg, kvr_buf *lines);

/* Compares the prediction with `leg->report`, just before a sent leg's reservation is released. The
 * request's body may be gone. Returns the engine's hit, or NaN. */
double kvr_hit_settle(kvr_ticket *ticket, kvr_leg *leg, kvr_try outcome);

#endif
