#include "core/index/identity.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"

/* ---- Spaces ---- */

uint64_t kvr_space_name(kvr_text model, kvr_text scope) {
    return kvr_text_hash(model, kvr_text_hash(scope, 0));
}

static kvr_space *add_space(kvr_identities *all, kvr_text model, kvr_text scope) {
    kvr_space *space = malloc(sizeof *space + model.size);
    if (!space) {
        return NULL;
    }
    char *room = (char *)(space + 1);
    *space = (kvr_space){.name_hash = kvr_space_name(model, scope),
                         .root = kvr_tree_add_root(all->tree),
                         .model = kvr_text_copy(model, &room)};
    if (space->root == KVR_NOWHERE || !kvr_table_put(&all->spaces, space->name_hash, space)) {
        kvr_tree_unpin(all->tree, space->root);
        free(space);
        return NULL;
    }
    return space;
}

kvr_space *kvr_space_acquire(kvr_identities *all, kvr_text model, kvr_text scope) {
    kvr_space *space = kvr_table_get(&all->spaces, kvr_space_name(model, scope));
    space = space ? space : add_space(all, model, scope);
    if (space) {
        space->uses++;
    }
    return space;
}

void kvr_space_release(kvr_identities *all, kvr_space *space) {
    if (--space->uses == 0) {
        kvr_table_delete(&all->spaces, space->name_hash);
        kvr_tree_unpin(all->tree, space->root);
        free(space);
    }
}

/* ---- Families ---- */

static uint64_t family_of(const kvr_identities *all, const kvr_space *space, uint64_t key) {
    return kvr_hash_pair(all->key_epoch << 32 | space->root, key) | 1;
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
    uint64_t key = all->key(all->key_context, identity->space->model, identity->lora_name,
                            identity->cache_salt);
    uint64_t family = family_of(all, identity->space, key);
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
        all->regrouping && kvr_table_sweep(&all->members, &all->regroup_cursor, regroup_one, all);
    return all->regrouping;
}

/* ---- Identities ---- */

/* Dynamo's, so that its clients' block hashes match. */
static uint64_t seed_of(kvr_text lora_name, kvr_text cache_salt) {
    return 1337 + (lora_name.size > 0 ? kvr_text_hash(lora_name, 0) : 0) +
           (cache_salt.size > 0 ? kvr_text_hash(cache_salt, 1) : 0);
}

static uint64_t member_key(const kvr_space *space, uint64_t seed) {
    return kvr_hash_pair(space->root, seed);
}

/* XXH3 mixes its seed weakly into short inputs, so the adapter "v10" and the salt "v17" share a
 * seed. Their blocks could not be told apart, so the first to store has it alone. */
static bool is_named(const kvr_identity *identity, kvr_text lora_name, kvr_text cache_salt) {
    return kvr_text_equal(identity->lora_name, lora_name) &&
           kvr_text_equal(identity->cache_salt, cache_salt);
}

static size_t member_size(kvr_text lora_name, kvr_text cache_salt) {
    return sizeof(kvr_identity) + lora_name.size + cache_salt.size;
}

static kvr_identity *add_identity(kvr_identities *all, kvr_space *space, kvr_text lora_name,
                                  kvr_text cache_salt) {
    if (all->members.count >= KVR_MAX_IDENTITIES ||
        KVR_MAX(lora_name.size, cache_salt.size) > KVR_MAX_NAME_BYTES) {
        return NULL;
    }
    uint64_t seed = seed_of(lora_name, cache_salt);
    kvr_identity *identity = malloc(member_size(lora_name, cache_salt));
    if (!identity || !kvr_table_put(&all->members, member_key(space, seed), identity)) {
        free(identity);
        return NULL;
    }
    char *room = (char *)(identity + 1);
    *identity = (kvr_identity){.space = space, .seed = seed};
    identity->lora_name = kvr_text_copy(lora_name, &room);
    identity->cache_salt = kvr_text_copy(cache_salt, &room);
    all->member_bytes += member_size(lora_name, cache_salt);
    space->uses++;
    return identity;
}

kvr_identity *kvr_identity_acquire(kvr_identities *all, kvr_space *space, kvr_text lora_name,
                                   kvr_text cache_salt) {
    kvr_identity *identity =
        kvr_table_get(&all->members, member_key(space, seed_of(lora_name, cache_salt)));
    if (identity && !is_named(identity, lora_name, cache_salt)) {
        return NULL;
    }
    identity = identity ? identity : add_identity(all, space, lora_name, cache_salt);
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
    kvr_table_delete(&all->members, member_key(identity->space, identity->seed));
    kvr_space_release(all, identity->space);
    all->member_bytes -= member_size(identity->lora_name, identity->cache_salt);
    free(identity);
}

uint32_t kvr_identity_seeds(const kvr_identities *all, const kvr_space *space,
                            const kvr_prompt *prompt, uint64_t key, uint64_t seeds[KVR_MAX_SEEDS]) {
    uint32_t count = 0;
    const kvr_identity *own = kvr_table_get(
        &all->members, member_key(space, seed_of(prompt->lora_name, prompt->cache_salt)));
    own = own && is_named(own, prompt->lora_name, prompt->cache_salt) ? own : NULL;
    if (own) {
        seeds[count++] = own->seed;
    }
    for (const kvr_identity *kin = kvr_table_get(&all->families, family_of(all, space, key));
         kin && count < KVR_MAX_SEEDS; kin = kin->older) {
        if (kin != own) {
            seeds[count++] = kin->seed;
        }
    }
    return count;
}
