/* hits.c: holds each predicted hit to the real one. That is the figure in the engine's reply, or
 * else the one that the request's stores showed, which can come before or after the reply's end. */
#include <math.h>

#include "core/base/clock.h"
#include "dispatch/tokens/internal.h"

/* An eviction between the choice and the prefill costs a hit now and then. It takes two windows in
 * a row, each missing a quarter of what was predicted, to raise the warning. */
enum { WINDOW_REQUESTS = 10, BAD_WINDOWS = 2, TOLERATED_PERCENT = 25 };

/* The end of a guess from text may lie in a block that the engine never filled. */
enum { LOOSE_TOKENS = 32 };

enum { WORST_OVERESTIMATE = 8 }; /* of a prompt's tokens, from its bytes */

/* ---- Predicting ---- */

/* What the engine could serve: it reuses whole blocks, and always computes the last token. */
static double usable(const kvr_candidate *candidate, uint32_t prompt_tokens, uint32_t block_size) {
    double most = prompt_tokens > 0 ? prompt_tokens - 1 : 0;
    double held = fmin(candidate->cached_tokens + candidate->guessed_tokens, most);
    double whole = floor(held / block_size) * block_size;
    /* A hybrid model's hit may end inside a block. */
    return candidate->cached_tokens <= most ? fmax(whole, candidate->cached_tokens) : whole;
}

void kvr_hit_expect(kvr_ticket *ticket, kvr_leg *leg, const kvr_decision *decision) {
    const kvr_candidate *chosen = decision->chosen;
    const kvr_candidate *best = chosen;
    for (uint32_t i = 0; i < decision->candidate_count; i++) {
        const kvr_candidate *other = &decision->candidates[i];
        if (other->cached_tokens + other->guessed_tokens >
            best->cached_tokens + best->guessed_tokens) {
            best = other;
        }
    }
    kvr_worker_info info;
    kvr_worker_get_info(chosen->worker, &info);
    uint32_t block_size = KVR_MAX(info.block_size, 1);
    double predicted_tokens = usable(chosen, decision->prompt_tokens, block_size);
    /* The engine's figure for a list or a continued response covers other tokens than these. */
    bool is_whole = ticket->body.prompt_count < 2 && !ticket->body.response_id.data;
    leg->hit = (kvr_leg_hit){
        .is_estimate = ticket->prompt.prompt.token_count == 0,
        .is_comparable = decision->prompt_tokens > 0 && is_whole,
        .prompt_tokens = decision->prompt_tokens,
        .best_tokens = fmax(usable(best, decision->prompt_tokens, block_size), predicted_tokens),
        .predicted_tokens = predicted_tokens,
        .guessed_tokens = fmax(predicted_tokens - chosen->cached_tokens, 0)};
    kvr_token_series_add_placement(ticket);
}

void kvr_hit_put_headers(const kvr_ticket *ticket, const kvr_leg *leg, kvr_buf *lines) {
    kvr_http_put_number(lines, "x-kvroute-cached-tokens",
                        (uint64_t)(leg->hit.predicted_tokens - leg->hit.guessed_tokens));
    kvr_http_put_number(lines, "x-kvroute-guessed-tokens", (uint64_t)leg->hit.guessed_tokens);
    kvr_buf_puts(lines, "x-kvroute-tokens: ");
    kvr_buf_puts(lines, ticket->record->token_source);
    kvr_buf_puts(lines, ";wait_ms=");
    kvr_buf_put_u64(lines, (uint64_t)ceil(ticket->record->tokenize_s * 1e3));
    kvr_buf_puts(lines, "\r\n");
}

/* ---- Comparing ---- */

static void judge_window(kvr_upstream *upstream) {
    kvr_engine_hits *hits = &upstream->hits;
    kvr_shortfall window = hits->shortfall;
    double missing_percent = 100 * window.missing_tokens / window.predicted_tokens;
    unsigned bad_windows = missing_percent > TOLERATED_PERCENT ? window.bad_windows + 1 : 0;
    hits->shortfall = (kvr_shortfall){.bad_windows = bad_windows};
    hits->warning = NULL;
    if (bad_windows < BAD_WINDOWS) {
        return;
    }
    hits->warning =
        2 * window.guessed_tokens > window.predicted_tokens
            ? "over-prediction: the engine reports fewer cached tokens than were guessed. Give it "
              "KV events and a tokenizer, or shorten the life of guesses"
            : "over-prediction: the engine reports fewer cached tokens than its events promise. "
              "Check that the event endpoint is this engine's, that all engines of the model have "
              "one chat template, and the worker's options for this kind of model";
    kvr_log_limited(&hits->warning_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "%s: %s (%.0f%% of the predicted tokens were missed)", upstream->name,
                    hits->warning, missing_percent);
}

static void add_to(kvr_hit_totals *totals, const kvr_leg_hit *hit, double real_tokens) {
    totals->requests++;
    totals->prompt_tokens += (uint64_t)fmax(hit->prompt_tokens, real_tokens);
    totals->best_tokens += (uint64_t)hit->best_tokens;
    totals->predicted_tokens += (uint64_t)hit->predicted_tokens;
    totals->reported_tokens += (uint64_t)real_tokens;
}

static void compare(kvr_dispatch *dispatch, kvr_upstream *upstream, const kvr_leg_hit *hit,
                    double real_tokens) {
    add_to(&upstream->hits.totals, hit, real_tokens);
    add_to(&dispatch->tokens.hits, hit, real_tokens);
    if (hit->predicted_tokens < 1) {
        return;
    }
    kvr_shortfall *window = &upstream->hits.shortfall;
    window->predicted_tokens += hit->predicted_tokens;
    window->guessed_tokens += hit->guessed_tokens;
    double owed_tokens = hit->predicted_tokens - fmin(hit->guessed_tokens, LOOSE_TOKENS);
    window->missing_tokens += fmax(owed_tokens - real_tokens, 0);
    if (++window->requests == WINDOW_REQUESTS) {
        judge_window(upstream);
    }
}

