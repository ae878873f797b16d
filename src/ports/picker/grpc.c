#include "ports/picker/grpc.h"

#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/list.h"
#include "core/base/text.h"

enum {
    PREFIX_BYTES = 5, /* a flag for compression, and the size */
    CONNECTION_WINDOW_BYTES = 16 << 20,
    CALL_OVERHEAD_BYTES = 2048, /* for the structs of a call, here and in nghttp2 */
    KEPT_BUFFER_BYTES = 1024,
    UNPACK_SLACK_BYTES = 4 << 20,
    KEPT_ARENA_BYTES = 256 << 10
};

struct kvr_grpc_session {
    kvr_grpc_service *service;
    nghttp2_session *http2;
    kvr_list calls;
    bool has_greeted;
    void (*on_output)(void *context);
    void *context;
};

struct kvr_grpc_call {
    kvr_link link;
    kvr_grpc_session *session;
    int32_t id;
    const kvr_grpc_method *method;
    void *state;
    kvr_buf in;            /* the part of a message that has come */
    kvr_buf out;           /* messages that wait for the client's window */
    size_t sent;           /* of `out` */
    size_t withheld_bytes; /* of window */
    size_t received_bytes;
    size_t kept_bytes;
    size_t counted_bytes; /* its share of the service's buffered_bytes */
    bool is_running;      /* a message has come */
    bool is_finished;
    kvr_grpc_status status;
    const char *message;
};

/* ---- Errors ---- */

static const struct {
    const char *name;
    const char *message;
    const char *advice;
    kvr_grpc_status status; /* KVR_GRPC_OK for those that end no call */
} errors[] = {
    [KVR_GRPC_BAD_TLS] = {"bad_tls", "a TLS handshake failed",
                          "check that the gateway dials TLS, and accepts the certificate",
                          KVR_GRPC_OK},
    [KVR_GRPC_BAD_HTTP2] = {"bad_http2", "a connection does not speak HTTP/2",
                            "check that the gateway uses HTTP/2, and TLS only with --tls picker",
                            KVR_GRPC_OK},
    [KVR_GRPC_BAD_MESSAGE] = {"bad_message", "a message is not valid",
                              "check the gateway's ext_proc settings", KVR_GRPC_INVALID_ARGUMENT},
    [KVR_GRPC_UNKNOWN_METHOD] = {"unknown_method", "the method is unknown",
                                 "this port serves ext_proc's Process and health's Check",
                                 KVR_GRPC_UNIMPLEMENTED},
    [KVR_GRPC_TOO_LARGE] = {"too_large", "a body is over the limit",
                            "send less, or raise max_body_mb", KVR_GRPC_RESOURCE_EXHAUSTED},
    [KVR_GRPC_OUT_OF_MEMORY] = {"out_of_memory", "there is no memory for a stream",
                                "send fewer large requests at once, or add a replica",
                                KVR_GRPC_RESOURCE_EXHAUSTED},
    [KVR_GRPC_TOO_MANY_CONNECTIONS] = {"too_many_connections", "there are too many connections",
                                       "raise max_connections, or add a replica", KVR_GRPC_OK},
    [KVR_GRPC_OUT_OF_DESCRIPTORS] = {"out_of_descriptors",
                                     "there is no file descriptor for another connection",
                                     "raise `ulimit -n`", KVR_GRPC_OK},
    [KVR_GRPC_TOO_SLOW] = {"too_slow", "a peer took too long to send or to read",
                           "check the gateway, its clients and the network", KVR_GRPC_OK},
};

const char *kvr_grpc_error_name(kvr_grpc_error error) {
    return errors[error].name;
}

void kvr_grpc_note(kvr_grpc_service *service, kvr_grpc_error error, const char *detail) {
    service->errors[error]++;
    kvr_log_limited(&service->limiters[error], kvr_now_s(), KVR_LOG_WARN, "picker: %s: %s",
                    detail ? detail : errors[error].message, errors[error].advice);
}

