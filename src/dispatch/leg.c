/* leg.c: a leg's books: its reservation, its record, and what it tells of its engine's health. */
#include <math.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "dispatch/tokens/tokens.h"
#include "fleet/outliers.h"
#include "fleet/probe/probe.h"

enum { DOWN_PATIENCE_S = 30 };

static kvr_router *router_of(const kvr_ticket *ticket) {
    return ticket->dispatch->options.router;
}

kvr_fleet_rank *kvr_leg_rank(const kvr_ticket *ticket, const kvr_leg *leg) {
    const kvr_instance *instance =
        leg->upstream ? leg->upstream->instance
                      : kvr_fleet_find(ticket->dispatch->options.fleet, leg->rank.instance_id);
    return instance ? kvr_instance_rank(instance, (uint32_t)leg->rank.dp_rank) : NULL;
}

static void judge(const kvr_ticket *ticket, const kvr_leg *leg, kvr_outlier_signal signal) {
    kvr_fleet_rank *rank = kvr_leg_rank(ticket, leg);
    if (rank) {
        kvr_outlier_report(rank, signal, leg->sent_s, kvr_now_s());
    }
}

/* ---- Opening ---- */

size_t kvr_ticket_record_try(kvr_ticket *ticket, kvr_phase phase, const kvr_decision *decision) {
    static const char *const names[] = {
        [KVR_PHASE_PREFILL] = "prefill", [KVR_PHASE_DECODE] = "decode"};
    const kvr_job_prompt *prompt = &ticket->prompt;
    kvr_job_info info;
    kvr_job_get_info(ticket->job, &info);
    kvr_request request = {.model = prompt->model,
                           .prompt = prompt->prompt,
                           .texts = prompt->texts,
                           .text_count = prompt->text_count,
                           .session = info.session};
    return kvr_decisions_add_try(ticket->dispatch->options.decisions, ticket->record, names[phase],
                                 &request, decision, kvr_now_s());
}

bool kvr_leg_book(kvr_ticket *ticket, kvr_leg *leg, kvr_phase phase, const kvr_decision *decision) {
    const kvr_fleet_rank *rank = kvr_worker_context(decision->chosen->worker);
    *leg = (kvr_leg){.state = KVR_LEG_BOOKED,
                     .id = ++ticket->leg_count,
                     .rank = {rank->instance->id, rank->dp_rank},
                     .reservation_id = decision->reservation_id,
                     .record_index = kvr_ticket_record_try(ticket, phase, decision),
                     .new_tokens = decision->prompt_tokens - decision->chosen->cached_tokens -
                                   decision->chosen->guessed_tokens,
                     .report.usage = {NAN, NAN, NAN, 0}};
    if (!ticket->is_route) {
        kvr_hit_expect(ticket, leg, decision);
    }
    if (ticket->port->kind == KVR_PORT_ADVISES) {
        return true;
    }
    leg->upstream = kvr_upstream_hold(ticket->dispatch->options.base, rank->instance);
    if (!leg->upstream) {
        kvr_leg_close(ticket, leg, KVR_TRY_CANCELLED);
    }
    return leg->upstream;
}

void kvr_leg_start(kvr_ticket *ticket, kvr_leg *leg) {
    leg->state = KVR_LEG_SENT;
    leg->sent_s = kvr_now_s();
    kvr_router_start(router_of(ticket), leg->reservation_id);
    if (leg->upstream) {
        kvr_outlier_begin(kvr_leg_rank(ticket, leg), leg->sent_s);
    }
}

/* ---- Reports ---- */

/* The engine has computed the prompt. */
static void note_prefill(kvr_ticket *ticket, kvr_leg *leg) {
    kvr_fleet_rank *rank = kvr_leg_rank(ticket, leg);
    if (rank) {
        bool was_remote = leg->is_paired && leg == &ticket->main;
        kvr_fleet_rank_served(rank, was_remote ? 0 : leg->new_tokens, leg->sent_s, kvr_now_s());
    }
    if (rank && ticket->prompt.prompt.lora_name.size > 0) {
        kvr_catalog_note_served(&ticket->dispatch->catalog, rank->instance,
                                ticket->prompt.prompt.lora_name);
    }
    kvr_tokens_on_prefill(ticket, leg);
}

