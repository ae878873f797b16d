#include "core/learn/prompts.h"

#include <stdlib.h>

enum {
    NODE_BYTES = sizeof(kvr_node) + KVR_NODE_BLOCKS * sizeof(uint64_t), /* at most */
    TRIM_SLICE = 64
};

/* ---- Places ---- */

kvr_block_ref kvr_place_cut(const kvr_tree *tree, kvr_block_ref place, uint32_t tokens) {
    place = place == KVR_NO_BLOCK ? place : kvr_tree_ancestor(tree, place, tokens);
    return kvr_place_tokens(tree, place) > 0 ? place : KVR_NO_BLOCK;
}

bool kvr_place_leads_to(const kvr_tree *tree, kvr_block_ref place, kvr_block_ref later) {
    return kvr_place_cut(tree, later, kvr_place_tokens(tree, place)) == place;
}

/* Takes back a use of the node, and of the parent of each that has no other, short of `stop`. */
static void uncount_path(kvr_prompts *all, kvr_block_ref at, kvr_block_ref stop) {
    const kvr_tree *tree = &all->shared->tree;
    for (; at != stop && kvr_place_tokens(tree, at) > 0; at = kvr_tree_node(tree, at)->parent) {
        kvr_slot *node = kvr_table_find(&all->nodes, kvr_node_block(at));
        if (--node->extra > 0) {
            break;
        }
        kvr_table_remove(&all->nodes, node);
    }
}

/* Returns the place, or KVR_NO_BLOCK if memory ran out. */
static kvr_block_ref hold(kvr_prompts *all, kvr_block_ref place) {
    const kvr_tree *tree = &all->shared->tree;
    for (kvr_block_ref at = place; kvr_place_tokens(tree, at) > 0;
         at = kvr_tree_node(tree, at)->parent) {
        kvr_slot *node = kvr_table_insert(&all->nodes, kvr_node_block(at), 1);
        if (!node) {
            uncount_path(all, place, at);
            return KVR_NO_BLOCK;
        }
        if (node->extra++ > 0) {
            break;
        }
    }
    if (place != KVR_NO_BLOCK) {
        kvr_index_shared_pin(all->shared, place);
    }
    return place;
}

static void release(kvr_prompts *all, kvr_block_ref place) {
    uncount_path(all, place, KVR_NO_BLOCK);
    kvr_index_shared_unpin(all->shared, place);
}

void kvr_prompts_place(kvr_prompts *all, kvr_learned_prompt *prompt, kvr_block_ref end,
                       kvr_block_ref tip) {
    tip = hold(all, tip); /* which keeps `end` too */
    if (tip == KVR_NO_BLOCK || !kvr_place_leads_to(&all->shared->tree, prompt->end, end)) {
        while (prompt->sides.count > 0) {
            release(all, prompt->sides.items[--prompt->sides.count]);
        }
    }
    release(all, prompt->tip);
    prompt->tip = tip;
    prompt->end = tip == KVR_NO_BLOCK ? KVR_NO_BLOCK : end;
}

void kvr_prompts_add_side(kvr_prompts *all, kvr_learned_prompt *prompt, kvr_block_ref place) {
    const kvr_tree *tree = &all->shared->tree;
    size_t count = prompt->sides.count;
    size_t capacity = prompt->sides.capacity;
    if (kvr_place_leads_to(tree, place, prompt->end) || !KVR_RESERVE(prompt->sides, count + 1)) {
        return;
    }
    all->heap_bytes += (prompt->sides.capacity - capacity) * sizeof place;
    if (hold(all, place) == KVR_NO_BLOCK) {
        return;
    }
    kvr_block_ref *sides = prompt->sides.items;
    if (count > 0 && kvr_place_leads_to(tree, sides[count - 1], place)) {
        release(all, sides[--count]);
    } else if (count == KVR_MAX_SIDE_PLACES) {
        release(all, sides[0]);
        memmove(sides, sides + 1, --count * sizeof *sides);
    }
    sides[count] = place;
    prompt->sides.count = count + 1;
}

/* ---- Marks ---- */

bool kvr_prompts_reserve_marks(kvr_prompts *all, kvr_learned_prompt *prompt, uint32_t count) {
    prompt->marks = count > 0 ? calloc(count, sizeof *prompt->marks) : NULL;
    prompt->mark_count = prompt->marks ? count : 0;
    all->heap_bytes += prompt->mark_count * sizeof *prompt->marks;
    return prompt->mark_count == count;
}

void kvr_prompts_set_mark(kvr_prompts *all, kvr_learned_prompt *prompt, uint32_t at,
                          kvr_learned_mark mark) {
    mark.prompt = prompt;
    prompt->marks[at] = mark;
    (void)kvr_table_put(&all->marks, mark.key, &prompt->marks[at]);
}

