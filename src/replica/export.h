/* export.h: streams snapshots to replicas that join. */
#ifndef KVR_REPLICA_EXPORT_H
#define KVR_REPLICA_EXPORT_H

#include "base/log.h"
#include "http/server.h"
#include "replica/child.h"
#include "replica/host.h"

enum { KVR_MAX_EXPORTS = 4 };

typedef struct {
    struct kvr_exports *all;
    kvr_child *child;    /* NULL while it is free */
    kvr_http_call *call; /* NULL once the client has left */
} kvr_export;

/* Set `host`, and zero the rest. */
typedef struct kvr_exports {
    const kvr_host *host;
    kvr_export running[KVR_MAX_EXPORTS];
    uint64_t sent;
    uint64_t failed;
    kvr_limiter limiter;
} kvr_exports;

/* Answers GET /snapshot. With the query "ranks=false" it sends the registrations alone. */
void kvr_exports_serve(kvr_exports *exports, kvr_http_call *call, const kvr_http_request *request);

/* Answers 503. `reason` needs no escaping. */
void kvr_exports_refuse(kvr_exports *exports, kvr_http_call *call, const char *reason);

/* Call it after the server is freed. */
void kvr_exports_close(kvr_exports *exports);

void kvr_exports_write_metrics(const kvr_exports *exports, kvr_prom *prom);

#endif
