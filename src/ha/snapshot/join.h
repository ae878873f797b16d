/* join.h: takes a snapshot from the first peer that gives one.
 *
 * It asks twice: first for the registrations, and then, once their sources are connected and
 * queueing, for the caches. The snapshot so overlaps the live stream, and even an engine that has
 * no replay can show that nothing was missed. */
#ifndef KVR_HA_SNAPSHOT_JOIN_H
#define KVR_HA_SNAPSHOT_JOIN_H

#include "ha/snapshot/host.h"

enum { KVR_MAX_PEERS = 16 };

typedef struct kvr_join kvr_join;

kvr_status kvr_join_check(const char *const *peers, size_t count, const char *ca_file,
                          kvr_error *error);

/* Once over, it releases the host's held ranks. The strings outlive it. NULL if memory ran out. */
kvr_join *kvr_join_new(const kvr_snapshot_context *host, const char *const *peers, size_t count,
                       const char *ca_file, const char *token);
void kvr_join_free(kvr_join *join);

/* With `declared_too` it copies all of the peer's registrations, not just those of its API. */
void kvr_join_start(kvr_join *join, bool declared_too);

bool kvr_join_over(const kvr_join *join);
void kvr_join_write_metrics(const kvr_join *join, kvr_prom *prom);

#endif
