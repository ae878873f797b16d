/* forward.c: sending a request to one engine, and passing the reply on.
 *
 * The reply is held until it has real output, so that an engine that fails before then costs the
 * client nothing. An error is held whole, and goes to dispatch. Output is never held. */
#include <stdlib.h>

#include "core/base/text.h"
#include "core/base/timer.h"
#include "ports/proxy/call.h"

enum { USUAL_HEAD_BYTES = 500, MAX_HELD_BYTES = 1 << 20, MAX_PREFILL_REPLY_BYTES = 64 << 20 };

struct kvr_forward {
    kvr_proxy_call *call;
    uint32_t leg;
    bool has_begun; /* the client has had part of the reply */
    bool is_paused;
    bool was_heard; /* since the last check */
    kvr_engine_client *engine;
    kvr_http_fetch *fetch;
    kvr_reply_scan scan;

    /* The rest goes when the reply begins. */
    uint64_t length;
    kvr_http_server *server; /* which counts `body` and `held` */
    size_t charged_bytes;
    kvr_buf body;         /* of the request, if it was edited */
    kvr_buf head;         /* kvroute's lines, and later the engine's */
    size_t hit_head_size; /* how much of kvroute's lines is about the hit; those come last */
    kvr_buf held;
    struct event *hold_timer;
};

/* False if that takes the server past its limit on memory. */
static bool charge(kvr_forward *forward) {
    size_t bytes = forward->body.capacity + forward->held.capacity;
    ptrdiff_t change = (ptrdiff_t)(bytes - forward->charged_bytes);
    forward->charged_bytes = bytes;
    return change == 0 || kvr_http_server_charge(forward->server, change);
}

static void free_buffers(kvr_forward *forward) {
    kvr_buf_free(&forward->body);
    kvr_buf_free(&forward->head);
    kvr_buf_free(&forward->held);
    charge(forward);
    kvr_event_free(forward->hold_timer);
    forward->hold_timer = NULL;
}

static bool is_prefill(const kvr_forward *forward) {
    return forward == forward->call->prefill;
}

static void detach(kvr_forward *forward) {
    *(is_prefill(forward) ? &forward->call->prefill : &forward->call->main) = NULL;
    kvr_http_fetch_cancel(forward->fetch);
    kvr_engine_client_release(forward->engine);
}

static void destroy(kvr_forward *forward) {
    kvr_reply_scan_free(&forward->scan);
    free_buffers(forward);
    free(forward);
}

void kvr_forward_free(kvr_forward *forward) {
    if (forward) {
        detach(forward);
        destroy(forward);
    }
}

kvr_forward *kvr_forward_find(const kvr_proxy_call *call, uint32_t leg) {
    return call->main && call->main->leg == leg         ? call->main
           : call->prefill && call->prefill->leg == leg ? call->prefill
                                                        : NULL;
}

/* ---- Reports ---- */

static void tell_progress(const kvr_forward *forward, kvr_port_report_type type) {
    kvr_port_report report = kvr_reply_scan_report(&forward->scan, type, forward->leg);
    kvr_proxy_call_report(forward->call, &report);
}

static void finish(kvr_forward *forward, kvr_port_report report) {
    report.headers = kvr_buf_text(&forward->head);
    report.body = kvr_buf_text(&forward->held);
    detach(forward);
    kvr_proxy_call_report(forward->call, &report);
    destroy(forward);
}

static void fail(kvr_forward *forward, kvr_leg_end end, const char *failure) {
    kvr_port_report report =
        kvr_reply_scan_report(&forward->scan, KVR_REPORT_LEG_DONE, forward->leg);
    report.end = end;
    report.failure = failure;
    finish(forward, report);
}

void kvr_forward_cancel(kvr_proxy_call *call) {
    kvr_port_report report = {.type = KVR_REPORT_CANCEL};
    if (call->main) {
        report = kvr_reply_scan_report(&call->main->scan, KVR_REPORT_CANCEL, call->main->leg);
        kvr_forward_free(call->main);
    }
    kvr_proxy_call_report(call, &report);
}

void kvr_forward_check(kvr_forward *forward) {
    if (forward->was_heard || forward->is_paused) {
        forward->was_heard = false;
    } else {
        fail(forward, KVR_LEG_BROKEN, "it is down, and sends nothing");
    }
}

/* ---- Passing the reply on ---- */

static void pause_unless(kvr_forward *forward, bool keeps_up) {
    if (!keeps_up && forward->fetch) {
        forward->is_paused = true;
        kvr_http_fetch_pause(forward->fetch, true);
    }
}

