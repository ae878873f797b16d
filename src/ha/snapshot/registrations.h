/* registrations.h: moves a fleet's registrations into snapshots, and back. */
#ifndef KVR_HA_SNAPSHOT_REGISTRATIONS_H
#define KVR_HA_SNAPSHOT_REGISTRATIONS_H

#include "fleet/fleet.h"
#include "ha/snapshot/snapshot.h"

/* Appends a record for each. */
void kvr_registrations_put(const kvr_fleet *fleet, kvr_buf *out);

/* Changes when the registrations that came through the API do. */
uint64_t kvr_registrations_digest(const kvr_fleet *fleet);

/* Registers, as if through the API, those that the fleet lacks. */
void kvr_registrations_restore(kvr_fleet *fleet, const kvr_snapshot *snapshot, bool declared_too);

#endif
