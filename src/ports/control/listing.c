#include "ports/control/listing.h"

#include <stdlib.h>

#include "core/base/text.h"
#include "core/base/timer.h"

/* About a fifth of a millisecond of writing. */
enum { SLICE_BYTES = 64 << 10, SLICE_INSTANCES = 1024 };

/* A listing that did not fit in its first slice. */
typedef struct {
    kvr_cursor cursor;
    kvr_slice_fn write;
    kvr_http_call *call;
    struct event *timer;
} stream;

bool kvr_cursor_walk(kvr_cursor *cursor, const kvr_buf *out, kvr_entry_fn write, void *context) {
    const kvr_fleet *fleet = cursor->daemon->fleet;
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
    kvr_event_free(listing->timer);
    free(listing);
}

static void go_on(void *context) {
    kvr_timer_set(((stream *)context)->timer, 0);
}

static void on_turn(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    stream *listing = context;
    kvr_buf *out = &listing->cursor.daemon->scratch.reply;
    kvr_buf_clear(out);
    bool more = listing->write(&listing->cursor, out);
    if (out->failed) {
        kvr_http_abort(listing->call);
        free_stream(listing);
    } else if (!more) {
        kvr_http_end(listing->call, kvr_buf_text(out));
        free_stream(listing);
    } else if (kvr_http_send(listing->call, kvr_buf_text(out))) {
        go_on(listing);
    }
}

static stream *new_stream(kvr_http_call *call, kvr_cursor cursor, kvr_slice_fn write) {
    stream *listing = malloc(sizeof *listing);
    if (!listing) {
        return NULL;
    }
    *listing = (stream){cursor, write, call, evtimer_new(cursor.daemon->base, on_turn, listing)};
    bool ok = listing->timer != NULL;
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

int kvr_serve_listing(kvr_exchange *exchange, kvr_cursor cursor, kvr_slice_fn write) {
    cursor.daemon = exchange->daemon;
    if (!write(&cursor, exchange->out) || exchange->out->failed) {
        return 200;
    }
    stream *listing = new_stream(exchange->call, cursor, write);
    if (!listing) {
        return kvr_refuse(exchange, 503, "out of memory");
    }
    kvr_http_watch(exchange->call, (kvr_http_watcher){free_stream, go_on, listing});
    kvr_http_reply reply = {
        .status = 200, .content_type = exchange->content_type, .body = kvr_buf_text(exchange->out)};
    exchange->replies[reply.status / 100]++;
    if (kvr_http_begin(exchange->call, &reply)) {
        go_on(listing);
    }
    return KVR_ANSWERED;
}
