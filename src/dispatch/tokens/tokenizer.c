/* tokenizer.c: only an engine knows its chat template, so a request's tokens come from one. */
#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/tokens/internal.h"
#include "fleet/engines/traits.h"
#include "fleet/probe/tokens.h"
#include "io/json/writer.h"

enum {
    MAX_AT_ONCE = 64, /* on one engine; its tokenizer shares a process with its API */
    LATE_COST = 8,    /* one that was late last time counts as busy with this many more */
    LATE_BEFORE_REST = 3,
    REST_S = 5,
    NO_RENDER_S = 60,
    ENGINES_WEIGHED = 8
};

kvr_blindness kvr_tokenizer_obstacle(const kvr_ticket *ticket, const kvr_model_pool *pool) {
    const kvr_request_body *body = &ticket->body;
    size_t up_count = 0;
    bool has_events = false;
    for (size_t i = 0; i < pool->workers.count && (up_count < 2 || !has_events); i++) {
        const kvr_fleet_rank *rank = kvr_model_pool_rank(pool, i);
        up_count += kvr_fleet_rank_state(rank) == KVR_WORKER_UP;
        has_events |= rank->source != NULL;
    }
    bool never_asks = ticket->dispatch->options.tokens.mode == KVR_TOKENS_NEVER;
    return ticket->is_unreadable    ? KVR_BLIND_UNREADABLE_BODY
           : body->has_extra_key    ? KVR_BLIND_EXTRA_KEY
           : body->response_id.data ? KVR_BLIND_PINNED
           : !has_events            ? KVR_BLIND_NO_EVENTS
           : body->has_media        ? KVR_BLIND_MEDIA
           : up_count < 2           ? KVR_BLIND_ONE_WORKER
           : never_asks             ? KVR_BLIND_NEVER_ASKS
                                    : KVR_NOT_BLIND;
}

/* ---- Choosing whom to ask ---- */

typedef struct {
    kvr_instance *instance;
    kvr_token_source source;
    unsigned cost;
    kvr_blindness obstacle; /* if there is no instance */
} tokenizer_choice;

static bool can_tokenize(const kvr_ticket *ticket, const kvr_facts *facts) {
    kvr_api api = ticket->path->api;
    return facts->tokenizes && api != KVR_API_RESPONSES && api != KVR_API_MESSAGES &&
           kvr_facts_tokenize_is_faithful(facts, ticket->body.features);
}

/* Returns whether the instance could be asked. */
static bool weigh(const kvr_ticket *ticket, kvr_instance *instance, double now_s,
                  tokenizer_choice *best) {
    const kvr_tokenizer_health *health = &kvr_upstream_of(instance)->tokenizer;
    const kvr_facts *facts = kvr_instance_facts(instance);
    bool renders = facts->renders && ticket->path->render &&
                   now_s >= health->no_render_until_s[ticket->path->api];
    if (!renders && !can_tokenize(ticket, facts)) {
        best->obstacle = KVR_MAX(best->obstacle, facts->tokenizes ? KVR_BLIND_NEEDS_RENDER
                                                                  : KVR_BLIND_NO_TOKENIZER);
        return false;
    }
    if (health->open_calls >= MAX_AT_ONCE || now_s < health->rests_until_s) {
        best->obstacle = KVR_BLIND_TOKENIZER_BUSY;
        return false;
    }
    unsigned cost = health->open_calls + (health->late_calls > 0 ? LATE_COST : 0);
    if (!best->instance || cost < best->cost) {
        *best =
            (tokenizer_choice){instance, renders ? KVR_FROM_RENDER : KVR_FROM_TOKENIZE, cost, 0};
    }
    return true;
}

/* The least busy of a few, starting from another each time. An adapter's name is known only to the
 * workers that list it. */
static tokenizer_choice choose(const kvr_ticket *ticket, const kvr_model_pool *pool) {
    tokenizer_choice best = {.obstacle = KVR_BLIND_NO_TOKENIZER};
    double now_s = kvr_now_s();
    size_t first = ticket->dispatch->tokens.tokenizer_turn++;
    for (size_t i = 0, weighed = 0; i < pool->listed_count && weighed < ENGINES_WEIGHED; i++) {
        const kvr_fleet_rank *rank = kvr_model_pool_rank(pool, (first + i) % pool->listed_count);
        if (kvr_fleet_rank_state(rank) == KVR_WORKER_UP) {
            weighed += weigh(ticket, rank->instance, now_s, &best);
        }
    }
    return best;
}

/* ---- The call ---- */

