/* place.h: finding the prefix that an engine's hash stands for. */
#ifndef KVR_CORE_INDEX_PLACE_H
#define KVR_CORE_INDEX_PLACE_H

#include "core/index/change.h"
#include "core/wire/cursor.h"

/* Follows the hashes of one store down the tree. */
typedef struct {
    kvr_rank *rank;
    const kvr_change *store;
    kvr_block_ref at;       /* the place of the hash before, or of the parent */
    kvr_identity *identity; /* only for a store that starts a prompt */
    uint32_t text_count;    /* the hashes from here on are opaque, unless */
    bool has_media;         /* their extra keys tell them apart */
    kvr_cursor keys;
    bool failed; /* there was no room for some place */
} kvr_placer;

/* `at` is KVR_UNPLACED if the store is an orphan. */
kvr_placer kvr_placer_begin(kvr_rank *rank, const kvr_change *store);

/* Takes the entry of each hash in turn, or NULL where there is none. */
void kvr_placer_step(kvr_placer *placer, uint32_t i, kvr_entry *entry);
void kvr_placer_end(kvr_placer *placer);

/* Places the hashes of `changes[which]`, a sparse window store, that end inside another group's
 * blocks. No other store lists those. */
void kvr_place_finer_window(kvr_rank *rank, const kvr_change *changes, uint32_t count,
                            uint32_t which);

#endif