static void mark_first_output(kvr_ticket *ticket, kvr_leg *leg) {
    double waited_s = kvr_now_s() - ticket->arrived_s;
    leg->has_output = true;
    kvr_router_prefill_complete(router_of(ticket), leg->reservation_id);
    judge(ticket, leg, KVR_OUTLIER_SUCCESS);
    note_prefill(ticket, leg);
    ticket->record->ttft_s = waited_s;
    if (ticket->path->api < KVR_API_BY_LOAD) {
        kvr_histogram_add(&leg->upstream->first_output_s[leg->report.is_stream], waited_s);
    }
    if (ticket->port->kind != KVR_PORT_RELAYS) {
        kvr_leg_close(ticket, &ticket->prefill, KVR_TRY_OK); /* nobody else will report it */
    }
}

static void move(kvr_ticket *ticket, kvr_leg *leg, uint64_t instance_id) {
    kvr_instance *instance = kvr_fleet_find(ticket->dispatch->options.fleet, instance_id);
    if (!instance || !instance->url || instance->ranks.count == 0 ||
        instance_id == leg->rank.instance_id) {
        return;
    }
    kvr_fleet_rank *rank = kvr_instance_rank(instance, (uint32_t)leg->rank.dp_rank);
    rank = rank ? rank : instance->ranks.items[0];
    kvr_upstream *upstream = kvr_upstream_hold(ticket->dispatch->options.base, instance);
    if (!upstream ||
        kvr_router_move(router_of(ticket), leg->reservation_id, rank->worker) != KVR_OK) {
        kvr_upstream_release(upstream);
        return;
    }
    judge(ticket, leg, KVR_OUTLIER_FAILURE); /* the gateway tried it first */
    leg->upstream->tries[KVR_TRY_UNANSWERED]++;
    kvr_upstream_release(leg->upstream);
    leg->upstream = upstream;
    leg->rank = (kvr_rank_id){instance_id, rank->dp_rank};
    leg->hit = (kvr_leg_hit){0};
}

static void keep_unseen_reply(kvr_ticket *ticket, const kvr_leg *leg,
                              const kvr_port_report *report) {
    kvr_tries *tries = &ticket->tries;
    if (report->status >= 400 || report->error_status) {
        tries->status = report->status;
        tries->error_status = report->error_status ? report->error_status : report->status;
        kvr_buf_clear(&tries->headers);
        kvr_buf_clear(&tries->body);
        kvr_buf_add(&tries->headers, report->headers.data, report->headers.size);
        kvr_buf_add(&tries->body, report->body.data, report->body.size);
    } else if (leg == &ticket->prefill && kvr_pairing_is_serial(&ticket->pairing)) {
        kvr_pairing_read_handle(&ticket->pairing, report->body);
    }
}

void kvr_leg_take_report(kvr_ticket *ticket, const kvr_port_report *report) {
    kvr_leg *leg = ticket->prefill.id == report->leg ? &ticket->prefill : &ticket->main;
    bool begins = report->type == KVR_REPORT_BEGAN || report->type == KVR_REPORT_FIRST_OUTPUT;
    if (leg->state != KVR_LEG_SENT || leg->id != report->leg) {
        /* A STOP crossed this report, so the client has part of a reply that nobody will finish. */
        ticket->client_left |= begins && leg->id != report->leg;
        return;
    }
    if (report->type == KVR_REPORT_SERVED_BY) {
        move(ticket, leg, report->instance_id);
        return;
    }
    if (report->response_digest && report->response_digest != leg->report.response_digest &&
        leg == &ticket->main) {
        kvr_memo_put(&ticket->dispatch->responses, report->response_digest, &leg->rank,
                     sizeof leg->rank);
    }
    leg->report = *report;
    leg->report.failure = NULL;
    leg->report.headers = leg->report.body = (kvr_text){0};
    if (begins && leg == &ticket->main) {
        ticket->has_begun = true;
        ticket->record->status = report->status;
        if (report->type == KVR_REPORT_FIRST_OUTPUT && !leg->has_output) {
            mark_first_output(ticket, leg);
        }
    } else if (report->type == KVR_REPORT_LEG_DONE) {
        leg->state = KVR_LEG_REPORTED;
        leg->failure = report->failure ? strdup(report->failure) : NULL;
        if (report->end == KVR_LEG_REPLIED && !ticket->has_begun) {
            keep_unseen_reply(ticket, leg, report);
        }
    }
}

