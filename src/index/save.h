/* save.h: writing out what a rank knows, and reading it into another index. */
#ifndef KVR_INDEX_SAVE_H
#define KVR_INDEX_SAVE_H

#include "base/binary.h"
#include "index/rank.h"

/* Gathers small writes into large ones. The caller frees `buf`. */
typedef struct {
    kvr_buf buf;
    kvr_write_fn write;
    void *context;
    kvr_status status; /* of the first failure */
} kvr_saver;

/* Hands over what has gathered, and returns `status`. */
kvr_status kvr_saver_flush(kvr_saver *out);

/* Changes nothing in the rank. */
void kvr_rank_save(kvr_rank *rank, kvr_saver *out);

/* Reads what was saved `age_s` ago into a rank that has just restarted. Any bytes are safe to
 * give it. After a failure, restart the rank again. */
kvr_status kvr_rank_restore(kvr_rank *rank, kvr_reader *in, double age_s);

#endif
