/* grpc.h: the server's side of one gRPC connection, on nghttp2. It has no socket: bytes go in by
 * kvr_grpc_receive, and come out by kvr_grpc_output. A method's callbacks run only inside those
 * two and kvr_grpc_session_free. */
#ifndef KVR_PORTS_PICKER_GRPC_H
#define KVR_PORTS_PICKER_GRPC_H

#include <protobuf-c/protobuf-c.h>

#include "core/base/arena.h"
#include "core/base/log.h"

enum {
    KVR_GRPC_MAX_STREAMS = 65536, /* on one connection */
    KVR_GRPC_WINDOW_BYTES = 256 << 10,
    KVR_GRPC_SMALL_CALL_BYTES = 64 << 10 /* a running call under this outlives a lack of memory */
};

typedef struct kvr_grpc_session kvr_grpc_session;
typedef struct kvr_grpc_call kvr_grpc_call;

typedef enum {
    KVR_GRPC_OK = 0,
    KVR_GRPC_INVALID_ARGUMENT = 3,
    KVR_GRPC_RESOURCE_EXHAUSTED = 8,
    KVR_GRPC_UNIMPLEMENTED = 12
} kvr_grpc_status;

/* Why the server itself ended a call or a connection. */
typedef enum {
    KVR_GRPC_BAD_TLS,
    KVR_GRPC_BAD_HTTP2,
    KVR_GRPC_BAD_MESSAGE,
    KVR_GRPC_UNKNOWN_METHOD,
    KVR_GRPC_TOO_LARGE,
    KVR_GRPC_OUT_OF_MEMORY,
    KVR_GRPC_TOO_MANY_CONNECTIONS,
    KVR_GRPC_OUT_OF_DESCRIPTORS,
    KVR_GRPC_TOO_SLOW,
    KVR_GRPC_ERROR_COUNT
} kvr_grpc_error;

/* Only `on_message` is required. None but `on_close` runs after kvr_grpc_finish. */
typedef struct {
    const char *path;
    const ProtobufCMessageDescriptor *request_type;
    /* Returns the call's state, or NULL if memory ran out. Without it the state is `context`. */
    void *(*on_open)(void *context, kvr_grpc_call *call);
    /* `message` lasts until it returns. */
    void (*on_message)(void *state, kvr_grpc_call *call, const ProtobufCMessage *message);
    /* The client will send no more. Without it, that fails the call. */
    void (*on_half_close)(void *state);
    /* The call is about to fail with KVR_GRPC_TOO_LARGE or KVR_GRPC_OUT_OF_MEMORY, unless this
     * finishes it in a better way. */
    void (*on_limit)(void *state, kvr_grpc_error error);
    /* The call is no more, whoever ended it. */
    void (*on_close)(void *state);
} kvr_grpc_method;

/* What all sessions share. Set the first five, and zero the rest. */
typedef struct {
    const kvr_grpc_method *methods;
    size_t method_count;
    void *context;
    size_t max_message_bytes;
    size_t max_buffered_bytes;
    size_t buffered_bytes;
    uint64_t errors[KVR_GRPC_ERROR_COUNT];
    kvr_limiter limiters[KVR_GRPC_ERROR_COUNT];
    kvr_arena arena; /* for the message being read */
} kvr_grpc_service;

/* A metric label, such as "bad_message". */
const char *kvr_grpc_error_name(kvr_grpc_error error);

/* Counts and logs one. `detail` may be NULL. */
void kvr_grpc_note(kvr_grpc_service *service, kvr_grpc_error error, const char *detail);

/* `on_output` says that kvr_grpc_output has something to give, and must not call it. NULL if
 * memory ran out. */
kvr_grpc_session *kvr_grpc_session_new(kvr_grpc_service *service, void (*on_output)(void *context),
                                       void *context);

/* Closes its calls. Accepts NULL. */
void kvr_grpc_session_free(kvr_grpc_session *session);

/* False if the connection must be closed. */
bool kvr_grpc_receive(kvr_grpc_session *session, kvr_text bytes);

/* Appends what is ready to be sent, until `out` has about `limit` bytes. False if the connection
 * must be closed after that. */
bool kvr_grpc_output(kvr_grpc_session *session, kvr_buf *out, size_t limit);

/* Asks the client to open its next calls on a new connection, but refuses none on this one. */
void kvr_grpc_ask_to_reconnect(kvr_grpc_session *session);

/* Whether the client has sent its preface and its settings. */
bool kvr_grpc_has_greeted(const kvr_grpc_session *session);

/* Queues a message. After kvr_grpc_finish it does nothing. */
void kvr_grpc_send(kvr_grpc_call *call, const ProtobufCMessage *message);

/* Ends the call once its messages are sent. Only the first time counts. `message` is NULL, or
 * static printable ASCII without '%'. */
void kvr_grpc_finish(kvr_grpc_call *call, kvr_grpc_status status, const char *message);

/* Counts and logs the error, and finishes the call with it. */
void kvr_grpc_fail(kvr_grpc_call *call, kvr_grpc_error error, const char *detail);

size_t kvr_grpc_received_bytes(const kvr_grpc_call *call);

/* Says how many bytes the method now keeps for the call, which count toward max_buffered_bytes. */
void kvr_grpc_set_kept(kvr_grpc_call *call, size_t bytes);

#endif
