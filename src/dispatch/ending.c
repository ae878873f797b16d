/* ending.c: a ticket's ends. They all pass through `finish`, which closes the books once. */
#include <math.h>
#include <stdio.h>

#include "core/base/clock.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "dispatch/tokens/tokens.h"

enum { MAX_RETRY_AFTER_S = 86400 };

void kvr_ticket_put_ids(const kvr_ticket *ticket, kvr_buf *lines) {
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(ticket->record->id, id);
    kvr_text given = kvr_http_header(ticket->request->headers, "x-request-id");
    kvr_http_put_header(lines, "x-request-id", given.size > 0 ? given : kvr_text_of(id));
    kvr_http_put_header(lines, "x-kvroute-request-id", kvr_text_of(id));
}

static void finish(kvr_ticket *ticket, kvr_result result, kvr_command *last) {
    kvr_dispatch *dispatch = ticket->dispatch;
    kvr_record *record = ticket->record;
    kvr_await_cancel(ticket);
    if (ticket->main.state > KVR_LEG_BOOKED) {
        kvr_buf_free(&ticket->pairing.handle); /* closing the decoder's call frees the blocks */
    }
    /* A prefill that outlasts a whole reply has done its part. */
    kvr_leg_close(ticket, &ticket->prefill,
                  result == KVR_RESULT_OK ? KVR_TRY_OK : KVR_TRY_CANCELLED);
    kvr_leg_close(ticket, &ticket->main, KVR_TRY_CANCELLED);
    kvr_pair_release_handle(ticket);
    dispatch->held_count -= ticket->state == KVR_TICKET_HELD;
    dispatch->active_requests -= !ticket->is_route;
    ticket->state = KVR_TICKET_ENDED;
    record->status = last->type == KVR_COMMAND_REPLY ? last->reply.status : record->status;
    record->code = last->code;
    last->decision_id = record->id;
    kvr_job_end(ticket->job, &(kvr_job_outcome){.size = sizeof(kvr_job_outcome),
                                                .result = result,
                                                .http_status = (uint32_t)record->status,
                                                .cached_tokens = record->delivered_tokens,
                                                .output_tokens = record->output_tokens});
    kvr_tokens_end(ticket);
    kvr_decisions_end(dispatch->options.decisions, record, kvr_result_name(result), kvr_now_s());
    ticket->port->command(ticket->port_context, last);
}

void kvr_ticket_end(kvr_ticket *ticket, kvr_result result, const kvr_http_reply *reply) {
    finish(ticket, result,
           &(kvr_command){.type = reply ? KVR_COMMAND_REPLY : KVR_COMMAND_END,
                          .reply = reply ? *reply : (kvr_http_reply){0}});
}

/* ---- kvroute's own errors ---- */

typedef struct {
    kvr_rejection rejection;
    int status;
    double retry_after_s; /* NaN for the default */
    kvr_error text;
    kvr_error refusal; /* empty unless the policy refused */
    kvr_status router_status;
} own_error;

static void put_headers(const kvr_ticket *ticket, const own_error *error, kvr_buf *lines) {
    kvr_ticket_put_ids(ticket, lines);
    if (!isnan(error->retry_after_s) || error->status == 503 || error->status == 429) {
        double wait_s = fmin(ceil(fmax(error->retry_after_s, 1)), MAX_RETRY_AFTER_S);
        kvr_http_put_number(lines, "Retry-After", (uint64_t)wait_s);
    }
    if (error->rejection == KVR_REJECT_BAD_KEY) {
        kvr_buf_puts(lines, "WWW-Authenticate: Bearer\r\n");
    } else if (error->rejection == KVR_REJECT_WRONG_METHOD) {
        kvr_buf_puts(lines, !ticket->path                         ? "Allow: GET, HEAD\r\n"
                            : ticket->path->api == KVR_API_STORED ? "Allow: GET, POST, DELETE\r\n"
                                                                  : "Allow: POST\r\n");
    }
}

