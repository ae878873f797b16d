#include "core/index/tree.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/sorted.h"

enum {
    MAX_NODES = 1 << 26, /* what an address can name */
    MAX_FORKS = 1024,    /* every query through a node looks at each of its forks */
    MAX_POSITION = INT32_MAX
};

static uint64_t child_key(kvr_block_ref parent, uint64_t hash) {
    return hash + parent * UINT64_C(0x9e3779b97f4a7c15);
}

kvr_block_ref kvr_tree_child(const kvr_tree *tree, kvr_block_ref parent, kvr_shape shape,
                             uint64_t hash) {
    const kvr_slot *slot = kvr_table_find(&tree->children, child_key(parent, hash));
    if (!slot) {
        return KVR_NO_BLOCK;
    }
    const kvr_node *node = kvr_tree_node(tree, slot->value);
    return node->parent == parent && node->shape == shape ? slot->value : KVR_NO_BLOCK;
}

kvr_block_ref kvr_tree_ancestor(const kvr_tree *tree, kvr_block_ref address, uint32_t position) {
    while (kvr_tree_end(tree, address) > position) {
        const kvr_node *node = kvr_tree_node(tree, address);
        uint32_t size = kvr_shape_tokens(node->shape);
        address = position >= node->start + size
                      ? kvr_node_block(address) + (position - node->start) / size - 1
                      : node->parent;
    }
    return address;
}

kvr_block_ref kvr_tree_common(const kvr_tree *tree, kvr_block_ref a, kvr_block_ref b) {
    while (kvr_node_block(a) != kvr_node_block(b)) {
        /* The node whose first block ends later cannot be the other's ancestor. */
        bool a_is_lower =
            kvr_tree_end(tree, kvr_node_block(a)) >= kvr_tree_end(tree, kvr_node_block(b));
        kvr_block_ref *lower = a_is_lower ? &a : &b;
        *lower = kvr_tree_node(tree, *lower)->parent;
    }
    return KVR_MIN(a, b);
}

/* ---- The pool of nodes ---- */

static bool add_chunk(kvr_tree *tree) {
    kvr_node *chunk = aligned_alloc(64, KVR_CHUNK_NODES * sizeof *chunk);
    if (!chunk || !KVR_PUSH(tree->chunks, chunk)) {
        free(chunk);
        return false;
    }
    return true;
}

static kvr_block_ref take_node(kvr_tree *tree) {
    uint32_t number = tree->free_node;
    if (number != 0) {
        tree->free_node = kvr_tree_node(tree, number * KVR_NODE_BLOCKS)->parent;
    } else {
        number = tree->last_node + 1;
        if (number == MAX_NODES ||
            (number / KVR_CHUNK_NODES == tree->chunks.count && !add_chunk(tree))) {
            return KVR_NO_BLOCK;
        }
        tree->last_node = number;
    }
    tree->node_count++;
    tree->node_bytes += sizeof(kvr_node);
    *kvr_tree_node(tree, number * KVR_NODE_BLOCKS) = (kvr_node){0};
    return number * KVR_NODE_BLOCKS;
}

static void return_node(kvr_tree *tree, kvr_block_ref address) {
    kvr_node *node = kvr_tree_node(tree, address);
    free(node->hashes);
    tree->node_bytes -= sizeof *node + node->capacity * sizeof *node->hashes;
    node->parent = tree->free_node;
    tree->free_node = address / KVR_NODE_BLOCKS;
    if (--tree->node_count == 0) {
        for (size_t i = 0; i < tree->chunks.count; i++) {
            free(tree->chunks.items[i]);
        }
        free(tree->chunks.items);
        kvr_table_free(&tree->children);
        *tree = (kvr_tree){0};
    }
}

/* ---- Forks ---- */

static kvr_fork *find_fork(const kvr_node *node, kvr_shape shape) {
    for (uint32_t i = 0; i < node->fork_count; i++) {
        if (node->forks[i].shape == shape) {
            return &node->forks[i];
        }
    }
    return NULL;
}

