/* dispatch.c: the ports' entry points, and the one loop that advances tickets. */
#include "dispatch/dispatch.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "dispatch/ticket.h"
#include "dispatch/tokens/tokens.h"

enum { RESPONSE_MEMORY_BYTES = 32 << 20 };

static const double DEADLINES_S = 0.25;
/* Load also eases outside dispatch: by events, by DELETE /reservations and on other replicas. */
static const double QUEUE_POLL_S = 0.005;

/* ---- Advancing ---- */

static void drop_request(kvr_ticket *ticket) {
    ticket->request = NULL;
    ticket->text = (kvr_text){0};
    kvr_request_body_free(&ticket->body);
    kvr_buf_free(&ticket->rewritten);
    kvr_buf_free(&ticket->tries.headers);
    kvr_buf_free(&ticket->tries.body);
    kvr_buf_free(&ticket->tries.failure);
    kvr_pairing_free(&ticket->pairing);
}

/* A gateway may yet say that another worker served the request, which makes the router match the
 * prompt again. So the job keeps only the parts that outlive the body. */
static void trim_prompt(kvr_ticket *ticket) {
    kvr_job_info info;
    kvr_job_get_info(ticket->job, &info);
    kvr_job_prompt *prompt = &ticket->prompt;
    prompt->prompt =
        (kvr_prompt){.lora_name = prompt->prompt.lora_name, .cache_salt = info.cache_salt};
    prompt->texts = NULL;
    prompt->text_count = 0;
    kvr_job_set_prompt(ticket->job, prompt);
}

static void free_ticket(kvr_ticket *ticket) {
    kvr_dispatch *dispatch = ticket->dispatch;
    if (ticket->is_awake) {
        kvr_list_remove(&dispatch->awake, &ticket->of_awake);
    }
    kvr_list_remove(&dispatch->tickets, &ticket->link);
    kvr_table_delete(&dispatch->by_id, ticket->id);
    kvr_task_cancel(&ticket->backoff);
    drop_request(ticket);
    kvr_buf_free(&ticket->prompt_names);
    free(ticket->job_storage);
    free(ticket);
}

static void seek_tokens(kvr_ticket *ticket) {
    kvr_text lora_name;
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &lora_name);
    if (!pool || kvr_tokens_seek(ticket, pool, lora_name)) {
        ticket->state = KVR_TICKET_PLACING;
    }
}

static void step(kvr_ticket *ticket) {
    if (ticket->client_left) {
        kvr_ticket_end(ticket, KVR_RESULT_CANCELLED, NULL);
        return;
    }
    switch (ticket->state) {
    case KVR_TICKET_AWAITING_MODEL:
        kvr_await_model(ticket);
        break;
    case KVR_TICKET_TOKENIZING:
        seek_tokens(ticket);
        break;
    case KVR_TICKET_PLACING:
        kvr_ticket_place(ticket);
        break;
    case KVR_TICKET_SENT:
    case KVR_TICKET_RELAYING:
        kvr_ticket_settle_legs(ticket);
        break;
    case KVR_TICKET_NEW:
    case KVR_TICKET_BACKING_OFF:
    case KVR_TICKET_HELD:
    case KVR_TICKET_ENDED:
        break;
    }
    if (ticket->state == KVR_TICKET_SENT && ticket->has_begun) {
        ticket->state = KVR_TICKET_RELAYING;
        trim_prompt(ticket);
        drop_request(ticket);
    }
}

static void advance(kvr_ticket *ticket) {
    for (kvr_ticket_state before = KVR_TICKET_ENDED;
         ticket->state != before && ticket->state != KVR_TICKET_ENDED;) {
        before = ticket->state;
        step(ticket);
    }
    if (ticket->state == KVR_TICKET_ENDED) {
        free_ticket(ticket);
    }
}

/* Returns whether a request left the queue. */
static bool release_one(kvr_dispatch *dispatch) {
    kvr_router *router = dispatch->options.router;
    kvr_placement placement;
    kvr_job *job = dispatch->held_count > 0 && kvr_router_release_due(router)
                       ? kvr_router_release(router, &placement)
                       : NULL;
    if (job) {
        kvr_job_info info;
        kvr_job_get_info(job, &info);
        kvr_ticket *ticket = info.context;
        dispatch->held_count--;
        ticket->state = KVR_TICKET_PLACING;
        kvr_ticket_placed(ticket, &placement);
        advance(ticket);
    }
    return job;
}

