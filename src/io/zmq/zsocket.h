/* zsocket.h: ZMQ sockets on the event loop. Each is read by a sliced task. */
#ifndef KVR_IO_ZMQ_ZSOCKET_H
#define KVR_IO_ZMQ_ZSOCKET_H

#include <event2/event.h>
#include <zmq.h>

#include "core/base/list.h"
#include "io/loop/task.h"
#include "io/zmq/sockets.h"
#include "io/zmq/stream.h"

struct kvr_sockets {
    struct event_base *base;
    void *context;
    uint64_t monitors; /* ever made, for their addresses */
    double unbound_s;  /* when a socket that had bound was last closed */
    kvr_list listeners;
    kvr_list sources;
    kvr_stream_counts closed_counts; /* of the sources that are gone */
};

/* A socket whose task wakes when something may have arrived. libzmq signals that only once, and any
 * call on the socket can take the signal. So the task must work until a receive fails, and be woken
 * after any use of the socket from elsewhere. */
typedef struct {
    kvr_sockets *sockets;
    kvr_task task;
    void *socket;
    struct event *readable;
    char *endpoint; /* that it is bound to, or is to be; or NULL */
    kvr_link link;  /* among those that have one */
    kvr_task binder;
} kvr_zsocket;

/* `work` becomes its task. Close the socket even if this fails. */
kvr_status kvr_zsocket_init(kvr_zsocket *zsocket, kvr_sockets *sockets, int type, kvr_work_fn work,
                            void *context, kvr_error *error);

/* Accepts a zeroed or closed one. Its own work may call this. */
void kvr_zsocket_close(kvr_zsocket *zsocket);

void kvr_zsocket_set(kvr_zsocket *zsocket, int option, int value);
kvr_status kvr_zsocket_connect(kvr_zsocket *zsocket, const char *endpoint, kvr_error *error);

/* `bound` gets the endpoint with its port, for the caller to free. During a takeover, a fixed
 * endpoint is bound later, once the old process has let go of it. */
kvr_status kvr_zsocket_bind(kvr_zsocket *zsocket, const char *endpoint, char **bound,
                            kvr_error *error);

/* Never blocks. Returns 0, or the errno of the first frame. */
int kvr_zsocket_send(kvr_zsocket *zsocket, const kvr_text *frames, size_t count);

enum { KVR_MAX_FRAMES = 4 }; /* that are kept of one message */

typedef struct {
    zmq_msg_t parts[KVR_MAX_FRAMES];
    size_t count; /* if there were more, the last ones are kept */
} kvr_message;

/* False if none has come. Otherwise release it. */
bool kvr_zsocket_receive(kvr_zsocket *zsocket, kvr_message *message);
void kvr_message_release(kvr_message *message);

/* Counts back from the last frame, which is 0. Absent if the message is shorter. */
kvr_text kvr_message_frame(kvr_message *message, size_t from_end);

/* False unless that frame is a sequence number: 8 bytes, big-endian. */
bool kvr_message_seq(kvr_message *message, size_t from_end, uint64_t *seq);

/* A SUB socket, and a monitor that reports on its connections. */
typedef struct {
    kvr_zsocket messages;
    kvr_zsocket monitor;
} kvr_subscriber;

typedef struct {
    kvr_work_fn on_message;
    kvr_work_fn on_report;
    void *context;
    int reports; /* a set of ZMQ_EVENT_ bits */
    const char *topic;
} kvr_subscriber_config;

/* Close it even if this fails. */
kvr_status kvr_subscriber_open(kvr_subscriber *subscriber, kvr_sockets *sockets,
                               const kvr_subscriber_config *config, kvr_error *error);
void kvr_subscriber_close(kvr_subscriber *subscriber);

/* Returns the monitor's next ZMQ_EVENT_, or 0. For most, `value` gets the connection's descriptor.
 */
int kvr_subscriber_report(kvr_subscriber *subscriber, uint32_t *value);

#endif
