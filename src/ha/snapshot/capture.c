#include "ha/snapshot/capture.h"

#include <stdlib.h>

#include "core/base/binary.h"
#include "fleet/events/source.h"
#include "ha/snapshot/registrations.h"

/* A cache is gathered before it is sent, as its record starts with its size. Small parts keep any
 * one step from having to move it. */
enum { PART_BYTES = KVR_MAX_CAPTURE_PIECE_BYTES / 2 };

typedef enum { WAITING_RANKS, LIVE_RANKS, LEARNED, CHECKSUM } stage;

struct kvr_capture {
    const kvr_snapshot_context *host;
    stage stage;
    size_t next_waiting;
    uint64_t instance_id; /* with the next: the first rank that has not been saved */
    uint64_t dp_rank;

    /* The record that is being gathered. */
    kvr_saving *saving;
    uint64_t breaks; /* of its stream, at the start */

    /* What is to be sent, in this order. */
    kvr_text sending;
    kvr_buf fields;
    kvr_text waiting_cache;
    KVR_ARRAY(kvr_buf) parts;
    size_t parts_sent;

    XXH3_state_t *checksum;
    bool failed;
};

static void drop_parts(kvr_capture *capture) {
    for (size_t i = 0; i < capture->parts.count; i++) {
        kvr_buf_free(&capture->parts.items[i]);
    }
    capture->parts.count = capture->parts_sent = 0;
}

/* ---- Ranks that have a source ---- */

static uint64_t breaks_of(const kvr_fleet_rank *rank) {
    kvr_source_status status;
    kvr_source_get_status(rank->source, &status);
    return status.counts.losses + status.counts.restarts;
}

static bool is_next(const kvr_capture *capture, const kvr_fleet_rank *rank) {
    return (rank->instance->id > capture->instance_id || rank->dp_rank >= capture->dp_rank) &&
           rank->source && kvr_source_position(rank->source)->next_seq > 0;
}

/* Instances and their ranks are sorted, so a rank is its own bookmark. */
static kvr_fleet_rank *next_rank(const kvr_capture *capture) {
    const kvr_fleet *fleet = capture->host->fleet;
    for (size_t low = kvr_fleet_position(fleet, capture->instance_id); low < kvr_fleet_count(fleet);
         low++) {
        const kvr_instance *instance = kvr_fleet_at(fleet, low);
        for (size_t i = 0; i < instance->ranks.count; i++) {
            if (is_next(capture, instance->ranks.items[i])) {
                return instance->ranks.items[i];
            }
        }
    }
    return NULL;
}

static void begin_rank(kvr_capture *capture, const kvr_fleet_rank *rank) {
    kvr_saved_rank saved;
    kvr_ranks_describe(rank, &saved);
    kvr_snapshot_put_rank(&capture->fields, &saved);
    capture->instance_id = rank->instance->id;
    capture->dp_rank = rank->dp_rank;
    capture->breaks = breaks_of(rank);
    capture->saving = kvr_saving_new(rank->worker);
    capture->failed = !capture->saving;
}

/* A rank that went or was emptied meanwhile has left only a part of itself, which is no use.
 * Returns false for such a one. */
static bool end_rank(kvr_capture *capture) {
    const kvr_fleet_rank *rank = next_rank(capture);
    bool whole = rank && rank->instance->id == capture->instance_id &&
                 rank->dp_rank == capture->dp_rank && breaks_of(rank) == capture->breaks;
    capture->dp_rank++;
    return whole;
}

/* ---- Records that are gathered ---- */

static void begin_learned(kvr_capture *capture) {
    kvr_learning_stats stats;
    kvr_router_get_learning_stats(capture->host->router, &stats);
    capture->stage = stats.prompts > 0 ? LEARNED : CHECKSUM;
    if (stats.prompts > 0) {
        kvr_snapshot_put_learned(&capture->fields);
        capture->saving = kvr_saving_new_learned(capture->host->router);
        capture->failed = !capture->saving;
    }
}

static void end_record(kvr_capture *capture) {
    kvr_saving_free(capture->saving);
    capture->saving = NULL;
    if (capture->stage == LEARNED) {
        capture->stage = CHECKSUM;
    } else if (!end_rank(capture)) {
        drop_parts(capture);
        capture->fields.size = 0;
        return;
    }
    size_t size = 0;
    for (size_t i = 0; i < capture->parts.count; i++) {
        size += capture->parts.items[i].size;
    }
    kvr_snapshot_put_cache_size(&capture->fields, size);
}

