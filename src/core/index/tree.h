/* tree.h: the radix tree of prompt prefixes, and who holds each block of it.
 *
 * A node holds up to 64 consecutive blocks, each known by the hash of its tokens. Nodes are never
 * split: a branch may leave from any block, so a block's address never changes.
 *
 *     node 7  a b c d e f        address of c = 7 << 6 | 2
 *                 └─ node 9   x y
 *
 * All blocks of a node have one shape. A child of another shape is a fork: another block size, or
 * a place inside a block, such as where a Mamba state was kept. A root is a node with no tokens. */
#ifndef KVR_CORE_INDEX_TREE_H
#define KVR_CORE_INDEX_TREE_H

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/table.h"
#include "kvroute.h"

typedef uint32_t kvr_block_ref;
typedef struct kvr_identity kvr_identity;

enum {
    KVR_NODE_BLOCKS = 64,
    KVR_CHUNK_NODES = 512,
    /* There is no node 0, so its addresses can stand for something else. */
    KVR_NO_BLOCK = 0,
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
    uint64_t offsets; /* where such children may leave the node */
    kvr_shape shape;
    uint32_t nodes;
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
    kvr_block_ref parent; /* in a free node, the next free one's number */
    kvr_shape shape;
    uint32_t start; /* tokens before its first block */
    uint32_t pins;  /* its children, and each use of one of its addresses */
    uint32_t holder_count : 30;
    uint32_t has_many : 1;
    uint32_t has_branched : 1;
    uint16_t fork_count;
    uint8_t length;
    uint8_t capacity;
} kvr_node;

/* Zeroed, it is empty. It holds no memory whenever it has no node. */
typedef struct {
    KVR_ARRAY(kvr_node *) chunks;
    kvr_table children;
    uint32_t node_count;
    uint32_t last_node;
    uint32_t free_node;
    size_t node_bytes;
} kvr_tree;

/* A block to add below some address. */
typedef struct {
    uint64_t hash;
    kvr_shape shape;
    uint32_t followers; /* how many more are likely to come after it */
    kvr_identity *identity;
} kvr_edge;

static inline bool kvr_is_placed(kvr_block_ref address) {
    return address >= KVR_NODE_BLOCKS;
}

static inline uint32_t kvr_offset(kvr_block_ref address) {
    return address % KVR_NODE_BLOCKS;
}

/* The first block of the node that holds `address`. */
static inline kvr_block_ref kvr_node_block(kvr_block_ref address) {
    return address - kvr_offset(address);
}

static inline kvr_node *kvr_tree_node(const kvr_tree *tree, kvr_block_ref address) {
    uint32_t number = address / KVR_NODE_BLOCKS;
    return &tree->chunks.items[number / KVR_CHUNK_NODES][number % KVR_CHUNK_NODES];
}

/* The length in tokens of the prefix that ends with this block. */
static inline uint32_t kvr_tree_end(const kvr_tree *tree, kvr_block_ref address) {
    const kvr_node *node = kvr_tree_node(tree, address);
    return node->start + (kvr_offset(address) + 1) * kvr_shape_tokens(node->shape);
}

static inline kvr_holder *kvr_node_holders(kvr_node *node) {
    return node->has_many ? node->holders.many.items : &node->holders.one;
}

static inline size_t kvr_tree_bytes(const kvr_tree *tree) {
    return tree->node_bytes + tree->children.bytes;
}

/* The first block of the node that branches from `parent`, or KVR_NO_BLOCK. */
kvr_block_ref kvr_tree_child(const kvr_tree *tree, kvr_block_ref parent, kvr_shape shape,
                             uint64_t hash);

/* The block after `parent`, in its node or another, or KVR_NO_BLOCK. */
kvr_block_ref kvr_tree_find(const kvr_tree *tree, kvr_block_ref parent, kvr_shape shape,
                            uint64_t hash);

/* The deepest block on the way to `address` that ends at or before `position`, or the root. */
kvr_block_ref kvr_tree_ancestor(const kvr_tree *tree, kvr_block_ref address, uint32_t position);

/* The deepest block on the way to both, or the root. They must have one root. */
kvr_block_ref kvr_tree_common(const kvr_tree *tree, kvr_block_ref a, kvr_block_ref b);

/* These two return an address that is pinned for the caller, or KVR_NO_BLOCK if there is no room.
 * The second finds the block if it is there already. */
kvr_block_ref kvr_tree_add_root(kvr_tree *tree);
kvr_block_ref kvr_tree_add(kvr_tree *tree, kvr_block_ref parent, const kvr_edge *edge);

static inline void kvr_tree_pin(kvr_tree *tree, kvr_block_ref address) {
    kvr_tree_node(tree, address)->pins++;
}

/* A node goes with its last pin, and may take its ancestors along. */
void kvr_tree_unpin(kvr_tree *tree, kvr_block_ref address);

/* Marks a pinned block as held. KVR_EEXIST if the lane holds it already. */
kvr_status kvr_tree_hold(kvr_tree *tree, kvr_block_ref address, uint32_t lane, uint32_t stamp);

/* Clears that mark, and gives the holder's stamp. False if there was no holder. */
bool kvr_tree_drop(kvr_tree *tree, kvr_block_ref address, uint32_t lane, uint32_t *stamp);

#endif
