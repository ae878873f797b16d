/* handlers.h: the handlers of the control port's routes, and what they share. */
#ifndef KVR_PORTS_CONTROL_HANDLERS_H
#define KVR_PORTS_CONTROL_HANDLERS_H

#include "io/json/writer.h"
#include "ports/control/control.h"

/* One request. Its handler writes the reply's body to `out`, and returns the status. */
typedef struct {
    kvr_control *control;
    kvr_http_call *call;
    const kvr_http_request *request;
    kvr_text id; /* what stood for {id} in the path */
    double now_s;
    uint64_t *replies; /* the route's counters, by status / 100 */
    kvr_buf *out;
    const char *content_type; /* JSON, unless the handler changes it */
    const char *headers;      /* NULL, or further lines */
} kvr_control_call;

/* A handler returns this once it has taken the call over. */
enum { KVR_ANSWERED = 0 };

/* The handler of the control port's server, whose context is the kvr_control. */
void kvr_control_handle(void *context, kvr_http_call *http, const kvr_http_request *request);

/* Its `on_head`, which keeps a caller with no token from filling memory with bodies. */
void kvr_control_check_head(void *context, kvr_http_call *http, const kvr_http_request *request);

/* Sends `out`, and counts the reply. */
void kvr_control_call_finish(kvr_control_call *call, int status);

/* Replaces `out` with {"error": ...}, and returns `status`. */
int kvr_refuse(kvr_control_call *call, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Writes {"status":"ok"}, and returns `status`. */
int kvr_accept(kvr_control_call *call, int status);

/* Ends the reading of a body. Returns 0, or the status of the refusal that it wrote. */
int kvr_finish_body(kvr_control_call *call, kvr_json *json);

/* Reads a model's name or the like, and holds it to KVR_MAX_NAME_BYTES. */
kvr_text kvr_read_name(kvr_json *json, kvr_buf *storage);

/* A parameter of the query string, decoded into `storage`; or an absent text. */
kvr_text kvr_parameter(const kvr_control_call *call, const char *name, kvr_buf *storage);

/* Writes `value`, or else null. */
static inline void kvr_put_known(kvr_buf *out, bool known, uint64_t value) {
    if (known) {
        kvr_json_put_u64(out, value);
    } else {
        kvr_json_put_null(out);
    }
}

void kvr_control_write_metrics(const kvr_control *control, kvr_prom *prom);

/* ---- access.c ---- */

typedef enum { KVR_DENIED_TOKEN, KVR_DENIED_ORIGIN } kvr_denial;

/* Reads the token, and refuses a port beyond loopback that has neither a token nor a waiver. */
kvr_status kvr_access_start(kvr_control *control, const kvr_address *address,
                            const char *token_file, kvr_error *error);

bool kvr_access_allows(const kvr_control *control, kvr_http_headers headers);

/* Returns 0, or the status of the refusal that it wrote. */
int kvr_access_check(kvr_control_call *call);

/* ---- query.c ---- */

int kvr_serve_query(kvr_control_call *call);
int kvr_serve_query_by_hash(kvr_control_call *call);
int kvr_serve_route(kvr_control_call *call);

/* ---- reservations.c ---- */

int kvr_serve_prefill_complete(kvr_control_call *call);
int kvr_serve_release(kvr_control_call *call);

/* ---- explain.c ---- */

int kvr_serve_decisions(kvr_control_call *call);
int kvr_serve_decision(kvr_control_call *call);

/* Appends the member `candidates`. `attempt` may be NULL. */
void kvr_write_candidates(const kvr_control_call *call, const kvr_record_try *attempt);

/* ---- membership.c ---- */

int kvr_serve_register(kvr_control_call *call);
int kvr_serve_unregister(kvr_control_call *call);
int kvr_serve_drain(kvr_control_call *call);
int kvr_serve_undrain(kvr_control_call *call);

/* ---- workers.c ---- */

int kvr_serve_workers(kvr_control_call *call);

/* Appends an object of counts by reason. */
void kvr_write_refusals(const kvr_refusal *refusals, uint32_t count, kvr_buf *out);

/* ---- health.c ---- */

int kvr_serve_health(kvr_control_call *call);
int kvr_serve_ready(kvr_control_call *call);

/* ---- metrics.c ---- */

int kvr_serve_metrics(kvr_control_call *call);

/* ---- policy.c ---- */

int kvr_serve_policy(kvr_control_call *call);
int kvr_serve_reload(kvr_control_call *call);

#endif
