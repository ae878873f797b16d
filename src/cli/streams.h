/* streams.h: the event loop of a command that only follows event streams. */
#ifndef KVR_CLI_STREAMS_H
#define KVR_CLI_STREAMS_H

#include "io/zmq/sockets.h"

typedef struct {
    struct event_base *base;
    kvr_sockets *sockets;
    struct event *signals[2];
} kvr_streams;

/* SIGINT and SIGTERM end the loop. Close it even if this fails. */
kvr_status kvr_streams_open(kvr_streams *streams, kvr_error *error);
void kvr_streams_close(kvr_streams *streams);

/* Reports a failure, and returns the exit status for it. KVR_EINVAL means a bad flag. */
int kvr_streams_exit(const char *command, kvr_status status, const kvr_error *error);

#endif
