/* snapshot.h: the container that a state file and GET /snapshot hold. docs/replicas.md has its
 * layout. */
#ifndef KVR_HA_SNAPSHOT_SNAPSHOT_H
#define KVR_HA_SNAPSHOT_SNAPSHOT_H

#include "core/base/array.h"
#include "core/base/buf.h"
#include "core/base/hash.h"
#include "io/zmq/stream.h"

/* Raise the version whenever kvr_worker_save's does, so that an older release sets the whole file
 * aside instead of dropping its ranks and then saving over it. */
enum { KVR_SNAPSHOT_VERSION = 1, KVR_MAX_SNAPSHOT_RECORDS = 1 << 16 };
#define KVR_MAX_SNAPSHOT_BYTES ((size_t)16 << 30)

typedef struct {
    bool declared; /* by a flag, the configuration or DNS, and not through the API */
    kvr_text json; /* a body for /register */
} kvr_saved_registration;

/* Which stream was followed, and how it was read. A saved cache fits only an equal fingerprint. */
typedef struct {
    uint64_t instance_id;
    uint32_t dp_rank;
    kvr_text model;
    kvr_text endpoint;
    kvr_text topic;
    kvr_rank_options options; /* without the expiries */
} kvr_rank_fingerprint;

typedef struct {
    kvr_rank_fingerprint fingerprint;
    bool followed; /* its source was connected, trusted and caught up */
    uint64_t saved_unix_ms;
    kvr_position position;
    kvr_text cache; /* from kvr_worker_save */
} kvr_saved_rank;

/* Its texts borrow from the bytes that it was read from. */
typedef struct {
    KVR_ARRAY(kvr_saved_registration) registrations;
    KVR_ARRAY(kvr_saved_rank) ranks;
    kvr_text learned; /* from kvr_saving_new_learned, or empty */
} kvr_snapshot;

bool kvr_rank_fingerprint_equal(const kvr_rank_fingerprint *a, const kvr_rank_fingerprint *b);

/* Fails with KVR_EINVAL if `bytes` is damaged or of a later version, and leaves `snapshot` empty.
 * The error is a predicate, such as "is cut short". */
kvr_status kvr_snapshot_read(kvr_snapshot *snapshot, kvr_text bytes, kvr_error *error);

/* Leaves it empty. */
void kvr_snapshot_free(kvr_snapshot *snapshot);

/* A snapshot is a header, any records, and the checksum of all that: kvr_hash with the seed 0. */
void kvr_snapshot_put_header(kvr_buf *out);
void kvr_snapshot_put_registration(kvr_buf *out, const kvr_saved_registration *saved);
void kvr_snapshot_put_checksum(kvr_buf *out, uint64_t checksum);

/* A rank's record is these two, and then its cache, which the first leaves out. */
void kvr_snapshot_put_rank(kvr_buf *out, const kvr_saved_rank *saved);
void kvr_snapshot_put_cache_size(kvr_buf *out, size_t size);

/* In place of kvr_snapshot_put_rank, for what was learned. The record has the form of a rank that
 * cannot exist, so release 0.1.0 opens the snapshot too. */
void kvr_snapshot_put_learned(kvr_buf *out);

#endif
