/* publisher.h: sends numbered batches as an engine does, and serves the recent ones again. */
#ifndef KVR_FLEET_EVENTS_PUBLISHER_H
#define KVR_FLEET_EVENTS_PUBLISHER_H

#include "io/zmq/sockets.h"

typedef struct kvr_publisher kvr_publisher;

typedef struct {
    const char *endpoint;        /* a port of * or 0 takes a free one */
    const char *replay_endpoint; /* likewise, or NULL */
    const char *topic;           /* NULL is empty */
    bool connect;                /* to `endpoint`, for a subscriber that binds */
    bool replay_without_topic;   /* the framing of vLLM to 0.20 and SGLang 0.5 */
    uint32_t buffer_batches;     /* kept for replay; 0 is 10,000 */
    int linger_ms;               /* how long kvr_sockets_free waits for unsent live batches */
    uint64_t buffer_bytes;       /* 0 is 256 MiB */
} kvr_publisher_config;

/* Its strings last as long as the publisher. */
typedef struct {
    const char *endpoint;        /* with the port that it got */
    const char *replay_endpoint; /* likewise, or NULL */
    uint64_t next_seq;
    uint64_t replays;     /* requests taken */
    uint32_t subscribers; /* connected now. A batch sent before one subscribes does not reach it */
} kvr_publisher_status;

/* Copies `config`, and numbers batches from 0. Fails with KVR_EINVAL for a bad address, and with
 * KVR_EIO if it cannot bind. libzmq frees a closed publisher's ports a moment later. */
kvr_status kvr_publisher_open(kvr_sockets *sockets, const kvr_publisher_config *config,
                              kvr_publisher **publisher, kvr_error *error);

/* Accepts NULL. */
void kvr_publisher_close(kvr_publisher *publisher);

/* Copies `payload`, and never blocks. A failure still takes a number, so subscribers see a gap. */
kvr_status kvr_publisher_send(kvr_publisher *publisher, kvr_text payload);

/* Numbers a batch and keeps it for replay, but does not send it: a batch lost on the way. */
kvr_status kvr_publisher_withhold(kvr_publisher *publisher, kvr_text payload);

/* Uses up a number: a batch that not even a replay brings back. */
void kvr_publisher_skip(kvr_publisher *publisher);

void kvr_publisher_get_status(const kvr_publisher *publisher, kvr_publisher_status *status);

#endif
