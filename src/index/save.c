/* save.c: a saved rank is its layout, its lanes, and then records up to an END. Each field's size
 * in bytes follows its name; `text` is as in base/binary.h.
 *
 *   layout  groups 1 × (group_idx 4, rule 1, block_size 4, sliding_window 4, kind text),
 *           4 × (chunk tokens 4, ends 4, stated 1), grain 4, lost_group 1, blind 1
 *   lanes   rows 1 × (live 1, tier 1, group 1, class 8, age in ms 8)
 *   RUN     address 4, parent 4, shape 4, length 1 × (hash 8); with parent 0: adapter and salt text
 *   ENTRY   hash 8, address 4, placing tier 1, rows 1 × (row 1, copies 4)
 *
 * A run comes before whatever names one of its addresses. Those only link records: the index that
 * reads them lays its runs out afresh. */
#include "index/save.h"

#include <stdlib.h>

#include "base/bounds.h"
#include "base/text.h"

enum { TAG_END, TAG_RUN, TAG_ENTRY };
enum { FLUSH_BYTES = 64 << 10 };

static kvr_address run_address(kvr_address address) {
    return address - kvr_offset(address);
}

/* ---- Writing ---- */

typedef struct {
    kvr_rank *rank;
    kvr_saver *saver;
    kvr_buf *out;
    kvr_table written; /* runs */
    KVR_ARRAY(kvr_address) path;
} writer;

kvr_status kvr_saver_flush(kvr_saver *out) {
    if (out->status == KVR_OK && out->buf.failed) {
        out->status = KVR_ENOMEM;
    }
    if (out->status == KVR_OK && !out->write(out->context, out->buf.data, out->buf.size)) {
        out->status = KVR_EIO;
    }
    kvr_buf_clear(&out->buf);
    return out->status;
}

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
    for (int tier = 0; tier < KVR_TIER_COUNT; tier++) {
        kvr_put_uint(out, layout->chunking[tier].tokens, 4);
        kvr_put_uint(out, layout->chunking[tier].ends, 4);
        kvr_put_uint(out, layout->chunking[tier].stated, 1);
    }
    kvr_put_uint(out, layout->grain, 4);
    kvr_put_uint(out, layout->lost_group, 1);
    kvr_put_uint(out, kvr_rank_is_blind(rank), 1);
}

static void write_lanes(const kvr_rank *rank, kvr_buf *out) {
    size_t count = rank->shelf ? rank->shelf->rows.count : 0;
    kvr_put_uint(out, count, 1);
    for (size_t row = 0; row < count; row++) {
        const kvr_lane *lane = kvr_shelf_lane(rank->shelf, row);
        double age_ms = (rank->index->now_s - lane->born_s) * 1000 + 1;
        kvr_put_uint(out, lane->rank != NULL, 1);
        kvr_put_uint(out, lane->tier, 1);
        kvr_put_uint(out, lane->group, 1);
        kvr_put_uint(out, lane->class_hash, 8);
        kvr_put_uint(out, age_ms > 0 ? (uint64_t)KVR_MIN(age_ms, 0x1p53) : 0, 8);
    }
}

static void write_run(const writer *work, kvr_address address) {
    const kvr_run *run = kvr_tree_run(&work->rank->index->stock.tree, address);
    bool top = run->parent == work->rank->space->root;
    kvr_put_uint(work->out, TAG_RUN, 1);
    kvr_put_uint(work->out, address, 4);
    kvr_put_uint(work->out, top ? 0 : run->parent, 4);
    kvr_put_uint(work->out, run->shape, 4);
    kvr_put_uint(work->out, run->length, 1);
    for (uint32_t i = 0; i < run->length; i++) {
        kvr_put_uint(work->out, run->hashes[i], 8);
    }
    if (top) {
        kvr_put_text(work->out, run->identity->lora_name);
        kvr_put_text(work->out, run->identity->cache_salt);
    }
}

/* Writes the runs that lead to `address`, apart from those already written. */
static void write_path(writer *work, kvr_address address) {
    for (kvr_address at = run_address(address);
         at != work->rank->space->root && !kvr_table_find(&work->written, at);
         at = run_address(kvr_tree_run(&work->rank->index->stock.tree, at)->parent)) {
        if (!KVR_PUSH(work->path, at) || !kvr_table_insert(&work->written, at, 1)) {
            work->saver->status = KVR_ENOMEM;
            return;
        }
    }
    while (work->path.count > 0) {
        write_run(work, work->path.items[--work->path.count]);
    }
}

static uint32_t live_copies(const kvr_shelf *shelf, const kvr_entry *entry, uint32_t row) {
    return kvr_shelf_lane(shelf, row)->rank ? kvr_shelf_copies(shelf, entry, row) : 0;
}

