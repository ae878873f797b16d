#include "core/policy/buckets.h"

#include <math.h>
#include <stdlib.h>

/* Keeps a client that waited exactly as long as it was told from failing by a rounding error. */
static const double TOLERANCE = 1e-9;

typedef struct {
    uint64_t key;
    kvr_link by_use;
    double level;
    double level_s; /* when it had that level */
    double full_s;  /* from then on it is the same as no bucket */
} token_bucket;

static token_bucket *least_used(const kvr_token_buckets *all) {
    return all->by_use.first ? KVR_OWNER(all->by_use.first, token_bucket, by_use) : NULL;
}

static void forget(kvr_token_buckets *all, token_bucket *bucket) {
    kvr_list_remove(&all->by_use, &bucket->by_use);
    kvr_table_delete(&all->by_key, bucket->key);
    free(bucket);
}

static void make_room(kvr_token_buckets *all, double now_s) {
    token_bucket *oldest = least_used(all);
    if (oldest && oldest->full_s <= now_s) {
        forget(all, oldest);
    } else if (oldest && all->by_key.count == KVR_MAX_TOKEN_BUCKETS) {
        forget(all, oldest);
        all->evicted++;
        kvr_log_limited(&all->eviction_warning, now_s, KVR_LOG_WARN,
                        "kvroute.take has %d buckets, so the least recently used one starts "
                        "afresh; do not key buckets by what clients can choose freely",
                        KVR_MAX_TOKEN_BUCKETS);
    }
}

static token_bucket *add(kvr_token_buckets *all, uint64_t key, double now_s) {
    make_room(all, now_s);
    token_bucket *bucket = malloc(sizeof *bucket);
    if (!bucket || !kvr_table_put(&all->by_key, key, bucket)) {
        free(bucket);
        return NULL;
    }
    bucket->key = key;
    kvr_list_append(&all->by_use, &bucket->by_use);
    return bucket;
}

double kvr_token_buckets_take(kvr_token_buckets *all, const kvr_draw *draw, double now_s,
                              bool peek) {
    token_bucket *bucket = kvr_table_get(&all->by_key, draw->key);
    double level = draw->burst;
    if (bucket) {
        level = fmin(level, bucket->level + (now_s - bucket->level_s) * draw->per_s);
    }
    if (bucket && !peek) { /* a refused caller counts as a user, or eviction would reward it */
        kvr_list_remove(&all->by_use, &bucket->by_use);
        kvr_list_append(&all->by_use, &bucket->by_use);
    }
    if (draw->amount > level + TOLERANCE) {
        return draw->amount > draw->burst ? INFINITY : (draw->amount - level) / draw->per_s;
    }
    if (peek || draw->amount == 0) {
        return 0;
    }
    bucket = bucket ? bucket : add(all, draw->key, now_s);
    if (!bucket) {
        return 1; /* out of memory: a limit that cannot be counted lets nothing through */
    }
    bucket->level = level - draw->amount;
    bucket->level_s = now_s;
    bucket->full_s = now_s + (draw->burst - bucket->level) / draw->per_s;
    return 0;
}

void kvr_token_buckets_free(kvr_token_buckets *all) {
    for (token_bucket *bucket; (bucket = least_used(all));) {
        forget(all, bucket);
    }
}
