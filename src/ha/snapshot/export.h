/* export.h: streams snapshots to replicas that join. */
#ifndef KVR_HA_SNAPSHOT_EXPORT_H
#define KVR_HA_SNAPSHOT_EXPORT_H

#include "core/base/log.h"
#include "ha/snapshot/capture.h"
#include "io/http/server.h"
#include "io/loop/task.h"

enum { KVR_MAX_EXPORTS = 16 };

typedef struct {
    struct kvr_exports *all;
    kvr_http_call *call; /* NULL while it is free */
    kvr_capture *capture;
    kvr_task task;
    double deadline_s;
    bool with_ranks;
} kvr_export;

/* Set `host`, and zero the rest. It holds nothing once the server has been freed. */
typedef struct kvr_exports {
    const kvr_snapshot_context *host;
    kvr_export running[KVR_MAX_EXPORTS];
    uint64_t sent;
    uint64_t failed;
    kvr_limiter limiter;
} kvr_exports;

/* Answers GET /snapshot. With the query "ranks=false" it sends the registrations alone. */
void kvr_exports_serve(kvr_exports *exports, kvr_http_call *call, const kvr_http_request *request);

/* Answers 503. `reason` needs no escaping. */
void kvr_exports_refuse(kvr_exports *exports, kvr_http_call *call, const char *reason);

void kvr_exports_write_metrics(const kvr_exports *exports, kvr_prom *prom);

#endif
