#include "support/scene.h"

#include "core/base/hash.h"
#include "core/base/text.h"

chain make_chain(uint32_t seed) {
    chain blocks;
    for (uint32_t i = 0; i < SCENE_TOKENS; i++) {
        blocks.tokens[i] = seed * SCENE_TOKENS + i;
        blocks.hashes[i / SCENE_BLOCK] = kvr_hash_pair(seed, i);
    }
    return blocks;
}

kvr_event removed(const chain *blocks, uint32_t first, uint32_t count) {
    return (kvr_event){
        .type = KVR_EVENT_REMOVED, .hashes = blocks->hashes + first, .hash_count = count};
}

kvr_event stored(const chain *blocks, uint32_t first, uint32_t count) {
    kvr_event event = removed(blocks, first, count);
    event.type = KVR_EVENT_STORED;
    event.has_parent = first > 0;
    event.parent = first > 0 ? blocks->hashes[first - 1] : 0;
    event.tokens = blocks->tokens + (size_t)first * SCENE_BLOCK;
    event.token_count = count * SCENE_BLOCK;
    event.block_size = SCENE_BLOCK;
    return event;
}

kvr_event on_medium(const char *medium, kvr_event event) {
    event.medium = kvr_text_of(medium);
    return event;
}

kvr_event with_salt(const char *salt, kvr_event event) {
    event.cache_salt = kvr_text_of(salt);
    return event;
}

kvr_event in_group(uint32_t group_idx, const char *kind, uint32_t window, kvr_event event) {
    event.has_group = true;
    event.group_idx = group_idx;
    event.kind = kvr_text_of(kind);
    event.sliding_window = window;
    return event;
}

kvr_request request_for(const chain *blocks, uint32_t tokens) {
    return (kvr_request){.model = kvr_text_of("m"),
                         .prompt = {.tokens = blocks->tokens, .token_count = tokens}};
}

kvr_worker *add_worker(kvr_router *router, uint64_t instance_id, const kvr_worker_config *config) {
    kvr_worker_config whole = config ? *config : (kvr_worker_config){0};
    whole.instance_id = instance_id;
    whole.model = kvr_text_of("m");
    kvr_worker *worker = NULL;
    kvr_router_add_worker(router, &whole, &worker, NULL);
    return worker;
}

uint32_t credited(kvr_router *router, const kvr_worker *worker, kvr_request request,
                  kvr_tier tier) {
    const kvr_overlap *overlaps = NULL;
    uint32_t count = 0;
    kvr_router_query(router, &request, &overlaps, &count);
    for (uint32_t i = 0; i < count; i++) {
        if (overlaps[i].worker == worker) {
            return overlaps[i].tokens[tier];
        }
    }
    return 0;
}

bool write_to_buf(void *buf, const void *data, size_t size) {
    kvr_buf_add(buf, data, size);
    return !((kvr_buf *)buf)->failed;
}

void log_to_buf(void *buf, kvr_log_level level, const char *message) {
    (void)level;
    if (buf) {
        kvr_buf_printf(buf, "%s\n", message);
    }
}

bool save_step(kvr_saving *saving, kvr_buf *out) {
    kvr_text piece;
    bool more = false;
    out->failed |= kvr_saving_next(saving, &piece, &more) != KVR_OK;
    kvr_buf_add(out, piece.data, piece.size);
    return more;
}
