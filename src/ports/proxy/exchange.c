/* exchange.c: an exchange's start and its ends. */
#include "ports/proxy/exchange.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"

/* ---- Ends ---- */

/* Old engines leave the figure out on a miss. */
static double reported_hit(kvr_attempt *attempt) {
    const kvr_usage_scan *usage = &attempt->usage;
    attempt->backend->reports_hits |= !isnan(usage->cached_tokens);
    bool is_miss =
        isnan(usage->cached_tokens) && attempt->backend->reports_hits && usage->output_tokens > 0;
    return is_miss ? 0 : usage->cached_tokens;
}

static void compare_hit(kvr_exchange *exchange, double reported_tokens) {
    kvr_attempt *attempt = &exchange->attempt;
    kvr_hit_report report = attempt->expected;
    double prompt_tokens = kvr_usage_prompt_tokens(&attempt->usage);
    if (attempt->is_estimate && prompt_tokens > 0 && report.prompt_tokens > 0) {
        double scale = prompt_tokens / report.prompt_tokens;
        report =
            (kvr_hit_report){prompt_tokens, report.best_tokens * scale,
                             report.predicted_tokens * scale, report.guessed_tokens * scale, 0};
    }
    report.reported_tokens = reported_tokens;
    kvr_backend_add_hit(attempt->backend, &exchange->proxy->hits, &report);
}

static void account(kvr_exchange *exchange, kvr_try outcome) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_attempt *attempt = &exchange->attempt;
    bool ok = outcome == KVR_TRY_OK;
    kvr_outcome ending = {ok, NAN, ok ? attempt->usage.output_tokens : NAN};
    if (ok && attempt->is_comparable) {
        ending.cached_tokens = reported_hit(attempt);
    }
    if (!isnan(ending.cached_tokens)) {
        compare_hit(exchange, ending.cached_tokens);
    }
    attempt->backend->tries[outcome]++;
    kvr_record *record = kvr_decisions_find(proxy->options.decisions, attempt->decision_id);
    if (record) {
        record->status = attempt->status;
        record->delivered_tokens = ending.cached_tokens;
    }
    if (exchange->trace_line.size > 0 && (ok || attempt->is_eased)) {
        /* Without usage, a stream's pieces are the best count of its tokens. */
        double output_tokens =
            isnan(ending.output_tokens) ? (double)attempt->usage.piece_count : ending.output_tokens;
        kvr_recorder_add(proxy->recorder, &exchange->trace_line, (uint64_t)output_tokens);
    }
    kvr_router_set_time(proxy->options.router, kvr_now_s());
    kvr_router_finish(proxy->options.router, attempt->reservation_id, &ending);
}

void kvr_attempt_end(kvr_exchange *exchange, kvr_try outcome) {
    kvr_attempt *attempt = &exchange->attempt;
    if (!attempt->backend) {
        return;
    }
    kvr_http_fetch_cancel(attempt->fetch);
    if (attempt->for_tokens) {
        attempt->backend->tokenizing--;
    } else {
        account(exchange, outcome);
    }
    kvr_backend_release(attempt->backend);
    kvr_buf_free(&attempt->head);
    *attempt = (kvr_attempt){.decision_id = attempt->decision_id};
}

void kvr_exchange_free(kvr_exchange *exchange) {
    kvr_list_remove(&exchange->proxy->exchanges, &exchange->link);
    exchange->proxy->exchange_count--;
    kvr_await_end(exchange);
    kvr_order_free(&exchange->order);
    kvr_buf_free(&exchange->trace_line);
    free(exchange);
}

void kvr_exchange_put_ids(const kvr_exchange *exchange, uint64_t decision_id, kvr_buf *lines) {
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(decision_id, id);
    kvr_text given = kvr_http_header(exchange->request->headers, "x-request-id");
    kvr_http_put_header(lines, "x-request-id", given.size > 0 ? given : kvr_text_of(id));
    kvr_http_put_header(lines, "x-kvroute-request-id", kvr_text_of(id));
}

