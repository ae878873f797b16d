/* tokenize.c: a request's tokens. Only an engine knows its chat template, so one is asked. */
#include <http_parser.h>

#include "core/base/clock.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"
#include "fleet/probe/tokens.h"
#include "ports/proxy/exchange.h"

enum {
    MAX_AT_ONCE = 64, /* on one engine; its tokenizer shares a process with its API */
    LATE_COST = 8,    /* one that was late last time counts as busy with this many more */
    LATE_BEFORE_REST = 3,
    REST_S = 5,
    NO_RENDER_S = 60,
    MEMORY_S = 300, /* at most; an engine can come back with another template */
    ENGINES_WEIGHED = 8
};

static const struct {
    const char *name;
    const char *advice; /* NULL where nothing is amiss, or start-up has said it */
} reasons[] = {
    [KVR_BLIND_ONE_WORKER] = {"one_worker", NULL},
    [KVR_BLIND_PINNED] = {"pinned", NULL},
    [KVR_BLIND_NO_EVENTS] = {"no_events", NULL},
    [KVR_BLIND_MEDIA] = {"media", "images and sounds have no tokens that events would match"},
    [KVR_BLIND_EXTRA_KEY] = {"extra_key", "no event shows extra_key; send cache_salt instead"},
    [KVR_BLIND_UNREADABLE_BODY] = {"unreadable_body", "send plain JSON, with no NaN or Infinity"},
    [KVR_BLIND_NO_TOKENIZER] = {"no_tokenizer", "no engine has /render or /tokenize"},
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

const char *kvr_blindness_name(kvr_blindness blindness) {
    return reasons[blindness].name;
}

static void place_blind(kvr_exchange *exchange, kvr_blindness blindness) {
    kvr_proxy *proxy = exchange->proxy;
    exchange->blindness = blindness;
    exchange->order.tokens.count = 0;
    proxy->blind[blindness]++;
    if (reasons[blindness].advice) {
        kvr_log_limited(&proxy->blind_limiters[blindness], kvr_now_s(), KVR_LOG_WARN,
                        "a request was placed by its text (%s): %s", reasons[blindness].name,
                        reasons[blindness].advice);
    }
    kvr_place(exchange);
}

/* ---- Choosing whom to ask ---- */

typedef struct {
    kvr_instance *instance;
    kvr_token_source source;
    unsigned cost;
    kvr_blindness obstacle; /* if there is no instance */
} tokenizer;

static bool misleads(const kvr_exchange *exchange, const kvr_facts *facts) {
    const kvr_order *order = &exchange->order;
    return exchange->path->api > KVR_API_COMPLETIONS ||
           (facts->kind == KVR_ENGINE_SGLANG ? order->misleads_sglang : order->misleads_vllm);
}

/* Returns whether the instance could be asked. */
static bool weigh(const kvr_exchange *exchange, kvr_instance *instance, double now_s,
                  tokenizer *best) {
    const kvr_backend *backend = kvr_backend_of(instance);
    const kvr_facts *facts = kvr_probe_facts(instance->probe);
    bool renders = facts->renders && now_s >= backend->no_render_until_s[exchange->path->api];
    if (!renders && (!facts->tokenizes || misleads(exchange, facts))) {
        best->obstacle = KVR_MAX(best->obstacle, facts->tokenizes ? KVR_BLIND_NEEDS_RENDER
                                                                  : KVR_BLIND_NO_TOKENIZER);
        return false;
    }
    if (backend->tokenizing >= MAX_AT_ONCE || now_s < backend->tokenizer_rests_until_s) {
        best->obstacle = KVR_BLIND_TOKENIZER_BUSY;
        return false;
    }
    unsigned cost = backend->tokenizing + (backend->late_tokenizations > 0 ? LATE_COST : 0);
    if (!best->instance || cost < best->cost) {
        *best = (tokenizer){instance, renders ? KVR_FROM_RENDER : KVR_FROM_TOKENIZE, cost, 0};
    }
    return true;
}

/* The least busy of a few, starting from another each time. */
static tokenizer choose_tokenizer(const kvr_exchange *exchange, const kvr_offer *offer,
                                  double now_s) {
    tokenizer best = {.obstacle = KVR_BLIND_NO_TOKENIZER};
    size_t first = exchange->proxy->tokenizer_turn++;
    for (size_t i = 0, weighed = 0; i < offer->workers.count && weighed < ENGINES_WEIGHED; i++) {
        const kvr_member *member = kvr_offer_member(offer, (first + i) % offer->workers.count);
        if (kvr_member_state(member) == KVR_WORKER_UP) {
            weighed += weigh(exchange, member->instance, now_s, &best);
        }
    }
    return best;
}

/* ---- Asking ---- */

static void note_lateness(kvr_backend *backend, bool is_late) {
    backend->late_tokenizations = is_late ? backend->late_tokenizations + 1 : 0;
    if (backend->late_tokenizations >= LATE_BEFORE_REST) {
        backend->tokenizer_rests_until_s = kvr_now_s() + REST_S;
    }
}

/* Returns whether asking again could go better. */
static bool note_failure(kvr_exchange *exchange, const kvr_http_response *response) {
    kvr_attempt *attempt = &exchange->attempt;
    if (response->result == KVR_FETCH_UNREACHABLE || response->result == KVR_FETCH_BROKEN) {
        kvr_backend_suspect(attempt->backend, response);
        return true;
    }
    /* A 404 that speaks of the model, such as an unloaded adapter, says nothing of the route. */
    bool is_about_model = response->status == HTTP_STATUS_NOT_FOUND &&
                          memmem(response->body.data, response->body.size, "model", 5);
    if (attempt->source == KVR_FROM_RENDER && kvr_lacks_route(response->status) &&
        !is_about_model) {
        attempt->backend->no_render_until_s[exchange->path->api] = kvr_now_s() + NO_RENDER_S;
        return true;
    }
    return false;
}

static void on_tokens(void *context, const kvr_http_response *response) {
    kvr_exchange *exchange = context;
    kvr_proxy *proxy = exchange->proxy;
    kvr_tokens *tokens = &exchange->order.tokens;
    bool is_late = response->result == KVR_FETCH_TIMED_OUT;
    exchange->attempt.fetch = NULL;
    note_lateness(exchange->attempt.backend, is_late);
    if (response->status == HTTP_STATUS_OK && kvr_tokens_read(tokens, response->body)) {
        proxy->tokenizations[exchange->attempt.source]++;
        kvr_memo_put(&proxy->tokens, exchange->digest, tokens->items,
                     tokens->count * sizeof *tokens->items);
        kvr_attempt_end(exchange, KVR_TRY_OK);
        kvr_place(exchange);
        return;
    }
    tokens->count = 0;
    bool asks_again =
        note_failure(exchange, response) && ++exchange->failed_tokenizations < KVR_MAX_FAILED_TRIES;
    kvr_attempt_end(exchange, KVR_TRY_UNANSWERED);
    if (asks_again) {
        kvr_tokenize(exchange);
    } else {
        place_blind(exchange, is_late ? KVR_BLIND_TOKENIZER_TIMEOUT : KVR_BLIND_TOKENIZER_FAILED);
    }
}

/* With no key of its own, kvroute asks in the client's name. */
static kvr_text put_headers(const kvr_exchange *exchange, const kvr_instance *instance) {
    kvr_buf *lines = &exchange->proxy->lines;
    kvr_text own = kvr_probe_authorization(instance->probe);
    kvr_text given = kvr_http_header(exchange->request->headers, "authorization");
    kvr_buf_clear(lines);
    kvr_buf_puts(lines, "Content-Type: application/json\r\n");
    kvr_buf_add(lines, own.data, own.size);
    if (own.size == 0 && given.size > 0) {
        kvr_http_put_header(lines, "Authorization", given);
    }
    return kvr_buf_text(lines);
}

static bool ask(kvr_exchange *exchange, tokenizer chosen, double timeout_s) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_attempt *attempt = &exchange->attempt;
    attempt->backend = kvr_backend_hold(proxy->options.base, chosen.instance);
    if (!attempt->backend) {
        return false;
    }
    attempt->for_tokens = true;
    attempt->source = chosen.source;
    attempt->backend->tokenizing++;
    kvr_http_fetch_options question = {
        .method = "POST",
        .path =
            kvr_text_of(chosen.source == KVR_FROM_RENDER ? exchange->path->render : "/tokenize"),
        .headers = put_headers(exchange, chosen.instance),
        .body = exchange->request->body,
        .timeout_s = timeout_s,
        .callback = on_tokens,
        .context = exchange};
    attempt->fetch =
        proxy->lines.failed ? NULL : kvr_http_fetch_start(attempt->backend->client, &question);
    return attempt->fetch;
}

