#include "core/index/block_map.h"

#include <stdlib.h>

#include "core/base/bounds.h"

/* An entry's `extra`, from its low end: the placing tier (2 bits), how many of its rows have copies
 * in the spill table (8), and up to three copies for each of the first rows (2 each). */
enum { ONE_SPILL = 1 << 2, SPILL_MASK = 0xff << 2, FIRST_COUNT_BIT = 10, NEAR_ROWS = 11 };
enum { NEAR_COPIES = 3 };

void kvr_stock_pin(kvr_stock *stock, kvr_address address) {
    kvr_tree_pin(&stock->tree, address);
    kvr_tree_run(&stock->tree, address)->identity->uses++;
}

void kvr_stock_unpin(kvr_stock *stock, kvr_address address) {
    if (kvr_is_placed(address)) {
        kvr_identity *identity = kvr_tree_run(&stock->tree, address)->identity;
        kvr_tree_unpin(&stock->tree, address);
        kvr_identity_release(&stock->identities, identity);
    }
}

/* ---- Marks in the tree ---- */

static uint64_t alias_key(kvr_address address, uint32_t row) {
    return (uint64_t)row << 32 | address;
}

static bool mark(kvr_shelf *shelf, kvr_address address, uint32_t row) {
    if (!kvr_is_placed(address)) {
        return true;
    }
    kvr_stock *stock = shelf->stock;
    kvr_status status = kvr_tree_hold(&stock->tree, address, shelf->rows.items[row], stock->stamp);
    if (status != KVR_EEXIST) {
        return status == KVR_OK;
    }
    kvr_slot *aliases = kvr_table_insert(&shelf->aliases, alias_key(address, row), 1);
    if (aliases) {
        aliases->extra++;
    }
    return aliases != NULL;
}

/* Returns how many stamps ago the block was stored, plus one; or 0 if it is still held. */
static uint32_t unmark(kvr_shelf *shelf, kvr_address address, uint32_t row) {
    if (!kvr_is_placed(address)) {
        return 0;
    }
    kvr_slot *aliases = kvr_table_find(&shelf->aliases, alias_key(address, row));
    if (aliases) {
        if (--aliases->extra == 0) {
            kvr_table_remove(&shelf->aliases, aliases);
        }
        return 0;
    }
    uint32_t stamp = 0;
    bool held = kvr_tree_drop(&shelf->stock->tree, address, shelf->rows.items[row], &stamp);
    return held ? shelf->stock->stamp - stamp + 1 : 0;
}

void kvr_shelf_place(kvr_shelf *shelf, kvr_entry *entry, kvr_address address, kvr_tier placer) {
    for (uint32_t row = 0; kvr_entry_has_copies(entry) && row < shelf->rows.count; row++) {
        if (kvr_shelf_copies(shelf, entry, row) > 0) {
            unmark(shelf, entry->value, row);
            mark(shelf, address, row);
        }
    }
    kvr_stock_unpin(shelf->stock, entry->value);
    entry->value = address;
    entry->extra = (entry->extra & ~3U) | placer;
}

/* ---- Copies ---- */

static uint32_t near_unit(uint32_t row) {
    return row < NEAR_ROWS ? 1U << (FIRST_COUNT_BIT + 2 * row) : 0;
}

static uint32_t near_copies(const kvr_entry *entry, uint32_t row) {
    return row < NEAR_ROWS ? entry->extra >> (FIRST_COUNT_BIT + 2 * row) & NEAR_COPIES : 0;
}

static kvr_slot *find_spill(const kvr_shelf *shelf, const kvr_entry *entry, uint32_t row) {
    return entry->extra & SPILL_MASK ? kvr_table_find(&shelf->spill, kvr_hash_pair(entry->key, row))
                                     : NULL;
}

static void remove_spill(kvr_shelf *shelf, kvr_entry *entry, kvr_slot *spill) {
    kvr_table_remove(&shelf->spill, spill);
    entry->extra -= ONE_SPILL;
}

static bool add_spill(kvr_shelf *shelf, kvr_entry *entry, uint32_t row, uint32_t count) {
    kvr_slot *spill = kvr_table_insert(&shelf->spill, kvr_hash_pair(entry->key, row), 1);
    if (spill) {
        entry->extra += spill->extra == 0 ? ONE_SPILL : 0;
        spill->extra += KVR_MIN(count, UINT32_MAX - NEAR_COPIES - spill->extra);
    }
    return spill != NULL;
}

uint32_t kvr_shelf_copies(const kvr_shelf *shelf, const kvr_entry *entry, uint32_t row) {
    const kvr_slot *spill = find_spill(shelf, entry, row);
    return near_copies(entry, row) + (spill ? spill->extra : 0);
}

bool kvr_shelf_add_copies(kvr_shelf *shelf, kvr_entry *entry, uint32_t row, uint32_t count) {
    bool first = kvr_shelf_copies(shelf, entry, row) == 0;
    if (row < NEAR_ROWS && count <= NEAR_COPIES - near_copies(entry, row)) {
        entry->extra += count * near_unit(row);
    } else if (!add_spill(shelf, entry, row, count)) {
        return false;
    }
    if (!first) {
        return true;
    }
    kvr_shelf_lane(shelf, row)->blocks++;
    return mark(shelf, entry->value, row);
}

