#include "core/index/identity.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"

/* ---- Model trees ---- */

uint64_t kvr_model_tree_name(kvr_text model, kvr_text scope) {
    return kvr_text_hash(model, kvr_text_hash(scope, 0));
}

static kvr_model_tree *add_model_tree(kvr_identities *all, kvr_text model, uint64_t name_hash) {
    kvr_model_tree *model_tree = malloc(sizeof *model_tree + model.size);
    if (!model_tree) {
        return NULL;
    }
    char *room = (char *)(model_tree + 1);
    *model_tree = (kvr_model_tree){.name_hash = name_hash,
                                   .root = kvr_tree_add_root(all->tree),
                                   .model = kvr_text_copy(model, &room)};
    if (model_tree->root == KVR_NO_BLOCK ||
        !kvr_table_put(&all->model_trees, model_tree->name_hash, model_tree)) {
        kvr_tree_unpin(all->tree, model_tree->root);
        free(model_tree);
        return NULL;
    }
    return model_tree;
}

kvr_model_tree *kvr_model_tree_acquire(kvr_identities *all, kvr_text model, kvr_text scope) {
    return kvr_model_tree_acquire_named(all, model, kvr_model_tree_name(model, scope));
}

kvr_model_tree *kvr_model_tree_acquire_named(kvr_identities *all, kvr_text model,
                                             uint64_t name_hash) {
    kvr_model_tree *model_tree = kvr_table_get(&all->model_trees, name_hash);
    model_tree = model_tree ? model_tree : add_model_tree(all, model, name_hash);
    if (model_tree) {
        model_tree->uses++;
    }
    return model_tree;
}

void kvr_model_tree_release(kvr_identities *all, kvr_model_tree *model_tree) {
    if (--model_tree->uses == 0) {
        kvr_table_delete(&all->model_trees, model_tree->name_hash);
        kvr_tree_unpin(all->tree, model_tree->root);
        free(model_tree);
    }
}

/* ---- Families ---- */

static uint64_t family_of(const kvr_identities *all, const kvr_model_tree *model_tree,
                          uint64_t key) {
    return kvr_hash_pair(all->key_epoch << 32 | model_tree->root, key) | 1;
}

static void leave_family(kvr_identities *all, kvr_identity *identity) {
    if (identity->older) {
        identity->older->newer = identity->newer;
    }
    if (identity->newer) {
        identity->newer->older = identity->older;
    } else if (identity->older) {
        (void)kvr_table_put(&all->families, identity->family, identity->older);
    } else if (identity->family != 0) {
        kvr_table_delete(&all->families, identity->family);
    }
    identity->family = 0;
    identity->newer = identity->older = NULL;
}

/* Without memory it stays alone, and only its own queries find it. */
static void join_family(kvr_identities *all, kvr_identity *identity) {
    uint64_t key = all->key(all->key_context, identity->model_tree->model, identity->lora_name,
                            identity->cache_salt);
    uint64_t family = family_of(all, identity->model_tree, key);
    if (family == identity->family && !identity->newer) {
        return;
    }
    leave_family(all, identity);
    kvr_identity *newest = kvr_table_get(&all->families, family);
    if (kvr_table_put(&all->families, family, identity)) {
        identity->family = family;
        identity->older = newest;
        if (newest) {
            newest->newer = identity;
        }
    }
}

void kvr_identities_set_key(kvr_identities *all, kvr_key_fn key, void *context) {
    all->key = key;
    all->key_context = context;
    all->key_epoch++;
    all->regroup_cursor = 0;
    all->regrouping = true;
}

static bool regroup_one(void *all, kvr_slot *slot) {
    join_family(all, kvr_slot_pointer(slot));
    return true;
}

bool kvr_identities_regroup(kvr_identities *all) {
    all->regrouping =
        all->regrouping && kvr_table_sweep(&all->by_seed, &all->regroup_cursor, regroup_one, all);
    return all->regrouping;
}

/* ---- Identities ---- */

