/* buckets.h: the token buckets behind kvroute.take. A router owns them, so they outlive its
 * policies. Zeroed, the set is empty. */
#ifndef KVR_CORE_POLICY_BUCKETS_H
#define KVR_CORE_POLICY_BUCKETS_H

#include "core/base/list.h"
#include "core/base/log.h"
#include "core/base/table.h"

enum { KVR_MAX_TOKEN_BUCKETS = 1 << 18 };

typedef struct {
    kvr_table by_key;
    kvr_list by_use; /* least recently used first */
    uint64_t evicted;
    kvr_limiter eviction_warning;
} kvr_token_buckets;

typedef struct {
    uint64_t key;
    double amount;
    double per_s;
    double burst;
} kvr_draw;

/* Returns 0 if the bucket holds the amount, which it then takes unless `peek`. Otherwise it takes
 * nothing, and returns the seconds until it would, which may be infinite. A new bucket is full. */
double kvr_token_buckets_take(kvr_token_buckets *all, const kvr_draw *draw, double now_s,
                              bool peek);

void kvr_token_buckets_free(kvr_token_buckets *all);

#endif
