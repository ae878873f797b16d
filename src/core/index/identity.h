/* identity.h: whose prompts a part of the tree holds.
 *
 * A model tree is one model's tree. An identity is an adapter and a salt within it, and seeds the
 * hashes of its blocks. Identities with equal keys form a family, whose members may use each
 * other's blocks. So a new keying rule regroups identities and moves no block. */
#ifndef KVR_CORE_INDEX_IDENTITY_H
#define KVR_CORE_INDEX_IDENTITY_H

#include "core/index/tree.h"

typedef struct {
    uint64_t name_hash;
    uint64_t uses;
    kvr_block_ref root;
    kvr_text model;
} kvr_model_tree;

struct kvr_identity {
    kvr_model_tree *model_tree;
    uint64_t seed;
    uint64_t uses;
    uint64_t family; /* 0 if it has none */
    kvr_identity *newer;
    kvr_identity *older;
    kvr_text lora_name;
    kvr_text cache_salt;
};

typedef uint64_t (*kvr_key_fn)(void *context, kvr_text model, kvr_text lora_name,
                               kvr_text cache_salt);

/* Zero it, and set `tree`. */
typedef struct {
    kvr_tree *tree;
    kvr_table model_trees;
    kvr_table by_seed;
    kvr_table families; /* to the identity that stored last */
    kvr_key_fn key;
    void *key_context;
    uint64_t key_epoch;
    uint64_t regroup_cursor;
    bool regrouping;
    size_t bytes;
} kvr_identities;

enum { KVR_MAX_SEEDS = 5 }; /* a query tries its own identity and four of its family */

/* Its key in `model_trees`. `scope` keeps equal models apart. */
uint64_t kvr_model_tree_name(kvr_text model, kvr_text scope);

/* Takes a use of the model tree. NULL if memory ran out. */
kvr_model_tree *kvr_model_tree_acquire(kvr_identities *all, kvr_text model, kvr_text scope);
kvr_model_tree *kvr_model_tree_acquire_named(kvr_identities *all, kvr_text model,
                                             uint64_t name_hash);
void kvr_model_tree_release(kvr_identities *all, kvr_model_tree *model_tree);

/* Takes a use of the identity, and makes it the newest of its family.
 * NULL if memory ran out, there are too many, its names are too long or another has its seed. */
kvr_identity *kvr_identity_acquire(kvr_identities *all, kvr_model_tree *model_tree,
                                   kvr_text lora_name, kvr_text cache_salt);

/* The slow half of kvr_identity_release. */
void kvr_identity_destroy(kvr_identities *all, kvr_identity *identity);

static inline void kvr_identity_release(kvr_identities *all, kvr_identity *identity) {
    if (--identity->uses == 0) {
        kvr_identity_destroy(all, identity);
    }
}

/* Lists the seeds under which a prompt may match, and returns their number. `key` is its key. */
uint32_t kvr_identity_seeds(const kvr_identities *all, const kvr_model_tree *model_tree,
                            const kvr_prompt *prompt, uint64_t key, uint64_t seeds[KVR_MAX_SEEDS]);

/* Ends the old families at once. kvr_identities_regroup then forms the new ones. */
void kvr_identities_set_key(kvr_identities *all, kvr_key_fn key, void *context);

/* Does one slice, and returns true if more is left. */
bool kvr_identities_regroup(kvr_identities *all);

static inline size_t kvr_identities_bytes(const kvr_identities *all) {
    return all->bytes + all->by_seed.bytes + all->families.bytes;
}

#endif