static bool add_fork(kvr_tree *tree, kvr_block_ref from, kvr_shape shape) {
    kvr_node *node = kvr_tree_node(tree, from);
    if (shape == node->shape) {
        return true;
    }
    kvr_fork *fork = find_fork(node, shape);
    if (!fork) {
        size_t size = (node->fork_count + 1U) * sizeof *fork;
        kvr_fork *forks = node->fork_count < MAX_FORKS ? realloc(node->forks, size) : NULL;
        if (!forks) {
            return false;
        }
        node->forks = forks;
        fork = &forks[node->fork_count++];
        *fork = (kvr_fork){.shape = shape};
        tree->node_bytes += sizeof *fork;
    }
    fork->offsets |= UINT64_C(1) << kvr_offset(from);
    fork->nodes++;
    return true;
}

static void remove_fork(kvr_tree *tree, kvr_block_ref from, kvr_shape shape) {
    kvr_node *node = kvr_tree_node(tree, from);
    kvr_fork *fork = find_fork(node, shape);
    if (fork && --fork->nodes == 0) {
        *fork = node->forks[--node->fork_count];
        tree->node_bytes -= sizeof *fork;
        if (node->fork_count == 0) {
            free(node->forks);
            node->forks = NULL;
        }
    }
}

/* ---- Adding and removing blocks ---- */

static bool append(kvr_tree *tree, kvr_node *node, const kvr_edge *edge) {
    if (node->length == node->capacity) {
        size_t wanted = KVR_MAX(2U * node->length, node->length + 1 + (size_t)edge->followers);
        size_t capacity = KVR_MIN(wanted | 3, KVR_NODE_BLOCKS); /* malloc gives 24 bytes anyway */
        uint64_t *hashes = realloc(node->hashes, capacity * sizeof *hashes);
        if (!hashes) {
            return false;
        }
        tree->node_bytes += (capacity - node->capacity) * sizeof *hashes;
        node->hashes = hashes;
        node->capacity = (uint8_t)capacity;
    }
    node->hashes[node->length++] = edge->hash;
    return true;
}

static kvr_block_ref branch(kvr_tree *tree, kvr_block_ref parent, const kvr_edge *edge) {
    uint32_t start = kvr_tree_end(tree, parent);
    if (start > MAX_POSITION || !add_fork(tree, parent, edge->shape)) {
        return KVR_NO_BLOCK;
    }
    kvr_block_ref address = take_node(tree);
    if (address != KVR_NO_BLOCK) {
        kvr_node *node = kvr_tree_node(tree, address);
        *node = (kvr_node){
            .identity = edge->identity, .parent = parent, .shape = edge->shape, .start = start};
        const kvr_slot *slot =
            append(tree, node, edge)
                ? kvr_table_insert(&tree->children, child_key(parent, edge->hash), address)
                : NULL;
        if (slot && slot->value == address) { /* else two keys collided, and the first stays */
            kvr_tree_pin(tree, parent);
            kvr_tree_node(tree, parent)->has_branched = true;
            return address;
        }
        return_node(tree, address);
    }
    remove_fork(tree, parent, edge->shape);
    return KVR_NO_BLOCK;
}

static inline kvr_block_ref find(const kvr_tree *tree, kvr_block_ref parent, kvr_shape shape,
                                 uint64_t hash) {
    const kvr_node *node = kvr_tree_node(tree, parent);
    uint32_t next = kvr_offset(parent) + 1;
    if (node->shape == shape && next < node->length && node->hashes[next] == hash) {
        return parent + 1;
    }
    return node->has_branched ? kvr_tree_child(tree, parent, shape, hash) : KVR_NO_BLOCK;
}

kvr_block_ref kvr_tree_find(const kvr_tree *tree, kvr_block_ref parent, kvr_shape shape,
                            uint64_t hash) {
    return find(tree, parent, shape, hash);
}

static kvr_block_ref find_or_add(kvr_tree *tree, kvr_block_ref parent, const kvr_edge *edge) {
    kvr_block_ref found = find(tree, parent, edge->shape, edge->hash);
    if (found != KVR_NO_BLOCK) {
        return found;
    }
    kvr_node *node = kvr_tree_node(tree, parent);
    uint32_t next = kvr_offset(parent) + 1;
    bool same_shape = node->shape == edge->shape;
    if (same_shape && next == node->length && next < KVR_NODE_BLOCKS) {
        return append(tree, node, edge) ? parent + 1 : KVR_NO_BLOCK;
    }
    return branch(tree, parent, edge);
}

