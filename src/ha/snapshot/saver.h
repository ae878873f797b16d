/* saver.h: loads the state file, and keeps it fresh. */
#ifndef KVR_HA_SNAPSHOT_SAVER_H
#define KVR_HA_SNAPSHOT_SAVER_H

#include "ha/snapshot/host.h"

typedef struct kvr_saver kvr_saver;

/* Locks and reads the file. One that is no valid snapshot is set aside. NULL on failure.
 * A predecessor keeps the lock until it is replaced, and saves wait for that. */
kvr_saver *kvr_saver_new(const kvr_snapshot_context *host, const char *path, double interval_s,
                         bool has_predecessor, kvr_error *error);
void kvr_saver_free(kvr_saver *saver);

/* Makes the saved registrations again, and from then on saves in the background. */
void kvr_saver_start(kvr_saver *saver);

/* Leaves the file to another process. */
void kvr_saver_stop(kvr_saver *saver);

/* Blocks until it has saved. Before the start and after the stop it leaves the file as it is. */
bool kvr_saver_save_now(kvr_saver *saver);

void kvr_saver_write_metrics(const kvr_saver *saver, kvr_prom *prom);

#endif
