/* block_map.h: one rank's blocks by the engine's hashes: where each is in the tree, and its copies.
 *
 * Copies are counted by lane: a cache group, a tier and a class. The tree marks a lane as holding a
 * block while the lane has a copy of it. Retiring a lane takes its blocks out of every answer at
 * once, and a sweep frees them later. Nothing that removes allocates, and a failed allocation can
 * only lose a copy. */
#ifndef KVR_INDEX_SHELF_H
#define KVR_INDEX_SHELF_H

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

/* What all shelves share. */
typedef struct {
    kvr_tree tree;
    kvr_identities identities;
    KVR_ARRAY(kvr_lane) lanes; /* lane 0 is never used */
    uint32_t free_lane;
    kvr_list sweeps;
    size_t shelf_bytes;
    uint32_t stamp; /* the time, in KVR_STAMPS_PER_S */
} kvr_stock;

enum { KVR_STAMPS_PER_S = 64 };

typedef struct {
    kvr_stock *stock;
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
} kvr_shelf;

/* Its key is the engine's hash, and its value an address, KVR_UNPLACED or KVR_OPAQUE. The low two
 * bits of `extra` are the tier that placed it, and the rest count its copies. */
typedef kvr_slot kvr_entry;

static inline kvr_tier kvr_entry_placer(const kvr_entry *entry) {
    return (kvr_tier)(entry->extra & 3);
}

static inline bool kvr_entry_has_copies(const kvr_entry *entry) {
    return entry->extra > 3;
}

static inline kvr_lane *kvr_shelf_lane(const kvr_shelf *shelf, size_t row) {
    return &shelf->stock->lanes.items[shelf->rows.items[row]];
}

static inline size_t kvr_stock_bytes(const kvr_stock *stock) {
    return kvr_tree_bytes(&stock->tree) + kvr_identities_bytes(&stock->identities) +
           stock->shelf_bytes;
}

/* A block's pin on the tree comes with a use of its identity. */
void kvr_stock_pin(kvr_stock *stock, kvr_address address);
void kvr_stock_unpin(kvr_stock *stock, kvr_address address);

/* As kvr_tree_add, with such a pin. */
static inline kvr_address kvr_stock_add(kvr_stock *stock, kvr_address parent,
                                        const kvr_edge *edge) {
    kvr_address address = kvr_tree_add(&stock->tree, parent, edge);
    if (address != KVR_NOWHERE) {
        kvr_tree_run(&stock->tree, address)->identity->uses++;
    }
    return address;
}

/* Frees a slice of the retired lanes' blocks. Returns true if more is left. */
bool kvr_stock_sweep(kvr_stock *stock);

kvr_shelf *kvr_shelf_new(kvr_stock *stock);

/* Retires every lane. The sweep frees the shelf. */
void kvr_shelf_discard(kvr_shelf *shelf);

/* Brings `shelf_bytes` up to date. */
void kvr_shelf_weigh(kvr_shelf *shelf);

/* Copies `lane` into a free row. False if there is no room. */
bool kvr_shelf_add_lane(kvr_shelf *shelf, const kvr_lane *lane, uint32_t *row);
void kvr_shelf_retire(kvr_shelf *shelf, uint32_t row);

/* Finds the hash, or adds it unplaced and with no copy. NULL if memory ran out. */
static inline kvr_entry *kvr_shelf_enter(kvr_shelf *shelf, uint64_t hash) {
    return kvr_table_insert(&shelf->entries, hash, KVR_UNPLACED);
}

/* Moves the entry and its copies to KVR_OPAQUE, or to an address whose pin it takes over. */
void kvr_shelf_place(kvr_shelf *shelf, kvr_entry *entry, kvr_address address, kvr_tier placer);

uint32_t kvr_shelf_copies(const kvr_shelf *shelf, const kvr_entry *entry, uint32_t row);

/* False if memory ran out. */
bool kvr_shelf_add_copies(kvr_shelf *shelf, kvr_entry *entry, uint32_t row, uint32_t count);

/* False if the row has none. The entry stays, even with no copy left. */
bool kvr_shelf_take_copy(kvr_shelf *shelf, kvr_entry *entry, uint32_t row);

/* Removes the entry if it has no copy. Accepts NULL. */
void kvr_shelf_forget(kvr_shelf *shelf, kvr_entry *entry);

#endif