void kvr_grpc_fail(kvr_grpc_call *call, kvr_grpc_error error, const char *detail) {
    kvr_grpc_note(call->session->service, error, detail);
    kvr_grpc_finish(call, errors[error].status, detail ? detail : errors[error].message);
}

static void fail_at_limit(kvr_grpc_call *call, kvr_grpc_error error) {
    if (call->method->on_limit) {
        call->method->on_limit(call->state, error);
    }
    kvr_grpc_fail(call, error, NULL);
}

/* ---- Memory ---- */

static void recount(kvr_grpc_call *call) {
    size_t bytes = CALL_OVERHEAD_BYTES + call->in.capacity + call->out.capacity + call->kept_bytes;
    call->session->service->buffered_bytes += bytes - call->counted_bytes;
    call->counted_bytes = bytes;
}

void kvr_grpc_set_kept(kvr_grpc_call *call, size_t bytes) {
    call->kept_bytes = bytes;
    recount(call);
}

size_t kvr_grpc_received_bytes(const kvr_grpc_call *call) {
    return call->received_bytes;
}

static bool is_over_budget(const kvr_grpc_call *call) {
    const kvr_grpc_service *service = call->session->service;
    return service->buffered_bytes > service->max_buffered_bytes &&
           (!call->is_running || call->counted_bytes > KVR_GRPC_SMALL_CALL_BYTES);
}

/* A client that does not read its replies gets no window to send more. */
static void grant_window(kvr_grpc_call *call) {
    if (call->withheld_bytes > 0 && call->out.size - call->sent < KVR_GRPC_SMALL_CALL_BYTES) {
        nghttp2_session_consume_stream(call->session->http2, call->id, call->withheld_bytes);
        call->withheld_bytes = 0;
    }
}

/* ---- Sending ---- */

static nghttp2_nv header(const char *name, const char *value) {
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), 0};
}

static void wake(kvr_grpc_call *call) {
    nghttp2_session_resume_data(call->session->http2, call->id);
    call->session->on_output(call->session->context);
}

void kvr_grpc_send(kvr_grpc_call *call, const ProtobufCMessage *message) {
    if (call->is_finished) {
        return;
    }
    if (call->sent > call->out.size / 2) { /* or a reader that never quite catches up grows it */
        call->out.size -= call->sent;
        memmove(call->out.data, call->out.data + call->sent, call->out.size);
        call->sent = 0;
    }
    size_t size = protobuf_c_message_get_packed_size(message);
    uint8_t *room = (uint8_t *)kvr_buf_room(&call->out, PREFIX_BYTES + size);
    if (!room) {
        kvr_grpc_fail(call, KVR_GRPC_OUT_OF_MEMORY, NULL);
        return;
    }
    uint32_t wire_size = htonl((uint32_t)size);
    room[0] = 0;
    memcpy(room + 1, &wire_size, sizeof wire_size);
    call->out.size += PREFIX_BYTES + protobuf_c_message_pack(message, room + PREFIX_BYTES);
    recount(call);
    wake(call);
}

void kvr_grpc_finish(kvr_grpc_call *call, kvr_grpc_status status, const char *message) {
    if (!call->is_finished) {
        call->is_finished = true;
        call->status = status;
        call->message = message;
        wake(call);
    }
}

static int submit_trailers(const kvr_grpc_call *call) {
    char status[12];
    snprintf(status, sizeof status, "%d", (int)call->status);
    nghttp2_nv trailers[] = {header("grpc-status", status),
                             header("grpc-message", call->message ? call->message : "")};
    return nghttp2_submit_trailer(call->session->http2, call->id, trailers, call->message ? 2 : 1);
}

static ssize_t read_output(nghttp2_session *http2, int32_t id, uint8_t *room, size_t limit,
                           uint32_t *flags, nghttp2_data_source *source, void *context) {
    (void)http2, (void)id, (void)context;
    kvr_grpc_call *call = source->ptr;
    size_t size = KVR_MIN(limit, call->out.size - call->sent);
    if (size == 0 && !call->is_finished) {
        return NGHTTP2_ERR_DEFERRED;
    }
    memcpy(room, kvr_buf_text(&call->out).data + call->sent, size);
    call->sent += size;
    if (call->sent == call->out.size) {
        call->sent = 0;
        kvr_buf_reset(&call->out, KEPT_BUFFER_BYTES);
        recount(call);
    }
    grant_window(call);
    if (call->is_finished && call->out.size == 0) {
        *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
        if (submit_trailers(call) != 0) {
            return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
        }
    }
    return (ssize_t)size;
}