/* ---- Hits that the stores showed ---- */

/* An entry of `unmatched` is one of these or a kvr_observation. */
typedef struct {
    kvr_leg_hit hit;
    uint64_t record_id;
} ended_leg;

_Static_assert(sizeof(ended_leg) != sizeof(kvr_observation), "entries are told apart by size");

/* Stores do not show what came from slower tiers, so that leaves the prediction too. */
static void compare_observed(kvr_dispatch *dispatch, kvr_upstream *upstream, kvr_leg_hit hit,
                             const kvr_observation *observation) {
    double unseen_tokens = fmax(hit.predicted_tokens - observation->predicted_tokens, 0);
    hit.predicted_tokens -= unseen_tokens;
    hit.best_tokens -= unseen_tokens;
    hit.guessed_tokens = fmin(hit.guessed_tokens, hit.predicted_tokens);
    compare(dispatch, upstream, &hit, observation->observed_tokens);
}

void kvr_hit_observe(void *context, const kvr_observation *observation) {
    kvr_dispatch *dispatch = context;
    kvr_memo *unmatched = &dispatch->tokens.unmatched;
    const kvr_fleet_rank *rank = kvr_worker_context(observation->worker);
    kvr_upstream *upstream =
        rank ? kvr_upstream_hold(dispatch->options.base, rank->instance) : NULL;
    if (!upstream) {
        return;
    }
    upstream->hits.totals.observed_tokens += observation->observed_tokens;
    dispatch->tokens.hits.observed_tokens += observation->observed_tokens;
    ended_leg ended;
    if (kvr_memo_take(unmatched, observation->reservation_id, &ended, sizeof ended)) {
        compare_observed(dispatch, upstream, ended.hit, observation);
        kvr_record *record = kvr_decisions_find(dispatch->options.decisions, ended.record_id);
        if (record) {
            record->delivered_tokens = observation->observed_tokens;
        }
    } else {
        kvr_memo_put(unmatched, observation->reservation_id, observation, sizeof *observation);
    }
    kvr_upstream_release(upstream);
}

/* ---- Hits that the reply stated ---- */

/* Old engines leave the figure out on a miss, and new ones have it only in some of their APIs. */
static double stated_hit(kvr_engine_hits *hits, kvr_api api, const kvr_reply_usage *usage) {
    hits->is_in_usage[api] |= !isnan(usage->cached_tokens);
    bool is_miss =
        isnan(usage->cached_tokens) && hits->is_in_usage[api] && usage->output_tokens > 0;
    return is_miss ? 0 : usage->cached_tokens;
}

/* The Messages API leaves cached tokens out of `input_tokens`, and not every server adds them
 * elsewhere. Such a count would spoil the learned ratio of bytes to tokens. */
static bool is_whole_length(const kvr_leg_hit *hit, double prompt_tokens) {
    return prompt_tokens > hit->predicted_tokens - hit->guessed_tokens &&
           prompt_tokens * WORST_OVERESTIMATE >= hit->prompt_tokens && prompt_tokens <= UINT32_MAX;
}

/* A prediction that is all guessed from bytes is a share of the prompt, not a count of tokens. */
static kvr_leg_hit with_true_length(kvr_leg_hit hit, double prompt_tokens) {
    if (hit.guessed_tokens == hit.predicted_tokens) {
        double scale = prompt_tokens / hit.prompt_tokens;
        hit.best_tokens *= scale;
        hit.guessed_tokens = hit.predicted_tokens = hit.predicted_tokens * scale;
    }
    hit.prompt_tokens = prompt_tokens;
    return hit;
}

double kvr_hit_settle(kvr_ticket *ticket, kvr_leg *leg, kvr_try outcome) {
    kvr_dispatch *dispatch = ticket->dispatch;
    const kvr_reply_usage *usage = &leg->report.usage;
    kvr_observation observation;
    bool is_observed = kvr_memo_take(&dispatch->tokens.unmatched, leg->reservation_id, &observation,
                                     sizeof observation);
    if (!leg->hit.is_comparable || (outcome != KVR_TRY_OK && !leg->has_output)) {
        return NAN;
    }
    kvr_leg_hit hit = leg->hit;
    if (hit.is_estimate && is_whole_length(&hit, usage->prompt_tokens)) {
        hit = with_true_length(hit, usage->prompt_tokens);
        if (ticket->tokens.digest) {
            kvr_digest_set_prompt_tokens(ticket->tokens.digest, (uint32_t)usage->prompt_tokens);
        }
    }
    if (leg->is_paired && leg == &ticket->main) {
        return NAN; /* a decoder reports its prefiller's hit */
    }
    double stated_tokens =
        outcome == KVR_TRY_OK ? stated_hit(&leg->upstream->hits, ticket->path->api, usage) : NAN;
    if (!isnan(stated_tokens)) {
        compare(dispatch, leg->upstream, &hit, stated_tokens);
    } else if (is_observed) {
        compare_observed(dispatch, leg->upstream, hit, &observation);
        return observation.observed_tokens;
    } else if (ticket->tokens.digest) {
        ended_leg ended = {hit, ticket->record->id};
        kvr_memo_put(&dispatch->tokens.unmatched, leg->reservation_id, &ended, sizeof ended);
    }
    return stated_tokens;
}