static void advance_awake(kvr_dispatch *dispatch) {
    while (dispatch->awake.first) {
        kvr_ticket *ticket = KVR_OWNER(dispatch->awake.first, kvr_ticket, of_awake);
        kvr_list_remove(&dispatch->awake, &ticket->of_awake);
        ticket->is_awake = false;
        advance(ticket);
    }
}

/* Ports may report from inside a command. Until the matching `resume`, that only wakes a ticket. */
static bool suspend(kvr_dispatch *dispatch) {
    bool was_advancing = dispatch->is_advancing;
    if (!was_advancing) {
        kvr_router_set_time(dispatch->options.router, kvr_now_s());
    }
    dispatch->is_advancing = true;
    return was_advancing;
}

static void resume(kvr_dispatch *dispatch, bool was_advancing) {
    if (was_advancing) {
        return;
    }
    advance_awake(dispatch);
    dispatch->is_advancing = false;
    if (dispatch->held_count > 0) {
        kvr_task_wake(&dispatch->queue_poll);
    }
}

void kvr_ticket_wake(kvr_ticket *ticket) {
    kvr_dispatch *dispatch = ticket->dispatch;
    bool was_advancing = suspend(dispatch);
    if (!ticket->is_awake) {
        ticket->is_awake = true;
        kvr_list_append(&dispatch->awake, &ticket->of_awake);
    }
    resume(dispatch, was_advancing);
}

bool kvr_dispatch_release_held(kvr_dispatch *dispatch) {
    suspend(dispatch);
    release_one(dispatch);
    advance_awake(dispatch);
    dispatch->is_advancing = false;
    return dispatch->held_count > 0 && kvr_router_release_due(dispatch->options.router);
}

static bool poll_queue(void *context, double now_s) {
    (void)now_s;
    kvr_dispatch *dispatch = context;
    bool has_more = kvr_dispatch_release_held(dispatch);
    if (!has_more && dispatch->held_count > 0) {
        kvr_task_wake_in(&dispatch->queue_poll, QUEUE_POLL_S);
    }
    return has_more;
}

void kvr_dispatch_check_deadlines(kvr_dispatch *dispatch, double now_s) {
    bool was_advancing = suspend(dispatch);
    for (kvr_link *link = dispatch->tickets.first; link; link = link->next) {
        kvr_ticket *ticket = KVR_OWNER(link, kvr_ticket, link);
        kvr_leg_check_deadlines(ticket, &ticket->prefill, now_s);
        kvr_leg_check_deadlines(ticket, &ticket->main, now_s);
    }
    resume(dispatch, was_advancing);
}

static bool on_deadlines(void *context, double now_s) {
    kvr_dispatch *dispatch = context;
    kvr_dispatch_check_deadlines(dispatch, now_s);
    kvr_task_wake_in(&dispatch->deadlines, DEADLINES_S);
    return false;
}

/* ---- Messages ---- */

static kvr_ticket *open_ticket(kvr_dispatch *dispatch, const kvr_submission *submission) {
    kvr_ticket *ticket = malloc(sizeof *ticket);
    if (!ticket || !kvr_table_put(&dispatch->by_id, submission->ticket_id, ticket)) {
        free(ticket);
        return NULL;
    }
    const char *via = submission->prompt ? "route"
                      : submission->path ? submission->path->name
                                         : "other";
    kvr_record *record = kvr_decisions_begin(
        dispatch->options.decisions, via,
        kvr_http_header(submission->request->headers, "x-request-id"), submission->arrived_s);
    if (!record) {
        kvr_table_delete(&dispatch->by_id, submission->ticket_id);
        free(ticket);
        return NULL;
    }
    *ticket = (kvr_ticket){.dispatch = dispatch,
                           .id = submission->ticket_id,
                           .port = submission->port,
                           .port_context = submission->context,
                           .path = submission->path,
                           .is_route = submission->prompt != NULL,
                           .arrived_s = submission->arrived_s,
                           .record = record,
                           .request = submission->request,
                           .text = submission->request->body,
                           .body = submission->body};
    kvr_list_append(&dispatch->tickets, &ticket->link);
    dispatch->active_requests += !ticket->is_route;
    return ticket;
}