void kvr_forward_resume(kvr_forward *forward) {
    forward->is_paused = false;
    kvr_http_fetch_pause(forward->fetch, false);
}

/* A stream stays one, even if it came in a single read. */
static void begin(kvr_forward *forward, kvr_text piece, bool is_last) {
    kvr_proxy_call *call = forward->call;
    kvr_http_reply reply = {forward->scan.status, NULL, kvr_buf_text(&forward->head), piece,
                            forward->length};
    forward->has_begun = true;
    call->request = NULL;
    if (is_last && !forward->scan.is_stream) {
        kvr_http_respond(call->http, &reply);
    } else {
        pause_unless(forward, kvr_http_begin(call->http, &reply));
        if (is_last) {
            kvr_http_end(call->http, (kvr_text){0});
        }
    }
    free_buffers(forward);
}

static void pass_on(kvr_forward *forward, kvr_text piece, bool is_last) {
    kvr_proxy_call *call = forward->call;
    if (!forward->has_begun) {
        begin(forward, piece, is_last);
    } else if (is_last) {
        kvr_http_end(call->http, piece);
    } else if (piece.size > 0) {
        pause_unless(forward, kvr_http_send(call->http, piece));
    }
    call->http = is_last ? NULL : call->http;
}

static bool has_failed(const kvr_forward *forward) {
    return !forward->scan.has_output && (forward->scan.status >= 400 || forward->scan.error_status);
}

/* Keep-alive comments are there for the client's timers, so they cannot wait for ever. */
static void on_hold_timeout(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_forward *forward = context;
    if (forward->scan.error_status) {
        finish(forward, kvr_reply_scan_report(&forward->scan, KVR_REPORT_LEG_DONE, forward->leg));
    } else {
        begin(forward, kvr_buf_text(&forward->held), false);
        tell_progress(forward, KVR_REPORT_BEGAN);
    }
}

static void start_hold_timer(kvr_forward *forward) {
    const kvr_io_thread *thread = forward->call->thread;
    if (!forward->hold_timer && forward->held.size > 0 && !is_prefill(forward)) {
        forward->hold_timer = evtimer_new(thread->pool.base, on_hold_timeout, forward);
        if (forward->hold_timer) {
            kvr_timer_set(forward->hold_timer, thread->proxy->options.preamble_s);
        }
    }
}

/* Whether the client is to get nothing yet. */
static bool holds(const kvr_forward *forward, kvr_text piece, bool is_last) {
    if (is_prefill(forward)) {
        return true;
    }
    if (forward->has_begun || forward->held.size + piece.size > MAX_HELD_BYTES) {
        return false;
    }
    return has_failed(forward) || (!forward->scan.has_output && !is_last);
}

/* ---- Reading the reply ---- */

static void read_head(kvr_forward *forward, const kvr_http_response *response) {
    kvr_http_headers headers = response->headers;
    bool is_unframed = response->length == 0 && !response->last &&
                       !kvr_http_header(headers, "transfer-encoding").data &&
                       !kvr_http_header(headers, "content-encoding").data;
    kvr_reply_scan_start(&forward->scan, forward->call->api, response->status,
                         kvr_http_header(headers, "content-type"), is_unframed);
    forward->length = response->length;
    if (response->status == 401 || response->status == 403) {
        /* A client with no key must not learn what others have asked. */
        forward->head.size -= forward->hit_head_size;
    }
    kvr_http_forward_headers(&forward->head, headers, kvr_own_reply_headers);
}

/* Dispatch must hear of a reply before it hears of a request that follows from it, which may come
 * through another thread. With one thread it always does, and a last report would free the call. */
static void deliver(kvr_forward *forward, kvr_text piece, bool is_news,
                    const kvr_port_report *done) {
    bool reports_first = forward->call->thread->mailbox;
    if (!reports_first) {
        pass_on(forward, piece, done);
    }
    if (is_news) {
        tell_progress(forward,
                      forward->scan.has_output ? KVR_REPORT_FIRST_OUTPUT : KVR_REPORT_BEGAN);
    }
    if (reports_first) {
        if (done) {
            kvr_proxy_call_report(forward->call, done);
        }
        pass_on(forward, piece, done);
    }
    if (done && reports_first) {
        kvr_forward_free(forward);
    } else if (done) {
        finish(forward, *done);
    }
}

