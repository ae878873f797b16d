#include "core/relay/output.h"

#include <endian.h>
#include <stdlib.h>

#include "core/base/text.h"

enum { KEEP_BYTES = 8 << 20, ARRAY32_TAG = 0xdd };

void kvr_output_free(kvr_output *output) {
    kvr_arena_reset(&output->arena, 0);
    free(output->events.items);
    *output = (kvr_output){0};
}

void kvr_output_reset(kvr_output *output) {
    if (output->events.capacity > KEEP_BYTES / sizeof(kvr_event)) {
        kvr_output_free(output);
    }
    kvr_arena_reset(&output->arena, KEEP_BYTES);
    output->events.count = 0;
    output->failed = false;
}

void *kvr_output_take(kvr_output *output, size_t count, size_t item_size) {
    void *memory = kvr_arena_take(&output->arena, count * item_size);
    output->failed = output->failed || !memory;
    return memory;
}

/* Every name for the device tier leaves as the one that all consumers know. */
static void add(kvr_output *output, kvr_event event) {
    event.medium = kvr_text_of("GPU");
    event.locality = (kvr_text){0};
    output->failed = !KVR_PUSH(output->events, event) || output->failed;
}

void kvr_output_removal(kvr_output *output, const uint64_t *hashes, uint32_t count,
                        uint32_t group_code) {
    if (count > 0) {
        add(output, (kvr_event){.type = KVR_EVENT_REMOVED,
                                .hashes = hashes,
                                .hash_count = count,
                                .has_group = group_code > 0,
                                .group_idx = group_code > 0 ? group_code - 1 : 0});
    }
}

/* ---- Cutting a store ----------------------------------------------------------------------- */

kvr_cutter kvr_cutter_of(const kvr_event *event) {
    kvr_cutter cutter = {.event = event,
                         .keys = kvr_cursor_over(event->extra_keys.data, event->extra_keys.size)};
    kvr_item list = kvr_cursor_next(&cutter.keys);
    cutter.key_count = list.type == KVR_ITEM_ARRAY ? list.size : 0;
    return cutter;
}

static kvr_text cut_keys(kvr_output *output, kvr_cutter *cutter, uint32_t start, uint32_t end) {
    if (end > cutter->key_count) {
        return (kvr_text){0};
    }
    kvr_cursor_skip(&cutter->keys, start - cutter->keys_read);
    const uint8_t *first = cutter->keys.at;
    kvr_cursor_skip(&cutter->keys, end - start);
    cutter->keys_read = end;
    size_t size = (size_t)(cutter->keys.at - first);
    uint32_t count = htobe32(end - start);
    uint8_t *list = kvr_output_take(output, 1 + sizeof count + size, 1);
    if (!list || cutter->keys.error) {
        return (kvr_text){0};
    }
    list[0] = ARRAY32_TAG;
    memcpy(list + 1, &count, sizeof count);
    memcpy(list + 1 + sizeof count, first, size);
    return (kvr_text){(const char *)list, 1 + sizeof count + size};
}

static void cut_lookahead(kvr_output *output, kvr_event *run, uint32_t start) {
    uint32_t *ends = kvr_output_take(output, run->hash_count, sizeof *ends);
    uint32_t skipped = start > 0 ? run->lookahead_ends[start - 1] : 0;
    for (uint32_t i = 0; ends && i < run->hash_count; i++) {
        ends[i] = run->lookahead_ends[start + i] - skipped;
    }
    run->lookahead_ends = ends;
    run->lookahead += skipped;
}

/* A sparse store does not say which tokens are whose. Its first run keeps them all, and any later
 * run has none, so that no store is ever sent more than once over. */
static void cut_tokens(kvr_cutter *cutter, kvr_event *run, uint32_t start) {
    const kvr_event *whole = cutter->event;
    if (whole->token_count == 0 ||
        whole->token_count != (uint64_t)whole->hash_count * whole->block_size) {
        run->token_count = cutter->was_cut ? 0 : whole->token_count;
        return;
    }
    size_t skipped = (size_t)start * whole->block_size;
    run->tokens += skipped;
    run->wide_tokens = whole->wide_tokens ? whole->wide_tokens + skipped : NULL;
    run->token_count = run->hash_count * whole->block_size;
    if (start > 0) {
        run->has_parent = true;
        run->parent = whole->hashes[start - 1];
    }
}

void kvr_output_store(kvr_output *output, kvr_cutter *cutter, uint32_t start, uint32_t end) {
    const kvr_event *whole = cutter->event;
    kvr_event run = *whole;
    if (end - start < whole->hash_count) {
        uint32_t first_opaque = KVR_MAX(whole->hash_count - whole->opaque_count, start);
        run.hashes += start;
        run.hash_count = end - start;
        run.opaque_count = end - KVR_MIN(first_opaque, end);
        run.extra_keys = cut_keys(output, cutter, start, end);
        cut_tokens(cutter, &run, start);
        if (run.lookahead_ends) {
            cut_lookahead(output, &run, start);
        }
        cutter->was_cut = true;
    }
    add(output, run);
}
