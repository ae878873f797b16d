#include "support/traffic.h"

#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/hash.h"
#include "core/base/text.h"

enum { BLOCK_TOKENS = 16, WINDOW_TOKENS = 1024, STATE_BLOCKS = 32, VOCABULARY = 128000 };

struct traffic {
    traffic_model model;
    uint32_t block_size;
    kvr_encoder *encoder;
    KVR_ARRAY(kvr_event) events;
    uint32_t tokens[TRAFFIC_PROMPT_TOKENS];
    uint64_t new_hashes[TRAFFIC_PROMPT_TOKENS];
    uint64_t old_hashes[TRAFFIC_PROMPT_TOKENS];
};

static void must(bool ok) {
    if (!ok) {
        abort();
    }
}

traffic *traffic_new(traffic_model model) {
    traffic *fleet = calloc(1, sizeof *fleet);
    must(fleet);
    fleet->model = model;
    fleet->block_size = model == TRAFFIC_PAGES ? 1 : BLOCK_TOKENS;
    fleet->encoder = kvr_encoder_new(KVR_ENCODING_MAP);
    must(fleet->encoder);
    return fleet;
}

void traffic_free(traffic *fleet) {
    kvr_encoder_free(fleet->encoder);
    free(fleet->events.items);
    free(fleet);
}

uint32_t traffic_prompt_blocks(const traffic *fleet) {
    return (TRAFFIC_PROMPT_TOKENS - TRAFFIC_SYSTEM_TOKENS) / fleet->block_size;
}

static uint64_t draw(uint64_t number, uint32_t position) {
    return kvr_hash_pair(position < TRAFFIC_SYSTEM_TOKENS ? UINT64_MAX : number, position);
}

kvr_prompt traffic_prompt(traffic *fleet, uint64_t number) {
    for (uint32_t i = 0; i < TRAFFIC_PROMPT_TOKENS; i++) {
        fleet->tokens[i] = (uint32_t)(draw(number, i) % VOCABULARY);
    }
    return (kvr_prompt){.tokens = fleet->tokens, .token_count = TRAFFIC_PROMPT_TOKENS};
}

static void name_blocks(const traffic *fleet, uint64_t number, uint64_t *hashes) {
    for (uint32_t i = 0; i < TRAFFIC_PROMPT_TOKENS / fleet->block_size; i++) {
        hashes[i] = draw(number, i * fleet->block_size);
    }
}

static void add(traffic *fleet, kvr_event event) {
    must(KVR_PUSH(fleet->events, event));
}

static void add_removals(traffic *fleet, const char *medium, uint32_t group, uint32_t stride) {
    uint32_t first = TRAFFIC_SYSTEM_TOKENS / fleet->block_size;
    uint32_t count = fleet->model == TRAFFIC_PAGES ? TRAFFIC_SYSTEM_TOKENS : 1;
    for (uint32_t end = first + traffic_prompt_blocks(fleet); end > first; end -= stride * count) {
        add(fleet, (kvr_event){.type = KVR_EVENT_REMOVED,
                               .hashes = &fleet->old_hashes[end - count],
                               .hash_count = count,
                               .medium = kvr_text_of(medium),
                               .has_group = true,
                               .group_idx = group});
    }
}

static void evict(traffic *fleet, uint64_t number) {
    name_blocks(fleet, number, fleet->old_hashes);
    add_removals(fleet, "GPU", 0, 1);
    if (fleet->model == TRAFFIC_WINDOW || fleet->model == TRAFFIC_MAMBA) {
        add_removals(fleet, "GPU", 1, fleet->model == TRAFFIC_MAMBA ? STATE_BLOCKS : 1);
    } else if (fleet->model == TRAFFIC_HOST) {
        add_removals(fleet, "CPU", 0, 1);
    }
}

static void add_states(traffic *fleet, kvr_event dense) {
    for (uint32_t end = STATE_BLOCKS; end <= dense.hash_count; end += STATE_BLOCKS) {
        add(fleet, (kvr_event){.type = KVR_EVENT_STORED,
                               .hashes = &dense.hashes[end - 1],
                               .hash_count = 1,
                               .block_size = dense.block_size,
                               .medium = dense.medium,
                               .has_group = true,
                               .group_idx = 1,
                               .kind = kvr_text_of("mamba")});
    }
}

static void store(traffic *fleet, uint64_t number) {
    traffic_prompt(fleet, number);
    name_blocks(fleet, number, fleet->new_hashes);
    uint32_t hit = number < TRAFFIC_WORKERS ? 0 : TRAFFIC_SYSTEM_TOKENS;
    uint32_t first = hit / fleet->block_size;
    kvr_event event = {.type = KVR_EVENT_STORED,
                       .hashes = fleet->new_hashes + first,
                       .hash_count = (TRAFFIC_PROMPT_TOKENS - hit) / fleet->block_size,
                       .has_parent = first > 0,
                       .parent = first > 0 ? fleet->new_hashes[first - 1] : 0,
                       .tokens = fleet->tokens + hit,
                       .token_count = TRAFFIC_PROMPT_TOKENS - hit,
                       .block_size = fleet->block_size,
                       .medium = kvr_text_of("GPU"),
                       .has_group = true,
                       .kind = kvr_text_of("full_attention")};
    add(fleet, event);
    if (fleet->model == TRAFFIC_WINDOW) {
        event.group_idx = 1;
        event.kind = kvr_text_of("sliding_window");
        event.sliding_window = WINDOW_TOKENS;
        add(fleet, event);
    } else if (fleet->model == TRAFFIC_MAMBA) {
        add_states(fleet, event);
    } else if (fleet->model == TRAFFIC_HOST) {
        event.medium = kvr_text_of("CPU");
        event.has_parent = false;
        event.token_count = 0;
        add(fleet, event);
    }
}

static kvr_text encode(traffic *fleet) {
    kvr_batch batch = {.events = fleet->events.items, .event_count = (uint32_t)fleet->events.count};
    fleet->events.count = 0;
    kvr_text payload;
    must(kvr_encoder_encode(fleet->encoder, &batch, &payload) == KVR_OK);
    return payload;
}

kvr_text traffic_message(traffic *fleet, uint64_t number, uint64_t resident) {
    if (number >= resident) {
        evict(fleet, number - resident);
    }
    store(fleet, number);
    return encode(fleet);
}

kvr_text traffic_clear(traffic *fleet) {
    add(fleet, (kvr_event){.type = KVR_EVENT_CLEARED});
    return encode(fleet);
}