kvr_block_ref kvr_tree_add(kvr_tree *tree, kvr_block_ref parent, const kvr_edge *edge) {
    kvr_block_ref address = find_or_add(tree, parent, edge);
    if (address != KVR_NO_BLOCK) {
        kvr_tree_pin(tree, address);
    }
    return address;
}

kvr_block_ref kvr_tree_add_root(kvr_tree *tree) {
    kvr_block_ref root = take_node(tree);
    if (root != KVR_NO_BLOCK) {
        kvr_tree_pin(tree, root);
    }
    return root;
}

void kvr_tree_unpin(kvr_tree *tree, kvr_block_ref address) {
    while (address != KVR_NO_BLOCK && --kvr_tree_node(tree, address)->pins == 0) {
        const kvr_node *node = kvr_tree_node(tree, address);
        kvr_block_ref parent = node->parent;
        if (parent != KVR_NO_BLOCK) {
            kvr_table_delete(&tree->children, child_key(parent, node->hashes[0]));
            remove_fork(tree, parent, node->shape);
        }
        return_node(tree, address);
        address = parent;
    }
}

/* ---- Holders ---- */

/* Where the lane is, or would go. */
static uint32_t holder_position(const kvr_holder *holders, uint32_t count, uint32_t lane) {
    KVR_LOWER_BOUND(at, count, holders[at].lane < lane);
    return (uint32_t)at;
}

static bool make_room_for_holder(kvr_tree *tree, kvr_node *node) {
    uint32_t capacity = node->has_many ? node->holders.many.capacity : 1;
    if (node->holder_count < capacity) {
        return true;
    }
    kvr_holder *old = node->has_many ? node->holders.many.items : NULL;
    kvr_holder *items = realloc(old, 2 * sizeof *items * capacity);
    if (!items) {
        return false;
    }
    if (!node->has_many) {
        items[0] = node->holders.one;
    }
    tree->node_bytes += (node->has_many ? capacity : 2) * sizeof *items;
    node->has_many = true;
    node->holders.many.items = items;
    node->holders.many.capacity = 2 * capacity;
    return true;
}

static void remove_holder(kvr_tree *tree, kvr_node *node, uint32_t at) {
    node->holder_count--;
    if (node->has_many) {
        kvr_holder *items = node->holders.many.items;
        memmove(items + at, items + at + 1, (node->holder_count - at) * sizeof *items);
        if (node->holder_count == 1) {
            tree->node_bytes -= node->holders.many.capacity * sizeof *items;
            node->has_many = false;
            node->holders.one = items[0];
            free(items);
        }
    }
}

kvr_status kvr_tree_hold(kvr_tree *tree, kvr_block_ref address, uint32_t lane, uint32_t stamp) {
    kvr_node *node = kvr_tree_node(tree, address);
    kvr_holder *holders = kvr_node_holders(node);
    uint32_t at = holder_position(holders, node->holder_count, lane);
    if (at == node->holder_count || holders[at].lane != lane) {
        if (!make_room_for_holder(tree, node)) {
            return KVR_ENOMEM;
        }
        holders = kvr_node_holders(node);
        memmove(holders + at + 1, holders + at, (node->holder_count - at) * sizeof *holders);
        holders[at] = (kvr_holder){.lane = lane};
        node->holder_count++;
    }
    uint64_t bit = UINT64_C(1) << kvr_offset(address);
    bool held = holders[at].blocks & bit;
    holders[at].blocks |= bit;
    holders[at].stamp = stamp;
    return held ? KVR_EEXIST : KVR_OK;
}

bool kvr_tree_drop(kvr_tree *tree, kvr_block_ref address, uint32_t lane, uint32_t *stamp) {
    kvr_node *node = kvr_tree_node(tree, address);
    kvr_holder *holders = kvr_node_holders(node);
    uint32_t at = holder_position(holders, node->holder_count, lane);
    if (at == node->holder_count || holders[at].lane != lane) {
        return false;
    }
    *stamp = holders[at].stamp;
    holders[at].blocks &= ~(UINT64_C(1) << kvr_offset(address));
    if (holders[at].blocks == 0) {
        remove_holder(tree, node, at);
    }
    return true;
}
