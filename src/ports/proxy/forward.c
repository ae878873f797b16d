/* forward.c: sending a request to its engine, and passing the reply on.
 *
 * An engine sends a stream's head before the prefill. It is kept until the body's first byte, so
 * that an engine that dies in between costs the client nothing. After that nothing is held. */
#include <http_parser.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"
#include "ports/proxy/exchange.h"

enum { DOWN_PATIENCE_S = 30, USUAL_HEAD_BYTES = 500 };

static const char RANK_HEADER[] = "X-data-parallel-rank";

/* ---- Failures ---- */

static void give_up(kvr_exchange *exchange, const kvr_http_response *failure) {
    if (exchange->attempt.has_begun) {
        kvr_http_abort(exchange->call);
        kvr_attempt_end(exchange, KVR_TRY_TRUNCATED);
        kvr_exchange_free(exchange);
    } else if (failure->result == KVR_FETCH_EXHAUSTED) {
        kvr_exchange_fail(exchange, KVR_FAULT_OVERLOADED, "cannot reach the engine: %s",
                          failure->failure);
    } else if (kvr_place_has_another(exchange)) {
        kvr_attempt_end(exchange, KVR_TRY_UNANSWERED);
        kvr_place(exchange);
    } else {
        kvr_exchange_fail(exchange,
                          failure->result == KVR_FETCH_UNREACHABLE ? KVR_FAULT_NO_WORKER
                                                                   : KVR_FAULT_ENGINE_FAILED,
                          "the engine gave no reply (%s), and no other is left to try",
                          failure->failure);
    }
}

static void on_failure(kvr_exchange *exchange, const kvr_http_response *failure) {
    exchange->failed_tries += failure->result != KVR_FETCH_UNREACHABLE;
    kvr_backend_suspect(exchange->attempt.backend, failure);
    give_up(exchange, failure);
}

static void fail_with(kvr_exchange *exchange, kvr_fetch_result result, const char *failure) {
    on_failure(exchange, &(kvr_http_response){.result = result, .failure = failure, .last = true});
}

/* An engine that is down but not frozen may be finishing its requests before it exits. */
static bool is_hopeless(kvr_exchange *exchange, bool is_overdue) {
    const kvr_attempt *attempt = &exchange->attempt;
    bool is_frozen = kvr_probe_is_frozen(attempt->backend->instance->probe);
    if (attempt->has_begun || (is_frozen && is_overdue)) {
        return is_overdue;
    }
    return (is_frozen || is_overdue) && kvr_place_has_another(exchange);
}

void kvr_forward_check(kvr_exchange *exchange, double now_s) {
    kvr_attempt *attempt = &exchange->attempt;
    const kvr_instance *instance = attempt->backend ? attempt->backend->instance : NULL;
    if (!instance || attempt->for_tokens || attempt->is_paused ||
        instance->health != KVR_HEALTH_DOWN) {
        attempt->down_since_s = 0;
    } else if (attempt->down_since_s == 0) {
        attempt->down_since_s = now_s;
    } else if (is_hopeless(exchange, now_s > attempt->down_since_s + DOWN_PATIENCE_S)) {
        fail_with(exchange, KVR_FETCH_TIMED_OUT, "it is down, and sends nothing");
    }
}

/* Hands the request to another engine if this one's answer, which the client has not seen, shows
 * that it is failing, or lacks a stored response whose home is unknown. */
static bool tries_elsewhere(kvr_exchange *exchange, kvr_text piece) {
    kvr_attempt *attempt = &exchange->attempt;
    attempt->has_failed = attempt->is_stream && kvr_stream_opens_with_failure(piece);
    bool is_failing =
        attempt->has_failed || (attempt->status >= HTTP_STATUS_INTERNAL_SERVER_ERROR &&
                                attempt->status != HTTP_STATUS_NOT_IMPLEMENTED);
    bool is_missing = attempt->status == HTTP_STATUS_NOT_FOUND && exchange->order.response_id.data;
    if (is_failing) {
        exchange->failed_tries++;
        kvr_backend_suspect(attempt->backend,
                            &(kvr_http_response){.failure = "it answered with a server error"});
    }
    if (!(is_failing || is_missing) || !kvr_place_has_another(exchange)) {
        return false;
    }
    kvr_attempt_end(exchange, is_failing ? KVR_TRY_ENGINE_ERROR : KVR_TRY_CLIENT_ERROR);
    kvr_place(exchange);
    return true;
}

