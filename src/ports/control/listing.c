#include "ports/control/listing.h"

#include <stdlib.h>

#include "core/base/text.h"
#include "io/loop/task.h"

/* About a fifth of a millisecond of writing. */
enum { SLICE_BYTES = 64 << 10, SLICE_INSTANCES = 1024 };

/* A listing that did not fit in its first slice. */
typedef struct {
    kvr_listing cursor;
    kvr_slice_fn write;
    kvr_http_call *call;
    kvr_task task;
} stream;

bool kvr_listing_walk(kvr_listing *cursor, const kvr_buf *out, kvr_entry_fn write, void *context) {
    const kvr_fleet *fleet = cursor->control->fleet;
    size_t first = kvr_fleet_position(fleet, cursor->next_id);
    for (size_t at = first; at < kvr_fleet_count(fleet); at++) {
        if (out->size >= SLICE_BYTES || at - first == SLICE_INSTANCES) {
            cursor->next_id = kvr_fleet_at(fleet, at)->id;
            return true;
        }
        write(context, kvr_fleet_at(fleet, at));
    }
    cursor->next_id = 0;
    return false;
}

static void free_stream(void *context) {
    stream *listing = context;
    for (size_t i = 0; i < KVR_COUNT(listing->cursor.filters); i++) {
        free((void *)listing->cursor.filters[i].data);
    }
    kvr_task_cancel(&listing->task);
    free(listing);
}

static void go_on(void *context) {
    kvr_task_wake(&((stream *)context)->task);
}

static bool send_slice(void *context, double now_s) {
    (void)now_s;
    stream *listing = context;
    kvr_buf *out = &listing->cursor.control->scratch.reply;
    kvr_buf_clear(out);
    bool more = listing->write(&listing->cursor, out);
    if (out->failed) {
        kvr_http_abort(listing->call);
        free_stream(listing);
    } else if (!more) {
        kvr_http_end(listing->call, kvr_buf_text(out));
        free_stream(listing);
    } else {
        return kvr_http_send(listing->call, kvr_buf_text(out));
    }
    return false;
}

static stream *new_stream(kvr_http_call *call, kvr_listing cursor, kvr_slice_fn write) {
    stream *listing = malloc(sizeof *listing);
    if (!listing) {
        return NULL;
    }
    *listing = (stream){cursor,
                        write,
                        call,
                        {.base = cursor.control->base, .work = send_slice, .context = listing}};
    bool ok = true;
    for (size_t i = 0; i < KVR_COUNT(cursor.filters); i++) {
        if (cursor.filters[i].data) {
            listing->cursor.filters[i].data = kvr_text_dup(cursor.filters[i]);
            ok = ok && listing->cursor.filters[i].data;
        }
    }
    if (!ok) {
        free_stream(listing);
        return NULL;
    }
    return listing;
}

int kvr_serve_listing(kvr_control_call *call, kvr_listing cursor, kvr_slice_fn write) {
    cursor.control = call->control;
    if (!write(&cursor, call->out) || call->out->failed) {
        return 200;
    }
    stream *listing = new_stream(call->call, cursor, write);
    if (!listing) {
        return kvr_refuse(call, 503, "out of memory");
    }
    kvr_http_watch(call->call, (kvr_http_watcher){free_stream, go_on, listing});
    kvr_http_reply reply = {
        .status = 200, .content_type = call->content_type, .body = kvr_buf_text(call->out)};
    call->replies[reply.status / 100]++;
    if (kvr_http_begin(call->call, &reply)) {
        go_on(listing);
    }
    return KVR_ANSWERED;
}
