/* prompts.h: the prompts that have been learned, and where each lies in the index.
 *
 * A prompt pins its places, so no node on the way to them is freed or reused while it is known.
 * A pin credits nothing: only a rank that holds the blocks does. The nodes that are kept this way
 * count against the limit here, each once, and the least recently used prompts go first.
 *
 * Keys here are a mark's, combined with the model tree's name by kvr_prompt_key. */
#ifndef KVR_CORE_LEARN_PROMPTS_H
#define KVR_CORE_LEARN_PROMPTS_H

#include "core/index/block_map.h"
#include "core/learn/digest.h"

enum { KVR_MAX_SIDE_PLACES = 64 };

typedef struct kvr_learned_prompt kvr_learned_prompt;

/* A point in a text, and how many tokens lie before it. */
typedef struct {
    kvr_text_size size;
    uint32_t tokens;
} kvr_anchor;

/* A mark inside a learned prompt. */
typedef struct {
    uint64_t key;
    kvr_learned_prompt *prompt;
    uint32_t gap_bytes;     /* to the prompt's next mark */
    uint32_t parted_tokens; /* where two prompts that shared it parted, or 0 */
    uint32_t sure_tokens;   /* at least so many lie before it */
    bool in_last_piece;
} kvr_learned_mark;

/* A block whose parents the index never saw. While the worker has it, it probably has those. */
typedef struct {
    uint64_t instance_id;
    uint64_t hash;
    uint32_t dp_rank;
    bool is_set;
} kvr_orphan_block;

struct kvr_learned_prompt {
    kvr_link by_use;
    uint64_t key; /* 0 in the bookmark of a save, which is in `by_use` alone */
    /* Places are KVR_NO_BLOCK while unknown. `end` is on the way to `tip`. */
    kvr_block_ref end; /* the last block that surely holds the prompt alone */
    kvr_block_ref tip; /* the last block of its reply */
    /* Blocks of other sizes, which lie off the path to `end`. */
    KVR_ARRAY(kvr_block_ref) sides;
    kvr_orphan_block orphan;
    kvr_anchor base;  /* how far it was known before */
    kvr_anchor whole; /* its size is 0 if only its tag was seen */
    uint32_t mark_count;
    kvr_learned_mark *marks; /* those that it added to the table */
};

/* Zero it, and set the first two fields. */
typedef struct {
    kvr_index_shared *shared;
    uint64_t max_bytes;
    kvr_table by_key;
    kvr_table marks;
    kvr_table nodes; /* those on the way to any place, with a count of their uses */
    kvr_list by_use;
    size_t heap_bytes;
    uint64_t forgotten;
} kvr_prompts;

static inline uint64_t kvr_prompt_key(const kvr_model_tree *model_tree, uint64_t mark_key) {
    return mark_key ^ model_tree->name_hash;
}

/* As kvr_tree_ancestor and kvr_tree_end, where KVR_NO_BLOCK stands for the root. */
kvr_block_ref kvr_place_cut(const kvr_tree *tree, kvr_block_ref place, uint32_t tokens);

static inline uint32_t kvr_place_tokens(const kvr_tree *tree, kvr_block_ref place) {
    return place == KVR_NO_BLOCK ? 0 : kvr_tree_end(tree, place);
}

/* Whether `place` is `later`, or on the way to it. */
bool kvr_place_leads_to(const kvr_tree *tree, kvr_block_ref place, kvr_block_ref later);

void kvr_prompts_free(kvr_prompts *all);
size_t kvr_prompts_bytes(const kvr_prompts *all);

/* Finds or adds the prompt, as the most recently used. NULL if memory ran out. */
kvr_learned_prompt *kvr_prompts_open(kvr_prompts *all, uint64_t key);
void kvr_prompts_touch(kvr_prompts *all, kvr_learned_prompt *prompt);

/* Accepts NULL. */
void kvr_prompts_forget(kvr_prompts *all, kvr_learned_prompt *prompt);

/* The first prompt in `by_use` from `link` on, or NULL. */
kvr_learned_prompt *kvr_prompts_next(const kvr_link *link);

/* Forgets a slice of what is over the limit, and returns true if more is. Any prompt may go. */
bool kvr_prompts_trim(kvr_prompts *all);

/* Sets both places. Without memory the prompt has none. */
void kvr_prompts_place(kvr_prompts *all, kvr_learned_prompt *prompt, kvr_block_ref end,
                       kvr_block_ref tip);

/* Keeps the latest KVR_MAX_SIDE_PLACES. */
void kvr_prompts_add_side(kvr_prompts *all, kvr_learned_prompt *prompt, kvr_block_ref place);

/* Makes room for the marks of a prompt that has none. False if memory ran out. */
bool kvr_prompts_reserve_marks(kvr_prompts *all, kvr_learned_prompt *prompt, uint32_t count);

/* Fills one of those. It replaces another prompt's mark of that key. */
void kvr_prompts_set_mark(kvr_prompts *all, kvr_learned_prompt *prompt, uint32_t at,
                          kvr_learned_mark mark);

/* Adds the digest's unknown marks to its prompt, once. The prompt also takes over the deepest
 * known one, so that a template that has changed leaves no stale mark in use. */
void kvr_prompts_add_marks(kvr_prompts *all, kvr_learned_prompt *prompt,
                           const kvr_model_tree *model_tree, const kvr_digest *digest);

#endif
