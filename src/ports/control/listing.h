/* listing.h: replies that grow with the fleet. They are written a slice to a turn of the loop, and
 * no faster than the client reads, so they hold up no query and keep little memory. */
#ifndef KVR_PORTS_CONTROL_LISTING_H
#define KVR_PORTS_CONTROL_LISTING_H

#include "ports/control/handlers.h"

/* How far a listing has got. The fleet can change between two slices, so it goes by id. */
typedef struct {
    kvr_control *control;
    uint64_t next_id;
    size_t section; /* the writer's own, as are the rest */
    bool begun;
    bool has_entries;
    kvr_text filters[2];
} kvr_listing;

/* Appends the next slice, and returns true while more is left. */
typedef bool (*kvr_slice_fn)(kvr_listing *cursor, kvr_buf *out);

/* Answers with all that `write` gives. It copies the cursor, filters included. */
int kvr_serve_listing(kvr_control_call *call, kvr_listing cursor, kvr_slice_fn write);

typedef void (*kvr_entry_fn)(void *context, const kvr_instance *instance);

/* Runs `write` on the next instances, until the slice in `out` is full. Returns true while more are
 * left; after the last, the cursor is at the first again. */
bool kvr_listing_walk(kvr_listing *cursor, const kvr_buf *out, kvr_entry_fn write, void *context);

#endif
