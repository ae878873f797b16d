#include "core/learn/save.h"

#include <stdlib.h>

enum { VERSION = 1, STEP_BYTES = 32 << 10, MARK_BYTES = 21 };
enum { TAG_HABITS = KVR_TAG_ENTRY + 1, TAG_TREE, TAG_PROMPT };
enum { HABIT_NUMBERS = 3 + KVR_HABIT_COUNT };

static double *habit_number(kvr_model_habits *model, size_t at) {
    double *numbers[] = {&model->bytes, &model->tokens, &model->media_tokens};
    return at < KVR_COUNT(numbers) ? numbers[at] : &model->habits[at - KVR_COUNT(numbers)];
}

/* ---- Writing ---- */

static bool write_habits(void *out, kvr_slot *slot) {
    kvr_model_habits *model = kvr_slot_pointer(slot);
    kvr_put_uint(out, TAG_HABITS, 1);
    kvr_put_uint(out, slot->key, 8);
    for (size_t i = 0; i < HABIT_NUMBERS; i++) {
        uint64_t bits = 0;
        memcpy(&bits, habit_number(model, i), sizeof bits);
        kvr_put_uint(out, bits, 8);
    }
    kvr_put_uint(out, model->failures, 4);
    kvr_put_uint(out, model->failing, 1);
    kvr_put_uint(out, model->changes_tail, 1);
    return true;
}

static void write_node(kvr_learned_saver *saver, kvr_block_ref address) {
    const kvr_node *node = kvr_tree_node(saver->learner->tree, address);
    kvr_slot *written = kvr_table_insert(&saver->nodes, address, 1);
    if (!written) {
        saver->out.failed = true;
        return;
    }
    if (written->extra == 0) {
        kvr_index_shared_pin(saver->learner->prompts.shared, address);
    }
    written->extra = node->length;
    const kvr_model_tree *model_tree = node->identity->model_tree;
    if (model_tree->name_hash != saver->tree_name) {
        saver->tree_name = model_tree->name_hash;
        kvr_put_uint(&saver->out, TAG_TREE, 1);
        kvr_put_uint(&saver->out, model_tree->name_hash, 8);
        kvr_put_text(&saver->out, model_tree->model);
    }
    kvr_node_write(&saver->out, saver->learner->tree, address);
}

/* Writes the nodes on the way to the place that the reader does not have yet, from the top. */
static void write_path(kvr_learned_saver *saver, kvr_block_ref at) {
    const kvr_tree *tree = saver->learner->tree;
    for (; kvr_place_tokens(tree, at) > 0; at = kvr_tree_node(tree, at)->parent) {
        const kvr_slot *written = kvr_table_find(&saver->nodes, kvr_node_block(at));
        if (written && kvr_offset(at) < written->extra) {
            break;
        }
        saver->out.failed |= !KVR_PUSH(saver->path, kvr_node_block(at));
    }
    while (saver->path.count > 0) {
        write_node(saver, saver->path.items[--saver->path.count]);
    }
}

static void write_anchor(kvr_buf *out, kvr_anchor anchor) {
    kvr_put_uint(out, anchor.size.bytes, 4);
    kvr_put_uint(out, anchor.size.media, 4);
    kvr_put_uint(out, anchor.tokens, 4);
}

/* Those that another prompt has taken over are left out. */
static void write_marks(kvr_buf *out, const kvr_prompts *all, const kvr_learned_prompt *prompt) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < prompt->mark_count; i++) {
        count += kvr_table_get(&all->marks, prompt->marks[i].key) == &prompt->marks[i];
    }
    kvr_put_uint(out, count, 4);
    for (uint32_t i = 0; i < prompt->mark_count; i++) {
        const kvr_learned_mark *mark = &prompt->marks[i];
        if (kvr_table_get(&all->marks, mark->key) == mark) {
            kvr_put_uint(out, mark->key, 8);
            kvr_put_uint(out, mark->gap_bytes, 4);
            kvr_put_uint(out, mark->parted_tokens, 4);
            kvr_put_uint(out, mark->sure_tokens, 4);
            kvr_put_uint(out, mark->in_last_piece, 1);
        }
    }
}

static void write_prompt(kvr_learned_saver *saver, const kvr_learned_prompt *prompt) {
    kvr_buf *out = &saver->out;
    write_path(saver, prompt->tip);
    for (size_t i = 0; i < prompt->sides.count; i++) {
        write_path(saver, prompt->sides.items[i]);
    }
    kvr_put_uint(out, TAG_PROMPT, 1);
    kvr_put_uint(out, prompt->key, 8);
    kvr_put_uint(out, prompt->tip, 4);
    kvr_put_uint(out, kvr_place_tokens(saver->learner->tree, prompt->end), 4);
    write_anchor(out, prompt->base);
    write_anchor(out, prompt->whole);
    kvr_put_uint(out, prompt->orphan.is_set, 1);
    kvr_put_uint(out, prompt->orphan.instance_id, 8);
    kvr_put_uint(out, prompt->orphan.dp_rank, 4);
    kvr_put_uint(out, prompt->orphan.hash, 8);
    kvr_put_uint(out, prompt->sides.count, 1);
    for (size_t i = 0; i < prompt->sides.count; i++) {
        kvr_put_uint(out, prompt->sides.items[i], 4);
    }
    write_marks(out, &saver->learner->prompts, prompt);
}

