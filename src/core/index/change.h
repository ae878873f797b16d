/* change.h: applying a batch of admitted events to a rank. */
#ifndef KVR_CORE_INDEX_CHANGE_H
#define KVR_CORE_INDEX_CHANGE_H

#include "core/index/rank.h"

typedef enum {
    KVR_DO_NOTHING,
    KVR_DO_STORE,
    KVR_DO_REMOVE,
    KVR_DO_CLEAR, /* as the rank's options say */
    KVR_DO_EMPTY  /* on every tier */
} kvr_action;

typedef struct {
    const kvr_event *event;
    kvr_action action;
    kvr_tier tier;
    kvr_group_rule rule;
    bool mapped; /* the configuration named its medium, so its root blocks are not trusted */

    /* Set by the index. */
    bool places; /* it says which prefix each of its hashes stands for */
    uint32_t group;
} kvr_change;

/* NULL, or why this store or removal cannot be applied. */
const char *kvr_event_error(const kvr_event *event);

/* Events must have no error. Blocks that find no room are shed, counted and reported. */
void kvr_rank_apply(kvr_rank *rank, kvr_change *changes, uint32_t count);

#endif
