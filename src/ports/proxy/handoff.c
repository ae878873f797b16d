#include "ports/proxy/handoff.h"

#include <stdlib.h>

#include "core/base/text.h"
#include "ports/proxy/call.h"

typedef struct {
    kvr_mail mail;
    kvr_proxy_call *call;
    kvr_submission submission;
} submission_mail;

typedef struct {
    kvr_mail mail;
    kvr_proxy_call *call;
    kvr_port_report report;
    char texts[];
} report_mail;

typedef struct {
    kvr_mail mail;
    kvr_proxy_call *call;
    kvr_command command;
    char texts[];
} command_mail;

static size_t string_bytes(const char *string) {
    return string ? strlen(string) + 1 : 0;
}

static const char *copy_string(const char *string, char **room) {
    return kvr_text_copy((kvr_text){string, string_bytes(string)}, room).data;
}

static kvr_dispatch *dispatch_of(const kvr_proxy_call *call) {
    return call->thread->proxy->options.dispatch;
}

static void post_to_router(kvr_proxy_call *call, kvr_mail *mail, void (*deliver)(kvr_mail *)) {
    call->handoff.holders++;
    mail->deliver = deliver;
    kvr_mailbox_post(call->thread->proxy->mailbox, mail);
}

static void post_to_call(kvr_proxy_call *call, kvr_mail *mail, void (*deliver)(kvr_mail *)) {
    mail->deliver = deliver;
    kvr_mailbox_post(call->thread->mailbox, mail);
}

static void let_go(kvr_proxy_call *call) {
    if (--call->handoff.holders == 0) {
        free(call);
    }
}

static void deliver_cancel(kvr_mail *mail) {
    kvr_proxy_call *call = KVR_OWNER(mail, kvr_proxy_call, handoff.cancel);
    kvr_dispatch_report(dispatch_of(call), call->ticket_id,
                        &(kvr_port_report){.type = KVR_REPORT_CANCEL});
    let_go(call);
}

/* For either thread, when a message was lost for want of memory. */
static void cancel(kvr_proxy_call *call) {
    if (!atomic_exchange(&call->handoff.is_cancelled, true)) {
        post_to_router(call, &call->handoff.cancel, deliver_cancel);
    }
}

/* ---- From the router ---- */

static void release_request(kvr_handoff *handoff) {
    if (handoff->retained) {
        kvr_http_release_request(handoff->retained);
        handoff->retained = NULL;
    }
}

static void deliver_release(kvr_mail *mail) {
    release_request(KVR_OWNER(mail, kvr_handoff, release));
}

static void deliver_end(kvr_mail *mail) {
    kvr_proxy_call *call = KVR_OWNER(mail, kvr_proxy_call, handoff.end);
    kvr_proxy_call_obey(call, &(kvr_command){.type = KVR_COMMAND_END});
}

static void deliver_command(kvr_mail *mail) {
    command_mail *message = KVR_OWNER(mail, command_mail, mail);
    kvr_proxy_call_obey(message->call, &message->command);
    free(message);
}

/* It copies what a relaying port reads, so nothing in it points into the fleet. */
static command_mail *copy_command(kvr_proxy_call *call, const kvr_command *command) {
    const kvr_send *send = &command->send;
    const kvr_http_reply *reply = &command->reply;
    command_mail *message =
        malloc(sizeof *message + send->url.size + string_bytes(send->ca_file) + send->headers.size +
               send->reply_headers.size + send->hit_headers.size +
               string_bytes(reply->content_type) + reply->headers.size + reply->body.size);
    if (!message) {
        return NULL;
    }
    char *room = message->texts;
    message->call = call;
    message->command = (kvr_command){.type = command->type, .leg = command->leg};
    kvr_send *sent = &message->command.send;
    sent->is_prefill = send->is_prefill;
    memcpy(sent->dropped_headers, send->dropped_headers, sizeof sent->dropped_headers);
    sent->body = send->body;
    sent->url = kvr_text_copy(send->url, &room);
    sent->ca_file = copy_string(send->ca_file, &room);
    sent->headers = kvr_text_copy(send->headers, &room);
    sent->reply_headers = kvr_text_copy(send->reply_headers, &room);
    sent->hit_headers = kvr_text_copy(send->hit_headers, &room);
    kvr_http_reply *replied = &message->command.reply;
    replied->status = reply->status;
    replied->content_type = copy_string(reply->content_type, &room);
    replied->headers = kvr_text_copy(reply->headers, &room);
    replied->body = kvr_text_copy(reply->body, &room);
    return message;
}

