/* save.h: writes a rank as it was at one instant, a slice at a time, while its events go on.
 *
 * A sweep writes the entries in the order of their table. An event that is about to touch a hash
 * that the sweep has not reached has it written first, and the sweep then skips it. An entry that
 * has not been written still pins its nodes, so their addresses have not been used again.
 *
 * Copies that go wholesale meanwhile, as in a clear, may be left out. None is ever added. */
#ifndef KVR_CORE_INDEX_SAVE_H
#define KVR_CORE_INDEX_SAVE_H

#include "core/base/buf.h"
#include "core/index/rank.h"

/* It starts zeroed, and does not move once it has begun. */
typedef struct {
    kvr_buf out; /* the caller takes from it between steps. It has failed if memory ran out */
    kvr_link link;
    kvr_rank *rank; /* NULL once either has ended */
    uint64_t cursor;
    kvr_table nodes; /* that have been written */
    kvr_table early; /* hashes that were dealt with ahead of the sweep */
    KVR_ARRAY(kvr_block_ref) path;
    size_t step_end; /* the size of `out` at which this step writes no more nodes */
    bool is_behind;  /* it has left some for the next */
} kvr_rank_saver;

void kvr_rank_saver_begin(kvr_rank_saver *saver, kvr_rank *rank);

/* Writes up to about a thousand entries, and 64 KB of nodes. Returns true while more are left. */
bool kvr_rank_saver_step(kvr_rank_saver *saver);

void kvr_rank_saver_free(kvr_rank_saver *saver);

/* The index calls these before it applies an event, and before it frees a rank. */
void kvr_rank_save_early(const kvr_rank *rank, const kvr_event *event);
void kvr_rank_detach_savers(kvr_rank *rank);

#endif
