#include "core/index/save.h"

#include <stdlib.h>

#include "core/base/binary.h"
#include "core/base/text.h"
#include "core/index/saved.h"

enum { STEP_BYTES = 64 << 10 }; /* of nodes */

static void write_layout(const kvr_rank *rank, kvr_buf *out) {
    const kvr_layout *layout = &rank->layout;
    kvr_put_uint(out, layout->groups.count, 1);
    for (size_t i = 0; i < layout->groups.count; i++) {
        const kvr_group_info *group = &layout->groups.items[i];
        kvr_put_uint(out, group->group_idx, 4);
        kvr_put_uint(out, group->rule, 1);
        kvr_put_uint(out, group->block_size, 4);
        kvr_put_uint(out, group->sliding_window, 4);
        kvr_put_text(out, kvr_text_of(group->kind));
    }
    bool echoes = layout->echo == KVR_ECHO_YES;
    uint32_t flags = echoes ? KVR_SAVED_ECHOES : 0;
    flags |= echoes && !kvr_rank_has_untagged(rank) ? KVR_SAVED_ALL_TAGGED : 0;
    flags |= layout->has_salts ? KVR_SAVED_HAS_SALTS : 0;
    kvr_put_uint(out, 0, 4);
    kvr_put_uint(out, flags, 4);
    kvr_put_uint(out, 0, 1);
    for (int tier = KVR_TIER_CPU; tier < KVR_TIER_COUNT; tier++) {
        kvr_put_uint(out, layout->chunking[tier].tokens, 4);
        kvr_put_uint(out, layout->chunking[tier].ends, 4);
        kvr_put_uint(out, layout->chunking[tier].stated, 1);
    }
    kvr_put_uint(out, layout->grain, 4);
    kvr_put_uint(out, layout->lost_group, 1);
    kvr_put_uint(out, kvr_rank_is_blind(rank), 1);
}

static void write_lanes(const kvr_rank *rank, kvr_buf *out) {
    size_t count = kvr_rank_row_count(rank);
    kvr_put_uint(out, count, 1);
    for (size_t row = 0; row < count; row++) {
        const kvr_lane *lane = kvr_block_map_lane(rank->block_map, row);
        double age_ms = (rank->index->now_s - lane->born_s) * 1000 + 1;
        kvr_put_uint(out, lane->rank != NULL, 1);
        kvr_put_uint(out, lane->tier, 1);
        kvr_put_uint(out, lane->group, 1);
        kvr_put_uint(out, lane->class_hash, 8);
        kvr_put_uint(out, age_ms > 0 ? (uint64_t)KVR_MIN(age_ms, 0x1p53) : 0, 8);
    }
}

/* Writes the nodes that lead to the entry, from the top, apart from those already written. Returns
 * false if it stopped because the output had reached `max_size`. */
static bool write_path(kvr_rank_saver *work, const kvr_entry *entry, size_t max_size) {
    work->path.count = 0;
    for (kvr_block_ref at = kvr_node_block(entry->value);
         kvr_is_placed(at) && at != work->rank->model_tree->root &&
         !kvr_table_find(&work->nodes, at);
         at = kvr_node_block(kvr_tree_node(&work->rank->index->shared.tree, at)->parent)) {
        if (work->out.size >= max_size) {
            return false;
        }
        work->out.failed |= !KVR_PUSH(work->path, at);
    }
    while (work->path.count > 0 && work->out.size < max_size) {
        kvr_block_ref at = work->path.items[--work->path.count];
        work->out.failed |= !kvr_table_insert(&work->nodes, at, 1);
        kvr_node_write(&work->out, &work->rank->index->shared.tree, at);
    }
    return work->path.count == 0;
}

static uint32_t live_copies(const kvr_block_map *map, const kvr_entry *entry, uint32_t row) {
    return kvr_block_map_lane(map, row)->rank ? kvr_block_map_copies(map, entry, row) : 0;
}

