/* replica.h: what lets a daemon restart without forgetting, and run beside others: the state file,
 * joining through a peer, and shared load. docs/replicas.md is the manual. */
#ifndef KVR_HA_REPLICA_H
#define KVR_HA_REPLICA_H

#include "core/base/prom.h"
#include "fleet/fleet.h"
#include "io/http/server.h"

typedef struct kvr_replica kvr_replica;

/* The first three outlive the replica, and so do the strings. The others are optional. */
typedef struct {
    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    const char *state_path;
    double state_interval_s;  /* 0 is 30 */
    const char *const *peers; /* URLs of control ports, tried in order */
    size_t peer_count;
    bool has_predecessor; /* a process that still serves: it is the first peer, and has the state
                             file */
    const char
        *peer_ca_file; /* who may vouch for https:// peers, in place of the system's authorities */
    const char *token; /* sent to peers */
    const char *load_store; /* as kvr_store_url_parse reads it */
} kvr_replica_options;

/* Checks the options' addresses, and opens nothing. The error never holds a password. */
kvr_status kvr_replica_check(const kvr_replica_options *options, kvr_error *error);

/* Reads the state file. Call it while the fleet is still empty. NULL on failure. */
kvr_replica *kvr_replica_new(const kvr_replica_options *options, kvr_error *error);

/* Call it once the flags' and the configuration's workers are in the fleet, as they win over saved
 * registrations. `has_workers` says whether any worker or DNS name was given: a replica with none
 * adopts all of its peer's, and not only those that came through the API. */
void kvr_replica_start(kvr_replica *replica, bool has_workers);

/* NULL once every snapshot is loaded and its ranks are proved or dropped. Until then, static text
 * that says what it waits for. */
const char *kvr_replica_waiting_for(const kvr_replica *replica);

/* Answers GET /snapshot. */
void kvr_replica_serve_snapshot(kvr_replica *replica, kvr_http_call *call,
                                const kvr_http_request *request);

void kvr_replica_write_metrics(const kvr_replica *replica, kvr_prom *prom);

/* Stops saving, so that the process that replaced this one can. */
void kvr_replica_leave_state(kvr_replica *replica);

/* The last save of a shutdown, which blocks. False, after a log line, if it failed. */
bool kvr_replica_save(kvr_replica *replica);

/* Call it after the control server is freed, and before the fleet is. Accepts NULL. */
void kvr_replica_free(kvr_replica *replica);

#endif
