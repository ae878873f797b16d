/* retry.c: what follows when a leg ends. Every rule about trying again is here.
 *
 * A request moves only while its client has seen nothing. A failure closes both legs of a pair, and
 * the next try is placed afresh; only a handle that no decoder can have read is carried over. */
#include "core/base/clock.h"
#include "dispatch/ticket.h"
#include "fleet/probe/probe.h"

/* The side of a concurrent pair that did not fail gets this long to abort its call, so that it does
 * not hold memory for the request twice. */
static const double BACKOFF_S = 0.1;

bool kvr_ticket_may_retry(const kvr_ticket *ticket, unsigned more_failures) {
    const kvr_tries *tries = &ticket->tries;
    return tries->count < KVR_MAX_TRIES && tries->failures + more_failures < KVR_MAX_FAILED_TRIES;
}

void kvr_ticket_give_up(kvr_ticket *ticket) {
    kvr_tries *tries = &ticket->tries;
    if (tries->headers.failed || tries->body.failed) {
        kvr_ticket_reject_for_memory(ticket);
    } else if (tries->status != 0) {
        bool is_clients = tries->error_status < 500 && tries->error_status != 429;
        kvr_ticket_end(ticket, is_clients ? KVR_RESULT_CLIENT_ERROR : KVR_RESULT_ENGINE_ERROR,
                       &(kvr_http_reply){.status = tries->status,
                                         .headers = kvr_buf_text(&tries->headers),
                                         .body = kvr_buf_text(&tries->body)});
    } else if (tries->is_model_unknown) {
        kvr_ticket_reject_model(ticket);
    } else if (tries->rejection == KVR_REJECT_OVERLOADED) {
        kvr_ticket_reject(ticket, tries->rejection, "cannot reach the engine: %s",
                          kvr_buf_string(&tries->failure));
    } else {
        kvr_ticket_reject(ticket, tries->rejection,
                          "the engine gave no reply (%s), and no other is left to try",
                          kvr_buf_string(&tries->failure));
    }
}

static void exclude(kvr_tries *tries, uint64_t instance_id) {
    if (tries->excluded_count < KVR_COUNT(tries->excluded)) {
        tries->excluded[tries->excluded_count++] = instance_id;
    }
}

/* ---- The rules. Each notes what it has learned, and returns whether another try could help ----
 */

static bool after_no_reply(kvr_ticket *ticket, const kvr_leg *leg) {
    kvr_tries *tries = &ticket->tries;
    kvr_leg_end end = leg->report.end;
    kvr_buf_clear(&tries->failure);
    kvr_buf_puts(&tries->failure, leg->failure ? leg->failure : "its connection broke");
    tries->rejection = end == KVR_LEG_EXHAUSTED     ? KVR_REJECT_OVERLOADED
                       : end == KVR_LEG_UNREACHABLE ? KVR_REJECT_NO_WORKER
                       : leg->timed_out             ? KVR_REJECT_ENGINE_TIMEOUT
                                                    : KVR_REJECT_ENGINE_FAILED;
    /* An engine's own answer to an earlier try says more than a refused connection. */
    tries->status = end == KVR_LEG_UNREACHABLE ? tries->status : 0;
    /* An engine that closed an idle connection looks like one that the request killed. So it counts
     * as a failure, but a sole engine is called again: if it did die, it refuses the connection. */
    tries->failures += end != KVR_LEG_UNREACHABLE;
    if (end != KVR_LEG_STALE || kvr_ticket_has_another(ticket, leg)) {
        exclude(tries, leg->rank.instance_id);
    }
    return end != KVR_LEG_EXHAUSTED;
}

static bool after_server_error(kvr_ticket *ticket, const kvr_leg *leg) {
    kvr_tries *tries = &ticket->tries;
    tries->failures++;
    bool is_sglang_pair = leg->is_paired && ticket->pairing.connector == KVR_CONNECTOR_SGLANG;
    if (leg == &ticket->main && leg->is_paired && !is_sglang_pair) {
        tries->is_local_only = true; /* most likely the transfer failed, and not the decoder */
    } else if (!is_sglang_pair || kvr_ticket_has_another(ticket, leg)) {
        /* Either side of an SGLang pair fails the other, so the last of a side gets a new room. */
        exclude(tries, leg->rank.instance_id);
    }
    return true;
}

static bool lacks_adapter(const kvr_ticket *ticket, int status) {
    kvr_text reply = kvr_buf_text(&ticket->tries.body);
    return ticket->prompt.prompt.lora_name.size > 0 &&
           (status == KVR_HTTP_NOT_FOUND ||
            (status == KVR_HTTP_BAD_REQUEST && memmem(reply.data, reply.size, "adapter", 7)));
}

