/* teach.c: recording where a text lies, from the places of its stores or from its tokens. */
#include "core/learn/learner.h"
#include "core/router/roster.h"

enum { MAX_SHAPES = 4 }; /* of blocks, among one model's workers */

kvr_lesson kvr_lesson_begin(kvr_learner *learner, kvr_model_tree *model_tree, kvr_digest *digest,
                            const kvr_prediction *prediction) {
    model_tree->uses++;
    digest->uses++;
    uint64_t key = kvr_digest_end(digest).key;
    return (kvr_lesson){.model_tree = model_tree,
                        .key = key != 0 ? kvr_prompt_key(model_tree, key) : 0,
                        .digest = digest,
                        .base = prediction->anchor,
                        .estimated_tokens = prediction->prompt_tokens,
                        .checks = kvr_checks_begin(learner, digest, prediction)};
}

void kvr_lesson_end(kvr_learner *learner, kvr_lesson *lesson) {
    kvr_checks_end(learner, &lesson->checks);
    kvr_digest_free(lesson->digest);
    kvr_model_tree_release(&learner->prompts.shared->identities, lesson->model_tree);
}

kvr_learned_prompt *kvr_lesson_prompt(kvr_learner *learner, const kvr_lesson *lesson) {
    kvr_learned_prompt *prompt =
        lesson->key != 0 ? kvr_prompts_open(&learner->prompts, lesson->key) : NULL;
    if (prompt && lesson->digest && !prompt->marks) {
        prompt->base = lesson->base;
        prompt->whole.size = kvr_digest_end(lesson->digest).size;
    }
    return prompt;
}

/* Blocks show a prompt's length to within one, or two if the next may still be the prompt's. */
static uint32_t prompt_length(const kvr_tree *tree, const kvr_lesson *lesson,
                              const kvr_learned_prompt *prompt) {
    uint32_t size = kvr_shape_tokens(kvr_tree_node(tree, prompt->tip)->shape);
    uint32_t least = kvr_place_tokens(tree, prompt->end);
    if (least == 0 && !lesson->digest) {
        least = kvr_tree_end(tree, prompt->tip) - size;
    }
    uint32_t doubt = lesson->saw_prefill ? 0 : size;
    uint32_t most = KVR_MIN(kvr_tree_end(tree, prompt->tip), least + doubt) + size - 1;
    uint32_t likely = lesson->digest ? lesson->estimated_tokens : least + size / 2;
    return KVR_MAX(least, KVR_MIN(likely, most));
}

void kvr_teach_place(kvr_learner *learner, kvr_lesson *lesson, kvr_block_ref end,
                     kvr_block_ref tip) {
    const kvr_tree *tree = learner->tree;
    kvr_checks_run(learner, lesson, tip);
    kvr_learned_prompt *prompt = kvr_lesson_prompt(learner, lesson);
    if (!prompt) {
        return;
    }
    /* Another request with this text may have shown more of the same path. */
    kvr_block_ref known = prompt->end;
    if (known != KVR_NO_BLOCK && known != tip && kvr_place_leads_to(tree, tip, known)) {
        return;
    }
    if (kvr_place_leads_to(tree, end, known) && kvr_place_leads_to(tree, known, tip)) {
        end = known;
    }
    uint32_t counted = lesson->digest ? lesson->digest->prompt_tokens : 0;
    uint32_t size = kvr_shape_tokens(kvr_tree_node(tree, tip)->shape);
    uint32_t sure = kvr_place_tokens(tree, end);
    if (counted >= sure / 2 && counted > 0 && counted < (uint64_t)sure + 2 * (uint64_t)size) {
        end = kvr_place_cut(tree, tip, counted);
        lesson->estimated_tokens = counted;
    }
    bool only_reply = !lesson->digest && end == known && prompt->whole.tokens > 0;
    kvr_prompts_place(&learner->prompts, prompt, end, tip);
    if (prompt->tip != KVR_NO_BLOCK && !only_reply) {
        prompt->whole.tokens = prompt_length(tree, lesson, prompt);
    }
}

void kvr_teach_marks(kvr_learner *learner, const kvr_lesson *lesson) {
    kvr_learned_prompt *prompt = kvr_table_get(&learner->prompts.by_key, lesson->key);
    if (prompt && prompt->end != KVR_NO_BLOCK) {
        prompt->base.tokens = KVR_MIN(prompt->base.tokens, prompt->whole.tokens);
        prompt->whole.size = kvr_digest_end(lesson->digest).size;
        kvr_prompts_add_marks(&learner->prompts, prompt, lesson->model_tree, lesson->digest);
    }
}

