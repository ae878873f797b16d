#include "ports/hook/hook.h"

#include <stdlib.h>

#include "core/base/cut.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/table.h"
#include "core/base/timer.h"
#include "dispatch/errors.h"
#include "dispatch/reply_scan.h"

enum { DEFAULT_TTL_S = 600, MAX_TTL_S = 86400 };

static const char TTL_HEADER[] = "x-kvroute-ttl-s";

struct kvr_hook_port {
    kvr_gateway gateway;
    kvr_http_server *server;
    kvr_list picks;
    kvr_table reservations; /* the picks that were answered, by id */
    uint64_t next_id;       /* it starts at random, so that another replica's id matches none */
    uint64_t expired;
    uint64_t refused_edits;
    kvr_limiter expiry_limiter;
    kvr_limiter edit_limiter;
};

/* One request, from the gateway's question until its ticket ends. */
typedef struct {
    kvr_link link;
    kvr_hook_port *hook;
    kvr_http_call *call; /* NULL once answered */
    kvr_http_request request;
    bool can_edit;
    uint64_t ticket_id;
    uint32_t leg;
    uint64_t id;
    uint64_t ttl_s; /* 0 if the gateway gave none, and so means to release it */
    struct event *expiry;
} pick;

static void write_error(kvr_buf *out, int status, const char *message) {
    kvr_error_body_write(out, status, NULL, message);
}

static void refuse(kvr_http_call *call, int status, const char *code, const char *message) {
    kvr_buf body = {0};
    kvr_error_body_write(&body, status, code, message);
    kvr_http_respond(call,
                     &(kvr_http_reply){status, "application/json", .body = kvr_buf_text(&body)});
    kvr_buf_free(&body);
}

/* A report that ends the ticket frees the pick. */
static void report(const pick *self, kvr_port_report_type type, int status) {
    kvr_port_report message =
        kvr_reply_scan_report(&(kvr_reply_scan){.status = status}, type, self->leg);
    kvr_dispatch_report(self->hook->gateway.dispatch, self->ticket_id, &message);
}

/* ---- Picking ---- */

static void on_expiry(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    pick *self = context;
    self->hook->expired++;
    if (self->ttl_s == 0) {
        kvr_log_limited(&self->hook->expiry_limiter, kvr_now_s(), KVR_LOG_WARN,
                        "hook: a reservation expired after %d s; have the gateway release it on "
                        "this replica, or send %s",
                        DEFAULT_TTL_S, TTL_HEADER);
    }
    report(self, KVR_REPORT_LEG_DONE, 0); /* a CANCEL before any output would blame the engine */
}

/* Sending the unedited body would lose a policy's salt or alias. */
static void refuse_edit(pick *self, kvr_http_call *call) {
    static const char message[] = "the policy changed the body, which only /rewrite/ can return";
    self->hook->refused_edits++;
    kvr_log_limited(&self->hook->edit_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "hook: %s; use that, or the picker", message);
    refuse(call, 501, "cannot_rewrite", message);
}

static bool has_header(kvr_text lines, const char *name) {
    for (kvr_pair header; kvr_next_header_line(&lines, &header);) {
        if (kvr_text_is_nocase(header.name, name)) {
            return true;
        }
    }
    return false;
}

/* Names the headers that the gateway must copy from the answer to the request, and those that it
 * must remove. The second list has the name that ext_authz obeys. */
static void put_header_lists(kvr_buf *lines, const kvr_send *send) {
    kvr_buf_puts(lines, "x-kvroute-headers-to-set: " KVR_DESTINATION);
    kvr_text rest = send->headers;
    for (kvr_pair header; kvr_next_header_line(&rest, &header);) {
        kvr_buf_printf(lines, ",%.*s", KVR_TEXT_ARG(header.name));
    }
    kvr_buf_printf(lines, "\r\nx-envoy-auth-headers-to-remove: %s", TTL_HEADER);
    for (const char *const *name = send->dropped_headers; name && *name; name++) {
        if (!has_header(send->headers, *name)) {
            kvr_buf_printf(lines, ",%s", *name);
        }
    }
    kvr_buf_puts(lines, "\r\n");
}

