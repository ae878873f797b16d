/* handoff.h: carries a call's messages between its I/O thread and the router's thread.
 *
 * Each message is a copy, except for the request itself, which the call retains until the router
 * says that dispatch has let go of it. A proxy with one thread uses none of this. */
#ifndef KVR_PORTS_PROXY_HANDOFF_H
#define KVR_PORTS_PROXY_HANDOFF_H

#include <stdatomic.h>

#include "dispatch/port.h"
#include "io/loop/mailbox.h"

typedef struct kvr_proxy_call kvr_proxy_call;

/* A part of the call. Its own mail needs no memory, so a call can always be ended. */
typedef struct {
    atomic_uint holders; /* the I/O thread, and each message on its way to the router */
    atomic_bool is_cancelled;
    kvr_mail cancel;  /* to the router, in place of a message that could not be copied */
    kvr_mail release; /* from it: dispatch has let go of the request */
    kvr_mail end;     /* from it: the last message */

    const kvr_http_request *retained; /* the I/O thread's */

    /* The router's. */
    uint32_t open_leg; /* whose reply is for the client, until the request is released; or 0 */
    bool has_ended;
} kvr_handoff;

/* False if memory ran out. */
bool kvr_handoff_submit(kvr_proxy_call *call);

void kvr_handoff_report(kvr_proxy_call *call, const kvr_port_report *report);

/* The I/O thread is done with the call. The last holder frees it. */
void kvr_handoff_leave(kvr_proxy_call *call);

#endif
