/* caches.c: what a worker's caller knows of its cache, and no event says. */
#include "core/index/shared_tier.h"
#include "core/router/roster.h"
#include "core/router/worker.h"

void kvr_worker_forget_adapter(kvr_worker *worker, kvr_text lora_name) {
    for (size_t at = 0; at <= worker->feeds.count; at++) {
        kvr_worker *fed =
            at == 0 ? worker : kvr_roster_sibling(worker, worker->feeds.items[at - 1]);
        if (fed) {
            kvr_rank_forget_adapter(fed->rank, lora_name);
            kvr_worker_void_guesses(fed);
        }
    }
}

kvr_status kvr_worker_set_store(kvr_worker *worker, kvr_text name, kvr_tier tier) {
    if (name.size == 0) {
        kvr_rank_leave_tier(worker->rank);
        return KVR_OK;
    }
    if (tier == KVR_TIER_GPU || (uint32_t)tier >= KVR_TIER_COUNT) {
        return KVR_EINVAL;
    }
    worker->rank->unproved = &worker->hidden;
    return kvr_rank_share_tier(worker->rank, name, tier) ? KVR_OK : KVR_ENOMEM;
}