/* Returns false if the gateway was refused after all. */
static bool answer_choice(pick *self, kvr_http_call *call, const kvr_send *send) {
    kvr_hook_port *hook = self->hook;
    if (send->body.size > 0 && !self->can_edit) {
        refuse_edit(self, call);
        return false;
    }
    kvr_buf lines = {0};
    kvr_gateway_write_headers(&hook->gateway, send, &lines);
    kvr_http_put_number(&lines, "x-kvroute-reservation", self->id);
    put_header_lists(&lines, send);
    bool ok = !lines.failed && kvr_table_put(&hook->reservations, self->id, self);
    if (ok) {
        kvr_http_respond(call, &(kvr_http_reply){200, .headers = kvr_buf_text(&lines),
                                                 .body = kvr_buf_text(&send->body)});
        kvr_timer_set(self->expiry, self->ttl_s ? (double)self->ttl_s : DEFAULT_TTL_S);
    } else {
        refuse(call, 503, "overloaded", "out of memory");
    }
    kvr_buf_free(&lines);
    return ok;
}

static void answer_refusal(kvr_http_call *call, kvr_http_reply reply) {
    kvr_buf lines = {0};
    kvr_gateway_write_refusal_headers(&reply, &lines);
    reply.headers = kvr_buf_text(&lines);
    kvr_http_respond(call, &reply);
    kvr_buf_free(&lines);
}

static void free_pick(pick *self) {
    kvr_table_delete(&self->hook->reservations, self->id);
    kvr_list_remove(&self->hook->picks, &self->link);
    event_free(self->expiry);
    free(self);
}

static void on_command(void *context, kvr_command *command) {
    pick *self = context;
    kvr_http_call *call = self->call;
    if (command->type == KVR_COMMAND_SEND) {
        self->call = NULL;
        self->leg = command->leg;
        bool ok = answer_choice(self, call, &command->send);
        kvr_buf_free(&command->send.body);
        report(self, ok ? KVR_REPORT_BEGAN : KVR_REPORT_CANCEL, 0);
    } else if (command->type == KVR_COMMAND_REPLY || command->type == KVR_COMMAND_END) {
        if (call && command->type == KVR_COMMAND_REPLY) {
            answer_refusal(call, command->reply);
        } else if (call) {
            kvr_http_abort(call);
        }
        free_pick(self);
    }
}

static bool allows(void *context, const kvr_instance *instance) {
    return kvr_endpoints_get(((pick *)context)->hook->gateway.endpoints, instance);
}

static void on_gone(void *context) {
    pick *self = context;
    self->call = NULL;
    report(self, KVR_REPORT_CANCEL, 0);
}

static void start_pick(kvr_hook_port *hook, kvr_http_call *call, const kvr_http_request *request,
                       bool can_edit) {
    static const kvr_port port = {KVR_PORT_WATCHES, on_command, allows, 0};
    kvr_text ttl = kvr_http_header(request->headers, TTL_HEADER);
    uint64_t ttl_s = 0;
    if (ttl.data && (!kvr_text_to_u64(ttl, &ttl_s) || ttl_s == 0 || ttl_s > MAX_TTL_S)) {
        refuse(call, 400, "bad_ttl", "x-kvroute-ttl-s must be a whole number from 1 to 86400");
        return;
    }
    pick *self = malloc(sizeof *self);
    struct event *expiry = self ? evtimer_new(hook->gateway.base, on_expiry, self) : NULL;
    if (!expiry) {
        free(self);
        refuse(call, 503, "overloaded", "out of memory");
        return;
    }
    *self = (pick){.hook = hook,
                   .call = call,
                   .request = *request,
                   .can_edit = can_edit,
                   .id = hook->next_id++,
                   .ttl_s = ttl_s,
                   .expiry = expiry};
    kvr_list_append(&hook->picks, &self->link);
    kvr_http_watch(call, (kvr_http_watcher){.on_gone = on_gone, .context = self});
    kvr_submission submission = {.port = &port, .context = self};
    kvr_gateway_prepare(&hook->gateway, &self->request, &submission);
    self->ticket_id = submission.ticket_id;
    kvr_dispatch_submit(hook->gateway.dispatch, &submission);
}

/* ---- Reservations ---- */

static bool read_status(kvr_text query, uint64_t *status) {
    *status = 200;
    return query.size == 0 || (kvr_text_is(kvr_text_cut(&query, '='), "status") &&
                               kvr_text_to_u64(query, status) && *status >= 100 && *status <= 999);
}

