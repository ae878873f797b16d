#include "ha/snapshot/waiting.h"

#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/table.h"
#include "core/base/timer.h"

static const double CLAIM_WAIT_S = 120;
static const double PINNED_POLL_S = 0.1;

/* Returning hundreds of megabytes to the kernel at once would hold the loop up. */
enum { FREE_STEP_BYTES = 4 << 20 };

typedef struct {
    kvr_snapshot snapshot;
    kvr_buf bytes;
} stock;

struct kvr_waiting {
    struct event *expiry;
    KVR_ARRAY(stock) stocks;
    KVR_ARRAY(kvr_waiting_rank) ranks; /* zeroed once claimed */
    kvr_table places;                  /* from a rank's key to its place there, plus 1 */
    size_t pins;
    uint64_t unclaimed;
};

static uint64_t key_of(const kvr_saved_rank *saved) {
    return kvr_hash_pair(saved->subject.instance_id, saved->subject.dp_rank);
}

static void free_last_stock(kvr_waiting *waiting) {
    stock *last = &waiting->stocks.items[--waiting->stocks.count];
    kvr_snapshot_free(&last->snapshot);
    kvr_buf_free(&last->bytes);
}

/* False if it is small already. */
static bool shrink(kvr_buf *bytes) {
    size_t size = bytes->size - KVR_MIN(bytes->size, (size_t)FREE_STEP_BYTES);
    char *rest = size > 0 ? realloc(bytes->data, size) : NULL;
    if (rest) {
        *bytes = (kvr_buf){rest, size, .capacity = size};
    }
    return rest != NULL;
}

static void on_expiry(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_waiting *waiting = context;
    if (waiting->pins > 0) {
        kvr_timer_set(waiting->expiry, PINNED_POLL_S);
        return;
    }
    if (waiting->places.count > 0) {
        kvr_log(KVR_LOG_INFO, "dropped %zu saved ranks that no worker has claimed",
                waiting->places.count);
        waiting->unclaimed += waiting->places.count;
    }
    waiting->ranks.count = 0;
    kvr_table_free(&waiting->places);
    if (waiting->stocks.count > 0) {
        if (!shrink(&waiting->stocks.items[waiting->stocks.count - 1].bytes)) {
            free_last_stock(waiting);
        }
        kvr_timer_set(waiting->expiry, 0);
    }
}

static bool add(kvr_waiting *waiting, kvr_waiting_rank rank) {
    if (!KVR_PUSH(waiting->ranks, (kvr_waiting_rank){0})) {
        return false;
    }
    const kvr_slot *place =
        kvr_table_insert(&waiting->places, key_of(rank.saved), (uint32_t)waiting->ranks.count);
    if (place) {
        waiting->ranks.items[place->value - 1] = rank;
    }
    return place != NULL;
}

void kvr_waiting_adopt(kvr_waiting *waiting, kvr_snapshot *snapshot, kvr_buf *bytes,
                       double overlap_s) {
    bool ok = KVR_PUSH(waiting->stocks, (stock){*snapshot, *bytes});
    if (ok) {
        for (size_t i = 0; ok && i < snapshot->ranks.count; i++) {
            ok = add(waiting, (kvr_waiting_rank){&snapshot->ranks.items[i], overlap_s});
        }
        *snapshot = (kvr_snapshot){0};
        *bytes = (kvr_buf){0};
    }
    if (!ok) {
        kvr_log(KVR_LOG_WARN, "out of memory: some saved ranks start empty");
    }
    kvr_snapshot_free(snapshot);
    kvr_buf_free(bytes);
    kvr_timer_set(waiting->expiry, waiting->places.count > 0 ? CLAIM_WAIT_S : 0);
}

kvr_waiting_rank kvr_waiting_find(const kvr_waiting *waiting, uint64_t instance_id,
                                  uint32_t dp_rank) {
    const kvr_slot *place = kvr_table_find(&waiting->places, kvr_hash_pair(instance_id, dp_rank));
    return place ? waiting->ranks.items[place->value - 1] : (kvr_waiting_rank){0};
}

kvr_waiting_rank kvr_waiting_next(const kvr_waiting *waiting, size_t *cursor) {
    kvr_waiting_rank rank = {0};
    while (!rank.saved && *cursor < waiting->ranks.count) {
        rank = waiting->ranks.items[(*cursor)++];
    }
    return rank;
}

void kvr_waiting_pin(kvr_waiting *waiting, bool pinned) {
    waiting->pins = pinned ? waiting->pins + 1 : waiting->pins - 1;
}

void kvr_waiting_remove(kvr_waiting *waiting, const kvr_saved_rank *saved) {
    kvr_slot *place = kvr_table_find(&waiting->places, key_of(saved));
    if (place) {
        waiting->ranks.items[place->value - 1] = (kvr_waiting_rank){0};
        kvr_table_remove(&waiting->places, place);
    }
    if (waiting->places.count == 0) {
        kvr_timer_set(waiting->expiry, 0);
    }
}

uint64_t kvr_waiting_unclaimed(const kvr_waiting *waiting) {
    return waiting->unclaimed;
}

kvr_waiting *kvr_waiting_new(struct event_base *base) {
    kvr_waiting *waiting = malloc(sizeof *waiting);
    struct event *expiry = waiting ? evtimer_new(base, on_expiry, waiting) : NULL;
    if (!expiry) {
        free(waiting);
        return NULL;
    }
    *waiting = (kvr_waiting){.expiry = expiry};
    return waiting;
}

void kvr_waiting_free(kvr_waiting *waiting) {
    if (!waiting) {
        return;
    }
    while (waiting->stocks.count > 0) {
        free_last_stock(waiting);
    }
    free(waiting->stocks.items);
    free(waiting->ranks.items);
    kvr_table_free(&waiting->places);
    event_free(waiting->expiry);
    free(waiting);
}
