#include "fleet/events/backlog.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/sorted.h"

static kvr_kept **slot(const kvr_backlog *backlog, size_t position) {
    return &backlog->ring[(backlog->first + position) & (backlog->capacity - 1)];
}

static bool grow(kvr_backlog *backlog) {
    size_t capacity = backlog->capacity > 0 ? 2 * backlog->capacity : 16;
    kvr_kept **ring = malloc(capacity * sizeof *ring);
    if (!ring) {
        return false;
    }
    for (size_t i = 0; i < backlog->count; i++) {
        ring[i] = *slot(backlog, i);
    }
    free(backlog->ring);
    backlog->ring = ring;
    backlog->capacity = capacity;
    backlog->first = 0;
    return true;
}

bool kvr_backlog_add(kvr_backlog *backlog, uint64_t seq, kvr_text payload) {
    while (backlog->count > 0 && (backlog->count >= backlog->max_count ||
                                  backlog->bytes + payload.size > backlog->max_bytes)) {
        free(kvr_backlog_take(backlog));
    }
    bool has_slot = backlog->count < backlog->capacity || grow(backlog);
    kvr_kept *kept = has_slot ? malloc(sizeof *kept + payload.size) : NULL;
    if (!kept) {
        return false;
    }
    kept->seq = seq;
    kept->size = payload.size;
    if (payload.size > 0) {
        memcpy(kept->data, payload.data, payload.size);
    }
    *slot(backlog, backlog->count++) = kept;
    backlog->bytes += payload.size;
    return true;
}

const kvr_kept *kvr_backlog_from(const kvr_backlog *backlog, uint64_t seq) {
    KVR_LOWER_BOUND(at, backlog->count, (*slot(backlog, at))->seq < seq);
    return at < backlog->count ? *slot(backlog, at) : NULL;
}

kvr_kept *kvr_backlog_take(kvr_backlog *backlog) {
    kvr_kept *kept = *slot(backlog, 0);
    backlog->first++;
    backlog->count--;
    backlog->bytes -= kept->size;
    return kept;
}

void kvr_backlog_clear(kvr_backlog *backlog) {
    for (size_t i = 0; i < backlog->count; i++) {
        free(*slot(backlog, i));
    }
    free(backlog->ring);
    *backlog = (kvr_backlog){.max_count = backlog->max_count, .max_bytes = backlog->max_bytes};
}