void kvr_proxy_refuse(kvr_proxy *proxy, kvr_http_call *call, kvr_fault fault, kvr_text headers,
                      const char *message) {
    int status = kvr_fault_status(fault);
    proxy->faults[fault]++;
    /* What is wrong with a body may quote it, and so is for its sender alone. */
    kvr_log_limited(&proxy->fault_limiters[fault], kvr_now_s(),
                    status >= 500 ? KVR_LOG_WARN : KVR_LOG_INFO, "the proxy answered %d %s: %s",
                    status, kvr_fault_name(fault),
                    fault == KVR_FAULT_BAD_BODY ? "the reply says what is wrong" : message);
    kvr_buf body = {0};
    kvr_fault_write(&body, status, kvr_fault_name(fault), message);
    kvr_http_respond(call, &(kvr_http_reply){.status = status,
                                             .content_type = "application/json",
                                             .headers = headers,
                                             .body = kvr_buf_text(&body)});
    kvr_buf_free(&body);
}

void kvr_exchange_fail(kvr_exchange *exchange, kvr_fault fault, const char *format, ...) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_error error;
    va_list args;
    va_start(args, format);
    vsnprintf(error.message, sizeof error.message, format, args);
    va_end(args);
    kvr_attempt_end(exchange, KVR_TRY_UNANSWERED);
    kvr_buf_clear(&proxy->lines);
    kvr_record *record =
        kvr_decisions_find(proxy->options.decisions, exchange->attempt.decision_id);
    if (record) {
        record->status = kvr_fault_status(fault);
        kvr_exchange_put_ids(exchange, record->id, &proxy->lines);
    }
    kvr_text headers = proxy->lines.failed ? (kvr_text){0} : kvr_buf_text(&proxy->lines);
    kvr_proxy_refuse(proxy, exchange->call, fault, headers, error.message);
    kvr_exchange_free(exchange);
}

static void on_gone(void *context) {
    kvr_attempt_end(context, KVR_TRY_CANCELLED);
    kvr_exchange_free(context);
}

static void on_writable(void *context) {
    kvr_forward_resume(context);
}

/* ---- The start ---- */

/* Python's JSON has these words, and a server may be set up to take compressed bodies. */
static bool may_suit_an_engine(const kvr_http_request *request) {
    kvr_text body = request->body;
    return kvr_http_header(request->headers, "content-encoding").size > 0 ||
           memmem(body.data, body.size, "Infinity", 8) || memmem(body.data, body.size, "NaN", 3);
}

static kvr_status read_body(kvr_exchange *exchange, kvr_error *error) {
    const kvr_http_request *request = exchange->request;
    if (exchange->path->api == KVR_API_STORED || strcmp(request->method, "POST") != 0) {
        return KVR_OK;
    }
    if (exchange->path->api == KVR_API_BY_LOAD &&
        kvr_text_starts(kvr_http_header(request->headers, "content-type"), "multipart/")) {
        kvr_order_read_form(&exchange->order, request->body);
        return KVR_OK;
    }
    kvr_status status = kvr_order_read(&exchange->order, exchange->path->api, request->body, error);
    if (status == KVR_EINVAL && may_suit_an_engine(request)) {
        exchange->blindness = KVR_BLIND_UNREADABLE_BODY;
        return KVR_OK;
    }
    return status;
}

void kvr_exchange_start(kvr_proxy *proxy, kvr_http_call *call, const kvr_http_request *request,
                        const kvr_path *path, kvr_text response_id) {
    kvr_exchange *exchange = malloc(sizeof *exchange);
    if (!exchange) {
        kvr_proxy_refuse(proxy, call, KVR_FAULT_OVERLOADED, (kvr_text){0}, "out of memory");
        return;
    }
    *exchange = (kvr_exchange){.proxy = proxy,
                               .call = call,
                               .path = path,
                               .arrived_s = kvr_now_s(),
                               .request = request,
                               .order.response_id = response_id};
    kvr_list_append(&proxy->exchanges, &exchange->link);
    proxy->exchange_count++;
    kvr_http_watch(call, (kvr_http_watcher){on_gone, on_writable, exchange});
    kvr_error error;
    kvr_status status = read_body(exchange, &error);
    if (status != KVR_OK) {
        kvr_exchange_fail(exchange,
                          status == KVR_ENOMEM ? KVR_FAULT_OVERLOADED : KVR_FAULT_BAD_BODY,
                          "cannot read the body: %s", error.message);
        return;
    }
    kvr_tokenize(exchange);
}