static void gather(kvr_capture *capture) {
    size_t count = capture->parts.count;
    if ((count == 0 || capture->parts.items[count - 1].size >= PART_BYTES) &&
        !KVR_PUSH(capture->parts, (kvr_buf){0})) {
        capture->failed = true;
        return;
    }
    kvr_buf *part = &capture->parts.items[capture->parts.count - 1];
    kvr_text piece;
    bool more = false;
    kvr_status status = kvr_saving_next(capture->saving, &piece, &more);
    kvr_buf_add(part, piece.data, piece.size);
    capture->failed = status != KVR_OK || part->failed;
    if (!more) {
        end_record(capture);
    }
}

/* ---- The whole ---- */

static void begin_record(kvr_capture *capture) {
    if (capture->stage == WAITING_RANKS) {
        const kvr_saved_rank *saved =
            kvr_waiting_next(capture->host->waiting, &capture->next_waiting).saved;
        if (saved) {
            kvr_saved_rank copy = *saved;
            copy.followed = false;
            kvr_snapshot_put_rank(&capture->fields, &copy);
            kvr_snapshot_put_cache_size(&capture->fields, saved->cache.size);
            capture->waiting_cache = saved->cache;
            return;
        }
        capture->stage = LIVE_RANKS;
    }
    const kvr_fleet_rank *rank = next_rank(capture);
    if (rank) {
        begin_rank(capture, rank);
    } else {
        begin_learned(capture);
    }
}

/* Finds the next bytes to send. False if there are none. */
static bool refill(kvr_capture *capture) {
    if (capture->parts_sent > 0) {
        kvr_buf_free(&capture->parts.items[capture->parts_sent - 1]);
    }
    if (capture->fields.size > 0) {
        capture->sending = kvr_buf_text(&capture->fields);
        capture->fields.size = 0;
    } else if (capture->waiting_cache.size > 0) {
        capture->sending = capture->waiting_cache;
        capture->waiting_cache = (kvr_text){0};
    } else if (capture->parts_sent < capture->parts.count) {
        capture->sending = kvr_buf_text(&capture->parts.items[capture->parts_sent++]);
    } else {
        drop_parts(capture);
        return false;
    }
    return true;
}

kvr_capture_result kvr_capture_step(kvr_capture *capture, kvr_text *piece) {
    kvr_capture_result result = KVR_CAPTURE_MORE;
    *piece = (kvr_text){0};
    if (capture->saving) {
        gather(capture);
    } else if (capture->sending.size > 0 || refill(capture)) {
        kvr_reader in = {.rest = capture->sending};
        *piece = kvr_read_bytes(&in, KVR_MIN(in.rest.size, (size_t)KVR_MAX_CAPTURE_PIECE_BYTES));
        capture->sending = in.rest;
        XXH3_64bits_update(capture->checksum, piece->data, piece->size);
    } else if (capture->stage != CHECKSUM) {
        begin_record(capture);
    } else {
        kvr_snapshot_put_checksum(&capture->fields, XXH3_64bits_digest(capture->checksum));
        *piece = kvr_buf_text(&capture->fields);
        result = KVR_CAPTURE_LAST;
    }
    return capture->failed || capture->fields.failed ? KVR_CAPTURE_NO_MEMORY : result;
}

kvr_capture *kvr_capture_new(const kvr_snapshot_context *host, bool with_ranks) {
    kvr_capture *capture = malloc(sizeof *capture);
    XXH3_state_t *checksum = capture ? XXH3_createState() : NULL;
    if (!checksum) {
        free(capture);
        return NULL;
    }
    *capture = (kvr_capture){host, with_ranks ? WAITING_RANKS : CHECKSUM, .checksum = checksum};
    XXH3_64bits_reset(checksum);
    kvr_waiting_pin(host->waiting, true);
    kvr_snapshot_put_header(&capture->fields);
    kvr_registrations_put(host->fleet, &capture->fields);
    return capture;
}

void kvr_capture_free(kvr_capture *capture) {
    if (capture) {
        kvr_waiting_pin(capture->host->waiting, false);
        kvr_saving_free(capture->saving);
        drop_parts(capture);
        free(capture->parts.items);
        kvr_buf_free(&capture->fields);
        XXH3_freeState(capture->checksum);
        free(capture);
    }
}
