#include "ports/proxy/call.h"

#include <stdlib.h>

#include "dispatch/errors.h"

static void abort_reply(kvr_proxy_call *call) {
    if (call->http) {
        kvr_http_abort(call->http);
        call->http = NULL;
    }
}

/* Between threads, a command can cross the report that the reply has begun or the client has left.
 */
static bool can_still_reply(const kvr_proxy_call *call) {
    return call->http && call->request;
}

static void end(kvr_proxy_call *call, const kvr_http_reply *reply) {
    if (reply && can_still_reply(call)) {
        kvr_http_respond(call->http, reply);
    } else {
        abort_reply(call);
    }
    kvr_forward_free(call->main);
    kvr_forward_free(call->prefill);
    if (call->thread->mailbox) {
        kvr_handoff_leave(call);
    } else {
        free(call);
    }
}

static void start_leg(kvr_proxy_call *call, kvr_command *command) {
    if (can_still_reply(call)) {
        kvr_forward_start(call, command->leg, &command->send);
    } else {
        kvr_buf_free(&command->send.body);
        abort_reply(call);
        kvr_forward_cancel(call);
    }
}

void kvr_proxy_call_obey(kvr_proxy_call *call, kvr_command *command) {
    kvr_forward *forward = kvr_forward_find(call, command->leg);
    switch (command->type) {
    case KVR_COMMAND_SEND:
        start_leg(call, command);
        break;
    case KVR_COMMAND_STOP:
        kvr_forward_free(forward);
        break;
    case KVR_COMMAND_CHECK:
        if (forward) {
            kvr_forward_check(forward);
        }
        break;
    case KVR_COMMAND_REPLY:
        end(call, &command->reply);
        break;
    case KVR_COMMAND_END:
        end(call, NULL);
        break;
    }
}

void kvr_proxy_call_report(kvr_proxy_call *call, const kvr_port_report *report) {
    if (call->thread->mailbox) {
        kvr_handoff_report(call, report);
    } else {
        kvr_dispatch_report(call->thread->proxy->options.dispatch, call->ticket_id, report);
    }
}

static void on_command(void *call, kvr_command *command) {
    kvr_proxy_call_obey(call, command);
}

static void on_gone(void *context) {
    kvr_proxy_call *call = context;
    call->http = NULL;
    kvr_forward_cancel(call);
}

static void on_writable(void *context) {
    const kvr_proxy_call *call = context;
    if (call->main) {
        kvr_forward_resume(call->main);
    }
}

void kvr_proxy_call_read(kvr_proxy_call *call, kvr_submission *submission) {
    *submission = (kvr_submission){.context = call, .request = call->request};
    kvr_submission_read(submission);
    call->ticket_id = submission->ticket_id;
    call->api = submission->path ? submission->path->api : KVR_API_BY_LOAD;
}

static void submit_directly(kvr_proxy_call *call) {
    static const kvr_port port = {.kind = KVR_PORT_RELAYS, .command = on_command};
    kvr_submission submission;
    kvr_proxy_call_read(call, &submission);
    submission.port = &port;
    kvr_dispatch_submit(call->thread->proxy->options.dispatch, &submission);
}

void kvr_proxy_call_start(kvr_io_thread *thread, kvr_http_call *http,
                          const kvr_http_request *request) {
    kvr_proxy_call *call = malloc(sizeof *call);
    if (!call) {
        kvr_http_respond(http, &kvr_out_of_memory_reply);
        return;
    }
    *call = (kvr_proxy_call){.thread = thread, .http = http, .request = request};
    kvr_http_watch(http, (kvr_http_watcher){on_gone, on_writable, call});
    if (!thread->mailbox) {
        submit_directly(call);
    } else if (!kvr_handoff_submit(call)) {
        kvr_http_respond(http, &kvr_out_of_memory_reply);
        free(call);
    }
}