/* ---- Learning from tokens ---- */

static size_t list_shapes(const kvr_partition *partition, kvr_shape shapes[MAX_SHAPES]) {
    size_t count = 0;
    for (size_t i = 0; i < partition->workers.count && count < MAX_SHAPES; i++) {
        const kvr_rank *rank = partition->workers.items[i]->rank;
        uint32_t size = kvr_rank_block_size(rank);
        shapes[count] = kvr_shape_of(size, kvr_shape_lookahead(rank->layout.shape));
        size_t first = 0;
        while (shapes[first] != shapes[count]) {
            first++;
        }
        count += first == count && size > 0;
    }
    return count;
}

/* Adds the prompt's whole blocks to the tree, held by nobody, so that stores may come later.
 * Returns the last one, pinned, or KVR_NO_BLOCK. */
static kvr_block_ref add_path(kvr_index_shared *shared, kvr_identity *identity, kvr_shape shape,
                              const kvr_prompt *prompt) {
    uint32_t size = kvr_shape_tokens(shape);
    uint32_t usable =
        prompt->token_count - KVR_MIN(kvr_shape_lookahead(shape), prompt->token_count);
    return size == 0 || usable < size
               ? KVR_NO_BLOCK
               : kvr_index_shared_add_path(shared, identity->model_tree->root, identity, shape,
                                           prompt->tokens, usable / size);
}

static void teach_paths(kvr_learner *learner, kvr_lesson *lesson, kvr_identity *identity,
                        const kvr_prompt *tokens, const kvr_shape *shapes, size_t count) {
    kvr_index_shared *shared = learner->prompts.shared;
    for (size_t i = 0; i < count; i++) {
        kvr_block_ref place = add_path(shared, identity, shapes[i], tokens);
        if (place != KVR_NO_BLOCK && i == 0) {
            kvr_teach_place(learner, lesson, place, place);
        }
        kvr_learned_prompt *prompt = kvr_lesson_prompt(learner, lesson);
        if (prompt) {
            prompt->whole.tokens = tokens->token_count;
            kvr_prompts_add_side(&learner->prompts, prompt, place);
        }
        kvr_index_shared_unpin(shared, place);
    }
}

kvr_status kvr_teach_tokens(kvr_learner *learner, const kvr_partition *partition,
                            kvr_lesson *lesson, const kvr_prompt *prompt) {
    kvr_digest *digest = lesson->digest;
    kvr_text_size size = kvr_digest_end(digest).size;
    /* Tokens do not say which image a block covers. */
    if (lesson->key == 0 || size.media > 0 || prompt->token_count == 0 || digest->taught) {
        return KVR_OK;
    }
    if (prompt->token_count > KVR_MAX_PROMPT_TOKENS) {
        return KVR_ELIMIT;
    }
    kvr_shape shapes[MAX_SHAPES];
    size_t count = list_shapes(partition, shapes);
    if (count == 0) {
        return KVR_ENOTFOUND;
    }
    kvr_identities *identities = &learner->prompts.shared->identities;
    kvr_identity *identity =
        kvr_identity_acquire(identities, lesson->model_tree, prompt->lora_name, prompt->cache_salt);
    if (!identity) {
        return KVR_ENOMEM;
    }
    lesson->estimated_tokens = prompt->token_count;
    teach_paths(learner, lesson, identity, prompt, shapes, count);
    kvr_identity_release(identities, identity);
    kvr_teach_marks(learner, lesson);
    kvr_model_note_tokens(kvr_learner_model(learner, lesson->model_tree->name_hash), size,
                          prompt->token_count);
    digest->taught = true;
    digest->info.wants_tokens = false;
    learner->totals.learned_from_tokens++;
    kvr_prompts_trim(&learner->prompts);
    return KVR_OK;
}

kvr_status kvr_router_learn_tokens(kvr_router *router, const kvr_request *request,
                                   kvr_digest *digest) {
    const kvr_partition *partition =
        kvr_roster_partition(router, request->model, request->routing_group);
    if (!partition) {
        return KVR_ENOTFOUND;
    }
    kvr_model_tree *model_tree = partition->tree;
    kvr_digest_info routed = digest->info;
    kvr_prediction prediction = kvr_predict(router->learner, model_tree, digest);
    digest->info = routed;
    kvr_lesson lesson = kvr_lesson_begin(router->learner, model_tree, digest, &prediction);
    kvr_status status = kvr_teach_tokens(router->learner, partition, &lesson, &request->prompt);
    kvr_lesson_end(router->learner, &lesson);
    return status;
}
