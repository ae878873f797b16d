/* state.h: a running daemon, as its own files see it. */
#ifndef KVR_DAEMON_STATE_H
#define KVR_DAEMON_STATE_H

#include "daemon/outputs.h"
#include "daemon/stalls.h"
#include "daemon/watcher.h"
#include "fleet/events/source.h"
#include "io/loop/task.h"
#include "io/net/takeover.h"
#include "ports/control/control.h"
#include "ports/hook/hook.h"
#include "ports/picker/picker.h"
#include "ports/proxy/proxy.h"

typedef struct {
    const kvr_config *config;
    const kvr_config_origin *origin;
    uint64_t config_stamp;

    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_decisions *decisions;
    kvr_request_metrics *request_metrics;
    kvr_keys *keys; /* NULL without --keys */
    kvr_outputs outputs;
    kvr_replica *replica;
    KVR_ARRAY(const char *) peers; /* the replica borrows these, and `own_url` may be one */
    kvr_buf own_url;
    kvr_discovery *discovery;
    kvr_dispatch *dispatch;
    kvr_proxy *proxy; /* these three are NULL without their flags */
    kvr_picker *picker;
    kvr_hook_port *hook;
    kvr_control control;
    kvr_certificate *certificate; /* NULL unless a port speaks TLS */
    kvr_takeover *takeover;       /* NULL without --takeover */
    kvr_task taking_over;
    bool was_replaced;
    unsigned draining_ports;
    kvr_listener *senders; /* NULL without --accept-events */
    kvr_limiter unknown_senders;
    kvr_watcher *watcher; /* NULL if there is no file to watch */
    kvr_buf
        policy_paths[2]; /* of the live policy and of the shadow, which the control port shows */
    kvr_sync sync;       /* of a reloaded configuration; zeroed between reloads */

    KVR_ARRAY(struct event *) events; /* of its timers and signals */
    kvr_task ticker;
    double inspected_s;
    kvr_stalls stalls;
} kvr_daemon;

/* ---- reload.c ---- */

/* Loads the policies and the keys, and starts watching them and the configuration. */
kvr_status kvr_reload_start(kvr_daemon *daemon, kvr_error *error);

/* The options that a configuration gives the discovery. */
kvr_discovery_options kvr_discovery_options_of(const kvr_daemon *daemon, const kvr_config *config);

/* ---- senders.c ---- */

/* Listens for engines that connect out, if the configuration asks for it. */
kvr_status kvr_senders_start(kvr_daemon *daemon, kvr_error *error);

/* Removes those that have been gone for long. */
void kvr_senders_sweep(kvr_daemon *daemon);

#endif
