#include "core/index/tree.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_RUNS = 1 << 26, /* what an address can name */
    MAX_FORKS = 1024,   /* every query through a run looks at each of its forks */
    MAX_POSITION = INT32_MAX
};

static uint64_t child_key(kvr_address parent, uint64_t hash) {
    return hash + parent * UINT64_C(0x9e3779b97f4a7c15);
}

kvr_address kvr_tree_child(const kvr_tree *tree, kvr_address parent, kvr_shape shape,
                           uint64_t hash) {
    const kvr_slot *slot = kvr_table_find(&tree->children, child_key(parent, hash));
    if (!slot) {
        return KVR_NOWHERE;
    }
    const kvr_run *run = kvr_tree_run(tree, slot->value);
    return run->parent == parent && run->shape == shape ? slot->value : KVR_NOWHERE;
}

/* ---- The pool of runs ---- */

static bool add_chunk(kvr_tree *tree) {
    kvr_run *chunk = aligned_alloc(64, KVR_CHUNK_RUNS * sizeof *chunk);
    if (!chunk || !KVR_PUSH(tree->chunks, chunk)) {
        free(chunk);
        return false;
    }
    return true;
}

static kvr_address take_run(kvr_tree *tree) {
    uint32_t number = tree->free_run;
    if (number != 0) {
        tree->free_run = kvr_tree_run(tree, number * KVR_RUN_BLOCKS)->parent;
    } else {
        number = tree->last_run + 1;
        if (number == MAX_RUNS ||
            (number / KVR_CHUNK_RUNS == tree->chunks.count && !add_chunk(tree))) {
            return KVR_NOWHERE;
        }
        tree->last_run = number;
    }
    tree->run_count++;
    tree->run_bytes += sizeof(kvr_run);
    *kvr_tree_run(tree, number * KVR_RUN_BLOCKS) = (kvr_run){0};
    return number * KVR_RUN_BLOCKS;
}

static void return_run(kvr_tree *tree, kvr_address address) {
    kvr_run *run = kvr_tree_run(tree, address);
    free(run->hashes);
    tree->run_bytes -= sizeof *run + run->capacity * sizeof *run->hashes;
    run->parent = tree->free_run;
    tree->free_run = address / KVR_RUN_BLOCKS;
    if (--tree->run_count == 0) {
        for (size_t i = 0; i < tree->chunks.count; i++) {
            free(tree->chunks.items[i]);
        }
        free(tree->chunks.items);
        kvr_table_free(&tree->children);
        *tree = (kvr_tree){0};
    }
}

/* ---- Forks ---- */

static kvr_fork *find_fork(const kvr_run *run, kvr_shape shape) {
    for (uint32_t i = 0; i < run->fork_count; i++) {
        if (run->forks[i].shape == shape) {
            return &run->forks[i];
        }
    }
    return NULL;
}

static bool add_fork(kvr_tree *tree, kvr_address from, kvr_shape shape) {
    kvr_run *run = kvr_tree_run(tree, from);
    if (shape == run->shape) {
        return true;
    }
    kvr_fork *fork = find_fork(run, shape);
    if (!fork) {
        size_t size = (run->fork_count + 1U) * sizeof *fork;
        kvr_fork *forks = run->fork_count < MAX_FORKS ? realloc(run->forks, size) : NULL;
        if (!forks) {
            return false;
        }
        run->forks = forks;
        fork = &forks[run->fork_count++];
        *fork = (kvr_fork){.shape = shape};
        tree->run_bytes += sizeof *fork;
    }
    fork->offsets |= UINT64_C(1) << kvr_offset(from);
    fork->runs++;
    return true;
}

static void remove_fork(kvr_tree *tree, kvr_address from, kvr_shape shape) {
    kvr_run *run = kvr_tree_run(tree, from);
    kvr_fork *fork = find_fork(run, shape);
    if (fork && --fork->runs == 0) {
        *fork = run->forks[--run->fork_count];
        tree->run_bytes -= sizeof *fork;
        if (run->fork_count == 0) {
            free(run->forks);
            run->forks = NULL;
        }
    }
}

/* ---- Adding and removing blocks ---- */

static bool append(kvr_tree *tree, kvr_run *run, const kvr_edge *edge) {
    if (run->length == run->capacity) {
        size_t wanted = KVR_MAX(2U * run->length, run->length + 1 + (size_t)edge->followers);
        size_t capacity = KVR_MIN(wanted | 3, KVR_RUN_BLOCKS); /* malloc gives 24 bytes anyway */
        uint64_t *hashes = realloc(run->hashes, capacity * sizeof *hashes);
        if (!hashes) {
            return false;
        }
        tree->run_bytes += (capacity - run->capacity) * sizeof *hashes;
        run->hashes = hashes;
        run->capacity = (uint8_t)capacity;
    }
    run->hashes[run->length++] = edge->hash;
    return true;
}

