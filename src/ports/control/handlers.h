/* handlers.h: the control port's routes, and what their handlers share. */
#ifndef KVR_DAEMON_CONTROL_H
#define KVR_DAEMON_CONTROL_H

#include "daemon/state.h"
#include "io/json/writer.h"

/* One request. Its handler writes the reply's body to `out`, and returns the status. */
typedef struct {
    kvr_daemon *daemon;
    kvr_http_call *call;
    const kvr_http_request *request;
    kvr_text id; /* what stood for {id} in the path */
    double now_s;
    uint64_t *replies; /* the route's counters, by status / 100 */
    kvr_buf *out;
    const char *content_type; /* JSON, unless the handler changes it */
    const char *headers;      /* NULL, or further lines */
} kvr_exchange;

/* A handler returns this once it has taken the call over. */
enum { KVR_ANSWERED = 0 };

/* The handler of the control port's server, whose context is the daemon. */
void kvr_control_handle(void *context, kvr_http_call *call, const kvr_http_request *request);

/* Sends `out`, and counts the reply. */
void kvr_exchange_finish(kvr_exchange *exchange, int status);

/* Replaces `out` with {"error": ...}, and returns `status`. */
int kvr_refuse(kvr_exchange *exchange, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Writes {"status":"ok"}, and returns `status`. */
int kvr_accept(kvr_exchange *exchange, int status);

/* Ends the reading of a body. Returns 0, or the status of the refusal that it wrote. */
int kvr_finish_body(kvr_exchange *exchange, kvr_json *json);

/* Reads a model's name or the like, and holds it to KVR_MAX_NAME_BYTES. */
kvr_text kvr_read_name(kvr_json *json, kvr_buf *storage);

/* A parameter of the query string, decoded into `storage`; or an absent text. */
kvr_text kvr_parameter(const kvr_exchange *exchange, const char *name, kvr_buf *storage);

/* Writes `value`, or else null. */
static inline void kvr_put_known(kvr_buf *out, bool known, uint64_t value) {
    if (known) {
        kvr_json_put_u64(out, value);
    } else {
        kvr_json_put_null(out);
    }
}

void kvr_control_write_metrics(const kvr_daemon *daemon, kvr_prom *prom);

/* ---- access.c ---- */

typedef enum { KVR_DENIED_TOKEN, KVR_DENIED_ORIGIN } kvr_denial;

/* Reads the token, and refuses a port beyond loopback that has neither a token nor a waiver. */
kvr_status kvr_access_start(kvr_daemon *daemon, const kvr_address *address, kvr_error *error);

/* Returns 0, or the status of the refusal that it wrote. */
int kvr_access_check(kvr_exchange *exchange);

/* ---- query.c ---- */

int kvr_serve_query(kvr_exchange *exchange);
int kvr_serve_query_by_hash(kvr_exchange *exchange);
int kvr_serve_route(kvr_exchange *exchange);

/* ---- reservations.c ---- */

int kvr_serve_prefill_complete(kvr_exchange *exchange);
int kvr_serve_release(kvr_exchange *exchange);

/* ---- explain.c ---- */

int kvr_serve_decisions(kvr_exchange *exchange);
int kvr_serve_decision(kvr_exchange *exchange);

/* Appends the member `candidates`. */
void kvr_write_candidates(const kvr_fleet *fleet, const kvr_record *record, kvr_buf *out);

/* ---- membership.c ---- */

int kvr_serve_register(kvr_exchange *exchange);
int kvr_serve_unregister(kvr_exchange *exchange);
int kvr_serve_drain(kvr_exchange *exchange);
int kvr_serve_undrain(kvr_exchange *exchange);

/* ---- workers.c ---- */

int kvr_serve_workers(kvr_exchange *exchange);

/* ---- health.c ---- */

int kvr_serve_health(kvr_exchange *exchange);
int kvr_serve_ready(kvr_exchange *exchange);

/* ---- metrics.c ---- */

int kvr_serve_metrics(kvr_exchange *exchange);

/* ---- reload.c ---- */

int kvr_serve_reload(kvr_exchange *exchange);

/* Loads the policies, and starts watching them and the configuration. */
kvr_status kvr_reload_start(kvr_daemon *daemon, kvr_error *error);

/* The options that a configuration gives the discovery. */
kvr_discovery_options kvr_discovery_options_of(const kvr_daemon *daemon, const kvr_config *config);

/* ---- policy.c ---- */

int kvr_serve_policy(kvr_exchange *exchange);

/* Appends the members of GET /policy's reply to an open object. */
void kvr_write_policy_state(kvr_daemon *daemon, double now_s, kvr_buf *out);

/* ---- senders.c ---- */

/* Listens for engines that connect out, if the configuration asks for it. */
kvr_status kvr_senders_start(kvr_daemon *daemon, kvr_error *error);

/* Removes those that have been gone for long. */
void kvr_senders_sweep(kvr_daemon *daemon);

#endif
