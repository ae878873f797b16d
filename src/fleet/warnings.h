/* warnings.h: what looks wrong with a rank, and the likely fix. */
#ifndef KVR_FLEET_WARNINGS_H
#define KVR_FLEET_WARNINGS_H

#include "fleet/fleet.h"

typedef enum {
    KVR_WARNING_NO_EVENTS,
    KVR_WARNING_NOT_CONNECTED,
    KVR_WARNING_UNPROVEN,
    KVR_WARNING_SILENT,
    KVR_WARNING_ORPHANS,
    KVR_WARNING_UNKNOWN_MEDIUM,
    KVR_WARNING_ALL_REFUSED,
    KVR_WARNING_BAD_MESSAGES,
    KVR_WARNING_MISSED_BATCHES,
    KVR_WARNING_STALLED,
    KVR_WARNING_RESTING,
    KVR_WARNING_NO_ENGINE_ID,
    KVR_WARNING_COUNT
} kvr_warning_reason;

typedef struct {
    const char *reason; /* such as "orphans" */
    const char *message;
} kvr_warning;

kvr_warning kvr_warning_of(kvr_warning_reason reason);

/* A bit for each reason that holds now. `info` is its worker's. */
uint32_t kvr_fleet_rank_warnings(const kvr_fleet_rank *rank, const kvr_worker_info *info,
                                 double now_s);

/* Counts the warnings of the next `count` instances, and logs those that have begun, at a limited
 * rate. After the last instance it goes on with the first. */
void kvr_fleet_inspect(kvr_fleet *fleet, size_t count, double now_s);

#endif