static bool after_refusal(kvr_ticket *ticket, const kvr_leg *leg, int status) {
    kvr_tries *tries = &ticket->tries;
    const kvr_instance *instance = leg->upstream->instance;
    tries->was_declined = true;
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &(kvr_text){0});
    if (status == KVR_HTTP_NOT_FOUND && instance && pool && pool->listed_count == 0) {
        /* Most likely a typo, so one worker speaks for its model. */
        exclude(tries, kvr_model_key(instance));
        tries->is_model_unknown = true;
        tries->status = 0;
        return true;
    }
    exclude(tries, leg->rank.instance_id);
    if (status == 429) {
        tries->pushbacks++;
        return true;
    }
    if (lacks_adapter(ticket, status)) {
        if (instance) {
            kvr_probe_refresh(instance->probe, kvr_now_s());
        }
        return true;
    }
    if (status == KVR_HTTP_NOT_FOUND) {
        return ticket->body.response_id.data; /* another worker may hold that response */
    }
    /* Engines word "too long" in many ways, so any such refusal goes on to a longer context. */
    bool may_be_too_long = status == KVR_HTTP_BAD_REQUEST || status == 413 || status == 422;
    tries->too_short =
        may_be_too_long && instance ? kvr_instance_facts(instance)->max_model_len : 0;
    return tries->too_short > 0;
}

static bool judge_failure(kvr_ticket *ticket, const kvr_leg *leg) {
    int status = kvr_leg_status(leg);
    ticket->tries.was_declined = false;
    if (leg->report.end != KVR_LEG_REPLIED) {
        return after_no_reply(ticket, leg);
    }
    if (status >= 500) {
        return status != 501 && after_server_error(ticket, leg);
    }
    return after_refusal(ticket, leg, status);
}

/* ---- Settling ---- */

static void retry(kvr_ticket *ticket, kvr_leg *failed) {
    bool is_handle_unread = failed == &ticket->main && failed->report.end == KVR_LEG_UNREACHABLE;
    bool was_concurrent = failed->is_paired && !kvr_pairing_is_serial(&ticket->pairing);
    bool may_help = judge_failure(ticket, failed);
    if (!is_handle_unread && failed->report.end != KVR_LEG_EXHAUSTED) {
        kvr_buf_free(&ticket->pairing.handle);
    }
    kvr_leg_close(ticket, failed, kvr_leg_outcome(ticket, failed));
    kvr_leg_close(ticket, &ticket->prefill, KVR_TRY_CANCELLED);
    kvr_leg_close(ticket, &ticket->main, KVR_TRY_CANCELLED);
    if (ticket->pairing.handle.size == 0) {
        kvr_pairing_free(&ticket->pairing);
    }
    if (!may_help || !kvr_ticket_may_retry(ticket, 0)) {
        kvr_ticket_give_up(ticket);
    } else if (was_concurrent) {
        ticket->state = KVR_TICKET_BACKING_OFF;
        ticket->backoff = (kvr_task){.base = ticket->dispatch->options.base,
                                     .work = kvr_ticket_end_backoff,
                                     .context = ticket};
        kvr_task_wake_in(&ticket->backoff, BACKOFF_S);
    } else {
        ticket->state = KVR_TICKET_PLACING;
    }
}

bool kvr_ticket_end_backoff(void *context, double now_s) {
    (void)now_s;
    kvr_ticket *ticket = context;
    kvr_task_cancel(&ticket->backoff);
    ticket->state = KVR_TICKET_PLACING;
    kvr_ticket_wake(ticket);
    return false;
}

static void send_decode(kvr_ticket *ticket) {
    kvr_leg *decode = &ticket->main;
    if (ticket->pairing.handle.size == 0) {
        ticket->dispatch->pairs[KVR_PAIR_FALLBACK]++;
        decode->is_paired = false;
        kvr_router_set_remote_prefill(ticket->dispatch->options.router, decode->reservation_id,
                                      false);
    }
    const kvr_fleet_rank *rank = kvr_leg_rank(ticket, decode);
    if (rank && rank->instance->role != KVR_ROLE_PREFILL) {
        kvr_leg_send(ticket, decode, &(kvr_send){0});
    } else {
        kvr_leg_close(ticket, decode, KVR_TRY_CANCELLED);
        ticket->state = KVR_TICKET_PLACING;
    }
}

static void settle_prefill(kvr_ticket *ticket) {
    kvr_try outcome = kvr_leg_outcome(ticket, &ticket->prefill);
    if (outcome != KVR_TRY_OK && !ticket->has_begun) {
        retry(ticket, &ticket->prefill);
        return;
    }
    kvr_leg_close(ticket, &ticket->prefill, outcome);
    if (ticket->main.state == KVR_LEG_BOOKED) {
        send_decode(ticket);
    }
}

static void settle_main(kvr_ticket *ticket) {
    kvr_leg *leg = &ticket->main;
    kvr_try outcome = kvr_leg_outcome(ticket, leg);
    if (outcome != KVR_TRY_OK && !ticket->has_begun && ticket->port->kind == KVR_PORT_RELAYS) {
        retry(ticket, leg);
        return;
    }
    ticket->record->status = leg->report.status;
    kvr_buf_free(&ticket->pairing.handle);
    kvr_ticket_end(ticket, kvr_leg_close(ticket, leg, outcome), NULL);
}

void kvr_ticket_settle_legs(kvr_ticket *ticket) {
    if (ticket->prefill.state == KVR_LEG_REPORTED) {
        settle_prefill(ticket);
    }
    if (ticket->main.state == KVR_LEG_REPORTED) {
        settle_main(ticket);
    }
}