/* ---- Receiving ---- */

/* Two bytes of protobuf can unpack to a hundred, so a message gets only so much memory. */
typedef struct {
    kvr_arena *arena;
    size_t bytes_left;
} unpack_budget;

static void *allocate(void *context, size_t size) {
    unpack_budget *budget = context;
    if (size > budget->bytes_left) {
        return NULL;
    }
    budget->bytes_left -= size;
    return kvr_arena_take(budget->arena, size);
}

static void free_nothing(void *context, void *memory) {
    (void)context, (void)memory;
}

static void deliver(kvr_grpc_call *call, kvr_text framed) {
    kvr_arena *arena = &call->session->service->arena;
    unpack_budget budget = {arena, framed.size + UNPACK_SLACK_BYTES};
    ProtobufCMessage *message = protobuf_c_message_unpack(
        call->method->request_type, &(ProtobufCAllocator){allocate, free_nothing, &budget},
        framed.size - PREFIX_BYTES, (const uint8_t *)framed.data + PREFIX_BYTES);
    if (message) {
        call->is_running = true;
        call->method->on_message(call->state, call, message);
    } else {
        kvr_grpc_fail(call, KVR_GRPC_BAD_MESSAGE,
                      "a message is not valid protobuf, or has too many fields");
    }
    kvr_arena_reset(arena, KEPT_ARENA_BYTES);
}

/* How many bytes of the message that `start` begins are needed to go on: its prefix, or all of it.
 */
static size_t needed_size(kvr_text start) {
    uint32_t wire_size = 0;
    if (start.size >= PREFIX_BYTES) {
        memcpy(&wire_size, start.data + 1, sizeof wire_size);
    }
    return PREFIX_BYTES + (size_t)ntohl(wire_size);
}

/* Takes bytes of one message, and returns how many. A whole message is read where it lies. */
static size_t take(kvr_grpc_call *call, kvr_text bytes) {
    kvr_text start = call->in.size > 0 ? kvr_buf_text(&call->in) : bytes;
    size_t used = KVR_MIN(bytes.size, needed_size(start) - call->in.size);
    kvr_text message = {bytes.data, used};
    if (call->in.size > 0 || used < needed_size(start)) {
        kvr_buf_add(&call->in, bytes.data, used);
        recount(call);
        message = kvr_buf_text(&call->in);
    }
    if (call->in.failed || is_over_budget(call)) {
        fail_at_limit(call, KVR_GRPC_OUT_OF_MEMORY);
    } else if (message.data[0] != 0) {
        kvr_grpc_fail(call, KVR_GRPC_BAD_MESSAGE, "a message is compressed");
    } else if (needed_size(message) - PREFIX_BYTES > call->session->service->max_message_bytes) {
        fail_at_limit(call, KVR_GRPC_TOO_LARGE);
    } else if (message.size == needed_size(message)) {
        deliver(call, message);
    } else {
        return used;
    }
    kvr_buf_reset(&call->in, KEPT_BUFFER_BYTES);
    recount(call);
    return used;
}

static int on_data(nghttp2_session *http2, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t size, void *context) {
    (void)flags, (void)context;
    kvr_grpc_call *call = nghttp2_session_get_stream_user_data(http2, id);
    for (size_t at = 0; call && at < size && !call->is_finished;) {
        at += take(call, (kvr_text){(const char *)data + at, size - at});
    }
    if (call) {
        call->received_bytes += size;
        call->withheld_bytes += size;
        grant_window(call);
    }
    return nghttp2_session_consume_connection(http2, size) == 0 ? 0 : NGHTTP2_ERR_CALLBACK_FAILURE;
}

