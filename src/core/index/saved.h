/* saved.h: a saved rank is its layout, its lanes, and then records up to an END. Each field's size
 * in bytes follows its name; `text` is as in base/binary.h.
 *
 *   layout  groups 1 × (group_idx 4, rule 1, block_size 4, sliding_window 4, kind text),
 *           0 4, flags 4, 0 1, for each slower tier 3 × (chunk tokens 4, ends 4, stated 1),
 *           grain 4, lost_group 1, blind 1
 *   lanes   rows 1 × (live 1, tier 1, group 1, class 8, age in ms 8)
 *   NODE     address 4, parent 4, shape 4, length 1 × (hash 8); with parent 0: adapter and salt
 * text ENTRY   hash 8, address 4, placing tier 1, rows 1 × (row 1, copies 4)
 *
 * A node comes before whatever names one of its addresses. Those only link records: the index that
 * reads them lays its nodes out afresh. */
#ifndef KVR_CORE_INDEX_SAVED_H
#define KVR_CORE_INDEX_SAVED_H

#include "core/base/binary.h"
#include "core/index/block_map.h"

/* The flags, all 0 in release 0.1.0's files. */
enum { KVR_SAVED_ECHOES = 1, KVR_SAVED_ALL_TAGGED = 2, KVR_SAVED_HAS_SALTS = 4 };

enum { KVR_TAG_END, KVR_TAG_NODE, KVR_TAG_ENTRY };

/* Writes the NODE record of the node that starts at `address`, with its tag. */
void kvr_node_write(kvr_buf *out, const kvr_tree *tree, kvr_block_ref address);

/* Adds saved nodes to the tree, and keeps them there until it is freed. Zero it, and set `shared`.
 */
typedef struct {
    kvr_index_shared *shared;
    kvr_table nodes;                 /* from a saved node to 1 + its first place, and its length */
    KVR_ARRAY(kvr_block_ref) places; /* each is pinned */
} kvr_node_reader;

/* Reads a NODE record after its tag, and gives its shape. A node may come again, longer. */
kvr_status kvr_node_read(kvr_node_reader *reader, kvr_reader *in, kvr_model_tree *model_tree,
                         kvr_shape *shape);

/* The new address for a saved one, or KVR_NO_BLOCK. */
kvr_block_ref kvr_node_translate(const kvr_node_reader *reader, kvr_block_ref saved);

/* Drops a slice of its pins, after the last read. Returns true if more are left. */
bool kvr_node_reader_release(kvr_node_reader *reader);
void kvr_node_reader_free(kvr_node_reader *reader);

#endif
