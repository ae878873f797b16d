/* state_file.h: a file that one process at a time replaces, whole or not at all. */
#ifndef KVR_HA_SNAPSHOT_STATE_FILE_H
#define KVR_HA_SNAPSHOT_STATE_FILE_H

#include <limits.h>

#include "core/base/buf.h"

typedef struct {
    char path[PATH_MAX];
    int lock_fd;
} kvr_state_file;

kvr_status kvr_state_file_open(kvr_state_file *file, const char *path, kvr_error *error);
void kvr_state_file_close(kvr_state_file *file);

/* Each locks PATH.lock until the close, and succeeds if this process has it already. The second
 * waits a few seconds for a process that is still exiting. */
bool kvr_state_file_try_lock(const kvr_state_file *file);
kvr_status kvr_state_file_lock(const kvr_state_file *file, kvr_error *error);

/* Writes the new content to `fd`. On failure it sets errno. */
typedef bool (*kvr_state_fill_fn)(void *context, int fd);

/* Blocks until the new content is on disk, with mode 0600. A failure leaves a whole file. */
kvr_status kvr_state_file_replace(const kvr_state_file *file, kvr_state_fill_fn fill, void *context,
                                  kvr_error *error);

/* Renames the file to a name that no other has, and appends that name to `new_path`. */
kvr_status kvr_state_file_set_aside(const kvr_state_file *file, kvr_buf *new_path,
                                    kvr_error *error);

#endif