void kvr_learned_saver_begin(kvr_learned_saver *saver, kvr_learner *learner) {
    *saver = (kvr_learned_saver){.learner = learner,
                                 .prompts_left = 2 * learner->prompts.by_key.count + 1};
    kvr_list_insert_after(&learner->prompts.by_use, NULL, &saver->bookmark.by_use);
    kvr_put_uint(&saver->out, VERSION, 4);
    for (uint64_t cursor = 0;
         kvr_table_sweep(&learner->models, &cursor, write_habits, &saver->out);) {
    }
}

static bool unpin_node(void *shared, kvr_slot *slot) {
    kvr_index_shared_unpin(shared, (kvr_block_ref)slot->key);
    return false;
}

static bool release_nodes(kvr_learned_saver *saver) {
    return kvr_table_sweep(&saver->nodes, &saver->cursor, unpin_node,
                           saver->learner->prompts.shared);
}

bool kvr_learned_saver_step(kvr_learned_saver *saver) {
    if (saver->prompts_left == 0) {
        return release_nodes(saver);
    }
    kvr_list *by_use = &saver->learner->prompts.by_use;
    kvr_link *bookmark = &saver->bookmark.by_use;
    for (size_t end = saver->out.size + STEP_BYTES; saver->out.size < end && !saver->out.failed;) {
        kvr_learned_prompt *prompt = kvr_prompts_next(bookmark);
        if (!prompt || --saver->prompts_left == 0) {
            saver->prompts_left = 0;
            kvr_put_uint(&saver->out, KVR_TAG_END, 1);
            break;
        }
        write_prompt(saver, prompt);
        kvr_list_remove(by_use, bookmark);
        kvr_list_insert_after(by_use, &prompt->by_use, bookmark);
    }
    return !saver->out.failed;
}

void kvr_learned_saver_free(kvr_learned_saver *saver) {
    if (saver->learner) {
        while (saver->nodes.count > 0 && release_nodes(saver)) {
        }
        kvr_list_remove(&saver->learner->prompts.by_use, &saver->bookmark.by_use);
        kvr_buf_free(&saver->out);
        free(saver->path.items);
    }
}

/* ---- Reading ---- */

static kvr_status read_habits(kvr_learned_reader *reader) {
    uint64_t tree_name = kvr_read_uint(reader->in, 8);
    kvr_model_habits saved = {0};
    for (size_t i = 0; i < HABIT_NUMBERS; i++) {
        uint64_t bits = kvr_read_uint(reader->in, 8);
        double *number = habit_number(&saved, i);
        memcpy(number, &bits, sizeof bits);
        if (!(*number >= 1e-3 && *number <= 1e15)) {
            return KVR_EINVAL;
        }
    }
    saved.failures = kvr_read_u32(reader->in, 4);
    saved.failing = kvr_read_u32(reader->in, 1) != 0;
    saved.changes_tail = kvr_read_u32(reader->in, 1) != 0;
    kvr_model_habits *model = kvr_learner_model(reader->learner, tree_name);
    if (!model->failing) {
        *model = saved;
        reader->learner->totals.failing_models += saved.failing;
    }
    return KVR_OK;
}

static void drop_tree(kvr_learned_reader *reader) {
    if (reader->model_tree) {
        kvr_model_tree_release(&reader->nodes.shared->identities, reader->model_tree);
    }
}

/* The model need not have a worker yet. */
static kvr_status read_tree(kvr_learned_reader *reader) {
    uint64_t name = kvr_read_uint(reader->in, 8);
    kvr_text model = kvr_read_text(reader->in);
    if (reader->in->failed || model.size > KVR_MAX_NAME_BYTES) {
        return KVR_EINVAL;
    }
    drop_tree(reader);
    reader->model_tree =
        kvr_model_tree_acquire_named(&reader->nodes.shared->identities, model, name);
    return reader->model_tree ? KVR_OK : KVR_ENOMEM;
}

static kvr_anchor read_anchor(kvr_reader *in) {
    kvr_anchor anchor = {.size.bytes = kvr_read_u32(in, 4)};
    anchor.size.media = kvr_read_u32(in, 4);
    anchor.tokens = kvr_read_u32(in, 4);
    return anchor;
}