/* ---- Calls ---- */

static int on_begin_headers(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    kvr_grpc_session *session = context;
    if (frame->headers.cat != NGHTTP2_HCAT_REQUEST) {
        return 0;
    }
    /* Twice the budget, so that a call past the budget itself can still be told why it fails. */
    kvr_grpc_service *service = session->service;
    bool has_room = service->buffered_bytes / 2 < service->max_buffered_bytes;
    kvr_grpc_call *call = has_room ? calloc(1, sizeof *call) : NULL;
    if (!call) {
        kvr_grpc_note(service, KVR_GRPC_OUT_OF_MEMORY, NULL);
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    }
    call->session = session;
    call->id = frame->hd.stream_id;
    kvr_list_append(&session->calls, &call->link);
    recount(call);
    return nghttp2_session_set_stream_user_data(http2, call->id, call);
}

static int on_header(nghttp2_session *http2, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_size, const uint8_t *value, size_t value_size, uint8_t flags,
                     void *context) {
    (void)flags;
    const kvr_grpc_service *service = ((kvr_grpc_session *)context)->service;
    kvr_grpc_call *call = nghttp2_session_get_stream_user_data(http2, frame->hd.stream_id);
    if (!call || !kvr_text_is((kvr_text){(const char *)name, name_size}, ":path")) {
        return 0;
    }
    for (size_t i = 0; i < service->method_count; i++) {
        if (kvr_text_is((kvr_text){(const char *)value, value_size}, service->methods[i].path)) {
            call->method = &service->methods[i];
        }
    }
    return 0;
}

static int open_call(kvr_grpc_call *call) {
    void *context = call->session->service->context;
    if (!call->method) {
        kvr_grpc_fail(call, KVR_GRPC_UNKNOWN_METHOD, NULL);
    } else {
        call->state = call->method->on_open ? call->method->on_open(context, call) : context;
        if (!call->state) {
            kvr_grpc_fail(call, KVR_GRPC_OUT_OF_MEMORY, NULL);
        }
    }
    nghttp2_nv head[] = {header(":status", "200"), header("content-type", "application/grpc")};
    nghttp2_data_provider output = {.source.ptr = call, .read_callback = read_output};
    return nghttp2_submit_response(call->session->http2, call->id, head, KVR_COUNT(head), &output);
}

static void half_close(kvr_grpc_call *call) {
    if (call->in.size > 0) {
        kvr_grpc_fail(call, KVR_GRPC_BAD_MESSAGE, "a stream ends inside a message");
    } else if (call->method->on_half_close) {
        call->method->on_half_close(call->state);
    } else {
        kvr_grpc_fail(call, KVR_GRPC_BAD_MESSAGE, "a stream ends without its message");
    }
}

static int on_frame(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    ((kvr_grpc_session *)context)->has_greeted = true;
    kvr_grpc_call *call = nghttp2_session_get_stream_user_data(http2, frame->hd.stream_id);
    bool is_headers = frame->hd.type == NGHTTP2_HEADERS;
    if (!call || !(is_headers || frame->hd.type == NGHTTP2_DATA)) {
        return 0;
    }
    if (is_headers && frame->headers.cat == NGHTTP2_HCAT_REQUEST && open_call(call) != 0) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    if ((frame->hd.flags & NGHTTP2_FLAG_END_STREAM) && !call->is_finished) {
        half_close(call);
    }
    return 0;
}

/* A stream lasts until both sides have ended it, so ask a client that is still sending to stop. */
static int on_frame_sent(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    kvr_grpc_session *session = context;
    int32_t id = frame->hd.stream_id;
    if (frame->hd.type == NGHTTP2_HEADERS && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) &&
        nghttp2_session_get_stream_remote_close(http2, id) == 0) {
        nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, id, NGHTTP2_NO_ERROR);
    } else if (frame->hd.type == NGHTTP2_GOAWAY && frame->goaway.error_code != NGHTTP2_NO_ERROR) {
        kvr_grpc_note(session->service, KVR_GRPC_BAD_HTTP2, NULL);
    }
    return 0;
}

