/* seek.c: a tokenizer costs the request as long again as the engine's own tokenizing, so it is
 * asked first only where what was learned cannot serve. */
#include <event2/util.h>
#include <math.h>

#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "dispatch/tokens/internal.h"

enum {
    MEMORY_S = 300, /* at most; an engine can come back with another template */
    MEMORY_BYTES = 16 << 20,
    UNMATCHED_BYTES = 8 << 20,
    MAX_BOOKED_SEQUENCES = 16384, /* more than an engine runs at once; `n` can be any number */
    BYTES_PER_TOKEN = 4 /* in the rest of a list, if its first prompt gives no better figure */
};

static void settle(kvr_ticket *ticket, kvr_token_source source, kvr_blindness blindness) {
    ticket->tokens.source = source;
    ticket->tokens.blindness = blindness;
    ticket->tokens.is_settled = true;
}

static void go_blind(kvr_ticket *ticket, kvr_blindness blindness) {
    ticket->body.tokens.count = 0;
    settle(ticket, KVR_FROM_GUESSED, blindness);
}

/* ---- Asking first ---- */

static void on_tokens(void *context, const kvr_http_response *response) {
    kvr_ticket *ticket = context;
    kvr_token_job *job = &ticket->tokens;
    kvr_token_state *state = &ticket->dispatch->tokens;
    kvr_tokens *tokens = &ticket->body.tokens;
    kvr_tokenizer_result result = kvr_tokenizer_read(&job->call, response, tokens);
    if (result == KVR_TOKENIZED) {
        state->tokenizations[job->call.source]++;
        kvr_memo_put(&state->recent, job->memo_key, tokens->items,
                     tokens->count * sizeof *tokens->items);
        settle(ticket, job->call.source, KVR_NOT_BLIND);
    } else if (result == KVR_TOKENIZER_LATE) {
        go_blind(ticket, KVR_BLIND_TOKENIZER_TIMEOUT);
    } else if (++job->failures >= KVR_MAX_FAILED_TRIES || result == KVR_TOKENIZER_REFUSED) {
        go_blind(ticket, KVR_BLIND_TOKENIZER_FAILED);
    }
    ticket->record->tokenize_s = kvr_now_s() - job->began_s;
    kvr_tokenizer_close(&job->call);
    kvr_ticket_wake(ticket);
}

static bool recall(kvr_ticket *ticket) {
    kvr_token_state *state = &ticket->dispatch->tokens;
    kvr_token_job *job = &ticket->tokens;
    kvr_tokens *tokens = &ticket->body.tokens;
    double uptime_s = job->began_s - state->started_s;
    uint64_t era = (uint64_t)(uptime_s / MEMORY_S) * KVR_API_BY_LOAD + ticket->path->api;
    job->memo_key = kvr_request_body_hash(&ticket->body, kvr_hash_pair(state->seed, era));
    kvr_text known = kvr_memo_get(&state->recent, job->memo_key);
    size_t count = known.size / sizeof *tokens->items;
    if (count == 0 || !KVR_RESERVE(*tokens, count)) {
        return false;
    }
    memcpy(tokens->items, known.data, known.size);
    tokens->count = count;
    state->tokenizations[KVR_FROM_MEMORY]++;
    return true;
}

/* Returns whether a call is running. */
static bool ask(kvr_ticket *ticket, const kvr_model_pool *pool) {
    kvr_token_job *job = &ticket->tokens;
    double left_s = job->began_s + ticket->dispatch->options.tokens.tokenize_s - kvr_now_s();
    kvr_blindness blindness =
        left_s > 0 ? kvr_tokenizer_prepare(&job->call, ticket, pool) : KVR_BLIND_TOKENIZER_TIMEOUT;
    if (!blindness && kvr_tokenizer_send(&job->call, ticket->text, left_s, on_tokens, ticket)) {
        return true;
    }
    kvr_tokenizer_close(&job->call);
    go_blind(ticket, blindness ? blindness : KVR_BLIND_TOKENIZER_FAILED);
    return false;
}

/* ---- Whether to ask ---- */

/* `split` goes by a prompt's length, and until some worker has stored a prompt, nothing is known of
 * how many bytes make a token. */
static bool splits_by_a_guess(const kvr_ticket *ticket, const kvr_model_pool *pool) {
    bool is_guess = kvr_fleet_has_roles(ticket->dispatch);
    for (size_t i = 0; i < pool->workers.count && is_guess; i++) {
        is_guess = kvr_worker_echo(pool->workers.items[i]) == KVR_ECHO_UNKNOWN;
    }
    return is_guess;
}

static kvr_ask_reason reason_to_ask(const kvr_ticket *ticket, const kvr_model_pool *pool,
                                    kvr_text lora_name) {
    kvr_request request = {
        .routing_group = kvr_text_of(ticket->dispatch->routing_group),
        .prompt = {.lora_name = lora_name, .cache_salt = ticket->body.cache_salt}};
    kvr_ask_reason reason = splits_by_a_guess(ticket, pool) ? KVR_ASK_UNKNOWN_TEXT : KVR_ASK_NO;
    for (size_t i = 0; i < pool->models.count && reason == KVR_ASK_NO; i++) {
        request.model = kvr_text_of(pool->models.items[i]);
        reason = kvr_router_should_ask(ticket->dispatch->options.router, &request,
                                       ticket->tokens.digest);
    }
    return reason;
}