void kvr_dispatch_submit(kvr_dispatch *dispatch, kvr_submission *submission) {
    kvr_ticket *ticket = open_ticket(dispatch, submission);
    if (!ticket) {
        dispatch->rejections[KVR_REJECT_OVERLOADED]++;
        kvr_request_body_free(&submission->body);
        submission->port->command(submission->context,
                                  &(kvr_command){.type = KVR_COMMAND_REPLY,
                                                 .reply = kvr_out_of_memory_reply,
                                                 .code = kvr_rejection_name(KVR_REJECT_OVERLOADED),
                                                 .message = "out of memory",
                                                 .router_status = KVR_ENOMEM});
        return;
    }
    bool was_advancing = suspend(dispatch);
    kvr_ticket_admit(ticket, submission);
    kvr_ticket_wake(ticket);
    resume(dispatch, was_advancing);
}

void kvr_dispatch_report(kvr_dispatch *dispatch, uint64_t ticket_id,
                         const kvr_port_report *report) {
    kvr_ticket *ticket = kvr_table_get(&dispatch->by_id, ticket_id);
    if (!ticket || ticket->state == KVR_TICKET_ENDED) {
        return;
    }
    bool was_advancing = suspend(dispatch);
    ticket->client_left |= report->type == KVR_REPORT_CANCEL;
    kvr_leg_take_report(ticket, report);
    kvr_ticket_wake(ticket);
    resume(dispatch, was_advancing);
}

/* ---- Life ---- */

static void on_instance_removing(void *context, kvr_instance *instance) {
    (void)context;
    kvr_upstream_detach(instance);
}

kvr_dispatch *kvr_dispatch_new(const kvr_dispatch_options *options) {
    kvr_dispatch *dispatch = malloc(sizeof *dispatch);
    char *group = strdup(options->routing_group ? options->routing_group : "default");
    if (!dispatch || !group) {
        free(dispatch);
        free(group);
        return NULL;
    }
    struct event_base *base = options->base;
    *dispatch =
        (kvr_dispatch){.options = *options,
                       .routing_group = group,
                       .observer.instance_removing = on_instance_removing,
                       .catalog = {.fleet = options->fleet, .routing_group = group},
                       .responses.max_bytes = RESPONSE_MEMORY_BYTES,
                       .roles_version = UINT64_MAX,
                       .deadlines = {.base = base, .work = on_deadlines, .context = dispatch},
                       .model_poll = {.base = base, .work = kvr_await_poll, .context = dispatch},
                       .queue_poll = {.base = base, .work = poll_queue, .context = dispatch}};
    kvr_fleet_observe(options->fleet, &dispatch->observer);
    kvr_tokens_start(dispatch);
    kvr_task_wake_in(&dispatch->deadlines, DEADLINES_S);
    return dispatch;
}

void kvr_dispatch_free(kvr_dispatch *dispatch) {
    if (!dispatch) {
        return;
    }
    bool was_advancing = suspend(dispatch);
    for (kvr_link *link = dispatch->tickets.first; link; link = link->next) {
        kvr_ticket *ticket = KVR_OWNER(link, kvr_ticket, link);
        ticket->client_left = true;
        kvr_ticket_wake(ticket);
    }
    resume(dispatch, was_advancing);
    kvr_pair_cancel_releases(dispatch);
    kvr_tokens_stop(dispatch);
    kvr_fleet *fleet = dispatch->options.fleet;
    kvr_fleet_unobserve(fleet, &dispatch->observer);
    for (size_t i = 0; i < kvr_fleet_count(fleet); i++) {
        kvr_upstream_detach(kvr_fleet_at(fleet, i));
    }
    kvr_task_cancel(&dispatch->deadlines);
    kvr_task_cancel(&dispatch->model_poll);
    kvr_task_cancel(&dispatch->queue_poll);
    kvr_catalog_free(&dispatch->catalog);
    kvr_memo_free(&dispatch->responses);
    kvr_table_free(&dispatch->by_id);
    kvr_buf_free(&dispatch->lines);
    kvr_buf_free(&dispatch->field);
    free(dispatch->targets.items);
    free(dispatch->routing_group);
    free(dispatch);
}