/* Dynamo's, so that its clients' block hashes match. */
static uint64_t seed_of(kvr_text lora_name, kvr_text cache_salt) {
    return 1337 + (lora_name.size > 0 ? kvr_text_hash(lora_name, 0) : 0) +
           (cache_salt.size > 0 ? kvr_text_hash(cache_salt, 1) : 0);
}

static uint64_t identity_key(const kvr_model_tree *model_tree, uint64_t seed) {
    return kvr_hash_pair(model_tree->root, seed);
}

/* XXH3 mixes its seed weakly into short inputs, so the adapter "v10" and the salt "v17" share a
 * seed. Their blocks could not be told apart, so the first to store has it alone. */
static bool is_named(const kvr_identity *identity, kvr_text lora_name, kvr_text cache_salt) {
    return kvr_text_equal(identity->lora_name, lora_name) &&
           kvr_text_equal(identity->cache_salt, cache_salt);
}

static size_t identity_size(kvr_text lora_name, kvr_text cache_salt) {
    return sizeof(kvr_identity) + lora_name.size + cache_salt.size;
}

static kvr_identity *add_identity(kvr_identities *all, kvr_model_tree *model_tree,
                                  kvr_text lora_name, kvr_text cache_salt) {
    if (all->by_seed.count >= KVR_MAX_IDENTITIES ||
        KVR_MAX(lora_name.size, cache_salt.size) > KVR_MAX_NAME_BYTES) {
        return NULL;
    }
    uint64_t seed = seed_of(lora_name, cache_salt);
    kvr_identity *identity = malloc(identity_size(lora_name, cache_salt));
    if (!identity || !kvr_table_put(&all->by_seed, identity_key(model_tree, seed), identity)) {
        free(identity);
        return NULL;
    }
    char *room = (char *)(identity + 1);
    *identity = (kvr_identity){.model_tree = model_tree, .seed = seed};
    identity->lora_name = kvr_text_copy(lora_name, &room);
    identity->cache_salt = kvr_text_copy(cache_salt, &room);
    all->bytes += identity_size(lora_name, cache_salt);
    model_tree->uses++;
    return identity;
}

kvr_identity *kvr_identity_acquire(kvr_identities *all, kvr_model_tree *model_tree,
                                   kvr_text lora_name, kvr_text cache_salt) {
    kvr_identity *identity =
        kvr_table_get(&all->by_seed, identity_key(model_tree, seed_of(lora_name, cache_salt)));
    if (identity && !is_named(identity, lora_name, cache_salt)) {
        return NULL;
    }
    identity = identity ? identity : add_identity(all, model_tree, lora_name, cache_salt);
    if (identity) {
        identity->uses++;
        if (all->key) {
            join_family(all, identity);
        }
    }
    return identity;
}

void kvr_identity_destroy(kvr_identities *all, kvr_identity *identity) {
    leave_family(all, identity);
    kvr_table_delete(&all->by_seed, identity_key(identity->model_tree, identity->seed));
    kvr_model_tree_release(all, identity->model_tree);
    all->bytes -= identity_size(identity->lora_name, identity->cache_salt);
    free(identity);
}

uint32_t kvr_identity_seeds(const kvr_identities *all, const kvr_model_tree *model_tree,
                            const kvr_prompt *prompt, uint64_t key, uint64_t seeds[KVR_MAX_SEEDS]) {
    uint32_t count = 0;
    const kvr_identity *own = kvr_table_get(
        &all->by_seed, identity_key(model_tree, seed_of(prompt->lora_name, prompt->cache_salt)));
    own = own && is_named(own, prompt->lora_name, prompt->cache_salt) ? own : NULL;
    if (own) {
        seeds[count++] = own->seed;
    }
    for (const kvr_identity *kin = kvr_table_get(&all->families, family_of(all, model_tree, key));
         kin && count < KVR_MAX_SEEDS; kin = kin->older) {
        if (kin != own) {
            seeds[count++] = kin->seed;
        }
    }
    return count;
}
