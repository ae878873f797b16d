#include "core/index/saved.h"

#include <stdlib.h>

#include "core/base/bounds.h"

enum { STEP_PINS = 16384 };

void kvr_node_write(kvr_buf *out, const kvr_tree *tree, kvr_block_ref address) {
    const kvr_node *node = kvr_tree_node(tree, address);
    bool top = node->start == 0;
    kvr_put_uint(out, KVR_TAG_NODE, 1);
    kvr_put_uint(out, address, 4);
    kvr_put_uint(out, top ? 0 : node->parent, 4);
    kvr_put_uint(out, node->shape, 4);
    kvr_put_uint(out, node->length, 1);
    for (uint32_t i = 0; i < node->length; i++) {
        kvr_put_uint(out, node->hashes[i], 8);
    }
    if (top) {
        kvr_put_text(out, node->identity->lora_name);
        kvr_put_text(out, node->identity->cache_salt);
    }
}

kvr_block_ref kvr_node_translate(const kvr_node_reader *reader, kvr_block_ref saved) {
    const kvr_slot *node = kvr_table_find(&reader->nodes, kvr_node_block(saved));
    return node && kvr_offset(saved) < node->extra
               ? reader->places.items[node->value - 1 + kvr_offset(saved)]
               : KVR_NO_BLOCK;
}

static kvr_status add_blocks(kvr_node_reader *reader, kvr_block_ref parent, kvr_edge edge,
                             kvr_reader hashes) {
    if (!edge.identity || !KVR_RESERVE(reader->places, reader->places.count + KVR_NODE_BLOCKS)) {
        return KVR_ENOMEM;
    }
    while (hashes.rest.size > 0) {
        edge.hash = kvr_read_uint(&hashes, 8);
        edge.followers = (uint32_t)(hashes.rest.size / 8);
        parent = kvr_index_shared_add(reader->shared, parent, &edge);
        if (parent == KVR_NO_BLOCK) {
            return KVR_ENOMEM;
        }
        reader->places.items[reader->places.count++] = parent;
    }
    return KVR_OK;
}

kvr_status kvr_node_read(kvr_node_reader *reader, kvr_reader *in, kvr_model_tree *model_tree,
                         kvr_shape *shape) {
    kvr_block_ref saved = kvr_read_u32(in, 4);
    kvr_block_ref saved_parent = kvr_read_u32(in, 4);
    kvr_edge edge = {.shape = *shape = kvr_read_u32(in, 4)};
    uint32_t length = kvr_read_u32(in, 1);
    kvr_reader hashes = {.rest = kvr_read_bytes(in, (size_t)length * 8)};
    kvr_block_ref parent =
        saved_parent ? kvr_node_translate(reader, saved_parent) : model_tree->root;
    uint32_t tokens = kvr_shape_tokens(edge.shape);
    if (in->failed || parent == KVR_NO_BLOCK || length > KVR_NODE_BLOCKS || tokens == 0 ||
        tokens > KVR_MAX_BLOCK_TOKENS) {
        return KVR_EINVAL;
    }
    kvr_slot *node = kvr_table_insert(&reader->nodes, saved, 1);
    if (!node) {
        return KVR_ENOMEM;
    }
    node->value = (uint32_t)reader->places.count + 1;
    node->extra = length;
    if (saved_parent) {
        edge.identity = kvr_tree_node(&reader->shared->tree, parent)->identity;
        return add_blocks(reader, parent, edge, hashes);
    }
    kvr_identities *identities = &reader->shared->identities;
    kvr_text lora_name = kvr_read_text(in);
    edge.identity = kvr_identity_acquire(identities, model_tree, lora_name, kvr_read_text(in));
    kvr_status status = add_blocks(reader, parent, edge, hashes);
    if (edge.identity) {
        kvr_identity_release(identities, edge.identity);
    }
    return status;
}

bool kvr_node_reader_release(kvr_node_reader *reader) {
    for (size_t left = KVR_MIN(STEP_PINS, reader->places.count); left > 0; left--) {
        kvr_index_shared_unpin(reader->shared, reader->places.items[--reader->places.count]);
    }
    return reader->places.count > 0;
}

void kvr_node_reader_free(kvr_node_reader *reader) {
    while (kvr_node_reader_release(reader)) {
    }
    free(reader->places.items);
    kvr_table_free(&reader->nodes);
    *reader = (kvr_node_reader){0};
}
