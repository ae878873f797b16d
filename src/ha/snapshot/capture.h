/* capture.h: makes a snapshot of a running daemon, one short step at a time.
 *
 * Each rank is saved as it was at one instant, with its source's position at that instant. Ranks
 * need not agree on the instant, since each is proved and replayed alone. */
#ifndef KVR_HA_SNAPSHOT_CAPTURE_H
#define KVR_HA_SNAPSHOT_CAPTURE_H

#include "ha/snapshot/host.h"

enum { KVR_MAX_CAPTURE_PIECE_BYTES = 64 << 10 };

typedef struct kvr_capture kvr_capture;

typedef enum { KVR_CAPTURE_MORE, KVR_CAPTURE_LAST, KVR_CAPTURE_NO_MEMORY } kvr_capture_result;

/* The fleet may change between steps. NULL if memory ran out. */
kvr_capture *kvr_capture_new(const kvr_snapshot_context *host, bool with_ranks);

/* Gives the next piece, which may be empty, and lasts until the next step. */
kvr_capture_result kvr_capture_step(kvr_capture *capture, kvr_text *piece);

/* Accepts NULL. */
void kvr_capture_free(kvr_capture *capture);

#endif