static bool recall(kvr_exchange *exchange, double now_s) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_tokens *tokens = &exchange->order.tokens;
    uint64_t era = (uint64_t)(now_s / MEMORY_S) * KVR_API_BY_LOAD + exchange->path->api;
    exchange->digest = kvr_order_digest(exchange->request->body, kvr_hash_pair(proxy->seed, era));
    kvr_text known = kvr_memo_get(&proxy->tokens, exchange->digest);
    size_t count = known.size / sizeof *tokens->items;
    if (count == 0 || !KVR_RESERVE(*tokens, count)) {
        return false;
    }
    memcpy(tokens->items, known.data, known.size);
    tokens->count = count;
    proxy->tokenizations[KVR_FROM_MEMORY]++;
    return true;
}

static void get_tokens(kvr_exchange *exchange, const kvr_offer *offer) {
    double now_s = kvr_now_s();
    if (recall(exchange, now_s)) {
        kvr_place(exchange);
        return;
    }
    tokenizer chosen = choose_tokenizer(exchange, offer, now_s);
    double left_s = exchange->arrived_s + exchange->proxy->options.tokenize_s - now_s;
    if (!chosen.instance || left_s <= 0) {
        place_blind(exchange, chosen.instance ? KVR_BLIND_TOKENIZER_TIMEOUT : chosen.obstacle);
    } else if (!ask(exchange, chosen, left_s)) {
        kvr_attempt_end(exchange, KVR_TRY_UNANSWERED);
        place_blind(exchange, KVR_BLIND_TOKENIZER_FAILED);
    }
}