/* ---- The reply ---- */

static void keep_head(kvr_exchange *exchange, const kvr_http_response *response) {
    static const char *const ours[] = {"x-request-id",
                                       "x-kvroute-request-id",
                                       "x-kvroute-worker",
                                       "x-kvroute-dp-rank",
                                       "x-kvroute-cached-tokens",
                                       "x-kvroute-guessed-tokens",
                                       NULL};
    kvr_attempt *attempt = &exchange->attempt;
    kvr_http_headers headers = response->headers;
    attempt->status = response->status;
    attempt->length = response->length;
    attempt->is_stream =
        kvr_text_starts(kvr_http_header(headers, "content-type"), "text/event-stream");
    /* When only the connection's close ends a stream, only its last event shows that it is whole.
     */
    bool is_unframed = attempt->is_stream && response->length == 0 && !response->last &&
                       !kvr_http_header(headers, "transfer-encoding").data &&
                       !kvr_http_header(headers, "content-encoding").data;
    kvr_usage_start(&attempt->usage, exchange->path->api, is_unframed);

    const kvr_hit_report *expected = &attempt->expected;
    kvr_buf *head = &attempt->head;
    kvr_buf_room(head, USUAL_HEAD_BYTES);
    kvr_http_forward_headers(head, headers, ours);
    kvr_exchange_put_ids(exchange, attempt->decision_id, head);
    kvr_http_put_header(head, "x-kvroute-worker", kvr_text_of(attempt->backend->name));
    kvr_http_put_number(head, "x-kvroute-dp-rank", attempt->home.dp_rank);
    if (attempt->status == HTTP_STATUS_UNAUTHORIZED || attempt->status == HTTP_STATUS_FORBIDDEN) {
        return; /* a client with no key must not learn what others have asked */
    }
    kvr_http_put_number(head, "x-kvroute-cached-tokens",
                        (uint64_t)(expected->predicted_tokens - expected->guessed_tokens));
    kvr_http_put_number(head, "x-kvroute-guessed-tokens", (uint64_t)expected->guessed_tokens);
}

static kvr_try outcome_of(const kvr_attempt *attempt) {
    bool has_error = attempt->usage.has_error;
    if (attempt->has_failed || attempt->status >= HTTP_STATUS_INTERNAL_SERVER_ERROR ||
        (has_error && attempt->is_eased)) {
        return KVR_TRY_ENGINE_ERROR;
    }
    return has_error || attempt->status >= HTTP_STATUS_BAD_REQUEST ? KVR_TRY_CLIENT_ERROR
                                                                   : KVR_TRY_OK;
}

static void ease(kvr_exchange *exchange) {
    const kvr_proxy_options *options = &exchange->proxy->options;
    kvr_attempt *attempt = &exchange->attempt;
    double now_s = kvr_now_s();
    attempt->is_eased = true;
    kvr_router_set_time(options->router, now_s);
    kvr_router_prefill_complete(options->router, attempt->reservation_id);
    if (exchange->path->api < KVR_API_BY_LOAD) {
        kvr_histogram_add(&attempt->backend->first_output_s[attempt->is_stream],
                          now_s - exchange->arrived_s);
    }
    kvr_record *record = kvr_decisions_find(options->decisions, attempt->decision_id);
    if (record) {
        record->status = attempt->status;
        record->ttft_s = now_s - exchange->arrived_s;
    }
}

static void watch(kvr_exchange *exchange, kvr_text piece) {
    kvr_attempt *attempt = &exchange->attempt;
    if (outcome_of(attempt) != KVR_TRY_OK) {
        return;
    }
    uint64_t known_id = attempt->usage.id_digest;
    kvr_usage_read(&attempt->usage, piece);
    if (attempt->usage.id_digest != known_id) {
        kvr_memo_put(&exchange->proxy->responses, attempt->usage.id_digest, &attempt->home,
                     sizeof attempt->home);
    }
    if (!attempt->is_eased && !attempt->usage.has_error &&
        (attempt->usage.has_output || !attempt->is_stream)) {
        ease(exchange);
    }
}

