#include "core/index/block_map.h"

#include <stdlib.h>

#include "core/base/bounds.h"

/* An entry's `extra`, from its low end: the placing tier (2 bits), how many of its rows have copies
 * in the spill table (8), and up to three copies for each of the first rows (2 each). */
enum { ONE_SPILL = 1 << 2, SPILL_MASK = 0xff << 2, FIRST_COUNT_BIT = 10, NEAR_ROWS = 11 };
enum { NEAR_COPIES = 3 };

void kvr_index_shared_pin(kvr_index_shared *shared, kvr_block_ref address) {
    kvr_tree_pin(&shared->tree, address);
    kvr_tree_node(&shared->tree, address)->identity->uses++;
}

void kvr_index_shared_unpin(kvr_index_shared *shared, kvr_block_ref address) {
    if (kvr_is_placed(address)) {
        kvr_identity *identity = kvr_tree_node(&shared->tree, address)->identity;
        kvr_tree_unpin(&shared->tree, address);
        kvr_identity_release(&shared->identities, identity);
    }
}

kvr_block_ref kvr_index_shared_add_path(kvr_index_shared *shared, kvr_block_ref parent,
                                        kvr_identity *identity, kvr_shape shape,
                                        const uint32_t *tokens, uint32_t count) {
    uint32_t size = kvr_shape_tokens(shape);
    kvr_block_ref at = parent;
    for (uint32_t i = 0; i < count && at != KVR_NO_BLOCK; i++, tokens += size) {
        kvr_edge edge = {kvr_block_hash(shape, tokens, tokens + size, identity->seed), shape,
                         count - i - 1, identity};
        kvr_block_ref before = at;
        at = kvr_index_shared_add(shared, before, &edge);
        kvr_index_shared_unpin(shared, i > 0 ? before : KVR_NO_BLOCK);
    }
    return at;
}

/* ---- Marks in the tree ---- */

static uint64_t alias_key(kvr_block_ref address, uint32_t row) {
    return (uint64_t)row << 32 | address;
}

static bool mark(kvr_block_map *map, kvr_block_ref address, uint32_t row) {
    if (!kvr_is_placed(address)) {
        return true;
    }
    kvr_index_shared *shared = map->shared;
    kvr_status status = kvr_tree_hold(&shared->tree, address, map->rows.items[row], shared->stamp);
    if (status != KVR_EEXIST) {
        return status == KVR_OK;
    }
    kvr_slot *aliases = kvr_table_insert(&map->aliases, alias_key(address, row), 1);
    if (aliases) {
        aliases->extra++;
    }
    return aliases != NULL;
}

/* Returns how many stamps ago the block was stored, plus one; or 0 if it is still held. */
static uint32_t unmark(kvr_block_map *map, kvr_block_ref address, uint32_t row) {
    if (!kvr_is_placed(address)) {
        return 0;
    }
    kvr_slot *aliases = kvr_table_find(&map->aliases, alias_key(address, row));
    if (aliases) {
        if (--aliases->extra == 0) {
            kvr_table_remove(&map->aliases, aliases);
        }
        return 0;
    }
    uint32_t stamp = 0;
    bool held = kvr_tree_drop(&map->shared->tree, address, map->rows.items[row], &stamp);
    return held ? map->shared->stamp - stamp + 1 : 0;
}