static void read_piece(kvr_forward *forward, kvr_text piece, bool is_last) {
    bool had_begun = forward->has_begun;
    bool had_output = forward->scan.has_output;
    kvr_reply_scan_read(&forward->scan, piece);
    kvr_port_report done = {0};
    if (is_last) {
        done = kvr_reply_scan_report(&forward->scan, KVR_REPORT_LEG_DONE, forward->leg);
    }
    bool is_held = holds(forward, piece, is_last) || done.end != KVR_LEG_REPLIED;
    if (is_held || forward->held.size > 0) {
        kvr_buf_add(&forward->held, piece.data, piece.size);
        piece = kvr_buf_text(&forward->held);
    }
    charge(forward); /* new requests give way, not one that an engine has already served */
    if (forward->head.failed || forward->held.failed) {
        fail(forward, KVR_LEG_EXHAUSTED, "out of memory");
        return;
    }
    if (forward->held.size > MAX_PREFILL_REPLY_BYTES) {
        fail(forward, KVR_LEG_BROKEN, "its reply to a prefill is too large");
        return;
    }
    if (is_held && is_last) {
        finish(forward, done);
    } else if (is_held) {
        start_hold_timer(forward);
    } else {
        deliver(forward, piece, forward->scan.has_output != had_output || !had_begun,
                is_last ? &done : NULL);
    }
}

static kvr_leg_end end_of(const kvr_http_response *failure) {
    switch (failure->result) {
    case KVR_FETCH_UNREACHABLE:
        return KVR_LEG_UNREACHABLE;
    case KVR_FETCH_EXHAUSTED:
        return KVR_LEG_EXHAUSTED;
    default:
        return failure->stale ? KVR_LEG_STALE : KVR_LEG_BROKEN;
    }
}

static void on_response(void *context, const kvr_http_response *response) {
    kvr_forward *forward = context;
    forward->fetch = response->last ? NULL : forward->fetch;
    forward->was_heard = true;
    if (response->failure) {
        fail(forward, end_of(response), response->failure);
        return;
    }
    if (response->first) {
        read_head(forward, response);
    }
    if (response->body.size > 0 || response->last) {
        read_piece(forward, response->body, response->last);
    }
}

/* ---- The request ---- */

static kvr_http_fetch *fetch(kvr_forward *forward, const kvr_send *send) {
    const kvr_http_request *request = forward->call->request;
    kvr_buf lines = {0};
    kvr_buf_room(&lines, USUAL_HEAD_BYTES);
    kvr_http_forward_headers(&lines, request->headers, send->dropped_headers);
    kvr_buf_add(&lines, send->headers.data, send->headers.size);
    kvr_text target = request->path;
    target.size += request->query.data ? request->query.size + 1 : 0;
    kvr_http_fetch_options options = {.method = request->method,
                                      .path = target,
                                      .headers = kvr_buf_text(&lines),
                                      .body = forward->body.data ? kvr_buf_text(&forward->body)
                                                                 : request->body,
                                      .streamed = true,
                                      .callback = on_response,
                                      .context = forward};
    kvr_http_fetch *started =
        lines.failed ? NULL : kvr_http_fetch_start(forward->engine->client, &options);
    kvr_buf_free(&lines);
    return started;
}

void kvr_forward_start(kvr_proxy_call *call, uint32_t leg, kvr_send *send) {
    kvr_forward *forward = malloc(sizeof *forward);
    if (!forward) {
        kvr_buf_free(&send->body);
        kvr_proxy_call_report(call, &(kvr_port_report){.type = KVR_REPORT_LEG_DONE,
                                                       .leg = leg,
                                                       .end = KVR_LEG_EXHAUSTED,
                                                       .failure = "out of memory"});
        return;
    }
    *forward =
        (kvr_forward){.call = call,
                      .leg = leg,
                      .was_heard = true,
                      .server = call->thread->proxy->server,
                      .engine = kvr_client_pool_hold(&call->thread->pool, send->url, send->ca_file),
                      .body = send->body};
    *(send->is_prefill ? &call->prefill : &call->main) = forward;
    kvr_buf_room(&forward->head, USUAL_HEAD_BYTES);
    kvr_buf_add(&forward->head, send->reply_headers.data, send->reply_headers.size);
    kvr_buf_add(&forward->head, send->hit_headers.data, send->hit_headers.size);
    forward->hit_head_size = send->hit_headers.size;
    forward->fetch =
        charge(forward) && forward->engine && !forward->head.failed ? fetch(forward, send) : NULL;
    if (!forward->fetch) {
        fail(forward, KVR_LEG_EXHAUSTED, "out of memory");
    }
}
