/* intake.h: a source's inside, and its two ways to get live messages, for this folder alone. */
#ifndef KVR_FLEET_EVENTS_INTAKE_H
#define KVR_FLEET_EVENTS_INTAKE_H

#include "fleet/events/sequencer.h"
#include "fleet/events/source.h"
#include "io/zmq/zsocket.h"

/* libzmq bounds a connection's queue in messages, so these stand in for a bound in bytes. What does
 * not fit waits in the kernel's buffers, and then in the engine. */
enum {
    KVR_QUEUED_BYTES = 16 << 20,
    KVR_QUEUED_BATCHES = 16, /* a shorter queue costs CPU */
    KVR_QUEUED_LARGE_BATCHES = 2
};

/* A socket of the source's own, which connects to the engine. */
typedef struct {
    kvr_subscriber subscriber;
    double redial_s; /* when to connect again, if libzmq does not say that it will; or 0 */
    bool has_short_queue;
    kvr_limiter log;
} kvr_dialer;

/* A share of a socket that engines connect to. */
typedef struct {
    kvr_listener *listener;
    uint64_t connection; /* that brought its last message, or 0 */
} kvr_share;

struct kvr_source {
    kvr_sockets *sockets;
    kvr_link link;
    char *name;
    char *endpoint;
    char *replay_endpoint;
    char *topic;
    uint32_t dp_rank;
    uint32_t booked_descriptors;
    kvr_dialer dialer;
    kvr_share share;
    void (*on_link)(void *context);
    bool connected;
    bool ever_connected;
    double link_changed_s;
    double message_s;
    size_t largest_bytes; /* of any batch so far */
    kvr_limiter link_log;
    kvr_task stepper;
    double timer_s; /* what the stepper's timer is set for */
    kvr_zsocket replay;
    uint64_t replay_serial; /* of the request that `replay` was opened for */
    kvr_sequencer sequencer;
};

void kvr_source_take(kvr_source *source, kvr_message *message, double now_s);
void kvr_source_set_connected(kvr_source *source, bool connected, double now_s);

/* Drops the connection, and makes another. */
void kvr_dialer_reconnect(kvr_source *source, double now_s);

/* Each has a counterpart that accepts a source that it failed on, or never saw. */
kvr_status kvr_dialer_open(kvr_source *source, kvr_error *error);
void kvr_dialer_close(kvr_source *source);
kvr_status kvr_share_open(kvr_source *source, kvr_error *error);
void kvr_share_close(kvr_source *source);

#endif
