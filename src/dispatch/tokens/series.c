/* series.c: what placed each request: its name in the record, its log line and its metrics. */
#include "core/base/clock.h"
#include "dispatch/tokens/internal.h"

static const double WAIT_BOUNDS_S[] = {0, 0.005, 0.025, 0.1, 0.25, 1};

static const char *const source_names[KVR_FROM_COUNT] = {
    [KVR_FROM_RENDER] = "render", [KVR_FROM_TOKENIZE] = "tokenize", [KVR_FROM_MEMORY] = "memory",
    [KVR_FROM_IDS] = "ids",       [KVR_FROM_LEARNED] = "learned",   [KVR_FROM_GUESSED] = "guessed",
    [KVR_FROM_NEW] = "new",       [KVR_FROM_LOAD] = "load"};

static const char *const ask_names[KVR_ASK_COUNT] = {
    [KVR_ASK_NO] = "untagged",         [KVR_ASK_UNKNOWN_TEXT] = "unknown_text",
    [KVR_ASK_REASONING] = "reasoning", [KVR_ASK_FAILING] = "failing",
    [KVR_ASK_LAYOUT] = "layout",       [KVR_ASK_BEHIND] = "behind"};

static const struct {
    const char *name;
    const char *advice; /* NULL where nothing is amiss, or start-up has said it */
} reasons[KVR_BLIND_COUNT] = {
    [KVR_BLIND_ONE_WORKER] = {"one_worker", NULL},
    [KVR_BLIND_PINNED] = {"pinned", NULL},
    [KVR_BLIND_NO_EVENTS] = {"no_events", NULL},
    [KVR_BLIND_NEVER_ASKS] = {"never_asks", NULL},
    [KVR_BLIND_MEDIA] = {"media", "images and sounds are matched only once tags have taught them"},
    [KVR_BLIND_EXTRA_KEY] = {"extra_key", "no event shows extra_key; send cache_salt instead"},
    [KVR_BLIND_UNREADABLE_BODY] = {"unreadable_body", "send plain JSON, not compressed"},
    [KVR_BLIND_NO_TOKENIZER] = {"no_tokenizer", "no engine that lists its model has /render or "
                                                "/tokenize"},
    [KVR_BLIND_NEEDS_RENDER] = {"needs_render", "/tokenize would not give the request's own "
                                                "tokens; start vLLM with --enable-scale-out"},
    [KVR_BLIND_TOKENIZER_BUSY] = {"tokenizer_busy", "every tokenizer is busy or keeps timing out; "
                                                    "check the engines' CPU"},
    [KVR_BLIND_TOKENIZER_TIMEOUT] = {"tokenizer_timeout",
                                     "the tokens came too late; check the "
                                     "engines' CPU, or raise --tokenize-timeout"},
    [KVR_BLIND_TOKENIZER_FAILED] = {"tokenizer_failed", "the engine gave no tokens; check that the "
                                                        "request is valid, and its key_file="},
};

void kvr_token_series_start(kvr_token_state *state) {
    for (size_t i = 0; i < KVR_FROM_COUNT; i++) {
        state->waits_s[i].bounds = WAIT_BOUNDS_S;
        state->waits_s[i].bound_count = KVR_COUNT(WAIT_BOUNDS_S);
    }
}

/* Only routing shows how much of a text was known. */
static void weigh_digest(kvr_token_job *job) {
    kvr_digest_info info;
    kvr_digest_get_info(job->digest, &info);
    if (info.promised) {
        job->source = KVR_FROM_LEARNED;
        job->blindness =
            job->blindness >= KVR_BLIND_TOKENIZER_BUSY ? job->blindness : KVR_NOT_BLIND;
    } else if (info.known_bytes > 0) {
        job->source = KVR_FROM_GUESSED;
    }
}

void kvr_token_series_add_placement(kvr_ticket *ticket) {
    kvr_token_state *state = &ticket->dispatch->tokens;
    kvr_token_job *job = &ticket->tokens;
    if (job->is_counted) {
        return;
    }
    job->is_counted = true;
    if (!job->is_settled) {
        job->source = KVR_FROM_GUESSED;
    } else if (job->digest && job->source > KVR_FROM_IDS) {
        weigh_digest(job);
    }
    ticket->record->token_source = source_names[job->source];
    ticket->record->blind = reasons[job->blindness].name;
    kvr_histogram_add(&state->waits_s[job->source], ticket->record->tokenize_s);
    state->blind[job->blindness]++;
    if (reasons[job->blindness].advice) {
        kvr_log_limited(&state->blind_limiters[job->blindness], kvr_now_s(), KVR_LOG_WARN,
                        "a request was placed by its text (%s): %s", reasons[job->blindness].name,
                        reasons[job->blindness].advice);
    }
}