/* /tokenize takes one text, as `prompt`. */
static void write_body(kvr_tokenizer_call *call, const kvr_ticket *ticket) {
    const kvr_request_body *body = &ticket->body;
    kvr_edits edits = {0};
    if (kvr_instance_traits(call->upstream->instance)->tokenize_refuses_stream) {
        kvr_edits_remove(&edits, "stream");
        kvr_edits_remove(&edits, "stream_options");
    }
    if (ticket->path->api == KVR_API_GENERATE || body->prompt_count > 0) {
        kvr_text text = body->texts.items[body->texts.count - 1];
        kvr_edits_remove(&edits, "text");
        kvr_json_put_raw(kvr_edits_set(&edits, "prompt"), (kvr_text){text.data - 1, text.size + 2});
    }
    if (kvr_edits_change(&edits, body)) {
        kvr_edits_apply(&edits, body, ticket->text, &call->body);
    }
    kvr_edits_free(&edits);
}

kvr_blindness kvr_tokenizer_prepare(kvr_tokenizer_call *call, kvr_ticket *ticket,
                                    const kvr_model_pool *pool) {
    tokenizer_choice chosen = choose(ticket, pool);
    if (!chosen.instance) {
        return chosen.obstacle;
    }
    *call = (kvr_tokenizer_call){
        .upstream = kvr_upstream_hold(ticket->dispatch->options.base, chosen.instance),
        .source = chosen.source,
        .path = ticket->path};
    if (!call->upstream) {
        return KVR_BLIND_TOKENIZER_FAILED;
    }
    kvr_ticket_put_own_call_headers(ticket, chosen.instance, &call->headers);
    write_body(call, ticket);
    return KVR_NOT_BLIND;
}

bool kvr_tokenizer_send(kvr_tokenizer_call *call, kvr_text body, double timeout_s,
                        kvr_http_callback callback, void *context) {
    kvr_http_fetch_options options = {
        .method = "POST",
        .path = kvr_text_of(call->source == KVR_FROM_RENDER ? call->path->render : "/tokenize"),
        .headers = kvr_buf_text(&call->headers),
        .body = call->body.size > 0 ? kvr_buf_text(&call->body) : body,
        .timeout_s = timeout_s,
        .callback = callback,
        .context = context,
        .idempotent = true};
    if (!call->headers.failed && !call->body.failed) {
        call->fetch = kvr_http_fetch_start(call->upstream->client, &options);
    }
    call->upstream->tokenizer.open_calls += call->fetch != NULL;
    return call->fetch;
}

static kvr_tokenizer_result note_failure(const kvr_tokenizer_call *call,
                                         const kvr_http_response *response) {
    if (response->result == KVR_FETCH_UNREACHABLE || response->result == KVR_FETCH_BROKEN) {
        kvr_upstream_suspect(call->upstream, response);
        return KVR_TOKENIZER_MISSING;
    }
    /* A 404 that speaks of the model, such as an unloaded adapter, says nothing of the route. */
    bool is_about_model = response->status == KVR_HTTP_NOT_FOUND &&
                          memmem(response->body.data, response->body.size, "model", 5);
    if (call->source == KVR_FROM_RENDER && kvr_lacks_route(response->status) && !is_about_model) {
        call->upstream->tokenizer.no_render_until_s[call->path->api] = kvr_now_s() + NO_RENDER_S;
        return KVR_TOKENIZER_MISSING;
    }
    return response->result == KVR_FETCH_TIMED_OUT ? KVR_TOKENIZER_LATE : KVR_TOKENIZER_REFUSED;
}

kvr_tokenizer_result kvr_tokenizer_read(kvr_tokenizer_call *call, const kvr_http_response *response,
                                        kvr_tokens *tokens) {
    kvr_tokenizer_health *health = &call->upstream->tokenizer;
    call->fetch = NULL;
    health->open_calls--;
    health->late_calls = response->result == KVR_FETCH_TIMED_OUT ? health->late_calls + 1 : 0;
    if (health->late_calls >= LATE_BEFORE_REST) {
        health->rests_until_s = kvr_now_s() + REST_S;
    }
    if (response->status == KVR_HTTP_OK && kvr_tokens_read(tokens, response->body)) {
        return KVR_TOKENIZED;
    }
    tokens->count = 0;
    return note_failure(call, response);
}

void kvr_tokenizer_close(kvr_tokenizer_call *call) {
    if (call->fetch) {
        kvr_http_fetch_cancel(call->fetch);
        call->upstream->tokenizer.open_calls--;
    }
    kvr_upstream_release(call->upstream);
    kvr_buf_free(&call->headers);
    kvr_buf_free(&call->body);
    *call = (kvr_tokenizer_call){0};
}
