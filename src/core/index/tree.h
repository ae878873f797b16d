/* tree.h: the radix tree of prompt prefixes, and who holds each block of it.
 *
 * A node is a run of up to 64 blocks, each known by the hash of its tokens. Runs are never split:
 * a branch may leave from any block, so a block's address never changes.
 *
 *     run 7   a b c d e f        address of c = 7 << 6 | 2
 *                 └─ run 9   x y
 *
 * All blocks of a run have one shape. A child of another shape is a fork: another block size, or
 * a place inside a block, such as where a Mamba state was kept. A root is a run of no tokens. */
#ifndef KVR_INDEX_TREE_H
#define KVR_INDEX_TREE_H

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/table.h"
#include "kvroute.h"

typedef uint32_t kvr_address;
typedef struct kvr_identity kvr_identity;

enum {
    KVR_RUN_BLOCKS = 64,
    KVR_CHUNK_RUNS = 512,
    /* There is no run 0, so its addresses can stand for something else. */
    KVR_NOWHERE = 0,
    KVR_UNPLACED = 1, /* the prefix is not known yet */
    KVR_OPAQUE = 2    /* it covers more than text, and matches no prompt */
};

/* A block's own tokens, and how many later ones it also depends on. */
typedef uint32_t kvr_shape;

static inline kvr_shape kvr_shape_of(uint32_t tokens, uint32_t lookahead) {
    return tokens << 8 | lookahead;
}

static inline uint32_t kvr_shape_tokens(kvr_shape shape) {
    return shape >> 8;
}

static inline uint32_t kvr_shape_lookahead(kvr_shape shape) {
    return shape & 0xff;
}

/* Without lookahead this is Dynamo's block hash, so /query_by_hash walks the same tree. */
static inline uint64_t kvr_block_hash(kvr_shape shape, const uint32_t *tokens,
                                      const uint32_t *lookahead, uint64_t seed) {
    uint64_t hash = kvr_hash(tokens, kvr_shape_tokens(shape) * sizeof *tokens, seed);
    size_t later = kvr_shape_lookahead(shape) * sizeof *tokens;
    return later == 0 ? hash : kvr_hash(lookahead, later, hash);
}

typedef struct {
    uint64_t blocks; /* a bit for each one held */
    uint32_t lane;
    uint32_t stamp; /* of its latest store */
} kvr_holder;

typedef struct {
    uint64_t offsets; /* where such children may leave the run */
    kvr_shape shape;
    uint32_t runs;
} kvr_fork;

typedef struct {
    uint64_t *hashes;
    kvr_fork *forks;
    kvr_identity *identity;
    union { /* sorted by lane */
        kvr_holder one;
        struct {
            kvr_holder *items;
            uint32_t capacity;
        } many;
    } holders;
    kvr_address parent; /* in a free run, the next free one's number */
    kvr_shape shape;
    uint32_t start; /* tokens before its first block */
    uint32_t pins;  /* its children, and each use of one of its addresses */
    uint32_t holder_count : 30;
    uint32_t has_many : 1;
    uint32_t has_branched : 1;
    uint16_t fork_count;
    uint8_t length;
    uint8_t capacity;
} kvr_run;

/* Zeroed, it is empty. It holds no memory whenever it has no run. */
typedef struct {
    KVR_ARRAY(kvr_run *) chunks;
    kvr_table children;
    uint32_t run_count;
    uint32_t last_run;
    uint32_t free_run;
    size_t run_bytes;
} kvr_tree;

/* A block to add below some address. */
typedef struct {
    uint64_t hash;
    kvr_shape shape;
    uint32_t followers; /* how many more are likely to come after it */
    kvr_identity *identity;
} kvr_edge;

static inline bool kvr_is_placed(kvr_address address) {
    return address >= KVR_RUN_BLOCKS;
}

static inline uint32_t kvr_offset(kvr_address address) {
    return address % KVR_RUN_BLOCKS;
}

static inline kvr_run *kvr_tree_run(const kvr_tree *tree, kvr_address address) {
    uint32_t number = address / KVR_RUN_BLOCKS;
    return &tree->chunks.items[number / KVR_CHUNK_RUNS][number % KVR_CHUNK_RUNS];
}

/* The length in tokens of the prefix that ends with this block. */
static inline uint32_t kvr_tree_end(const kvr_tree *tree, kvr_address address) {
    const kvr_run *run = kvr_tree_run(tree, address);
    return run->start + (kvr_offset(address) + 1) * kvr_shape_tokens(run->shape);
}

static inline kvr_holder *kvr_run_holders(kvr_run *run) {
    return run->has_many ? run->holders.many.items : &run->holders.one;
}

static inline size_t kvr_tree_bytes(const kvr_tree *tree) {
    return tree->run_bytes + tree->children.bytes;
}

/* The first block of the run that branches from `parent`, or KVR_NOWHERE. */
kvr_address kvr_tree_child(const kvr_tree *tree, kvr_address parent, kvr_shape shape,
                           uint64_t hash);

/* These two return an address that is pinned for the caller, or KVR_NOWHERE if there is no room.
 * The second finds the block if it is there already. */
kvr_address kvr_tree_add_root(kvr_tree *tree);
kvr_address kvr_tree_add(kvr_tree *tree, kvr_address parent, const kvr_edge *edge);

static inline void kvr_tree_pin(kvr_tree *tree, kvr_address address) {
    kvr_tree_run(tree, address)->pins++;
}

/* A run goes with its last pin, and may take its ancestors along. */
void kvr_tree_unpin(kvr_tree *tree, kvr_address address);

/* Marks a pinned block as held. KVR_EEXIST if the lane holds it already. */
kvr_status kvr_tree_hold(kvr_tree *tree, kvr_address address, uint32_t lane, uint32_t stamp);

/* Clears that mark, and gives the holder's stamp. False if there was no holder. */
bool kvr_tree_drop(kvr_tree *tree, kvr_address address, uint32_t lane, uint32_t *stamp);

#endif