/* ---- Deadlines ---- */

static void command(const kvr_ticket *ticket, kvr_command_type type, const kvr_leg *leg) {
    ticket->port->command(ticket->port_context, &(kvr_command){.type = type, .leg = leg->id});
}

static void abandon(kvr_ticket *ticket, kvr_leg *leg, const char *failure) {
    leg->state = KVR_LEG_REPORTED;
    leg->report.end = KVR_LEG_BROKEN;
    leg->failure = strdup(failure);
    command(ticket, KVR_COMMAND_STOP, leg);
    kvr_ticket_wake(ticket);
}

/* An engine that is down but not frozen may be finishing its requests before it exits. */
static void check_down_engine(kvr_ticket *ticket, kvr_leg *leg, double now_s) {
    bool is_new = leg->down_since_s == 0;
    bool is_overdue = !is_new && now_s > leg->down_since_s + DOWN_PATIENCE_S;
    leg->down_since_s = is_new ? now_s : leg->down_since_s;
    if (ticket->has_begun) {
        if (is_new || is_overdue) {
            leg->down_since_s = now_s;
            command(ticket, KVR_COMMAND_CHECK, leg);
        }
    } else if ((is_overdue || (!is_new && kvr_probe_is_frozen(leg->upstream->instance->probe))) &&
               kvr_ticket_may_retry(ticket, 1) && kvr_ticket_has_another(ticket, leg)) {
        abandon(ticket, leg, "it is down, and sends nothing");
    }
}

void kvr_leg_check_deadlines(kvr_ticket *ticket, kvr_leg *leg, double now_s) {
    if (leg->state != KVR_LEG_SENT || ticket->port->kind != KVR_PORT_RELAYS) {
        return;
    }
    double limit_s = ticket->dispatch->options.first_output_s;
    const kvr_instance *instance = leg->upstream->instance;
    if (limit_s > 0 && !ticket->main.has_output && now_s > leg->sent_s + limit_s &&
        ticket->prefill.state != KVR_LEG_REPORTED) {
        leg->timed_out = true;
        abandon(ticket, leg, "no output came within first_output_s");
    } else if (instance && instance->health == KVR_HEALTH_DOWN) {
        check_down_engine(ticket, leg, now_s);
    } else {
        leg->down_since_s = 0;
    }
}

/* ---- Closing ---- */

kvr_try kvr_leg_outcome(const kvr_ticket *ticket, const kvr_leg *leg) {
    int status = kvr_leg_status(leg);
    if (leg->report.end != KVR_LEG_REPLIED) {
        return ticket->has_begun && leg == &ticket->main ? KVR_TRY_TRUNCATED : KVR_TRY_UNANSWERED;
    }
    return status >= 500 || status == 429 ? KVR_TRY_ENGINE_ERROR
           : status >= 400                ? KVR_TRY_CLIENT_ERROR
                                          : KVR_TRY_OK;
}

static kvr_outlier_signal signal_of(const kvr_ticket *ticket, const kvr_leg *leg, kvr_try outcome) {
    int status = kvr_leg_status(leg);
    /* Until its first output, a decoder's fate is its prefiller's as much as its own. */
    bool depends = leg == &ticket->main && leg->is_paired && !leg->has_output;
    switch (outcome) {
    case KVR_TRY_OK:
        return KVR_OUTLIER_SUCCESS;
    case KVR_TRY_CANCELLED:
        return ticket->client_left && !leg->has_output ? KVR_OUTLIER_ABANDONED
                                                       : KVR_OUTLIER_NEUTRAL;
    case KVR_TRY_ENGINE_ERROR:
        return status == 429 ? KVR_OUTLIER_OVERLOAD
               : status == 501 || (depends && ticket->pairing.connector != KVR_CONNECTOR_SGLANG)
                   ? KVR_OUTLIER_NEUTRAL
                   : KVR_OUTLIER_FAILURE;
    case KVR_TRY_TRUNCATED:
    case KVR_TRY_UNANSWERED:
        return leg->timed_out                         ? KVR_OUTLIER_HANG
               : leg->report.end == KVR_LEG_EXHAUSTED ? KVR_OUTLIER_NEUTRAL
                                                      : KVR_OUTLIER_FAILURE;
    default:
        return KVR_OUTLIER_NEUTRAL;
    }
}

