/* block_map.h: one rank's blocks by the engine's hashes: where each is in the tree, and its copies.
 *
 * Copies are counted by lane: a cache group, a tier and a class. The tree marks a lane as holding a
 * block while the lane has a copy of it. Retiring a lane takes its blocks out of every answer at
 * once, and a sweep frees them later. Nothing that removes allocates, and a failed allocation can
 * only lose a copy. */
#ifndef KVR_CORE_INDEX_BLOCK_MAP_H
#define KVR_CORE_INDEX_BLOCK_MAP_H

#include "core/base/list.h"
#include "core/index/identity.h"

typedef struct {
    kvr_rank *rank; /* NULL once retired */

    /* For the matcher. */
    uint32_t walk;  /* the last one that met this lane */
    uint32_t reach; /* how far that walk got in it, in tokens */
    uint32_t last_span;
    bool plain; /* its unbroken prefix is the rank's whole answer */

    bool in_sweep;
    uint8_t tier;
    uint8_t group; /* a position among the rank's groups */
    uint64_t class_hash;
    uint64_t blocks; /* in a free lane, the next free one */
    double born_s;
} kvr_lane;

/* What all block maps share. */
typedef struct {
    kvr_tree tree;
    kvr_identities identities;
    KVR_ARRAY(kvr_lane) lanes; /* lane 0 is never used */
    uint32_t free_lane;
    kvr_list sweeps;
    size_t block_map_bytes;
    uint32_t stamp; /* the time, in KVR_STAMPS_PER_S */
} kvr_index_shared;

enum { KVR_STAMPS_PER_S = 64 };

typedef struct {
    kvr_index_shared *shared;
    kvr_table entries;
    kvr_table spill;          /* by hash and row: the copies that an entry has no bits for */
    kvr_table aliases;        /* by address and row: further hashes that hold the same place */
    KVR_ARRAY(uint32_t) rows; /* the lane in each, or 0 */
    size_t bytes;
    uint32_t evicted_age; /* in stamps, of the last GPU block to go; 0 before any */
    kvr_link link;
    uint64_t sweep_cursor;
    bool sweeping;
    bool discarded;
} kvr_block_map;

/* Its key is the engine's hash, and its value an address, KVR_UNPLACED or KVR_OPAQUE. The low two
 * bits of `extra` are the tier that placed it, and the rest count its copies. */
typedef kvr_slot kvr_entry;

static inline kvr_tier kvr_entry_placer(const kvr_entry *entry) {
    return (kvr_tier)(entry->extra & 3);
}

static inline bool kvr_entry_has_copies(const kvr_entry *entry) {
    return entry->extra > 3;
}

static inline kvr_lane *kvr_block_map_lane(const kvr_block_map *map, size_t row) {
    return &map->shared->lanes.items[map->rows.items[row]];
}

static inline size_t kvr_index_shared_bytes(const kvr_index_shared *shared) {
    return kvr_tree_bytes(&shared->tree) + kvr_identities_bytes(&shared->identities) +
           shared->block_map_bytes;
}

/* A block's pin on the tree comes with a use of its identity. */
void kvr_index_shared_pin(kvr_index_shared *shared, kvr_block_ref address);
void kvr_index_shared_unpin(kvr_index_shared *shared, kvr_block_ref address);

/* As kvr_tree_add, with such a pin. */
static inline kvr_block_ref kvr_index_shared_add(kvr_index_shared *shared, kvr_block_ref parent,
                                                 const kvr_edge *edge) {
    kvr_block_ref address = kvr_tree_add(&shared->tree, parent, edge);
    if (address != KVR_NO_BLOCK) {
        kvr_tree_node(&shared->tree, address)->identity->uses++;
    }
    return address;
}

/* The same for `count` blocks of consecutive tokens, at least one. It pins only the last. */
kvr_block_ref kvr_index_shared_add_path(kvr_index_shared *shared, kvr_block_ref parent,
                                        kvr_identity *identity, kvr_shape shape,
                                        const uint32_t *tokens, uint32_t count);

/* Frees a slice of the retired lanes' blocks. Returns true if more is left. */
bool kvr_index_shared_sweep(kvr_index_shared *shared);

kvr_block_map *kvr_block_map_new(kvr_index_shared *shared);

/* Retires every lane. The sweep frees the block map. */
void kvr_block_map_discard(kvr_block_map *map);

/* Brings `block_map_bytes` up to date. */
void kvr_block_map_weigh(kvr_block_map *map);

/* Copies `lane` into a free row. False if there is no room. */
bool kvr_block_map_add_lane(kvr_block_map *map, const kvr_lane *lane, uint32_t *row);
void kvr_block_map_retire(kvr_block_map *map, uint32_t row);

/* Finds the hash, or adds it unplaced and with no copy. NULL if memory ran out. */
static inline kvr_entry *kvr_block_map_enter(kvr_block_map *map, uint64_t hash) {
    return kvr_table_insert(&map->entries, hash, KVR_UNPLACED);
}

/* Moves the entry and its copies to KVR_OPAQUE, or to an address whose pin it takes over. */
void kvr_block_map_place(kvr_block_map *map, kvr_entry *entry, kvr_block_ref address,
                         kvr_tier placer);

uint32_t kvr_block_map_copies(const kvr_block_map *map, const kvr_entry *entry, uint32_t row);

/* False if memory ran out. */
bool kvr_block_map_add_copies(kvr_block_map *map, kvr_entry *entry, uint32_t row, uint32_t count);

/* False if the row has none. The entry stays, even with no copy left. */
bool kvr_block_map_take_copy(kvr_block_map *map, kvr_entry *entry, uint32_t row);

/* Removes the entry if it has no copy. Accepts NULL. */
void kvr_block_map_forget(kvr_block_map *map, kvr_entry *entry);

#endif
