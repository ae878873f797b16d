/* restore.h: reads a saved rank, a slice at a time, into a spare rank that nothing else touches.
 * Another then takes its content over, at one instant. Any bytes are safe to give it. */
#ifndef KVR_CORE_INDEX_RESTORE_H
#define KVR_CORE_INDEX_RESTORE_H

#include "core/index/rank.h"
#include "core/index/saved.h"

typedef struct {
    kvr_status status;
    bool reading;
    kvr_rank *rank;
    kvr_reader *in;
    uint8_t rows[UINT8_MAX + 1]; /* from saved rows to new ones */
    kvr_node_reader nodes;
} kvr_rank_reader;

/* `rank` is new, and has no options. `in` was saved `age_s` ago. Both outlive the reader. */
void kvr_rank_reader_begin(kvr_rank_reader *reader, kvr_rank *rank, kvr_reader *in, double age_s);

/* Returns true while more is left. `status` then says how it went. */
bool kvr_rank_reader_step(kvr_rank_reader *reader);

/* Leaves it zeroed. Accepts a zeroed one. */
void kvr_rank_reader_free(kvr_rank_reader *reader);

/* Replaces all that `rank` knows with what was read into a rank of the same model tree. */
void kvr_rank_take_over(kvr_rank *rank, kvr_rank *read);

#endif
