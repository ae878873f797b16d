#include "sim/model/lru.h"

#include <stdlib.h>

static void unlink_node(kvr_lru_node *nodes, uint32_t node) {
    nodes[nodes[node].older].newer = nodes[node].newer;
    nodes[nodes[node].newer].older = nodes[node].older;
}

/* Puts `node` just on the older side of `newer`. Beside node 0, that makes it the newest. */
static void link_node(kvr_lru_node *nodes, uint32_t node, uint32_t newer) {
    nodes[node].newer = newer;
    nodes[node].older = nodes[newer].older;
    nodes[nodes[node].older].newer = node;
    nodes[newer].older = node;
}

/* Takes the oldest node out of the ring and the table. */
static uint32_t evict(kvr_lru *lru) {
    uint32_t node = lru->nodes.items[0].newer;
    unlink_node(lru->nodes.items, node);
    kvr_table_remove(&lru->places, kvr_table_find(&lru->places, lru->nodes.items[node].hash));
    return node;
}

bool kvr_lru_use(kvr_lru *lru, const uint64_t *hashes, uint32_t count, uint32_t *held,
                 uint64_t *evicted, uint32_t *evicted_count) {
    *held = *evicted_count = 0;
    size_t most_nodes = 1 + KVR_MIN(lru->places.count + count, (size_t)lru->capacity);
    if ((lru->nodes.count == 0 && !KVR_PUSH(lru->nodes, (kvr_lru_node){0})) ||
        !KVR_RESERVE(lru->nodes, most_nodes)) {
        return false;
    }
    kvr_lru_node *nodes = lru->nodes.items;
    for (uint32_t i = 0, newer = 0; i < count; i++) {
        if (i % KVR_WARM_KEYS == 0) {
            kvr_table_warm(&lru->places, hashes + i, KVR_MIN(count - i, (uint32_t)KVR_WARM_KEYS));
        }
        const kvr_slot *slot = *held == i ? kvr_table_find(&lru->places, hashes[i]) : NULL;
        uint32_t node = 0;
        if (slot) {
            node = slot->value;
            unlink_node(nodes, node);
            ++*held;
        } else if (lru->places.count == lru->capacity) {
            node = evict(lru);
            evicted[(*evicted_count)++] = nodes[node].hash;
        } else {
            node = (uint32_t)lru->nodes.count++;
        }
        if (!slot && !kvr_table_insert(&lru->places, hashes[i], node)) {
            return false;
        }
        nodes[node].hash = hashes[i];
        link_node(nodes, node, newer);
        newer = node;
    }
    return true;
}

void kvr_lru_free(kvr_lru *lru) {
    kvr_table_free(&lru->places);
    free(lru->nodes.items);
    *lru = (kvr_lru){.capacity = lru->capacity};
}