bool kvr_shelf_take_copy(kvr_shelf *shelf, kvr_entry *entry, uint32_t row) {
    kvr_slot *spill = find_spill(shelf, entry, row);
    uint32_t near = near_copies(entry, row);
    uint32_t copies = near + (spill ? spill->extra : 0);
    if (!spill) {
        entry->extra -= near > 0 ? near_unit(row) : 0;
    } else if (--spill->extra == 0) {
        remove_spill(shelf, entry, spill);
    }
    if (copies == 1) {
        kvr_lane *lane = kvr_shelf_lane(shelf, row);
        uint32_t age = unmark(shelf, entry->value, row);
        lane->blocks--;
        if (age > 0 && lane->tier == KVR_TIER_GPU) {
            shelf->evicted_age = age;
        }
    }
    return copies > 0;
}

void kvr_shelf_forget(kvr_shelf *shelf, kvr_entry *entry) {
    if (entry && !kvr_entry_has_copies(entry)) {
        kvr_stock_unpin(shelf->stock, entry->value);
        kvr_table_remove(&shelf->entries, entry);
    }
}

/* ---- Lanes ---- */

static uint32_t take_lane(kvr_stock *stock) {
    uint32_t number = stock->free_lane;
    if (number != 0) {
        stock->free_lane = (uint32_t)stock->lanes.items[number].blocks;
        return number;
    }
    bool has_first = stock->lanes.count > 0 || KVR_PUSH(stock->lanes, (kvr_lane){0});
    return has_first && KVR_PUSH(stock->lanes, (kvr_lane){0}) ? (uint32_t)stock->lanes.count - 1
                                                              : 0;
}

bool kvr_shelf_add_lane(kvr_shelf *shelf, const kvr_lane *lane, uint32_t *row) {
    size_t vacant = 0;
    while (vacant < shelf->rows.count && shelf->rows.items[vacant] != 0) {
        vacant++;
    }
    if (vacant == KVR_MAX_LANES || !KVR_RESERVE(shelf->rows, vacant + 1)) {
        return false;
    }
    uint32_t number = take_lane(shelf->stock);
    if (number == 0) {
        return false;
    }
    shelf->stock->lanes.items[number] = *lane;
    shelf->rows.items[vacant] = number;
    shelf->rows.count = KVR_MAX(shelf->rows.count, vacant + 1);
    *row = (uint32_t)vacant;
    return true;
}

static void queue_sweep(kvr_shelf *shelf) {
    if (!shelf->sweeping) {
        shelf->sweeping = true;
        shelf->sweep_cursor = 0;
        kvr_list_append(&shelf->stock->sweeps, &shelf->link);
    }
}

void kvr_shelf_retire(kvr_shelf *shelf, uint32_t row) {
    kvr_shelf_lane(shelf, row)->rank = NULL;
    queue_sweep(shelf);
}

/* ---- Shelves, and their sweeps ---- */

kvr_shelf *kvr_shelf_new(kvr_stock *stock) {
    kvr_shelf *shelf = calloc(1, sizeof *shelf);
    if (shelf) {
        shelf->stock = stock;
    }
    return shelf;
}

void kvr_shelf_discard(kvr_shelf *shelf) {
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        kvr_shelf_retire(shelf, row);
    }
    shelf->discarded = true;
    queue_sweep(shelf);
}

void kvr_shelf_weigh(kvr_shelf *shelf) {
    shelf->stock->shelf_bytes -= shelf->bytes;
    shelf->bytes = shelf->entries.bytes + shelf->spill.bytes + shelf->aliases.bytes;
    shelf->stock->shelf_bytes += shelf->bytes;
}

static bool is_retired(const kvr_shelf *shelf, uint32_t row) {
    return shelf->rows.items[row] != 0 && !kvr_shelf_lane(shelf, row)->rank;
}

static bool sweep_entry(void *context, kvr_entry *entry) {
    kvr_shelf *shelf = context;
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        if (kvr_shelf_copies(shelf, entry, row) > 0 && is_retired(shelf, row)) {
            kvr_slot *spill = find_spill(shelf, entry, row);
            if (spill) {
                remove_spill(shelf, entry, spill);
            }
            entry->extra &= ~(NEAR_COPIES * near_unit(row));
            unmark(shelf, entry->value, row);
        }
    }
    if (!kvr_entry_has_copies(entry)) {
        kvr_stock_unpin(shelf->stock, entry->value);
    }
    return kvr_entry_has_copies(entry);
}

/* Frees the lanes that the whole pass covered. One that retired meanwhile needs another. */
static void end_pass(kvr_shelf *shelf) {
    kvr_stock *stock = shelf->stock;
    kvr_list_remove(&stock->sweeps, &shelf->link);
    shelf->sweeping = false;
    for (uint32_t row = 0; row < shelf->rows.count; row++) {
        if (kvr_shelf_lane(shelf, row)->in_sweep) {
            *kvr_shelf_lane(shelf, row) = (kvr_lane){.blocks = stock->free_lane};
            stock->free_lane = shelf->rows.items[row];
            shelf->rows.items[row] = 0;
        } else if (is_retired(shelf, row)) {
            queue_sweep(shelf);
        }
    }
    if (shelf->discarded && !shelf->sweeping) {
        free(shelf->rows.items);
        free(shelf);
    }
}

bool kvr_stock_sweep(kvr_stock *stock) {
    if (!stock->sweeps.first) {
        return false;
    }
    kvr_shelf *shelf = KVR_OWNER(stock->sweeps.first, kvr_shelf, link);
    for (uint32_t row = 0; shelf->sweep_cursor == 0 && row < shelf->rows.count; row++) {
        kvr_shelf_lane(shelf, row)->in_sweep = is_retired(shelf, row);
    }
    bool more = kvr_table_sweep(&shelf->entries, &shelf->sweep_cursor, sweep_entry, shelf);
    kvr_shelf_weigh(shelf);
    if (!more) {
        end_pass(shelf);
    }
    return stock->sweeps.first != NULL;
}
