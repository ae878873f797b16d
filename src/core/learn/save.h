/* save.h: writing and reading all that was learned, a slice at a time.
 *
 * The form is a version (4 bytes), and then records up to an END, with fields as in index/saved.h:
 *
 *   HABITS  tree name 8, 6 × double 8, failures 4, failing 1, changes_tail 1
 *   TREE    name 8, model text: the model tree of the nodes that follow and have no parent
 *   NODE    as in index/saved.h
 *   PROMPT  key 8, tip 4, end in tokens 4, 2 × (bytes 4, media 4, tokens 4),
 *           orphan (is set 1, instance 8, rank 4, hash 8), sides 1 × (address 4),
 *           marks 4 × (key 8, gap 4, parted 4, sure 4, in last piece 1)
 *
 * Prompts come in the order of their last use. */
#ifndef KVR_CORE_LEARN_SAVE_H
#define KVR_CORE_LEARN_SAVE_H

#include "core/index/saved.h"
#include "core/learn/learner.h"

/* It does not move once it has begun. */
typedef struct {
    kvr_buf out; /* the caller takes from it between steps. It has failed if memory ran out */
    kvr_learner *learner;
    kvr_learned_prompt bookmark;
    size_t prompts_left; /* one that is used meanwhile comes again, so there must be a limit */
    uint64_t tree_name;
    kvr_table nodes; /* that have been written, with their lengths then. Each is pinned */
    uint64_t cursor;
    KVR_ARRAY(kvr_block_ref) path;
} kvr_learned_saver;

void kvr_learned_saver_begin(kvr_learned_saver *saver, kvr_learner *learner);

/* Returns true while more is left. */
bool kvr_learned_saver_step(kvr_learned_saver *saver);

/* Accepts a zeroed one. */
void kvr_learned_saver_free(kvr_learned_saver *saver);

/* Any bytes are safe to give it. What it has read stays, also after an error. */
typedef struct {
    kvr_status status;
    bool reading;
    kvr_learner *learner;
    kvr_reader *in;
    kvr_model_tree *model_tree;
    kvr_node_reader nodes;
} kvr_learned_reader;

void kvr_learned_reader_begin(kvr_learned_reader *reader, kvr_learner *learner, kvr_reader *in);

/* Returns true while more is left. `status` then says how it went. */
bool kvr_learned_reader_step(kvr_learned_reader *reader);

/* Accepts a zeroed one. */
void kvr_learned_reader_free(kvr_learned_reader *reader);

#endif
