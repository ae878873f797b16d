/* POST /route: a port of dispatch that answers a SEND with the worker's address. */
#include <stdlib.h>

#include "core/base/status.h"
#include "core/base/text.h"
#include "ports/control/body.h"

/* A call that may wait in the queue. */
typedef struct {
    kvr_control_call call; /* its `call` is NULL once it is answered, or its client has left */
    uint64_t ticket_id;
    bool explain;
    kvr_request asked; /* only what an error names */
    char names[];
} route_call;

/* A policy sees the request's headers, except the one that holds the control port's token. */
static uint32_t public_headers(kvr_http_headers headers, kvr_pair shown[KVR_HTTP_MAX_HEADERS]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < headers.count; i++) {
        if (!kvr_text_is_nocase(headers.items[i].name, "authorization")) {
            shown[count++] = headers.items[i];
        }
    }
    return count;
}

static void write_worker(kvr_buf *out, const kvr_instance *instance, uint32_t dp_rank,
                         uint64_t reservation_id) {
    kvr_json_put_u64(kvr_json_key(out, "instance_id"), instance->id);
    kvr_json_put_u64(kvr_json_key(out, "dp_rank"), dp_rank);
    kvr_json_put_string(kvr_json_key(out, "url"), instance->url);
    if (reservation_id != 0) {
        char id[KVR_DECISION_ID_BYTES];
        kvr_decision_id_format(reservation_id, id);
        kvr_json_put_string(kvr_json_key(out, "reservation_id"), id);
    }
}

static void write_choice(kvr_buf *out, const kvr_send *send) {
    const kvr_candidate *chosen = send->decision->chosen;
    write_worker(out, send->instance, send->dp_rank, send->decision->reservation_id);
    kvr_json_put_double(kvr_json_key(out, "score"), chosen->score);
    kvr_json_put_u64(kvr_json_key(out, "cached_tokens"), (uint64_t)chosen->cached_tokens);
    kvr_json_put_u64(kvr_json_key(out, "guessed_tokens"), (uint64_t)chosen->guessed_tokens);
    if (send->prefiller) {
        kvr_json_open(kvr_json_key(out, "prefill"), '{');
        write_worker(out, send->prefiller, send->prefill_dp_rank, send->prefill_reservation_id);
        kvr_json_close(out, '}');
    }
}

static void write_refusal(kvr_buf *out, const char *reason) {
    kvr_error error;
    kvr_error_set(&error, "the policy chose no worker: %s", reason ? reason : "it gave no reason");
    kvr_json_put_string(kvr_json_key(out, "error"), error.message);
    kvr_json_put_string(kvr_json_key(out, "refusal"), reason);
}

static void write_decision(route_call *route, const kvr_command *command) {
    kvr_control *control = route->call.control;
    kvr_buf *out = route->call.out;
    const kvr_record *record = kvr_decisions_find(control->decisions, command->decision_id);
    const kvr_record_try *attempt = record && record->tries.count > 0 ? record->tries.items : NULL;
    kvr_policy_info policy = {.version = attempt ? attempt->policy_version : NULL};
    if (!attempt) {
        kvr_policy_get_info(kvr_router_policy(control->router), &policy);
    }
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(command->decision_id, id);
    kvr_json_put_string(kvr_json_key(out, "policy_version"), policy.version);
    kvr_json_put_string(kvr_json_key(out, "decision_id"), id);
    if (route->explain && attempt) {
        kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), record->prompt_tokens);
        kvr_json_put_u64(kvr_json_key(out, "common_tokens"), attempt->common_tokens);
        kvr_write_candidates(&route->call, attempt);
    }
}

static void answer(route_call *route, const kvr_command *command) {
    kvr_control_call *call = &route->call;
    bool is_choice = command->type == KVR_COMMAND_SEND;
    int status = is_choice ? 200 : command->reply.status;
    kvr_buf headers = {0};
    kvr_buf_clear(call->out);
    if (is_choice || command->router_status == KVR_EREFUSED) {
        kvr_json_open(call->out, '{');
        if (is_choice) {
            write_choice(call->out, &command->send);
        } else {
            write_refusal(call->out, command->refusal);
            kvr_buf_add(&headers, command->reply.headers.data, command->reply.headers.size);
            call->headers = kvr_buf_string(&headers);
        }
        write_decision(route, command);
        kvr_json_close(call->out, '}');
    } else {
        status = kvr_refuse_for_router(
            call, &route->asked, command->router_status ? command->router_status : KVR_ENOMEM);
        call->headers = status == 503 ? "Retry-After: 1\r\n" : NULL;
    }
    kvr_control_call_finish(call, status);
    call->call = NULL;
    kvr_buf_free(&headers);
}

static void on_command(void *context, kvr_command *command) {
    route_call *route = context;
    if (route->call.call && command->type != KVR_COMMAND_END) {
        answer(route, command);
    }
    if (command->type != KVR_COMMAND_SEND) {
        free(route);
    }
}

static void on_gone(void *context) {
    route_call *route = context;
    route->call.call = NULL;
    kvr_dispatch_report(route->call.control->dispatch, route->ticket_id,
                        &(kvr_port_report){.type = KVR_REPORT_CANCEL});
}

int kvr_serve_route(kvr_control_call *call) {
    static const kvr_port port = {.kind = KVR_PORT_ADVISES, .command = on_command};
    kvr_body body = {0};
    int refusal = kvr_body_read(call, KVR_BODY_ROUTE, &body);
    if (refusal) {
        return refusal;
    }
    kvr_request *asked = &body.request;
    route_call *route = malloc(sizeof *route + asked->model.size + asked->routing_group.size);
    if (!route) {
        return kvr_refuse(call, 503, "out of memory");
    }
    kvr_pair headers[KVR_HTTP_MAX_HEADERS];
    asked->headers = headers;
    asked->header_count = public_headers(call->request->headers, headers);
    kvr_submission submission = {
        .port = &port, .context = route, .request = call->request, .prompt = asked};
    kvr_submission_read(&submission);
    char *room = route->names;
    *route =
        (route_call){.call = *call, .ticket_id = submission.ticket_id, .explain = body.explain};
    route->asked.reserve = asked->reserve;
    route->asked.model = kvr_text_copy(asked->model, &room);
    route->asked.routing_group = kvr_text_copy(asked->routing_group, &room);
    kvr_http_watch(call->call, (kvr_http_watcher){.on_gone = on_gone, .context = route});
    kvr_dispatch_submit(call->control->dispatch, &submission);
    return KVR_ANSWERED;
}
