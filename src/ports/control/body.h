/* body.h: reading the body of /query, /query_by_hash or /route. */
#ifndef KVR_PORTS_CONTROL_BODY_H
#define KVR_PORTS_CONTROL_BODY_H

#include "ports/control/handlers.h"

typedef enum { KVR_BODY_QUERY, KVR_BODY_HASHES, KVR_BODY_ROUTE } kvr_body_kind;

/* It borrows from the request and from the port's scratch memory. */
typedef struct {
    kvr_request request;
    bool has_prompt;
    bool explain;
} kvr_body;

/* Fills a zeroed `body`. Returns 0, or the status of the refusal that it wrote. */
int kvr_body_read(kvr_control_call *call, kvr_body_kind kind, kvr_body *body);

/* Words a failure of the router to answer `request`, and returns the status. */
int kvr_refuse_for_router(kvr_control_call *call, const kvr_request *request, kvr_status status);

#endif