static void on_command(void *context, kvr_command *command) {
    kvr_proxy_call *call = context;
    kvr_handoff *handoff = &call->handoff;
    handoff->has_ended = command->type == KVR_COMMAND_REPLY || command->type == KVR_COMMAND_END;
    if (command->type == KVR_COMMAND_SEND && !command->send.is_prefill) {
        handoff->open_leg = command->leg;
    } else if (command->type == KVR_COMMAND_STOP && command->leg == handoff->open_leg) {
        handoff->open_leg = 0;
    }
    command_mail *message = command->type == KVR_COMMAND_END ? NULL : copy_command(call, command);
    if (message) {
        post_to_call(call, &message->mail, deliver_command);
    } else if (handoff->has_ended) {
        post_to_call(call, &handoff->end, deliver_end);
    } else {
        kvr_buf_free(&command->send.body);
        cancel(call);
    }
}

/* ---- To the router ---- */

static void deliver_submission(kvr_mail *mail) {
    static const kvr_port port = {.kind = KVR_PORT_RELAYS, .command = on_command};
    submission_mail *message = KVR_OWNER(mail, submission_mail, mail);
    kvr_proxy_call *call = message->call;
    message->submission.port = &port;
    kvr_dispatch_submit(dispatch_of(call), &message->submission);
    free(message);
    let_go(call);
}

bool kvr_handoff_submit(kvr_proxy_call *call) {
    submission_mail *message = malloc(sizeof *message);
    if (!message) {
        return false;
    }
    kvr_http_retain_request(call->http);
    call->handoff.retained = call->request;
    call->handoff.holders = 1;
    message->call = call;
    kvr_proxy_call_read(call, &message->submission);
    post_to_router(call, &message->mail, deliver_submission);
    return true;
}

/* After a report that crossed its leg's STOP, dispatch may read the request until the end. */
static void deliver_report(kvr_mail *mail) {
    report_mail *message = KVR_OWNER(mail, report_mail, mail);
    kvr_proxy_call *call = message->call;
    const kvr_port_report *report = &message->report;
    kvr_handoff *handoff = &call->handoff;
    kvr_dispatch_report(dispatch_of(call), call->ticket_id, report);
    bool has_begun = report->type == KVR_REPORT_BEGAN || report->type == KVR_REPORT_FIRST_OUTPUT;
    if (has_begun && !handoff->has_ended && report->leg == handoff->open_leg) {
        handoff->open_leg = 0;
        post_to_call(call, &handoff->release, deliver_release);
    }
    free(message);
    let_go(call);
}

void kvr_handoff_report(kvr_proxy_call *call, const kvr_port_report *report) {
    report_mail *message = malloc(sizeof *message + string_bytes(report->failure) +
                                  report->headers.size + report->body.size);
    if (!message) {
        cancel(call);
        return;
    }
    char *room = message->texts;
    message->call = call;
    message->report = *report;
    message->report.failure = copy_string(report->failure, &room);
    message->report.headers = kvr_text_copy(report->headers, &room);
    message->report.body = kvr_text_copy(report->body, &room);
    post_to_router(call, &message->mail, deliver_report);
}

void kvr_handoff_leave(kvr_proxy_call *call) {
    release_request(&call->handoff);
    let_go(call);
}
