/* page.h: the status page. It holds no data: its script reads the control port's own routes. */
#ifndef KVR_PORTS_CONTROL_STATUS_PAGE_H
#define KVR_PORTS_CONTROL_STATUS_PAGE_H

#include "io/http/server.h"

/* Finishes the call. */
void kvr_page_serve(kvr_http_call *call);

#endif