static kvr_status read_marks(kvr_learned_reader *reader, kvr_learned_prompt *prompt) {
    kvr_prompts *all = &reader->learner->prompts;
    uint32_t count = kvr_read_u32(reader->in, 4);
    kvr_reader in = {.rest = kvr_read_bytes(reader->in, (size_t)count * MARK_BYTES)};
    if (!prompt || reader->in->failed) {
        return KVR_OK;
    }
    if (!kvr_prompts_reserve_marks(all, prompt, count)) {
        return KVR_ENOMEM;
    }
    for (uint32_t i = 0; i < count; i++) {
        kvr_learned_mark mark = {.key = kvr_read_uint(&in, 8)};
        mark.gap_bytes = kvr_read_u32(&in, 4);
        mark.parted_tokens = kvr_read_u32(&in, 4);
        mark.sure_tokens = kvr_read_u32(&in, 4);
        mark.in_last_piece = kvr_read_u32(&in, 1) != 0;
        kvr_prompts_set_mark(all, prompt, i, mark);
    }
    return KVR_OK;
}

/* A prompt that has been learned already stays as it is. */
static kvr_status read_prompt(kvr_learned_reader *reader) {
    kvr_prompts *all = &reader->learner->prompts;
    kvr_reader *in = reader->in;
    kvr_learned_prompt saved = {.key = kvr_read_uint(in, 8)};
    saved.tip = kvr_node_translate(&reader->nodes, kvr_read_u32(in, 4));
    saved.end = kvr_place_cut(reader->learner->tree, saved.tip, kvr_read_u32(in, 4));
    saved.base = read_anchor(in);
    saved.whole = read_anchor(in);
    saved.orphan.is_set = kvr_read_u32(in, 1) != 0;
    saved.orphan.instance_id = kvr_read_uint(in, 8);
    saved.orphan.dp_rank = kvr_read_u32(in, 4);
    saved.orphan.hash = kvr_read_uint(in, 8);
    if (in->failed || saved.key == 0) {
        return KVR_EINVAL;
    }
    bool is_new = !kvr_table_find(&all->by_key, saved.key);
    kvr_learned_prompt *prompt = kvr_prompts_open(all, saved.key);
    if (!prompt) {
        return KVR_ENOMEM;
    }
    if (is_new) {
        prompt->base = saved.base;
        prompt->whole = saved.whole;
        prompt->orphan = saved.orphan;
        kvr_prompts_place(all, prompt, saved.end, saved.tip);
    }
    for (uint32_t count = kvr_read_u32(in, 1); count > 0; count--) {
        kvr_block_ref side = kvr_node_translate(&reader->nodes, kvr_read_u32(in, 4));
        kvr_prompts_add_side(all, prompt, is_new ? side : KVR_NO_BLOCK);
    }
    return read_marks(reader, is_new ? prompt : NULL);
}

static kvr_status read_record(kvr_learned_reader *reader, uint32_t tag) {
    switch (tag) {
    case KVR_TAG_END:
        return reader->in->rest.size == 0 ? KVR_OK : KVR_EINVAL;
    case KVR_TAG_NODE:
        return reader->model_tree
                   ? kvr_node_read(&reader->nodes, reader->in, reader->model_tree, &(kvr_shape){0})
                   : KVR_EINVAL;
    case TAG_HABITS:
        return read_habits(reader);
    case TAG_TREE:
        return read_tree(reader);
    case TAG_PROMPT:
        return read_prompt(reader);
    default:
        return KVR_EINVAL;
    }
}

void kvr_learned_reader_begin(kvr_learned_reader *reader, kvr_learner *learner, kvr_reader *in) {
    bool known = kvr_read_u32(in, 4) == VERSION;
    *reader = (kvr_learned_reader){known ? KVR_OK : KVR_EINVAL, known, learner, in,
                                   .nodes.shared = learner->prompts.shared};
}

bool kvr_learned_reader_step(kvr_learned_reader *reader) {
    if (!reader->reading) {
        return kvr_node_reader_release(&reader->nodes);
    }
    const kvr_index *index = reader->learner->router->index;
    for (size_t left = reader->in->rest.size;
         reader->reading && left - reader->in->rest.size < STEP_BYTES;) {
        uint32_t tag = kvr_read_u32(reader->in, 1);
        reader->status = read_record(reader, tag);
        if (reader->in->failed) {
            reader->status = KVR_EINVAL;
        } else if (kvr_index_shared_bytes(&index->shared) > index->max_bytes) {
            reader->status = KVR_ELIMIT;
        }
        reader->reading = reader->status == KVR_OK && tag != KVR_TAG_END;
        kvr_prompts_trim(&reader->learner->prompts);
    }
    return true;
}

void kvr_learned_reader_free(kvr_learned_reader *reader) {
    drop_tree(reader);
    kvr_node_reader_free(&reader->nodes);
}
