#include "core/base/tally.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/text.h"

enum { REASON_BYTES = 64 };

static kvr_refusal *find(const kvr_tally *tally, kvr_text reason) {
    for (size_t i = 0; i < tally->count; i++) {
        if (kvr_text_is(reason, tally->items[i].reason)) {
            return &tally->items[i];
        }
    }
    return NULL;
}

const kvr_refusal *kvr_tally_add(kvr_tally *tally, const char *reason) {
    kvr_text name = kvr_text_truncate(kvr_text_of(reason), REASON_BYTES);
    kvr_refusal *row = find(tally, name);
    if (!row && tally->count >= KVR_MAX_REASONS) {
        name = kvr_text_of("other");
        row = find(tally, name);
    }
    if (!row) {
        char *copy = kvr_text_dup(name);
        if (!copy || !KVR_PUSH(*tally, (kvr_refusal){copy, 0})) {
            free(copy);
            return NULL;
        }
        row = &tally->items[tally->count - 1];
    }
    row->count++;
    return row;
}

void kvr_tally_free(kvr_tally *tally) {
    for (size_t i = 0; i < tally->count; i++) {
        free((void *)tally->items[i].reason);
    }
    free(tally->items);
    *tally = (kvr_tally){0};
}