void kvr_block_map_place(kvr_block_map *map, kvr_entry *entry, kvr_block_ref address,
                         kvr_tier placer) {
    for (uint32_t row = 0; kvr_entry_has_copies(entry) && row < map->rows.count; row++) {
        if (kvr_block_map_copies(map, entry, row) > 0) {
            unmark(map, entry->value, row);
            mark(map, address, row);
        }
    }
    kvr_index_shared_unpin(map->shared, entry->value);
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

static kvr_slot *find_spill(const kvr_block_map *map, const kvr_entry *entry, uint32_t row) {
    return entry->extra & SPILL_MASK ? kvr_table_find(&map->spill, kvr_hash_pair(entry->key, row))
                                     : NULL;
}

static void remove_spill(kvr_block_map *map, kvr_entry *entry, kvr_slot *spill) {
    kvr_table_remove(&map->spill, spill);
    entry->extra -= ONE_SPILL;
}

static bool add_spill(kvr_block_map *map, kvr_entry *entry, uint32_t row, uint32_t count) {
    kvr_slot *spill = kvr_table_insert(&map->spill, kvr_hash_pair(entry->key, row), 1);
    if (spill) {
        entry->extra += spill->extra == 0 ? ONE_SPILL : 0;
        spill->extra += KVR_MIN(count, UINT32_MAX - NEAR_COPIES - spill->extra);
    }
    return spill != NULL;
}

uint32_t kvr_block_map_copies(const kvr_block_map *map, const kvr_entry *entry, uint32_t row) {
    const kvr_slot *spill = find_spill(map, entry, row);
    return near_copies(entry, row) + (spill ? spill->extra : 0);
}

bool kvr_block_map_add_copies(kvr_block_map *map, kvr_entry *entry, uint32_t row, uint32_t count) {
    bool first = kvr_block_map_copies(map, entry, row) == 0;
    if (row < NEAR_ROWS && count <= NEAR_COPIES - near_copies(entry, row)) {
        entry->extra += count * near_unit(row);
    } else if (!add_spill(map, entry, row, count)) {
        return false;
    }
    if (!first) {
        return true;
    }
    kvr_block_map_lane(map, row)->blocks++;
    return mark(map, entry->value, row);
}

bool kvr_block_map_take_copy(kvr_block_map *map, kvr_entry *entry, uint32_t row) {
    kvr_slot *spill = find_spill(map, entry, row);
    uint32_t near = near_copies(entry, row);
    uint32_t copies = near + (spill ? spill->extra : 0);
    if (!spill) {
        entry->extra -= near > 0 ? near_unit(row) : 0;
    } else if (--spill->extra == 0) {
        remove_spill(map, entry, spill);
    }
    if (copies == 1) {
        kvr_lane *lane = kvr_block_map_lane(map, row);
        uint32_t age = unmark(map, entry->value, row);
        lane->blocks--;
        if (age > 0 && lane->tier == KVR_TIER_GPU) {
            map->evicted_age = age;
        }
    }
    return copies > 0;
}

void kvr_block_map_forget(kvr_block_map *map, kvr_entry *entry) {
    if (entry && !kvr_entry_has_copies(entry)) {
        kvr_index_shared_unpin(map->shared, entry->value);
        kvr_table_remove(&map->entries, entry);
    }
}

/* ---- Lanes ---- */

static uint32_t take_lane(kvr_index_shared *shared) {
    uint32_t number = shared->free_lane;
    if (number != 0) {
        shared->free_lane = (uint32_t)shared->lanes.items[number].blocks;
        return number;
    }
    bool has_first = shared->lanes.count > 0 || KVR_PUSH(shared->lanes, (kvr_lane){0});
    return has_first && KVR_PUSH(shared->lanes, (kvr_lane){0}) ? (uint32_t)shared->lanes.count - 1
                                                               : 0;
}

bool kvr_block_map_add_lane(kvr_block_map *map, const kvr_lane *lane, uint32_t *row) {
    size_t vacant = 0;
    while (vacant < map->rows.count && map->rows.items[vacant] != 0) {
        vacant++;
    }
    if (vacant == KVR_MAX_LANES || !KVR_RESERVE(map->rows, vacant + 1)) {
        return false;
    }
    uint32_t number = take_lane(map->shared);
    if (number == 0) {
        return false;
    }
    map->shared->lanes.items[number] = *lane;
    map->rows.items[vacant] = number;
    map->rows.count = KVR_MAX(map->rows.count, vacant + 1);
    *row = (uint32_t)vacant;
    return true;
}

static void queue_sweep(kvr_block_map *map) {
    if (!map->sweeping) {
        map->sweeping = true;
        map->sweep_cursor = 0;
        kvr_list_append(&map->shared->sweeps, &map->link);
    }
}

void kvr_block_map_retire(kvr_block_map *map, uint32_t row) {
    kvr_block_map_lane(map, row)->rank = NULL;
    queue_sweep(map);
}

/* ---- Block maps, and their sweeps ---- */

kvr_block_map *kvr_block_map_new(kvr_index_shared *shared) {
    kvr_block_map *map = calloc(1, sizeof *map);
    if (map) {
        map->shared = shared;
    }
    return map;
}

void kvr_block_map_discard(kvr_block_map *map) {
    for (uint32_t row = 0; row < map->rows.count; row++) {
        kvr_block_map_retire(map, row);
    }
    map->discarded = true;
    queue_sweep(map);
}

void kvr_block_map_weigh(kvr_block_map *map) {
    map->shared->block_map_bytes -= map->bytes;
    map->bytes = map->entries.bytes + map->spill.bytes + map->aliases.bytes;
    map->shared->block_map_bytes += map->bytes;
}

static bool is_retired(const kvr_block_map *map, uint32_t row) {
    return map->rows.items[row] != 0 && !kvr_block_map_lane(map, row)->rank;
}

static bool sweep_entry(void *context, kvr_entry *entry) {
    kvr_block_map *map = context;
    for (uint32_t row = 0; row < map->rows.count; row++) {
        if (kvr_block_map_copies(map, entry, row) > 0 && is_retired(map, row)) {
            kvr_slot *spill = find_spill(map, entry, row);
            if (spill) {
                remove_spill(map, entry, spill);
            }
            entry->extra &= ~(NEAR_COPIES * near_unit(row));
            unmark(map, entry->value, row);
        }
    }
    if (!kvr_entry_has_copies(entry)) {
        kvr_index_shared_unpin(map->shared, entry->value);
    }
    return kvr_entry_has_copies(entry);
}

/* Frees the lanes that the whole pass covered. One that retired meanwhile needs another. */
static void end_pass(kvr_block_map *map) {
    kvr_index_shared *shared = map->shared;
    kvr_list_remove(&shared->sweeps, &map->link);
    map->sweeping = false;
    for (uint32_t row = 0; row < map->rows.count; row++) {
        if (kvr_block_map_lane(map, row)->in_sweep) {
            *kvr_block_map_lane(map, row) = (kvr_lane){.blocks = shared->free_lane};
            shared->free_lane = map->rows.items[row];
            map->rows.items[row] = 0;
        } else if (is_retired(map, row)) {
            queue_sweep(map);
        }
    }
    if (map->discarded && !map->sweeping) {
        free(map->rows.items);
        free(map);
    }
}

bool kvr_index_shared_sweep(kvr_index_shared *shared) {
    if (!shared->sweeps.first) {
        return false;
    }
    kvr_block_map *map = KVR_OWNER(shared->sweeps.first, kvr_block_map, link);
    for (uint32_t row = 0; map->sweep_cursor == 0 && row < map->rows.count; row++) {
        kvr_block_map_lane(map, row)->in_sweep = is_retired(map, row);
    }
    bool more = kvr_table_sweep(&map->entries, &map->sweep_cursor, sweep_entry, map);
    kvr_block_map_weigh(map);
    if (!more) {
        end_pass(map);
    }
    return shared->sweeps.first != NULL;
}
