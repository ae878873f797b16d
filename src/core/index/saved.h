/* saved.h: a saved rank is its layout, its lanes, and then records up to an END. Each field's size
 * in bytes follows its name; `text` is as in base/binary.h.
 *
 *   layout  groups 1 × (group_idx 4, rule 1, block_size 4, sliding_window 4, kind text),
 *           4 × (chunk tokens 4, ends 4, stated 1), grain 4, lost_group 1, blind 1
 *   lanes   rows 1 × (live 1, tier 1, group 1, class 8, age in ms 8)
 *   RUN     address 4, parent 4, shape 4, length 1 × (hash 8); with parent 0: adapter and salt text
 *   ENTRY   hash 8, address 4, placing tier 1, rows 1 × (row 1, copies 4)
 *
 * A run comes before whatever names one of its addresses. Those only link records: the index that
 * reads them lays its runs out afresh. */
#ifndef KVR_INDEX_SAVED_H
#define KVR_INDEX_SAVED_H

#include "core/index/tree.h"

enum { KVR_TAG_END, KVR_TAG_RUN, KVR_TAG_ENTRY };

static inline kvr_address kvr_run_address(kvr_address address) {
    return address - kvr_offset(address);
}

#endif