static kvr_learned_mark *find_mark(const kvr_prompts *all, const kvr_model_tree *model_tree,
                                   const kvr_digest *digest, size_t at) {
    return kvr_table_get(&all->marks, kvr_prompt_key(model_tree, digest->marks.items[at].key));
}

void kvr_prompts_add_marks(kvr_prompts *all, kvr_learned_prompt *prompt,
                           const kvr_model_tree *model_tree, const kvr_digest *digest) {
    if (prompt->marks) {
        return;
    }
    size_t deepest = SIZE_MAX;
    uint32_t count = 0;
    for (size_t at = 0; at < digest->marks.count; at++) {
        bool known = find_mark(all, model_tree, digest, at);
        deepest = known ? at : deepest;
        count += !known;
    }
    kvr_prompts_reserve_marks(all, prompt, count + (deepest != SIZE_MAX));
    for (size_t at = 0, added = 0; added < prompt->mark_count && at < digest->marks.count; at++) {
        const kvr_learned_mark *known = find_mark(all, model_tree, digest, at);
        if (!known || at == deepest) {
            const kvr_mark *own = &digest->marks.items[at];
            const kvr_mark *next = own + (at + 1 < digest->marks.count);
            kvr_learned_mark mark = known ? *known : (kvr_learned_mark){0};
            mark.key = kvr_prompt_key(model_tree, own->key);
            mark.gap_bytes = next->size.bytes - own->size.bytes;
            mark.in_last_piece = at >= digest->last_piece;
            kvr_prompts_set_mark(all, prompt, (uint32_t)added++, mark);
        }
    }
}

/* ---- Prompts ---- */

size_t kvr_prompts_bytes(const kvr_prompts *all) {
    return all->heap_bytes + all->by_key.bytes + all->marks.bytes + all->nodes.bytes +
           all->nodes.count * NODE_BYTES;
}

void kvr_prompts_touch(kvr_prompts *all, kvr_learned_prompt *prompt) {
    kvr_list_remove(&all->by_use, &prompt->by_use);
    kvr_list_append(&all->by_use, &prompt->by_use);
}

kvr_learned_prompt *kvr_prompts_open(kvr_prompts *all, uint64_t key) {
    kvr_learned_prompt *prompt = kvr_table_get(&all->by_key, key);
    if (prompt) {
        kvr_prompts_touch(all, prompt);
        return prompt;
    }
    prompt = calloc(1, sizeof *prompt);
    if (!prompt || !kvr_table_put(&all->by_key, key, prompt)) {
        free(prompt);
        return NULL;
    }
    prompt->key = key;
    kvr_list_append(&all->by_use, &prompt->by_use);
    all->heap_bytes += sizeof *prompt;
    return prompt;
}

void kvr_prompts_forget(kvr_prompts *all, kvr_learned_prompt *prompt) {
    if (!prompt) {
        return;
    }
    for (uint32_t i = 0; i < prompt->mark_count; i++) {
        kvr_slot *slot = kvr_table_find(&all->marks, prompt->marks[i].key);
        if (kvr_slot_pointer(slot) == &prompt->marks[i]) {
            kvr_table_remove(&all->marks, slot);
        }
    }
    kvr_prompts_place(all, prompt, KVR_NO_BLOCK, KVR_NO_BLOCK);
    kvr_table_delete(&all->by_key, prompt->key);
    kvr_list_remove(&all->by_use, &prompt->by_use);
    all->heap_bytes -= sizeof *prompt + prompt->mark_count * sizeof *prompt->marks +
                       prompt->sides.capacity * sizeof *prompt->sides.items;
    free(prompt->sides.items);
    free(prompt->marks);
    free(prompt);
}

kvr_learned_prompt *kvr_prompts_next(const kvr_link *link) {
    while (link && KVR_OWNER(link, kvr_learned_prompt, by_use)->key == 0) {
        link = link->next;
    }
    return link ? KVR_OWNER(link, kvr_learned_prompt, by_use) : NULL;
}

bool kvr_prompts_trim(kvr_prompts *all) {
    for (int i = 0; all->by_key.count > 0 && kvr_prompts_bytes(all) > all->max_bytes; i++) {
        if (i == TRIM_SLICE) {
            return true;
        }
        kvr_prompts_forget(all, kvr_prompts_next(all->by_use.first));
        all->forgotten++;
    }
    return false;
}

void kvr_prompts_free(kvr_prompts *all) {
    all->max_bytes = 0;
    while (kvr_prompts_trim(all)) {
    }
}