static void close_call(kvr_grpc_call *call) {
    call->is_finished = true;
    if (call->state && call->method->on_close) {
        call->method->on_close(call->state);
    }
    call->session->service->buffered_bytes -= call->counted_bytes;
    kvr_list_remove(&call->session->calls, &call->link);
    kvr_buf_free(&call->in);
    kvr_buf_free(&call->out);
    free(call);
}

/* Envoy ends even a good stream with a reset, so the code says nothing. */
static int on_stream_close(nghttp2_session *http2, int32_t id, uint32_t code, void *context) {
    (void)code, (void)context;
    kvr_grpc_call *call = nghttp2_session_get_stream_user_data(http2, id);
    if (call) {
        nghttp2_session_set_stream_user_data(http2, id, NULL);
        close_call(call);
    }
    return 0;
}

/* ---- Sessions ---- */

static bool start_http2(kvr_grpc_session *session) {
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_option *options = NULL;
    bool ok = nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0;
    if (ok) {
        nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
        nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
        nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
        nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
        nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
        nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
        nghttp2_option_set_no_auto_window_update(options, 1);
        nghttp2_option_set_no_closed_streams(options, 1);
        /* By default, 1,000 resets end the connection, and Envoy sends one for each request. */
        nghttp2_option_set_stream_reset_rate_limit(options, UINT32_MAX, UINT32_MAX);
        ok = nghttp2_session_server_new2(&session->http2, callbacks, session, options) == 0;
    }
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
    return ok;
}

kvr_grpc_session *kvr_grpc_session_new(kvr_grpc_service *service, void (*on_output)(void *context),
                                       void *context) {
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, KVR_GRPC_MAX_STREAMS},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, KVR_GRPC_WINDOW_BYTES}};
    kvr_grpc_session *session = malloc(sizeof *session);
    if (!session) {
        return NULL;
    }
    *session = (kvr_grpc_session){.service = service, .on_output = on_output, .context = context};
    if (!start_http2(session) ||
        nghttp2_submit_settings(session->http2, 0, settings, KVR_COUNT(settings)) != 0 ||
        nghttp2_session_set_local_window_size(session->http2, 0, 0, CONNECTION_WINDOW_BYTES) != 0) {
        kvr_grpc_session_free(session);
        return NULL;
    }
    return session;
}

void kvr_grpc_session_free(kvr_grpc_session *session) {
    if (!session) {
        return;
    }
    for (kvr_link *link = session->calls.first, *next; link; link = next) {
        next = link->next;
        close_call(KVR_OWNER(link, kvr_grpc_call, link));
    }
    nghttp2_session_del(session->http2);
    free(session);
}

bool kvr_grpc_receive(kvr_grpc_session *session, kvr_text bytes) {
    if (nghttp2_session_mem_recv(session->http2, (const uint8_t *)bytes.data, bytes.size) < 0) {
        kvr_grpc_note(session->service, KVR_GRPC_BAD_HTTP2, NULL);
        return false;
    }
    if (nghttp2_session_get_outbound_queue_size(session->http2) > 2 * KVR_GRPC_MAX_STREAMS) {
        kvr_grpc_note(session->service, KVR_GRPC_TOO_SLOW, NULL);
        return false;
    }
    session->on_output(session->context);
    return true;
}

bool kvr_grpc_output(kvr_grpc_session *session, kvr_buf *out, size_t limit) {
    const uint8_t *data;
    ssize_t size = 0;
    while (out->size < limit && (size = nghttp2_session_mem_send(session->http2, &data)) > 0) {
        kvr_buf_add(out, data, (size_t)size);
    }
    return size >= 0 && !out->failed &&
           (nghttp2_session_want_read(session->http2) ||
            nghttp2_session_want_write(session->http2));
}

void kvr_grpc_ask_to_reconnect(kvr_grpc_session *session) {
    nghttp2_submit_shutdown_notice(session->http2);
    session->on_output(session->context);
}

bool kvr_grpc_has_greeted(const kvr_grpc_session *session) {
    return session->has_greeted;
}