/* Returns false if the client is behind. */
static bool begin(kvr_exchange *exchange, kvr_text piece, bool is_whole) {
    kvr_attempt *attempt = &exchange->attempt;
    kvr_http_reply reply = {attempt->status, NULL, kvr_buf_text(&attempt->head), piece,
                            attempt->length};
    attempt->has_begun = true;
    exchange->request = NULL;
    kvr_order_free(&exchange->order);
    if (is_whole) {
        kvr_http_respond(exchange->call, &reply);
        return true;
    }
    bool keeps_up = kvr_http_begin(exchange->call, &reply);
    kvr_buf_free(&attempt->head);
    return keeps_up;
}

static void pass_on(kvr_exchange *exchange, kvr_text piece, bool is_last) {
    kvr_attempt *attempt = &exchange->attempt;
    bool keeps_up = true;
    if (!attempt->has_begun) {
        /* A stream stays one, even if it came in a single read. */
        bool is_whole = is_last && !attempt->is_stream;
        keeps_up = begin(exchange, piece, is_whole);
        if (is_last && !is_whole) {
            kvr_http_end(exchange->call, (kvr_text){0});
        }
    } else if (is_last) {
        kvr_http_end(exchange->call, piece);
    } else {
        keeps_up = kvr_http_send(exchange->call, piece);
    }
    if (is_last) {
        kvr_attempt_end(exchange, outcome_of(attempt));
        kvr_exchange_free(exchange);
    } else if (!keeps_up) {
        attempt->is_paused = true;
        kvr_http_fetch_pause(attempt->fetch, true);
    }
}

void kvr_forward_resume(kvr_exchange *exchange) {
    exchange->attempt.is_paused = false;
    kvr_http_fetch_pause(exchange->attempt.fetch, false);
}

static void on_response(void *context, const kvr_http_response *response) {
    kvr_exchange *exchange = context;
    kvr_attempt *attempt = &exchange->attempt;
    attempt->fetch = response->last ? NULL : attempt->fetch;
    attempt->down_since_s = 0;
    if (response->failure) {
        on_failure(exchange, response);
        return;
    }
    if (response->first) {
        keep_head(exchange, response);
    }
    if (attempt->head.failed) {
        fail_with(exchange, KVR_FETCH_EXHAUSTED, "out of memory");
    } else if (response->last && attempt->usage.wants_ending && !attempt->usage.has_ending) {
        fail_with(exchange, KVR_FETCH_BROKEN, "its stream was cut short");
    } else if ((response->body.size > 0 || response->last) &&
               (attempt->has_begun || !tries_elsewhere(exchange, response->body))) {
        watch(exchange, response->body);
        pass_on(exchange, response->body, response->last);
    }
}

/* ---- The request ---- */

/* Naming rank 0 to an engine whose ranks are unknown would leave its other ranks idle. */
static bool knows_rank(const kvr_member *member) {
    const kvr_instance *instance = member->instance;
    return instance->members.count > 1 || member->dp_rank > 0 || member->spec->has_dp_rank ||
           (member->source && kvr_probe_facts(instance->probe)->kind == KVR_ENGINE_VLLM);
}

void kvr_forward(kvr_exchange *exchange, const kvr_member *member) {
    kvr_proxy *proxy = exchange->proxy;
    const kvr_http_request *request = exchange->request;
    kvr_buf_clear(&proxy->lines);
    kvr_http_forward_headers(&proxy->lines, request->headers,
                             (const char *const[]){RANK_HEADER, NULL});
    if (knows_rank(member)) {
        const kvr_facts *facts = kvr_probe_facts(member->instance->probe);
        kvr_http_put_number(&proxy->lines, RANK_HEADER,
                            kvr_facts_header_rank(facts, member->dp_rank));
    }
    kvr_text target = request->path;
    target.size += request->query.data ? request->query.size + 1 : 0;
    kvr_http_fetch_options options = {.method = request->method,
                                      .path = target,
                                      .headers = kvr_buf_text(&proxy->lines),
                                      .body = request->body,
                                      .streamed = true,
                                      .callback = on_response,
                                      .context = exchange};
    kvr_attempt *attempt = &exchange->attempt;
    attempt->fetch =
        proxy->lines.failed ? NULL : kvr_http_fetch_start(attempt->backend->client, &options);
    if (!attempt->fetch) {
        kvr_exchange_fail(exchange, KVR_FAULT_OVERLOADED, "out of memory");
    }
}