static void count(const kvr_ticket *ticket, const own_error *error) {
    kvr_dispatch *dispatch = ticket->dispatch;
    /* What is wrong with a body may quote it, and so is for its sender alone. */
    const char *public_text = error->rejection == KVR_REJECT_BAD_BODY
                                  ? "the reply says what is wrong"
                                  : error->text.message;
    kvr_record_set(ticket->record, KVR_RECORD_ERROR, kvr_text_of(public_text));
    if (!ticket->is_route) {
        dispatch->rejections[error->rejection]++;
        kvr_log_limited(&dispatch->rejection_limiters[error->rejection], kvr_now_s(),
                        error->status >= 500 ? KVR_LOG_WARN : KVR_LOG_INFO,
                        "the proxy answered %d %s: %s", error->status,
                        kvr_rejection_name(error->rejection), public_text);
    }
}

static kvr_result result_of(const own_error *error) {
    if (error->rejection == KVR_REJECT_ENGINE_FAILED ||
        error->rejection == KVR_REJECT_ENGINE_TIMEOUT) {
        return KVR_RESULT_ENGINE_ERROR;
    }
    return error->status >= 500 || error->rejection == KVR_REJECT_POLICY_REFUSED
               ? KVR_RESULT_REFUSED
               : KVR_RESULT_CLIENT_ERROR;
}

static void answer(kvr_ticket *ticket, const own_error *error) {
    const char *code = kvr_rejection_name(error->rejection);
    kvr_buf lines = {0};
    kvr_buf body = {0};
    count(ticket, error);
    put_headers(ticket, error, &lines);
    kvr_error_body_write(&body, error->status, code, error->text.message);
    kvr_http_reply reply = {error->status, "application/json", kvr_buf_text(&lines),
                            kvr_buf_text(&body), 0};
    finish(ticket, result_of(error),
           &(kvr_command){.type = KVR_COMMAND_REPLY,
                          .reply = lines.failed || body.failed ? kvr_out_of_memory_reply : reply,
                          .code = code,
                          .message = error->text.message,
                          .refusal = error->refusal.message[0] ? error->refusal.message : NULL,
                          .router_status = error->router_status});
    kvr_buf_free(&lines);
    kvr_buf_free(&body);
}

static own_error error_of(kvr_rejection rejection) {
    return (own_error){
        .rejection = rejection, .status = kvr_rejection_status(rejection), .retry_after_s = NAN};
}

void kvr_ticket_reject(kvr_ticket *ticket, kvr_rejection rejection, const char *format, ...) {
    own_error error = error_of(rejection);
    va_list args;
    va_start(args, format);
    vsnprintf(error.text.message, sizeof error.text.message, format, args);
    va_end(args);
    answer(ticket, &error);
}

void kvr_ticket_reject_for_memory(kvr_ticket *ticket) {
    kvr_ticket_reject(ticket, KVR_REJECT_OVERLOADED,
                      "the router is out of memory or of reservations");
}

void kvr_ticket_refuse(kvr_ticket *ticket, const kvr_job_refusal *refusal) {
    own_error error = error_of(KVR_REJECT_POLICY_REFUSED);
    error.status = refusal->http_status ? (int)refusal->http_status : error.status;
    error.retry_after_s = refusal->retry_after_s;
    error.router_status = KVR_EREFUSED;
    kvr_error_set(&error.refusal, "%s", refusal->reason ? refusal->reason : "");
    kvr_error_set(&error.text, "the routing policy refused the request: %s",
                  refusal->reason ? refusal->reason : "it gave no reason");
    kvr_record_set(ticket->record, KVR_RECORD_REFUSAL, kvr_text_of(refusal->reason));
    answer(ticket, &error);
}

void kvr_ticket_fail_to_route(kvr_ticket *ticket, kvr_status status) {
    own_error error = error_of(status == KVR_ENOTFOUND      ? KVR_REJECT_UNKNOWN_MODEL
                               : status == KVR_EUNAVAILABLE ? KVR_REJECT_NO_WORKER
                                                            : KVR_REJECT_OVERLOADED);
    error.router_status = status;
    kvr_error_set(&error.text, "%s", kvr_status_name(status));
    answer(ticket, &error);
}
