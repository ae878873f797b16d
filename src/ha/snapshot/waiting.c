#include "ha/snapshot/waiting.h"

#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/table.h"
#include "io/loop/task.h"

static const double CLAIM_WAIT_S = 120;
static const double PINNED_POLL_S = 0.1;

/* Returning hundreds of megabytes to the kernel at once would hold the loop up. */
enum { FREE_STEP_BYTES = 4 << 20 };

typedef struct {
    kvr_snapshot snapshot;
    kvr_buf bytes;
} adopted_snapshot;

struct kvr_waiting {
    kvr_task expiry;
    kvr_task learning;
    kvr_router *router;
    kvr_restoring *restoring; /* of the learned prompts of `adopted[restored]` */
    size_t restored;
    KVR_ARRAY(adopted_snapshot) adopted;
    KVR_ARRAY(kvr_waiting_rank) ranks; /* zeroed once claimed */
    kvr_table places;                  /* from a rank's key to its place there, plus 1 */
    size_t pins;
    uint64_t unclaimed;
};

static uint64_t key_of(const kvr_saved_rank *saved) {
    return kvr_hash_pair(saved->fingerprint.instance_id, saved->fingerprint.dp_rank);
}

static void free_last_adopted(kvr_waiting *waiting) {
    adopted_snapshot *last = &waiting->adopted.items[--waiting->adopted.count];
    waiting->restored = KVR_MIN(waiting->restored, waiting->adopted.count);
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

bool kvr_waiting_is_restoring(const kvr_waiting *waiting) {
    return waiting->restored < waiting->adopted.count;
}

static bool restore_learned(void *context, double now_s) {
    (void)now_s;
    kvr_waiting *waiting = context;
    kvr_text saved = waiting->adopted.items[waiting->restored].snapshot.learned;
    if (saved.size > 0 && !waiting->restoring) {
        waiting->restoring = kvr_restoring_new_learned(waiting->router, saved);
    }
    if (waiting->restoring && kvr_restoring_step(waiting->restoring)) {
        return true;
    }
    kvr_error error;
    if (saved.size > 0 && kvr_restoring_finish(waiting->restoring, NULL, &error) != KVR_OK) {
        kvr_log(KVR_LOG_WARN, "some saved prompts must be learned again: %s", error.message);
    }
    kvr_restoring_free(waiting->restoring);
    waiting->restoring = NULL;
    waiting->restored++;
    return kvr_waiting_is_restoring(waiting);
}

static bool expire(void *context, double now_s) {
    (void)now_s;
    kvr_waiting *waiting = context;
    if (waiting->pins > 0 || kvr_waiting_is_restoring(waiting)) {
        kvr_task_wake_in(&waiting->expiry, PINNED_POLL_S);
        return false;
    }
    if (waiting->places.count > 0) {
        kvr_log(KVR_LOG_INFO, "dropped %zu saved ranks that no worker has claimed",
                waiting->places.count);
        waiting->unclaimed += waiting->places.count;
    }
    waiting->ranks.count = 0;
    kvr_table_free(&waiting->places);
    if (waiting->adopted.count > 0) {
        if (!shrink(&waiting->adopted.items[waiting->adopted.count - 1].bytes)) {
            free_last_adopted(waiting);
        }
    }
    return waiting->adopted.count > 0;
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
    bool ok = KVR_PUSH(waiting->adopted, (adopted_snapshot){*snapshot, *bytes});
    if (ok) {
        for (size_t i = 0; ok && i < snapshot->ranks.count; i++) {
            ok = add(waiting, (kvr_waiting_rank){&snapshot->ranks.items[i], overlap_s});
        }
        *snapshot = (kvr_snapshot){0};
        *bytes = (kvr_buf){0};
        kvr_task_wake(&waiting->learning);
    }
    if (!ok) {
        kvr_log(KVR_LOG_WARN, "out of memory: some saved ranks start empty");
    }
    kvr_snapshot_free(snapshot);
    kvr_buf_free(bytes);
    kvr_task_cancel(&waiting->expiry);
    kvr_task_wake_in(&waiting->expiry, waiting->places.count > 0 ? CLAIM_WAIT_S : 0);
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
        kvr_task_wake(&waiting->expiry);
    }
}

uint64_t kvr_waiting_unclaimed(const kvr_waiting *waiting) {
    return waiting->unclaimed;
}

kvr_waiting *kvr_waiting_new(struct event_base *base, kvr_router *router) {
    kvr_waiting *waiting = malloc(sizeof *waiting);
    if (waiting) {
        *waiting = (kvr_waiting){.expiry = {base, expire, .context = waiting},
                                 .learning = {base, restore_learned, .context = waiting},
                                 .router = router};
    }
    return waiting;
}

void kvr_waiting_free(kvr_waiting *waiting) {
    if (!waiting) {
        return;
    }
    kvr_task_cancel(&waiting->expiry);
    kvr_task_cancel(&waiting->learning);
    kvr_restoring_free(waiting->restoring);
    while (waiting->adopted.count > 0) {
        free_last_adopted(waiting);
    }
    free(waiting->adopted.items);
    free(waiting->ranks.items);
    kvr_table_free(&waiting->places);
    free(waiting);
}
