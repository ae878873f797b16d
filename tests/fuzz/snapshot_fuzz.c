/* Reads the input as a snapshot, with its checksum put right, and as one rank's saved cache. What
 * is restored must take queries and events, be saved again, and leave nothing behind. */
#include <stdlib.h>

#include "core/base/text.h"
#include "ha/snapshot/snapshot.h"
#include "support/scene.h"

enum { CHECKSUM_BYTES = 8, INDEX_BYTES = 256 << 20 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const uint32_t TOKENS[] = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12,
                                  13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24};

static void require(bool condition) {
    if (!condition) {
        abort();
    }
}

/* Returns a digest of the answer. */
static uint64_t ask(kvr_router *router) {
    kvr_request request = {.model = kvr_text_of("m"),
                           .prompt = {.tokens = TOKENS, .token_count = KVR_COUNT(TOKENS)}};
    const kvr_overlap *overlaps;
    uint32_t count;
    uint64_t digest = 0;
    require(kvr_router_query(router, &request, &overlaps, &count) == KVR_OK);
    for (uint32_t i = 0; i < count; i++) {
        require(overlaps[i].tokens[KVR_TIER_EXTERNAL] <= KVR_COUNT(TOKENS));
        digest = kvr_hash(overlaps[i].tokens, sizeof overlaps[i].tokens, digest);
    }
    return digest;
}

/* The hashes are among the seeds'. */
static void apply_events(kvr_worker *worker) {
    static const uint64_t HASHES[] = {100, 101, 102, 200, 900, 899, 300};
    kvr_event events[] = {
        {KVR_EVENT_STORED, 2, HASHES + 4, .has_parent = true, .parent = 102, .tokens = TOKENS + 12,
         .token_count = 8, .block_size = 4},
        {KVR_EVENT_STORED, 3, HASHES, .medium = kvr_text_of("DISK")},
        {KVR_EVENT_REMOVED, KVR_COUNT(HASHES) - 1, .hashes = HASHES + 1},
    };
    kvr_worker_apply(worker, &(kvr_batch){.events = events, .event_count = KVR_COUNT(events)},
                     NULL);
}

static void use(kvr_router *router, kvr_worker *worker) {
    kvr_buf saved = {0};
    ask(router);
    require(kvr_worker_save(worker, write_to_buf, &saved) == KVR_OK);
    require(kvr_worker_restore(worker, saved.data, saved.size, 0, NULL) == KVR_OK);
    apply_events(worker);
    ask(router);
    kvr_buf_free(&saved);
}

static void restore(kvr_text cache, const kvr_rank_options *options) {
    static kvr_router *router;
    if (!router) {
        kvr_log_set_sink(log_to_buf, NULL);
        router = kvr_router_new(&(kvr_router_options){.index_bytes = INDEX_BYTES});
    }
    kvr_worker *worker;
    kvr_worker_config config = {.model = kvr_text_of("m"), .options = *options};
    if (kvr_router_add_worker(router, &config, &worker, NULL) != KVR_OK) {
        return;
    }
    if (kvr_worker_restore(worker, cache.data, cache.size, 0, NULL) == KVR_OK) {
        use(router, worker);
    } else {
        require(ask(router) == 0);
    }
    kvr_router_remove_worker(router, worker);
    while (kvr_router_tick(router, 0)) {
    }
    kvr_router_stats stats;
    kvr_router_get_stats(router, &stats);
    require(stats.worker_count == 0 && stats.index.runs == 0);
    for (size_t tier = 0; tier < KVR_TIER_COUNT; tier++) {
        require(stats.index.blocks[tier] == 0);
    }
}

static void read_container(kvr_text bytes) {
    kvr_snapshot snapshot;
    if (kvr_snapshot_read(&snapshot, bytes, NULL) == KVR_OK) {
        for (size_t i = 0; i < snapshot.ranks.count; i++) {
            restore(snapshot.ranks.items[i].cache, &snapshot.ranks.items[i].fingerprint.options);
        }
        kvr_snapshot_free(&snapshot);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kvr_text input = {(const char *)data, size};
    if (size <= CHECKSUM_BYTES || data[0] != 'K') {
        read_container(input);
        restore(input, &(kvr_rank_options){0});
        return 0;
    }
    char *mended = malloc(size); /* exactly, so that a read past its end shows */
    kvr_buf checksum = {0};
    kvr_snapshot_put_checksum(&checksum, kvr_hash(data, size - CHECKSUM_BYTES, 0));
    require(mended && !checksum.failed);
    memcpy(mended, data, size);
    memcpy(mended + size - CHECKSUM_BYTES, checksum.data, CHECKSUM_BYTES);
    read_container((kvr_text){mended, size});
    kvr_buf_free(&checksum);
    free(mended);
    return 0;
}