static void write_sources(const kvr_token_state *state, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_proxy_token_wait_seconds", KVR_HISTOGRAM,
                    "How long requests waited for a tokenizer, by the source that placed them.");
    for (size_t i = 0; i < KVR_FROM_COUNT; i++) {
        kvr_prom_histogram(prom, KVR_LABELS("source", source_names[i]), &state->waits_s[i]);
    }
    kvr_prom_family(prom, "kvroute_proxy_blind_requests_total", KVR_COUNTER,
                    "Requests placed without tokens that might have helped, by reason.");
    for (size_t i = KVR_NOT_BLIND + 1; i < KVR_BLIND_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("reason", reasons[i].name), (double)state->blind[i]);
    }
    kvr_prom_single(prom, "kvroute_proxy_replaced_tags_total", KVR_COUNTER,
                    "Tries whose client's session id looked like a tag, and was not passed on.",
                    (double)state->replaced_tags);
}

static void write_calls(const kvr_token_state *state, kvr_prom *prom) {
    kvr_prom_family(prom, "kvroute_proxy_tokenizer_calls_total", KVR_COUNTER,
                    "Requests for which a tokenizer was called, by reason.");
    for (size_t i = 0; i < KVR_ASK_COUNT; i++) {
        kvr_prom_sample(prom, KVR_LABELS("reason", ask_names[i]), (double)state->asks[i]);
    }
    kvr_prom_family(prom, "kvroute_proxy_tokenizations_total", KVR_COUNTER,
                    "Requests whose tokens were found, by source.");
    for (size_t i = 0; i < KVR_COUNT(state->tokenizations); i++) {
        kvr_prom_sample(prom, KVR_LABELS("source", source_names[i]),
                        (double)state->tokenizations[i]);
    }
    kvr_prom_single(prom, "kvroute_proxy_tokenizer_failures_behind_total", KVR_COUNTER,
                    "Requests that could not be tokenized behind their replies.",
                    (double)state->behind_failures);
}

static void write_learning(const kvr_router *router, kvr_prom *prom) {
    kvr_learning_stats stats;
    kvr_router_get_learning_stats(router, &stats);
    kvr_prom_single(prom, "kvroute_learned_prompts", KVR_GAUGE,
                    "Prompts whose place in the index is known.", (double)stats.prompts);
    kvr_prom_single(prom, "kvroute_learned_bytes", KVR_GAUGE, "The memory that they take.",
                    (double)stats.bytes);
    kvr_prom_single(prom, "kvroute_learned_max_bytes", KVR_GAUGE, "The bound on that memory.",
                    (double)stats.max_bytes);
    kvr_prom_family(prom, "kvroute_learned_total", KVR_COUNTER, "Prompts learned, by teacher.");
    kvr_prom_sample(prom, KVR_LABELS("from", "tag"), (double)stats.learned_from_tags);
    kvr_prom_sample(prom, KVR_LABELS("from", "session"), (double)stats.learned_from_sessions);
    kvr_prom_sample(prom, KVR_LABELS("from", "tokens"), (double)stats.learned_from_tokens);
    kvr_prom_single(prom, "kvroute_learned_forgotten_total", KVR_COUNTER,
                    "Prompts forgotten for lack of room.", (double)stats.forgotten);
    kvr_prom_single(prom, "kvroute_learned_ambiguous_total", KVR_COUNTER,
                    "Requests whose own session id did not tell their stores apart.",
                    (double)stats.ambiguous);
    kvr_prom_family(prom, "kvroute_learned_checks_total", KVR_COUNTER,
                    "Learned prefixes, by whether the next prompt's tokens began with them.");
    kvr_prom_sample(prom, KVR_LABELS("result", "passed"), (double)stats.checks_passed);
    kvr_prom_sample(prom, KVR_LABELS("result", "failed"), (double)stats.checks_failed);
    kvr_prom_single(prom, "kvroute_learned_failing_models", KVR_GAUGE,
                    "Models that have gone back to asking, as those checks keep failing.",
                    (double)stats.failing_models);
}

void kvr_tokens_write_totals(const kvr_dispatch *dispatch, kvr_prom *prom) {
    write_sources(&dispatch->tokens, prom);
    write_calls(&dispatch->tokens, prom);
    write_learning(dispatch->options.router, prom);
}