static void begin(kvr_ticket *ticket, const kvr_model_pool *pool, kvr_text lora_name) {
    const kvr_request_body *body = &ticket->body;
    kvr_blindness obstacle = kvr_tokenizer_obstacle(ticket, pool);
    bool is_plain = !body->has_media && !body->has_extra_key && !ticket->is_unreadable;
    if (is_plain && body->tokens.count == 0 && body->texts.count == 0) {
        settle(ticket, KVR_FROM_LOAD, KVR_NOT_BLIND);
        return;
    }
    if (obstacle != KVR_BLIND_NO_EVENTS) {
        kvr_tagging_begin(ticket, lora_name);
    }
    if (is_plain && body->tokens.count > 0) {
        settle(ticket, KVR_FROM_IDS, KVR_NOT_BLIND);
        return;
    }
    kvr_ask_reason reason =
        ticket->tokens.digest ? reason_to_ask(ticket, pool, lora_name) : KVR_ASK_NO;
    if (ticket->tokens.digest && reason == KVR_ASK_NO) {
        settle(ticket, KVR_FROM_NEW, KVR_NOT_BLIND);
    } else if (obstacle) {
        go_blind(ticket, obstacle);
    } else if (recall(ticket)) {
        settle(ticket, KVR_FROM_MEMORY, KVR_NOT_BLIND);
    } else {
        ticket->dispatch->tokens.asks[reason] += ask(ticket, pool);
    }
}

bool kvr_tokens_seek(kvr_ticket *ticket, const kvr_model_pool *pool, kvr_text lora_name) {
    kvr_token_job *job = &ticket->tokens;
    if (job->began_s == 0) {
        job->began_s = kvr_now_s();
        begin(ticket, pool, lora_name);
    } else if (!job->is_settled && !job->call.upstream) {
        ask(ticket, pool);
    }
    return job->is_settled;
}

/* ---- The rest of a ticket's life ---- */

/* The tokens of a list's prompts after the first. */
static uint32_t count_other_tokens(const kvr_request_body *body) {
    if (body->prompt_count < 2) {
        return 0;
    }
    double first_tokens = (double)body->tokens.count;
    double first_bytes =
        body->texts.count > 0 ? (double)body->texts.items[body->texts.count - 1].size : 0;
    double per_byte =
        first_tokens > 0 && first_bytes > 0 ? first_tokens / first_bytes : 1.0 / BYTES_PER_TOKEN;
    double all = (double)body->list_tokens + (double)body->list_bytes * per_byte;
    double first = first_tokens > 0 ? first_tokens : first_bytes * per_byte;
    return (uint32_t)fmin(fmax(all - first, 0), UINT32_MAX);
}

void kvr_tokens_describe(kvr_ticket *ticket, kvr_job_prompt *prompt) {
    const kvr_request_body *body = &ticket->body;
    uint64_t sequences = (uint64_t)KVR_MAX(body->prompt_count, 1) * KVR_MAX(body->n, 1);
    kvr_tokenizer_close(&ticket->tokens.call); /* if its workers left and came back meanwhile */
    prompt->prompt.tokens = body->tokens.items;
    prompt->prompt.token_count = (uint32_t)body->tokens.count;
    prompt->texts = body->texts.items;
    prompt->text_count = (uint32_t)body->texts.count;
    prompt->digest = ticket->tokens.digest;
    prompt->other_tokens = count_other_tokens(body);
    prompt->sequences = (uint32_t)KVR_MIN(sequences, MAX_BOOKED_SEQUENCES);
}

void kvr_tokens_edit_leg(kvr_ticket *ticket, kvr_leg *leg, kvr_leg_draft *draft) {
    kvr_tagging_edit_leg(ticket, leg, draft);
    kvr_behind_prepare(ticket, kvr_leg_rank(ticket, leg));
    /* A stream's call waits for its first output, so that it cannot delay it. */
    if (!ticket->body.stream) {
        kvr_behind_send_if_due(ticket);
    }
}

void kvr_tokens_on_prefill(kvr_ticket *ticket, kvr_leg *leg) {
    if (leg == &ticket->main) {
        kvr_behind_send_if_due(ticket);
    }
}

void kvr_tokens_end(kvr_ticket *ticket) {
    kvr_tokenizer_close(&ticket->tokens.call);
    kvr_behind_send_if_due(ticket);
    kvr_behind_end(ticket);
}

void kvr_tokens_start(kvr_dispatch *dispatch) {
    kvr_token_options *options = &dispatch->options.tokens;
    kvr_token_state *state = &dispatch->tokens;
    options->tokenize_s = options->tokenize_s > 0 ? options->tokenize_s : 1;
    state->started_s = kvr_now_s();
    state->recent.max_bytes = MEMORY_BYTES;
    state->unmatched.max_bytes = UNMATCHED_BYTES;
    evutil_secure_rng_get_bytes(&state->seed, sizeof state->seed);
    kvr_token_series_start(state);
    kvr_router_set_learned_bytes(dispatch->options.router, options->learned_bytes);
    kvr_router_watch_hits(dispatch->options.router, kvr_hit_observe, dispatch);
}

void kvr_tokens_stop(kvr_dispatch *dispatch) {
    kvr_router_watch_hits(dispatch->options.router, NULL, NULL);
    kvr_behind_cancel_all(dispatch);
    kvr_memo_free(&dispatch->tokens.recent);
    kvr_memo_free(&dispatch->tokens.unmatched);
}
