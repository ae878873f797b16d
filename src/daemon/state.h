/* state.h: a running daemon, as its own files see it. */
#ifndef KVR_DAEMON_STATE_H
#define KVR_DAEMON_STATE_H

#include "core/base/log.h"
#include "core/base/prom.h"
#include "daemon/stalls.h"
#include "daemon/watcher.h"
#include "fleet/discovery/discovery.h"
#include "fleet/events/source.h"
#include "ha/replica.h"
#include "io/json/reader.h"
#include "ports/control/status/history.h"
#include "ports/proxy/proxy.h"

enum { KVR_MAX_ROUTES = 32, KVR_STATUS_CLASSES = 6 };

/* How one watched subject's reloads have gone. */
typedef struct {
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
    const kvr_config *config;
    const kvr_config_origin *origin;
    uint64_t config_stamp;
    char *token; /* NULL if the control port asks for none */
    bool loopback;
    double started_s;
    uint64_t entropy;

    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_decisions *decisions;
    kvr_replica *replica;
    kvr_discovery *discovery;
    kvr_proxy *proxy; /* NULL without --proxy */
    kvr_http_server *control;
    kvr_listener *senders; /* NULL without --accept-events */
    kvr_watcher *watcher;  /* NULL if there is no file to watch */
    kvr_history history;
    KVR_ARRAY(struct event *) events; /* of its timers and signals */
    struct event *ticker;
    double inspected_s;
    kvr_stalls stalls;

    bool ready;
    bool stopping;
    kvr_reloads reloads[KVR_WATCH_COUNT];
    const char *needs_restart;    /* NULL, or a setting whose edit has not been applied */
    kvr_router_stats trial_start; /* when the live or the shadow policy last changed */
    kvr_sync sync;                /* of a reloaded configuration; zeroed between reloads */
    kvr_list reload_callers;
    kvr_scratch scratch;

    uint64_t replies[KVR_MAX_ROUTES][KVR_STATUS_CLASSES]; /* by route and status / 100 */
    uint64_t denied[2];                                   /* by kvr_denial */
    uint64_t stranger_batches; /* from senders that could not be registered */
    kvr_limiter denials;
    kvr_limiter strangers;
} kvr_daemon;

#endif
