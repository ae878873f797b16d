/* call.h: one client's request in the proxy, and its connections to the engines. All of it stays on
 * one I/O thread. call.c obeys dispatch's commands, and forward.c carries each leg's bytes. */
#ifndef KVR_PORTS_PROXY_CALL_H
#define KVR_PORTS_PROXY_CALL_H

#include "dispatch/reply_scan.h"
#include "ports/proxy/handoff.h"
#include "ports/proxy/pool.h"
#include "ports/proxy/proxy.h"

typedef struct {
    kvr_proxy *proxy;
    kvr_mailbox *mailbox; /* NULL if it is the router's own thread */
    kvr_client_pool pool;
    struct event *sweeper;
} kvr_io_thread;

struct kvr_proxy {
    kvr_proxy_options options;
    kvr_http_server *server;
    kvr_mailbox *mailbox; /* the router's; NULL with one thread */
    kvr_io_thread threads[];
};

typedef struct kvr_forward kvr_forward;

struct kvr_proxy_call {
    kvr_io_thread *thread;
    uint64_t ticket_id;
    kvr_api api;
    kvr_http_call *http;             /* NULL once the reply is finished, or the client has left */
    const kvr_http_request *request; /* NULL once the reply has begun */
    kvr_forward *main;               /* the leg whose reply is for the client */
    kvr_forward *prefill;
    kvr_handoff handoff;
};

/* ---- call.c ---- */

void kvr_proxy_call_start(kvr_io_thread *thread, kvr_http_call *http,
                          const kvr_http_request *request);

/* Reads the request's body, and fills all of `submission` but its port. */
void kvr_proxy_call_read(kvr_proxy_call *call, kvr_submission *submission);

/* REPLY and END free the call. */
void kvr_proxy_call_obey(kvr_proxy_call *call, kvr_command *command);

/* With one thread, the commands that follow may free the call before this returns. */
void kvr_proxy_call_report(kvr_proxy_call *call, const kvr_port_report *report);

/* ---- forward.c ---- */

/* Starts a leg, or reports that it could not. */
void kvr_forward_start(kvr_proxy_call *call, uint32_t leg, kvr_send *send);

/* Closes the engine's connection, with no report. Accepts NULL. */
void kvr_forward_free(kvr_forward *forward);

/* NULL if the leg has ended. */
kvr_forward *kvr_forward_find(const kvr_proxy_call *call, uint32_t leg);

/* For KVR_COMMAND_CHECK. */
void kvr_forward_check(kvr_forward *forward);

/* The client has caught up. */
void kvr_forward_resume(kvr_forward *forward);

/* Closes the main leg, and reports that the client has left. */
void kvr_forward_cancel(kvr_proxy_call *call);

#endif