static void suspect_engine(const kvr_leg *leg, kvr_outlier_signal signal) {
    static const kvr_fetch_result results[] = {[KVR_LEG_UNREACHABLE] = KVR_FETCH_UNREACHABLE,
                                               [KVR_LEG_BROKEN] = KVR_FETCH_BROKEN,
                                               [KVR_LEG_STALE] = KVR_FETCH_BROKEN,
                                               [KVR_LEG_EXHAUSTED] = KVR_FETCH_EXHAUSTED};
    const kvr_port_report *report = &leg->report;
    if (signal == KVR_OUTLIER_OVERLOAD) {
        leg->upstream->pushback_s = kvr_now_s();
    } else if (report->end != KVR_LEG_REPLIED || signal == KVR_OUTLIER_FAILURE) {
        kvr_upstream_suspect(
            leg->upstream,
            &(kvr_http_response){.result = results[report->end],
                                 .failure = leg->failure ? leg->failure
                                                         : "it answered with a server error"});
    }
}

static kvr_result result_of(const kvr_leg *leg, kvr_try outcome) {
    return outcome == KVR_TRY_OK             ? KVR_RESULT_OK
           : outcome == KVR_TRY_CLIENT_ERROR ? KVR_RESULT_CLIENT_ERROR
           : outcome == KVR_TRY_CANCELLED || leg->report.end == KVR_LEG_EXHAUSTED
               ? KVR_RESULT_CANCELLED
               : KVR_RESULT_ENGINE_ERROR;
}

/* Returns the hit that the engine reported, or NaN. */
static double account(kvr_ticket *ticket, kvr_leg *leg, kvr_try outcome) {
    kvr_outlier_signal signal = signal_of(ticket, leg, outcome);
    if (!leg->has_output || (signal != KVR_OUTLIER_SUCCESS && signal != KVR_OUTLIER_NEUTRAL)) {
        judge(ticket, leg, signal);
    }
    if (leg == &ticket->prefill && outcome == KVR_TRY_OK) {
        note_prefill(ticket, leg);
    }
    suspect_engine(leg, signal);
    leg->upstream->tries[outcome]++;
    double cached_tokens = kvr_hit_settle(ticket, leg, outcome);
    kvr_record *record = ticket->record;
    record->delivered_tokens = isnan(cached_tokens) ? record->delivered_tokens : cached_tokens;
    if (leg == &ticket->main && (outcome == KVR_TRY_OK || leg->has_output)) {
        record->input_tokens = leg->report.usage.prompt_tokens;
        record->output_tokens = leg->report.usage.output_tokens;
        record->output_pieces = leg->report.usage.piece_count;
    }
    return cached_tokens;
}

kvr_result kvr_leg_close(kvr_ticket *ticket, kvr_leg *leg, kvr_try outcome) {
    kvr_result result = result_of(leg, outcome);
    if (leg->state == KVR_LEG_UNUSED) {
        return result;
    }
    bool was_sent = leg->state != KVR_LEG_BOOKED;
    if (leg->state == KVR_LEG_SENT && ticket->port->kind == KVR_PORT_RELAYS) {
        command(ticket, KVR_COMMAND_STOP, leg);
    }
    kvr_job_outcome ending = {
        .size = sizeof ending,
        .result = result,
        .http_status = (uint32_t)kvr_leg_status(leg),
        .cached_tokens = was_sent && leg->upstream ? account(ticket, leg, outcome) : NAN,
        .output_tokens = outcome == KVR_TRY_OK ? leg->report.usage.output_tokens : NAN};
    kvr_router_finish_try(router_of(ticket), leg->reservation_id, &ending);
    kvr_record_end_try(ticket->record, leg->record_index,
                       was_sent ? kvr_try_name(outcome) : "unsent", leg->report.status,
                       kvr_now_s());
    kvr_upstream_release(leg->upstream);
    free(leg->failure);
    *leg = (kvr_leg){0};
    return result;
}