/* Its path has been written. */
static void write_entry(kvr_rank_saver *work, const kvr_entry *entry) {
    const kvr_block_map *map = work->rank->block_map;
    uint32_t rows = 0;
    for (uint32_t row = 0; row < map->rows.count; row++) {
        rows += live_copies(map, entry, row) > 0;
    }
    if (rows == 0) {
        return;
    }
    kvr_put_uint(&work->out, KVR_TAG_ENTRY, 1);
    kvr_put_uint(&work->out, entry->key, 8);
    kvr_put_uint(&work->out, entry->value, 4);
    kvr_put_uint(&work->out, kvr_entry_placer(entry), 1);
    kvr_put_uint(&work->out, rows, 1);
    for (uint32_t row = 0; row < map->rows.count; row++) {
        uint32_t copies = live_copies(map, entry, row);
        if (copies > 0) {
            kvr_put_uint(&work->out, row, 1);
            kvr_put_uint(&work->out, copies, 4);
        }
    }
}

/* Whether the hash has been dealt with, by the sweep or ahead of it. */
static bool is_done(const kvr_rank_saver *work, uint64_t hash) {
    return kvr_table_position(kvr_table_spread(hash)) < work->cursor ||
           kvr_table_find(&work->early, hash);
}

/* The first few segments of a rank lead to most of its nodes, which take several steps. */
static bool visit_for_path(void *context, kvr_entry *entry) {
    kvr_rank_saver *work = context;
    if (!work->is_behind && !is_done(work, entry->key)) {
        work->is_behind = !write_path(work, entry, work->step_end);
    }
    return true;
}

static bool visit(void *context, kvr_entry *entry) {
    if (!is_done(context, entry->key)) {
        write_entry(context, entry);
    }
    return true;
}

static void write_early(kvr_rank_saver *work, uint64_t hash) {
    if (is_done(work, hash)) {
        return;
    }
    const kvr_entry *entry = kvr_rank_entry(work->rank, hash);
    if (entry) {
        write_path(work, entry, SIZE_MAX);
        write_entry(work, entry);
    }
    work->out.failed |= !kvr_table_insert(&work->early, hash, 1);
}

void kvr_rank_save_early(const kvr_rank *rank, const kvr_event *event) {
    for (kvr_link *link = rank->savers.first; link; link = link->next) {
        for (uint32_t i = 0; i < event->hash_count; i++) {
            write_early(KVR_OWNER(link, kvr_rank_saver, link), event->hashes[i]);
        }
    }
}

static void detach(kvr_rank_saver *saver) {
    if (saver->rank) {
        kvr_list_remove(&saver->rank->savers, &saver->link);
        saver->rank = NULL;
    }
}

void kvr_rank_detach_savers(kvr_rank *rank) {
    while (rank->savers.first) {
        detach(KVR_OWNER(rank->savers.first, kvr_rank_saver, link));
    }
}

void kvr_rank_saver_begin(kvr_rank_saver *saver, kvr_rank *rank) {
    saver->rank = rank;
    kvr_list_append(&rank->savers, &saver->link);
    write_layout(rank, &saver->out);
    write_lanes(rank, &saver->out);
}

bool kvr_rank_saver_step(kvr_rank_saver *saver) {
    kvr_block_map *map = saver->rank && !saver->out.failed ? saver->rank->block_map : NULL;
    uint64_t cursor = saver->cursor;
    saver->step_end = saver->out.size + STEP_BYTES;
    saver->is_behind = false;
    if (map) {
        kvr_table_sweep(&map->entries, &(uint64_t){cursor}, visit_for_path, saver);
    }
    if (saver->is_behind) {
        return true;
    }
    if (map && kvr_table_sweep(&map->entries, &cursor, visit, saver)) {
        saver->cursor = cursor;
        return true;
    }
    kvr_put_uint(&saver->out, KVR_TAG_END, 1);
    detach(saver);
    return false;
}

void kvr_rank_saver_free(kvr_rank_saver *saver) {
    detach(saver);
    kvr_buf_free(&saver->out);
    kvr_table_free(&saver->nodes);
    kvr_table_free(&saver->early);
    free(saver->path.items);
}
