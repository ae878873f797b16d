#include "core/index/restore.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/index/saved.h"

enum { NO_ROW = KVR_MAX_LANES, STEP_BYTES = 32 << 10 };

static kvr_status read_groups(kvr_layout *layout, kvr_reader *in) {
    uint32_t count = kvr_read_u32(in, 1);
    for (uint32_t i = 0; i < count; i++) {
        kvr_group_info group = {.group_idx = kvr_read_u32(in, 4)};
        uint32_t rule = kvr_read_u32(in, 1);
        group.block_size = kvr_read_u32(in, 4);
        group.sliding_window = kvr_read_u32(in, 4);
        kvr_text kind = kvr_read_text(in);
        if (count > KVR_MAX_GROUPS || rule > KVR_GROUP_IGNORE ||
            group.block_size > KVR_MAX_BLOCK_TOKENS || kind.size >= sizeof group.kind) {
            return KVR_EINVAL;
        }
        group.rule = (kvr_group_rule)rule;
        char *room = group.kind;
        kvr_text_copy(kind, &room);
        layout->grain = kvr_gcd(layout->grain, group.block_size);
        if (!KVR_PUSH(layout->groups, group)) {
            return KVR_ENOMEM;
        }
    }
    return KVR_OK;
}

static kvr_status read_layout(kvr_rank *rank, kvr_reader *in) {
    kvr_layout *layout = &rank->layout;
    kvr_status status = read_groups(layout, in);
    kvr_read_bytes(in, 4);
    uint32_t flags = kvr_read_u32(in, 4);
    kvr_read_bytes(in, 1);
    layout->echo = flags & KVR_SAVED_ECHOES ? KVR_ECHO_YES : KVR_ECHO_UNKNOWN;
    layout->has_salts = flags & KVR_SAVED_HAS_SALTS;
    if (!(flags & KVR_SAVED_ALL_TAGGED)) {
        kvr_rank_note_untagged(rank);
    }
    for (int tier = KVR_TIER_CPU; tier < KVR_TIER_COUNT; tier++) {
        kvr_chunking *chunking = &layout->chunking[tier];
        chunking->tokens = kvr_read_u32(in, 4);
        chunking->ends = kvr_read_u32(in, 4);
        chunking->stated = kvr_read_u32(in, 1) != 0;
    }
    layout->grain = kvr_gcd(layout->grain, kvr_read_u32(in, 4));
    layout->lost_group = kvr_read_u32(in, 1) != 0;
    rank->recent_stores = rank->recent_orphans = kvr_read_u32(in, 1) != 0;
    return status;
}

static kvr_status read_lanes(kvr_rank_reader *work, double age_s) {
    memset(work->rows, NO_ROW, sizeof work->rows);
    for (uint32_t saved = 0, count = kvr_read_u32(work->in, 1); saved < count; saved++) {
        bool live = kvr_read_u32(work->in, 1) != 0;
        kvr_lane lane = {.tier = (uint8_t)kvr_read_u32(work->in, 1)};
        lane.group = (uint8_t)kvr_read_u32(work->in, 1);
        lane.class_hash = kvr_read_uint(work->in, 8);
        lane.born_s = work->rank->index->now_s - age_s - (double)kvr_read_uint(work->in, 8) / 1000;
        if (!live) {
            continue;
        }
        if (lane.tier >= KVR_TIER_COUNT || lane.group >= work->rank->layout.groups.count) {
            return KVR_EINVAL;
        }
        uint32_t row = 0;
        if (!kvr_rank_add_lane(work->rank, lane, &row)) {
            return KVR_ENOMEM;
        }
        work->rows[saved] = (uint8_t)row;
    }
    return KVR_OK;
}

static kvr_status read_node(kvr_rank_reader *work) {
    kvr_shape shape = 0;
    kvr_status status = kvr_node_read(&work->nodes, work->in, work->rank->model_tree, &shape);
    kvr_layout_note_shape(&work->rank->layout, shape);
    return status;
}

