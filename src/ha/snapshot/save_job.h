/* save_job.h: one save of the state file. The loop makes the snapshot, a step for each of its
 * turns, and a thread does all that could wait for the disk. */
#ifndef KVR_HA_SNAPSHOT_SAVE_JOB_H
#define KVR_HA_SNAPSHOT_SAVE_JOB_H

#include "ha/snapshot/host.h"
#include "ha/snapshot/state_file.h"

typedef struct kvr_save_job kvr_save_job;

/* `failure` is NULL if the new file is on disk. The job has been freed. */
typedef void (*kvr_save_fn)(void *context, const char *failure);

/* NULL if memory, descriptors or threads ran out. */
kvr_save_job *kvr_save_job_start(const kvr_snapshot_context *host, const kvr_state_file *file,
                                 kvr_save_fn done, void *context);

/* Blocks until the thread has let go of the file. No callback follows. Accepts NULL. */
void kvr_save_job_cancel(kvr_save_job *job);

/* Saves at once, with no thread. */
kvr_status kvr_save_now(const kvr_snapshot_context *host, const kvr_state_file *file,
                        kvr_error *error);

#endif
