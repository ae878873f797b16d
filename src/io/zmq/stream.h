/* stream.h: what following one sender's numbered batches yields. */
#ifndef KVR_IO_ZMQ_STREAM_H
#define KVR_IO_ZMQ_STREAM_H

#include "kvroute.h"

enum { KVR_POSITION_DIGESTS = 1024 };

/* None of these may close or pause the source. Only `trust` may be NULL. */
typedef struct {
    /* Each batch comes once, in order. `payload` lasts for the call. */
    void (*batch)(void *context, uint64_t seq, kvr_text payload);
    /* Events were lost, or may have been: what earlier batches said can no longer be trusted. */
    void (*lost)(void *context);
    /* Another process sends now. */
    void (*restart)(void *context);
    /* With false: the sender has reconnected or been gone for over a second, or the position came
     * from elsewhere, so what earlier batches said should not be acted on, nor yet forgotten. With
     * true: the stream has proved unbroken and caught up, or `lost` or `restart` has settled it. */
    void (*trust)(void *context, bool trusted);
} kvr_stream_handler;

/* How far a stream has been delivered. Zeroed, it is the start. */
typedef struct {
    uint64_t next_seq;
    uint32_t digest_count; /* how many of the batches just before `next_seq` have a digest */
    uint32_t digests[KVR_POSITION_DIGESTS]; /* of batch n, at n % KVR_POSITION_DIGESTS */
} kvr_position;

typedef struct {
    uint64_t batches;        /* delivered, replayed ones included */
    uint64_t replayed;       /* brought back by a replay */
    uint64_t missed;         /* never seen */
    uint64_t repeated;       /* came again, and were skipped */
    uint64_t restarts;       /* calls of `restart` */
    uint64_t losses;         /* calls of `lost` */
    uint64_t failed_replays; /* given up at their deadline */
    uint64_t bad_frames;     /* messages without a topic, a number and a payload, or too large */
    uint64_t disconnects;
} kvr_stream_counts;

#endif
