/* control.h: the control port, which serves the API, the metrics and the status page. */
#ifndef KVR_PORTS_CONTROL_CONTROL_H
#define KVR_PORTS_CONTROL_CONTROL_H

#include "core/base/log.h"
#include "dispatch/dispatch.h"
#include "dispatch/metrics.h"
#include "fleet/discovery/discovery.h"
#include "ha/replica.h"
#include "io/json/reader.h"
#include "ports/control/status/history.h"

enum { KVR_MAX_ROUTES = 32, KVR_STATUS_CLASSES = 6 };

typedef enum {
    KVR_RELOAD_POLICY,
    KVR_RELOAD_SHADOW,
    KVR_RELOAD_CONFIG,
    KVR_RELOAD_KEYS,
    KVR_RELOAD_TARGET_COUNT
} kvr_reload_target;

/* How one target's reloads have gone. */
typedef struct {
    const char *path; /* NULL if there is no such file */
    uint64_t successes;
    uint64_t failures;
    double loaded_s;
    kvr_error error; /* empty unless the last one failed */
} kvr_reloads;

/* Memory that each request borrows, so that none allocates. */
typedef struct {
    kvr_buf reply;
    kvr_buf texts[5]; /* for a body's strings that have escapes */
    kvr_tokens tokens;
    kvr_hashes hashes;
} kvr_scratch;

typedef struct {
    /* What the port serves. Its owner sets these before the loop runs. */
    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_decisions *decisions;
    kvr_request_metrics *request_metrics;
    kvr_replica *replica;
    kvr_discovery *discovery;
    kvr_dispatch *dispatch;
    const kvr_http_server *proxy; /* these two are NULL unless they are open */
    const kvr_http_server *hook;
    bool sees_replies; /* some port takes clients' requests, so the kvroute_proxy_* series show */
    void *owner;
    /* Starts a reload, and returns the serial number that kvr_control_reloaded will be given, or 0
     * if there is nothing to reload. */
    uint64_t (*reload)(void *owner);
    void (*write_metrics)(void *owner, kvr_prom *prom);

    /* What the port reports of its owner, which keeps these current. */
    kvr_reloads reloads[KVR_RELOAD_TARGET_COUNT];
    const char *needs_restart;       /* NULL, or a setting whose edit has not been applied */
    kvr_router_stats trial_start;    /* when the live or the shadow policy last changed */
    uint64_t unknown_sender_batches; /* from engines that could not be registered */
    bool stopping;

    /* The port's own. */
    kvr_http_server *server;
    char *token; /* NULL if it asks for none */
    bool no_auth;
    bool loopback;
    bool ready;
    double started_s;
    kvr_summary summary;
    kvr_history history;
    kvr_list reload_callers;
    kvr_scratch scratch;
    uint64_t replies[KVR_MAX_ROUTES][KVR_STATUS_CLASSES]; /* by route and status / 100 */
    uint64_t denied[2];                                   /* by kvr_denial */
    kvr_limiter denials;
} kvr_control;

/* Reads the token, from `token_file` or else $KVROUTE_TOKEN, and listens. Beyond loopback it needs
 * a token or `no_auth`. `options` has the address and the limits. */
kvr_status kvr_control_open(kvr_control *control, kvr_http_server_options options,
                            const char *token_file, bool no_auth, kvr_error *error);

/* Drops every connection. Call it before freeing dispatch. It need not have been opened. */
void kvr_control_close(kvr_control *control);

/* Frees what is the port's own. Call it after the last request has ended, on any port. */
void kvr_control_free(kvr_control *control);

/* Whether GET /ready would answer 200. `control` is a kvr_control. */
bool kvr_control_is_ready(void *control);

/* Call it once a second. */
void kvr_control_tick(kvr_control *control, double now_s);

/* Counts a request for the status page. It is the `ended` of kvr_record_outputs. */
void kvr_control_count_request(void *control, const kvr_record *record);

/* Answers each POST /reload that was waiting for this reload or an earlier one. */
void kvr_control_reloaded(kvr_control *control, uint64_t serial);

#endif