static bool write_entry(void *context, kvr_entry *entry) {
    writer *work = context;
    const kvr_shelf *shelf = work->rank->shelf;
    uint32_t rows = 0;
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        rows += live_copies(shelf, entry, row) > 0;
    }
    if (rows == 0) {
        return true;
    }
    if (kvr_is_placed(entry->value)) {
        write_path(work, entry->value);
    }
    kvr_put_uint(work->out, TAG_ENTRY, 1);
    kvr_put_uint(work->out, entry->key, 8);
    kvr_put_uint(work->out, entry->value, 4);
    kvr_put_uint(work->out, kvr_entry_placer(entry), 1);
    kvr_put_uint(work->out, rows, 1);
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        uint32_t copies = live_copies(shelf, entry, row);
        if (copies > 0) {
            kvr_put_uint(work->out, row, 1);
            kvr_put_uint(work->out, copies, 4);
        }
    }
    return true;
}

void kvr_rank_save(kvr_rank *rank, kvr_saver *out) {
    writer work = {.rank = rank, .saver = out, .out = &out->buf};
    write_layout(rank, work.out);
    write_lanes(rank, work.out);
    uint64_t cursor = 0;
    while (rank->shelf && out->status == KVR_OK &&
           kvr_table_sweep(&rank->shelf->entries, &cursor, write_entry, &work)) {
        if (work.out->size >= FLUSH_BYTES) {
            kvr_saver_flush(out);
        }
    }
    kvr_put_uint(work.out, TAG_END, 1);
    kvr_table_free(&work.written);
    free(work.path.items);
}

/* ---- Reading ---- */

enum { NO_ROW = KVR_MAX_LANES };

typedef struct {
    kvr_rank *rank;
    kvr_stock *stock;
    kvr_reader *in;
    uint8_t rows[UINT8_MAX + 1];   /* from saved rows to new ones */
    kvr_table runs;                /* from a saved run to 1 + its first place, and its length */
    KVR_ARRAY(kvr_address) places; /* each is pinned */
} reader;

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
    for (int tier = 0; tier < KVR_TIER_COUNT; tier++) { /* the rank's setting may be there too */
        kvr_chunking *chunking = &layout->chunking[tier];
        chunking->tokens = kvr_gcd(chunking->tokens, read_u32(in, 4));
        chunking->ends = read_u32(in, 4);
        chunking->stated |= read_u32(in, 1) != 0;
    }
    layout->grain = kvr_gcd(layout->grain, read_u32(in, 4));
    layout->lost_group = read_u32(in, 1) != 0;
    rank->recent_stores = rank->recent_orphans = read_u32(in, 1) != 0;
    return status;
}

static kvr_status read_lanes(reader *work, double age_s) {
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
static kvr_address translate(const reader *work, kvr_address saved) {
    const kvr_slot *run = kvr_table_find(&work->runs, run_address(saved));
    return run && kvr_offset(saved) < run->extra
               ? work->places.items[run->value - 1 + kvr_offset(saved)]
               : KVR_NOWHERE;
}

static kvr_status add_blocks(reader *work, kvr_address parent, kvr_edge edge, kvr_reader hashes) {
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

static kvr_status read_run(reader *work) {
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

static kvr_status read_entry(reader *work) {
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

static kvr_status read_records(reader *work) {
    kvr_status status = KVR_OK;
    for (uint32_t tag; status == KVR_OK && (tag = read_u32(work->in, 1)) != TAG_END;) {
        status = tag == TAG_RUN ? read_run(work) : tag == TAG_ENTRY ? read_entry(work) : KVR_EINVAL;
        kvr_shelf_weigh(work->rank->shelf);
        if (kvr_stock_bytes(work->stock) > work->rank->index->max_bytes) {
            return KVR_ELIMIT;
        }
    }
    return work->in->failed ? KVR_EINVAL : status;
}

kvr_status kvr_rank_restore(kvr_rank *rank, kvr_reader *in, double age_s) {
    reader work = {.rank = rank, .stock = &rank->index->stock, .in = in};
    kvr_status status = kvr_rank_open(rank) ? read_layout(rank, in) : KVR_ENOMEM;
    status = status == KVR_OK ? read_lanes(&work, age_s > 0 ? age_s : 0) : status;
    status = status == KVR_OK ? read_records(&work) : status;
    for (size_t i = 0; i < work.places.count; i++) {
        kvr_stock_unpin(work.stock, work.places.items[i]);
    }
    free(work.places.items);
    kvr_table_free(&work.runs);
    kvr_rank_expire(rank);
    kvr_rank_refresh(rank);
    return status;
}