/* The request's path is "ID" or "ID/prefill_complete". */
static void serve_reservation(kvr_hook_port *hook, kvr_http_call *call,
                              const kvr_http_request *request, kvr_text action) {
    enum { CLIENT_LEFT = 499 };
    uint64_t id;
    uint64_t status;
    bool has_id = kvr_text_to_u64(kvr_text_cut(&action, '/'), &id);
    const pick *self = has_id ? kvr_table_get(&hook->reservations, id) : NULL;
    bool is_release = !action.data && strcmp(request->method, "DELETE") == 0;
    if (!is_release &&
        !(kvr_text_is(action, "prefill_complete") && strcmp(request->method, "POST") == 0)) {
        refuse(call, 404, "unknown_path",
               "use DELETE /reservations/ID or POST /reservations/ID/prefill_complete");
    } else if (!read_status(request->query, &status)) {
        refuse(call, 400, "bad_status", "the query must be status=N, with an HTTP status");
    } else if (!self) {
        refuse(call, 404, "unknown_reservation",
               "no such reservation: it was released, it expired, or another replica made it");
    } else {
        kvr_http_respond(call, &(kvr_http_reply){.status = 200});
        if (is_release && status == CLIENT_LEFT) {
            report(self, KVR_REPORT_CANCEL, 0);
        } else {
            report(self, is_release ? KVR_REPORT_LEG_DONE : KVR_REPORT_FIRST_OUTPUT, (int)status);
        }
    }
}

/* ---- The port ---- */

static void on_request(void *context, kvr_http_call *call, const kvr_http_request *request) {
    kvr_text rest = request->path;
    kvr_text_cut(&rest, '/');
    kvr_text route = kvr_text_cut(&rest, '/');
    bool can_edit = kvr_text_is(route, "rewrite");
    if (rest.data && (can_edit || kvr_text_is(route, "pick"))) {
        kvr_http_request original = *request;
        original.path = (kvr_text){rest.data - 1, rest.size + 1};
        start_pick(context, call, &original, can_edit);
    } else if (rest.data && kvr_text_is(route, "reservations")) {
        serve_reservation(context, call, request, rest);
    } else if (kvr_text_is(request->path, "/health")) {
        kvr_http_respond(call, &(kvr_http_reply){.status = 200});
    } else {
        refuse(call, 404, "unknown_path",
               "put /pick before the client's path, as in /pick/v1/chat/completions");
    }
}

kvr_hook_port *kvr_hook_port_new(const kvr_gateway *gateway, const kvr_http_server_options *http,
                                 kvr_error *error) {
    kvr_error_set(error, "out of memory");
    kvr_hook_port *hook = calloc(1, sizeof *hook);
    if (!hook) {
        return NULL;
    }
    hook->gateway = *gateway;
    hook->gateway.endpoints = kvr_endpoints_new(gateway->base, gateway->fleet);
    hook->gateway.forwards_models = true;
    evutil_secure_rng_get_bytes(&hook->next_id, sizeof hook->next_id);
    kvr_http_server_options options = *http;
    options.handler = on_request;
    options.context = hook;
    options.write_error = write_error;
    if (hook->gateway.endpoints) {
        hook->server = kvr_http_server_new(gateway->base, &options, error);
    }
    if (!hook->server) {
        kvr_hook_port_free(hook);
        return NULL;
    }
    return hook;
}

void kvr_hook_port_free(kvr_hook_port *hook) {
    if (!hook) {
        return;
    }
    kvr_http_server_free(hook->server);
    while (hook->picks.first) {
        report(KVR_OWNER(hook->picks.first, pick, link), KVR_REPORT_CANCEL, 0);
    }
    kvr_endpoints_free(hook->gateway.endpoints);
    free(hook);
}

kvr_http_server *kvr_hook_port_server(const kvr_hook_port *hook) {
    return hook->server;
}

void kvr_hook_port_write_metrics(const kvr_hook_port *hook, kvr_prom *prom) {
    kvr_prom_single(prom, "kvroute_hook_reservations", KVR_GAUGE,
                    "Reservations that the hook has given out, and that are still booked.",
                    (double)hook->reservations.count);
    kvr_prom_single(prom, "kvroute_hook_expired_total", KVR_COUNTER,
                    "Reservations of the hook that time released.", (double)hook->expired);
    kvr_prom_single(prom, "kvroute_hook_refused_edits_total", KVR_COUNTER,
                    "Requests refused because the gateway cannot take their edited body.",
                    (double)hook->refused_edits);
}