static kvr_address branch(kvr_tree *tree, kvr_address parent, const kvr_edge *edge) {
    uint32_t start = kvr_tree_end(tree, parent);
    if (start > MAX_POSITION || !add_fork(tree, parent, edge->shape)) {
        return KVR_NOWHERE;
    }
    kvr_address address = take_run(tree);
    if (address != KVR_NOWHERE) {
        kvr_run *run = kvr_tree_run(tree, address);
        *run = (kvr_run){
            .identity = edge->identity, .parent = parent, .shape = edge->shape, .start = start};
        const kvr_slot *slot =
            append(tree, run, edge)
                ? kvr_table_insert(&tree->children, child_key(parent, edge->hash), address)
                : NULL;
        if (slot && slot->value == address) { /* else two keys collided, and the first stays */
            kvr_tree_pin(tree, parent);
            kvr_tree_run(tree, parent)->has_branched = true;
            return address;
        }
        return_run(tree, address);
    }
    remove_fork(tree, parent, edge->shape);
    return KVR_NOWHERE;
}

static kvr_address find_or_add(kvr_tree *tree, kvr_address parent, const kvr_edge *edge) {
    kvr_run *run = kvr_tree_run(tree, parent);
    uint32_t next = kvr_offset(parent) + 1;
    bool same_shape = run->shape == edge->shape;
    if (same_shape && next < run->length && run->hashes[next] == edge->hash) {
        return parent + 1;
    }
    kvr_address child =
        run->has_branched ? kvr_tree_child(tree, parent, edge->shape, edge->hash) : KVR_NOWHERE;
    if (child != KVR_NOWHERE) {
        return child;
    }
    if (same_shape && next == run->length && next < KVR_RUN_BLOCKS) {
        return append(tree, run, edge) ? parent + 1 : KVR_NOWHERE;
    }
    return branch(tree, parent, edge);
}

kvr_address kvr_tree_add(kvr_tree *tree, kvr_address parent, const kvr_edge *edge) {
    kvr_address address = find_or_add(tree, parent, edge);
    if (address != KVR_NOWHERE) {
        kvr_tree_pin(tree, address);
    }
    return address;
}

kvr_address kvr_tree_add_root(kvr_tree *tree) {
    kvr_address root = take_run(tree);
    if (root != KVR_NOWHERE) {
        kvr_tree_pin(tree, root);
    }
    return root;
}

void kvr_tree_unpin(kvr_tree *tree, kvr_address address) {
    while (address != KVR_NOWHERE && --kvr_tree_run(tree, address)->pins == 0) {
        const kvr_run *run = kvr_tree_run(tree, address);
        kvr_address parent = run->parent;
        if (parent != KVR_NOWHERE) {
            kvr_table_delete(&tree->children, child_key(parent, run->hashes[0]));
            remove_fork(tree, parent, run->shape);
        }
        return_run(tree, address);
        address = parent;
    }
}

/* ---- Holders ---- */

/* Where the lane is, or would go. */
static uint32_t holder_position(const kvr_holder *holders, uint32_t count, uint32_t lane) {
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = low + (count - low) / 2;
        if (holders[middle].lane < lane) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

static bool make_room_for_holder(kvr_tree *tree, kvr_run *run) {
    uint32_t capacity = run->has_many ? run->holders.many.capacity : 1;
    if (run->holder_count < capacity) {
        return true;
    }
    kvr_holder *old = run->has_many ? run->holders.many.items : NULL;
    kvr_holder *items = realloc(old, 2 * sizeof *items * capacity);
    if (!items) {
        return false;
    }
    if (!run->has_many) {
        items[0] = run->holders.one;
    }
    tree->run_bytes += (run->has_many ? capacity : 2) * sizeof *items;
    run->has_many = true;
    run->holders.many.items = items;
    run->holders.many.capacity = 2 * capacity;
    return true;
}

static void remove_holder(kvr_tree *tree, kvr_run *run, uint32_t at) {
    run->holder_count--;
    if (run->has_many) {
        kvr_holder *items = run->holders.many.items;
        memmove(items + at, items + at + 1, (run->holder_count - at) * sizeof *items);
        if (run->holder_count == 1) {
            tree->run_bytes -= run->holders.many.capacity * sizeof *items;
            run->has_many = false;
            run->holders.one = items[0];
            free(items);
        }
    }
}

kvr_status kvr_tree_hold(kvr_tree *tree, kvr_address address, uint32_t lane, uint32_t stamp) {
    kvr_run *run = kvr_tree_run(tree, address);
    kvr_holder *holders = kvr_run_holders(run);
    uint32_t at = holder_position(holders, run->holder_count, lane);
    if (at == run->holder_count || holders[at].lane != lane) {
        if (!make_room_for_holder(tree, run)) {
            return KVR_ENOMEM;
        }
        holders = kvr_run_holders(run);
        memmove(holders + at + 1, holders + at, (run->holder_count - at) * sizeof *holders);
        holders[at] = (kvr_holder){.lane = lane};
        run->holder_count++;
    }
    uint64_t bit = UINT64_C(1) << kvr_offset(address);
    bool held = holders[at].blocks & bit;
    holders[at].blocks |= bit;
    holders[at].stamp = stamp;
    return held ? KVR_EEXIST : KVR_OK;
}

bool kvr_tree_drop(kvr_tree *tree, kvr_address address, uint32_t lane, uint32_t *stamp) {
    kvr_run *run = kvr_tree_run(tree, address);
    kvr_holder *holders = kvr_run_holders(run);
    uint32_t at = holder_position(holders, run->holder_count, lane);
    if (at == run->holder_count || holders[at].lane != lane) {
        return false;
    }
    *stamp = holders[at].stamp;
    holders[at].blocks &= ~(UINT64_C(1) << kvr_offset(address));
    if (holders[at].blocks == 0) {
        remove_holder(tree, run, at);
    }
    return true;
}
