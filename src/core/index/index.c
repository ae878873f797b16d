/* index.c: the index as a whole, and its entry points for callers that skip admission. */
#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "core/index/change.h"
#include "core/index/match.h"

kvr_index *kvr_index_new(uint64_t max_bytes) {
    kvr_index *index = calloc(1, sizeof *index);
    kvr_matcher *matcher = kvr_matcher_new();
    if (!index || !matcher) {
        free(index);
        kvr_matcher_free(matcher);
        return NULL;
    }
    index->shared.identities.tree = &index->shared.tree;
    index->matcher = matcher;
    index->query = 1;
    index->max_bytes = max_bytes > 0 ? max_bytes : UINT64_MAX;
    index->next_expiry_s = INFINITY;
    return index;
}

void kvr_index_free(kvr_index *index) {
    if (!index) {
        return;
    }
    while (index->ranks.first) {
        kvr_index_remove_rank(index, KVR_OWNER(index->ranks.first, kvr_rank, link));
    }
    while (kvr_index_shared_sweep(&index->shared)) {
    }
    free(index->shared.lanes.items);
    kvr_matcher_free(index->matcher);
    free(index);
}

static kvr_status apply_one(kvr_index *index, kvr_rank *rank, kvr_change change) {
    kvr_text medium = change.event->medium;
    if (!kvr_medium_tier(medium, &change.tier)) {
        medium.size = KVR_MIN(medium.size, 64);
        kvr_log_limited(&index->medium_warning, index->now_s, KVR_LOG_WARN,
                        "the index refused an event on the unknown medium '%.*s'; pass only media "
                        "that kvr_medium_tier knows",
                        KVR_TEXT_ARG(medium));
        return KVR_EMEDIUM;
    }
    bool is_store = change.action == KVR_DO_STORE;
    if (change.event->type != (is_store ? KVR_EVENT_STORED : KVR_EVENT_REMOVED) ||
        change.rule > KVR_GROUP_IGNORE) {
        return KVR_EINVAL;
    }
    if (kvr_event_error(change.event)) {
        if (!is_store) { /* there is no telling which blocks went */
            kvr_index_empty(index, rank);
        }
        return KVR_EINVAL;
    }
    uint64_t shed_before = index->shed_blocks;
    kvr_rank_apply(rank, &change, 1);
    return index->shed_blocks == shed_before ? KVR_OK : KVR_ENOMEM;
}

kvr_status kvr_index_store(kvr_index *index, kvr_rank *rank, const kvr_event *event,
                           kvr_group_rule rule) {
    return apply_one(index, rank, (kvr_change){event, KVR_DO_STORE, .rule = rule});
}

kvr_status kvr_index_remove(kvr_index *index, kvr_rank *rank, const kvr_event *event) {
    return apply_one(index, rank, (kvr_change){.event = event, .action = KVR_DO_REMOVE});
}

bool kvr_index_tick(kvr_index *index, double now_s) {
    kvr_index_set_time(index, now_s);
    if (index->next_expiry_s <= now_s) {
        index->next_expiry_s = INFINITY;
        for (kvr_link *link = index->ranks.first; link; link = link->next) {
            double due_s = kvr_rank_expire(KVR_OWNER(link, kvr_rank, link));
            index->next_expiry_s = KVR_MIN(index->next_expiry_s, due_s);
        }
    }
    bool regrouping = kvr_identities_regroup(&index->shared.identities);
    return kvr_index_shared_sweep(&index->shared) || regrouping;
}

void kvr_index_get_stats(const kvr_index *index, kvr_index_stats *stats) {
    *stats = (kvr_index_stats){.runs = index->shared.tree.node_count,
                               .bytes = kvr_index_shared_bytes(&index->shared),
                               .shed_blocks = index->shed_blocks};
    for (kvr_link *link = index->ranks.first; link; link = link->next) {
        kvr_rank_count_blocks(KVR_OWNER(link, kvr_rank, link), stats->blocks);
    }
}