/* ---- Whether to ask at all ---- */

/* Tokens cost the engine milliseconds, so they are asked for only if they could change the choice.
 */
static kvr_blindness reason_not_to_ask(const kvr_exchange *exchange, const kvr_offer *offer) {
    size_t up_count = 0;
    bool has_events = false;
    for (size_t i = 0; i < offer->workers.count && (up_count < 2 || !has_events); i++) {
        const kvr_member *member = kvr_offer_member(offer, i);
        bool is_up = kvr_member_state(member) == KVR_WORKER_UP;
        up_count += is_up;
        has_events |= is_up && member->source;
    }
    return exchange->order.response_id.data ? KVR_BLIND_PINNED
           : !has_events                    ? KVR_BLIND_NO_EVENTS
           : up_count < 2                   ? KVR_BLIND_ONE_WORKER
                                            : KVR_SIGHTED;
}

void kvr_tokenize(kvr_exchange *exchange) {
    const kvr_order *order = &exchange->order;
    kvr_text lora_name;
    const kvr_offer *offer = kvr_place_offer(exchange, &lora_name);
    if (!offer) {
        return;
    }
    kvr_blindness blindness = order->has_media       ? KVR_BLIND_MEDIA
                              : order->has_extra_key ? KVR_BLIND_EXTRA_KEY
                                                     : exchange->blindness;
    bool lacks_tokens = order->tokens.count == 0 && order->texts.count > 0;
    if (blindness == KVR_SIGHTED && lacks_tokens) {
        blindness = reason_not_to_ask(exchange, offer);
    }
    if (blindness != KVR_SIGHTED) {
        place_blind(exchange, blindness);
    } else if (lacks_tokens) {
        get_tokens(exchange, offer);
    } else {
        kvr_place(exchange);
    }
}