static kvr_status read_entry(kvr_rank_reader *work) {
    uint64_t hash = kvr_read_uint(work->in, 8);
    kvr_block_ref saved = kvr_read_u32(work->in, 4);
    uint32_t placer = kvr_read_u32(work->in, 1);
    uint32_t rows = kvr_read_u32(work->in, 1);
    kvr_block_ref address = kvr_is_placed(saved) ? kvr_node_translate(&work->nodes, saved) : saved;
    if (address == KVR_NO_BLOCK || (address > KVR_OPAQUE && !kvr_is_placed(address)) ||
        placer >= KVR_TIER_COUNT || rows == 0) {
        return KVR_EINVAL;
    }
    kvr_block_map *map = work->rank->block_map;
    kvr_entry *entry = kvr_block_map_enter(map, hash);
    if (!entry) {
        return KVR_ENOMEM;
    }
    if (kvr_is_placed(address)) {
        kvr_index_shared_pin(work->nodes.shared, address);
    }
    kvr_block_map_place(map, entry, address, (kvr_tier)placer);
    while (rows-- > 0) {
        uint32_t row = work->rows[kvr_read_u32(work->in, 1)];
        uint32_t copies = kvr_read_u32(work->in, 4);
        if (row == NO_ROW || copies == 0) {
            return KVR_EINVAL;
        }
        if (!kvr_block_map_add_copies(map, entry, row, copies)) {
            return KVR_ENOMEM;
        }
    }
    return KVR_OK;
}

/* Returns true while more are left. */
static bool read_records(kvr_rank_reader *work) {
    for (size_t left = work->in->rest.size; left - work->in->rest.size < STEP_BYTES;) {
        uint32_t tag = kvr_read_u32(work->in, 1);
        work->status = tag == KVR_TAG_NODE    ? read_node(work)
                       : tag == KVR_TAG_ENTRY ? read_entry(work)
                       : tag == KVR_TAG_END   ? KVR_OK
                                              : KVR_EINVAL;
        kvr_block_map_weigh(work->rank->block_map);
        if (work->in->failed) {
            work->status = KVR_EINVAL;
        } else if (kvr_index_shared_bytes(work->nodes.shared) > work->rank->index->max_bytes) {
            work->status = KVR_ELIMIT;
        }
        if (work->status != KVR_OK || tag == KVR_TAG_END) {
            return false;
        }
    }
    return true;
}

void kvr_rank_reader_begin(kvr_rank_reader *reader, kvr_rank *rank, kvr_reader *in, double age_s) {
    *reader = (kvr_rank_reader){.rank = rank, .nodes.shared = &rank->index->shared, .in = in};
    kvr_status status = kvr_rank_open(rank) ? read_layout(rank, in) : KVR_ENOMEM;
    reader->status = status == KVR_OK ? read_lanes(reader, age_s > 0 ? age_s : 0) : status;
    reader->reading = reader->status == KVR_OK;
}

bool kvr_rank_reader_step(kvr_rank_reader *reader) {
    if (reader->reading) {
        reader->reading = read_records(reader);
        return true;
    }
    return kvr_node_reader_release(&reader->nodes);
}

void kvr_rank_reader_free(kvr_rank_reader *reader) {
    kvr_node_reader_free(&reader->nodes);
    *reader = (kvr_rank_reader){0};
}

void kvr_rank_take_over(kvr_rank *rank, kvr_rank *read) {
    kvr_rank_restart(rank);
    kvr_layout settings = rank->layout;
    rank->layout = read->layout;
    for (int tier = 0; tier < KVR_TIER_COUNT; tier++) {
        kvr_chunking *chunking = &rank->layout.chunking[tier];
        chunking->tokens = kvr_gcd(settings.chunking[tier].tokens, chunking->tokens);
        chunking->stated |= settings.chunking[tier].stated;
    }
    rank->recent_stores = read->recent_stores;
    rank->recent_orphans = read->recent_orphans;
    rank->block_map = read->block_map;
    for (size_t row = 0; row < rank->block_map->rows.count; row++) {
        kvr_block_map_lane(rank->block_map, row)->rank = rank;
    }
    read->layout = (kvr_layout){0};
    read->block_map = NULL;
    double due_s = kvr_rank_expire(rank);
    rank->index->next_expiry_s = KVR_MIN(rank->index->next_expiry_s, due_s);
    kvr_rank_refresh(rank);
}
