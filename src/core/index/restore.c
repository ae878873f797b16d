#include "core/index/restore.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"
#include "core/index/saved.h"

enum { NO_ROW = KVR_MAX_LANES, STEP_BYTES = 32 << 10, STEP_PINS = 16384 };

static uint32_t read_u32(kvr_reader *in, size_t size) {
    return (uint32_t)kvr_read_uint(in, size);
}

static kvr_status read_groups(kvr_layout *layout, kvr_reader *in) {
    uint32_t count = read_u32(in, 1);
    for (uint32_t i = 0; i < count; i++) {
        kvr_group_info group = {.group_idx = read_u32(in, 4)};
        uint32_t rule = read_u32(in, 1);
        group.block_size = read_u32(in, 4);
        group.sliding_window = read_u32(in, 4);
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
    for (int tier = 0; tier < KVR_TIER_COUNT; tier++) {
        kvr_chunking *chunking = &layout->chunking[tier];
        chunking->tokens = read_u32(in, 4);
        chunking->ends = read_u32(in, 4);
        chunking->stated = read_u32(in, 1) != 0;
    }
    layout->grain = kvr_gcd(layout->grain, read_u32(in, 4));
    layout->lost_group = read_u32(in, 1) != 0;
    rank->recent_stores = rank->recent_orphans = read_u32(in, 1) != 0;
    return status;
}

static kvr_status read_lanes(kvr_rank_reader *work, double age_s) {
    memset(work->rows, NO_ROW, sizeof work->rows);
    for (uint32_t saved = 0, count = read_u32(work->in, 1); saved < count; saved++) {
        bool live = read_u32(work->in, 1) != 0;
        kvr_lane lane = {.tier = (uint8_t)read_u32(work->in, 1)};
        lane.group = (uint8_t)read_u32(work->in, 1);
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

/* The new address for a saved one, or KVR_NOWHERE. */
static kvr_address translate(const kvr_rank_reader *work, kvr_address saved) {
    const kvr_slot *run = kvr_table_find(&work->runs, kvr_run_address(saved));
    return run && kvr_offset(saved) < run->extra
               ? work->places.items[run->value - 1 + kvr_offset(saved)]
               : KVR_NOWHERE;
}

static kvr_status add_blocks(kvr_rank_reader *work, kvr_address parent, kvr_edge edge,
                             kvr_reader hashes) {
    if (!edge.identity || !KVR_RESERVE(work->places, work->places.count + KVR_RUN_BLOCKS)) {
        return KVR_ENOMEM;
    }
    kvr_layout_note_shape(&work->rank->layout, edge.shape);
    while (hashes.rest.size > 0) {
        edge.hash = kvr_read_uint(&hashes, 8);
        edge.followers = (uint32_t)(hashes.rest.size / 8);
        parent = kvr_stock_add(work->stock, parent, &edge);
        if (parent == KVR_NOWHERE) {
            return KVR_ENOMEM;
        }
        work->places.items[work->places.count++] = parent;
    }
    return KVR_OK;
}

static kvr_status read_run(kvr_rank_reader *work) {
    kvr_address saved = read_u32(work->in, 4);
    kvr_address saved_parent = read_u32(work->in, 4);
    kvr_edge edge = {.shape = read_u32(work->in, 4)};
    uint32_t length = read_u32(work->in, 1);
    kvr_reader hashes = {.rest = kvr_read_bytes(work->in, (size_t)length * 8)};
    kvr_address parent = saved_parent ? translate(work, saved_parent) : work->rank->space->root;
    uint32_t tokens = kvr_shape_tokens(edge.shape);
    if (work->in->failed || parent == KVR_NOWHERE || length > KVR_RUN_BLOCKS || tokens == 0 ||
        tokens > KVR_MAX_BLOCK_TOKENS || kvr_table_find(&work->runs, saved)) {
        return KVR_EINVAL;
    }
    kvr_slot *run = kvr_table_insert(&work->runs, saved, (uint32_t)work->places.count + 1);
    if (!run) {
        return KVR_ENOMEM;
    }
    run->extra = length;
    if (saved_parent) {
        edge.identity = kvr_tree_run(&work->stock->tree, parent)->identity;
        return add_blocks(work, parent, edge, hashes);
    }
    kvr_text lora_name = kvr_read_text(work->in);
    edge.identity = kvr_identity_acquire(&work->stock->identities, work->rank->space, lora_name,
                                         kvr_read_text(work->in));
    kvr_status status = add_blocks(work, parent, edge, hashes);
    if (edge.identity) {
        kvr_identity_release(&work->stock->identities, edge.identity);
    }
    return status;
}

static kvr_status read_entry(kvr_rank_reader *work) {
    uint64_t hash = kvr_read_uint(work->in, 8);
    kvr_address saved = read_u32(work->in, 4);
    uint32_t placer = read_u32(work->in, 1);
    uint32_t rows = read_u32(work->in, 1);
    kvr_address address = kvr_is_placed(saved) ? translate(work, saved) : saved;
    if (address == KVR_NOWHERE || (address > KVR_OPAQUE && !kvr_is_placed(address)) ||
        placer >= KVR_TIER_COUNT || rows == 0) {
        return KVR_EINVAL;
    }
    kvr_shelf *shelf = work->rank->shelf;
    kvr_entry *entry = kvr_shelf_enter(shelf, hash);
    if (!entry) {
        return KVR_ENOMEM;
    }
    if (kvr_is_placed(address)) {
        kvr_stock_pin(work->stock, address);
    }
    kvr_shelf_place(shelf, entry, address, (kvr_tier)placer);
    while (rows-- > 0) {
        uint32_t row = work->rows[read_u32(work->in, 1)];
        uint32_t copies = read_u32(work->in, 4);
        if (row == NO_ROW || copies == 0) {
            return KVR_EINVAL;
        }
        if (!kvr_shelf_add_copies(shelf, entry, row, copies)) {
            return KVR_ENOMEM;
        }
    }
    return KVR_OK;
}

/* Returns true while more are left. */
static bool read_records(kvr_rank_reader *work) {
    for (size_t left = work->in->rest.size; left - work->in->rest.size < STEP_BYTES;) {
        uint32_t tag = read_u32(work->in, 1);
        work->status = tag == KVR_TAG_RUN     ? read_run(work)
                       : tag == KVR_TAG_ENTRY ? read_entry(work)
                       : tag == KVR_TAG_END   ? KVR_OK
                                              : KVR_EINVAL;
        kvr_shelf_weigh(work->rank->shelf);
        if (work->in->failed) {
            work->status = KVR_EINVAL;
        } else if (kvr_stock_bytes(work->stock) > work->rank->index->max_bytes) {
            work->status = KVR_ELIMIT;
        }
        if (work->status != KVR_OK || tag == KVR_TAG_END) {
            return false;
        }
    }
    return true;
}

static void unpin(kvr_rank_reader *work, size_t count) {
    for (count = KVR_MIN(count, work->places.count); count > 0; count--) {
        kvr_stock_unpin(work->stock, work->places.items[--work->places.count]);
    }
}

void kvr_rank_reader_begin(kvr_rank_reader *reader, kvr_rank *rank, kvr_reader *in, double age_s) {
    *reader = (kvr_rank_reader){.rank = rank, .stock = &rank->index->stock, .in = in};
    kvr_status status = kvr_rank_open(rank) ? read_layout(rank, in) : KVR_ENOMEM;
    reader->status = status == KVR_OK ? read_lanes(reader, age_s > 0 ? age_s : 0) : status;
    reader->reading = reader->status == KVR_OK;
}

bool kvr_rank_reader_step(kvr_rank_reader *reader) {
    if (reader->reading) {
        reader->reading = read_records(reader);
    } else {
        unpin(reader, STEP_PINS);
    }
    return reader->reading || reader->places.count > 0;
}

void kvr_rank_reader_free(kvr_rank_reader *reader) {
    unpin(reader, reader->places.count);
    free(reader->places.items);
    kvr_table_free(&reader->runs);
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
    rank->shelf = read->shelf;
    for (size_t row = 0; row < rank->shelf->rows.count; row++) {
        kvr_shelf_lane(rank->shelf, row)->rank = rank;
    }
    read->layout = (kvr_layout){0};
    read->shelf = NULL;
    double due_s = kvr_rank_expire(rank);
    rank->index->next_expiry_s = KVR_MIN(rank->index->next_expiry_s, due_s);
    kvr_rank_refresh(rank);
}
