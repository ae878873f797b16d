#include "ports/picker/process.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/cut.h"
#include "core/base/table.h"
#include "dispatch/errors.h"
#include "dispatch/reply_scan.h"
#include "ports/picker/messages.h"

enum { SLOWEST_BYTES_PER_S = 16 << 10, MAX_SUBSET = 65536 };

typedef enum {
    AWAITING_HEADERS,
    GATHERING, /* the request's body */
    CHOOSING,  /* dispatch has the request */
    PASSING    /* the request is decided or abandoned, and the reply passes through */
} stream_state;

typedef struct {
    kvr_link link; /* among the processor's `arriving`, in the first two states */
    kvr_processor *processor;
    kvr_grpc_call *call;
    stream_state state;
    bool states_modes; /* as Envoy does, and NGINX does not */
    Pb__BodyMode request_mode;
    Pb__BodyMode response_mode;
    double opened_s;

    /* The request, kept until the choice. */
    void *head;
    size_t head_size; /* it counts to the end, since the ticket keeps a copy */
    kvr_http_request request;
    kvr_buf body;
    bool has_body; /* the gateway has sent one, though perhaps empty */
    bool has_trailers;
    bool has_subset;
    kvr_table subset; /* of an engine address's `key` or `host_key` */
    bool is_half_closed;

    uint64_t ticket_id; /* 0 unless the ticket is open */
    uint32_t leg;
    kvr_api api;
    uint64_t chosen_key;
    kvr_buf reply_headers;
    size_t public_header_bytes; /* the rest tell of the cache */
    kvr_reply_scan scan;
    bool has_reply;
    bool is_reply_unseen; /* the gateway will not send the rest of it */
    bool has_first_output;
} stream;

static bool is_duplex(Pb__BodyMode mode) {
    return mode == PB__BODY_MODE__FULL_DUPLEX_STREAMED;
}

static bool is_buffered(Pb__BodyMode mode) {
    return mode == PB__BODY_MODE__BUFFERED || mode == PB__BODY_MODE__BUFFERED_PARTIAL;
}

static void enter(stream *self, stream_state state) {
    if (self->state < CHOOSING && state >= CHOOSING) {
        kvr_list_remove(&self->processor->arriving, &self->link);
    }
    self->state = state;
}

static void count_memory(const stream *self) {
    kvr_grpc_set_kept(self->call, self->head_size + self->body.capacity + self->subset.bytes +
                                      self->scan.preamble.line.capacity);
}

static void drop_request(stream *self) {
    enter(self, PASSING);
    free(self->head);
    self->head = NULL;
    kvr_buf_free(&self->body);
    kvr_table_free(&self->subset);
    count_memory(self);
}

/* ---- The ticket ---- */

static void report(const stream *self, kvr_port_report message) {
    if (self->ticket_id) {
        kvr_dispatch_report(self->processor->gateway.dispatch, self->ticket_id, &message);
    }
}

static void report_scan(const stream *self, kvr_port_report_type type) {
    report(self, kvr_reply_scan_report(&self->scan, type, self->leg));
}

/* Dispatch answers with its last command, after which it no longer reads the request. */
static void abandon(stream *self) {
    report_scan(self, KVR_REPORT_CANCEL);
    drop_request(self);
}

static void answer_client(stream *self, const kvr_http_reply *reply, const char *code) {
    kvr_buf *lines = &self->processor->lines;
    kvr_buf_clear(lines);
    kvr_gateway_write_refusal_headers(reply, lines);
    kvr_http_reply whole = *reply;
    whole.headers = kvr_buf_text(lines);
    kvr_ext_respond_now(self->call, &whole, code);
    kvr_grpc_finish(self->call, KVR_GRPC_OK, NULL);
    drop_request(self);
}

/* For what the picker itself cannot take, before dispatch has seen the request. */
static void refuse(stream *self, int status, const char *code, const char *message) {
    kvr_buf body = {0};
    kvr_error_body_write(&body, status, code, message);
    kvr_ext_respond_now(self->call, &(kvr_http_reply){status, .body = kvr_buf_text(&body)}, code);
    kvr_grpc_finish(self->call, KVR_GRPC_OK, NULL);
    kvr_buf_free(&body);
    drop_request(self);
}

static void on_limit(void *state, kvr_grpc_error error) {
    stream *self = state;
    if (self->state >= CHOOSING) {
        return;
    }
    if (error == KVR_GRPC_TOO_LARGE) {
        refuse(self, 413, "body_too_large", "the request's body is over the limit");
    } else {
        refuse(self, 503, "overloaded", "there is no memory for another request");
    }
}

static void refuse_at_limit(stream *self, kvr_grpc_error error) {
    kvr_grpc_note(self->processor->service, error, NULL);
    on_limit(self, error);
}

static void send_choice(stream *self, const kvr_send *send) {
    kvr_buf *lines = &self->processor->lines;
    kvr_buf_clear(lines);
    kvr_gateway_write_headers(&self->processor->gateway, send, lines);
    bool is_edited = send->body.size > 0;
    if (is_edited) {
        kvr_http_put_number(lines, "content-length", send->body.size);
    }
    kvr_text rest = kvr_buf_text(lines);
    kvr_pair destination;
    if (lines->failed || !kvr_next_header_line(&rest, &destination)) {
        kvr_grpc_fail(self->call, KVR_GRPC_OUT_OF_MEMORY, NULL);
        return;
    }
    kvr_mutation mutation = {.set_headers = kvr_buf_text(lines),
                             .remove_headers = send->dropped_headers,
                             .destination = destination.value};
    kvr_text body = kvr_buf_text(is_edited ? &send->body : &self->body);
    if (self->has_body && is_buffered(self->request_mode)) {
        mutation.body = is_edited ? body : (kvr_text){0};
        kvr_ext_respond(self->call, KVR_PART_REQUEST_BODY, &mutation);
        return;
    }
    kvr_ext_respond(self->call, KVR_PART_REQUEST_HEADERS, &mutation);
    if (self->has_body) {
        kvr_ext_echo(self->call, KVR_PART_REQUEST_BODY, body, !self->has_trailers);
    }
    if (self->has_trailers) {
        kvr_ext_respond(self->call, KVR_PART_REQUEST_TRAILERS, NULL);
    }
}

static void on_send(stream *self, kvr_command *command) {
    kvr_send *send = &command->send;
    self->leg = command->leg;
    self->chosen_key = kvr_endpoints_get(self->processor->gateway.endpoints, send->instance)->key;
    kvr_buf_add(&self->reply_headers, send->reply_headers.data, send->reply_headers.size);
    self->public_header_bytes = self->reply_headers.size;
    kvr_buf_add(&self->reply_headers, send->hit_headers.data, send->hit_headers.size);
    send_choice(self, send);
    kvr_buf_free(&send->body);
    if (self->is_half_closed) {
        self->is_reply_unseen = !self->states_modes;
        kvr_grpc_finish(self->call, KVR_GRPC_OK, NULL);
    }
    report_scan(self, KVR_REPORT_BEGAN);
    drop_request(self);
}

/* The gateway decides when to give up on an engine, so STOP and CHECK change nothing here. */
static void on_command(void *context, kvr_command *command) {
    stream *self = context;
    if (command->type == KVR_COMMAND_SEND) {
        on_send(self, command);
    } else if (command->type == KVR_COMMAND_REPLY || command->type == KVR_COMMAND_END) {
        self->ticket_id = 0;
    }
    if (command->type == KVR_COMMAND_REPLY && self->state == CHOOSING) {
        answer_client(self, &command->reply, command->code);
    }
}

static bool allows(void *context, const kvr_instance *instance) {
    stream *self = context;
    const kvr_engine_address *address =
        kvr_endpoints_get(self->processor->gateway.endpoints, instance);
    return address && (!self->has_subset || kvr_table_find(&self->subset, address->key) ||
                       kvr_table_find(&self->subset, address->host_key));
}

kvr_port kvr_process_port(uint32_t endpoint_count) {
    return (kvr_port){.kind = KVR_PORT_WATCHES,
                      .command = on_command,
                      .allows = allows,
                      .fallback_count = endpoint_count - 1};
}

static void submit(stream *self) {
    kvr_processor *processor = self->processor;
    enter(self, CHOOSING);
    self->request.body = kvr_buf_text(&self->body);
    kvr_submission submission = {.port = &processor->port, .context = self};
    kvr_gateway_prepare(&processor->gateway, &self->request, &submission);
    const kvr_path *path = kvr_path_find(self->request.path, &(kvr_text){0});
    self->api = path ? path->api : KVR_API_BY_LOAD;
    self->ticket_id = submission.ticket_id;
    kvr_dispatch_submit(processor->gateway.dispatch, &submission);
}

/* ---- The request ---- */

/* An entry that is no address, or that does not fit, only narrows the choice. */
static void add_to_subset(stream *self, kvr_text list) {
    while (list.data) {
        kvr_text words = kvr_text_cut(&list, ',');
        while (words.data && self->subset.count < MAX_SUBSET) {
            kvr_text word = kvr_text_cut(&words, ' ');
            uint64_t key;
            if (word.size > 0 && kvr_endpoints_parse_key(word, &key)) {
                kvr_table_insert(&self->subset, key, 0);
            }
        }
    }
}

static void read_subset(stream *self, const Pb__Request *message) {
    const Pb__Value *hint =
        kvr_ext_metadata(message, "envoy.lb.subset_hint", KVR_DESTINATION "-subset");
    if (!hint || self->has_subset) {
        return;
    }
    self->has_subset = true;
    add_to_subset(self, kvr_text_of_bytes(hint->string_value));
    for (size_t i = 0; hint->list_value && i < hint->list_value->n_values; i++) {
        add_to_subset(self, kvr_text_of_bytes(hint->list_value->values[i]->string_value));
    }
}

static void on_request_headers(stream *self, const Pb__HttpHeaders *headers) {
    kvr_processor *processor = self->processor;
    self->head = kvr_ext_copy_head(headers, &self->request, &self->head_size);
    if (!self->head && self->head_size == 0) {
        kvr_grpc_note(processor->service, KVR_GRPC_TOO_LARGE, "a request has too many headers");
        refuse(self, 431, "head_too_large",
               "the request has over 128 headers, or over 64 KiB of them");
    } else if (!self->head) {
        refuse_at_limit(self, KVR_GRPC_OUT_OF_MEMORY);
    } else if (headers->end_of_stream) {
        submit(self);
    } else if (is_duplex(self->request_mode)) {
        enter(self, GATHERING);
    } else if (is_buffered(self->request_mode)) {
        enter(self, GATHERING);
        kvr_ext_respond(self->call, KVR_PART_REQUEST_HEADERS, NULL);
    } else {
        processor->unseen_bodies++;
        kvr_log_limited(
            &processor->limiter, kvr_now_s(), KVR_LOG_WARN,
            "picker: the gateway wants its answer before the body, so requests are "
            "placed by load; set request_body_mode to FULL_DUPLEX_STREAMED or BUFFERED");
        submit(self);
    }
}

static void gather(stream *self, const Pb__HttpBody *piece) {
    bool is_cut = self->request_mode == PB__BODY_MODE__BUFFERED_PARTIAL && !piece->end_of_stream;
    if (is_cut || piece->body.len > self->processor->max_body_bytes - self->body.size) {
        refuse_at_limit(self, KVR_GRPC_TOO_LARGE);
        return;
    }
    self->has_body = true;
    kvr_buf_add(&self->body, piece->body.data, piece->body.len);
    if (self->body.failed) {
        refuse_at_limit(self, KVR_GRPC_OUT_OF_MEMORY);
    } else if (piece->end_of_stream || is_buffered(self->request_mode)) {
        submit(self);
    }
}

/* Some releases of Envoy repeat a duplex body's last piece, so what follows the end is dropped. */
static void on_request_body(stream *self, const Pb__HttpBody *piece) {
    if (self->state == GATHERING) {
        gather(self, piece);
    } else if (!is_duplex(self->request_mode)) {
        kvr_ext_respond(self->call, KVR_PART_REQUEST_BODY, NULL);
    }
}

static void on_request_trailers(stream *self) {
    if (self->state != GATHERING) {
        kvr_ext_respond(self->call, KVR_PART_REQUEST_TRAILERS, NULL);
    } else if (is_duplex(self->request_mode)) {
        self->has_trailers = true;
        submit(self);
    } else { /* the answer to trailers cannot carry a choice */
        refuse(self, 400, "bad_body", "the request has trailers, and no body");
    }
}

/* ---- The reply ---- */

/* Returns false if another engine served than the first choice, and moves the booking there. */
static bool check_served(stream *self, const Pb__Request *message) {
    const Pb__Value *served = kvr_ext_metadata(message, "envoy.lb", KVR_DESTINATION "-served");
    uint64_t key;
    if (!self->ticket_id || !served ||
        !kvr_endpoints_parse_key(kvr_text_of_bytes(served->string_value), &key) ||
        key == self->chosen_key) {
        return true;
    }
    self->processor->fallbacks_served++;
    const kvr_instance *instance = kvr_endpoints_find(self->processor->gateway.endpoints, key);
    if (instance) {
        report(self, (kvr_port_report){.type = KVR_REPORT_SERVED_BY,
                                       .leg = self->leg,
                                       .instance_id = instance->id});
    }
    return false;
}

static void begin_reply(stream *self, int status, kvr_text content_type) {
    if (self->state != PASSING) { /* the gateway's own reply, such as a timeout */
        abandon(self);
    }
    if (!self->has_reply) {
        self->has_reply = true;
        kvr_reply_scan_start(&self->scan, self->api, status, content_type, false);
    }
}

static void report_first_output(stream *self) {
    if (!self->has_first_output) {
        self->has_first_output = true;
        report_scan(self, KVR_REPORT_FIRST_OUTPUT);
    }
}

static void on_response_headers(stream *self, const Pb__Request *message) {
    const Pb__HttpHeaders *headers = message->response_headers;
    uint64_t status = 0;
    if (!kvr_text_to_u64(kvr_ext_header(headers, ":status"), &status) || status > 999) {
        status = 200;
    }
    begin_reply(self, (int)status, kvr_ext_header(headers, "content-type"));
    kvr_text lines = kvr_buf_text(&self->reply_headers);
    if (status == 401 || status == 403) { /* a client with no key learns nothing of the cache */
        lines.size = self->public_header_bytes;
    }
    bool is_as_chosen = check_served(self, message);
    kvr_ext_respond(self->call, KVR_PART_RESPONSE_HEADERS,
                    is_as_chosen ? &(kvr_mutation){.set_headers = lines} : NULL);
    kvr_buf_free(&self->reply_headers);
    self->public_header_bytes = 0;
    self->is_reply_unseen = self->response_mode == PB__BODY_MODE__NONE;
    if (headers->end_of_stream) {
        report_scan(self, KVR_REPORT_LEG_DONE);
    } else if (self->is_reply_unseen && status < 400) {
        report_first_output(self); /* no piece will come, so the head is the only sign */
    }
}

static void on_response_body(stream *self, const Pb__HttpBody *piece) {
    kvr_text bytes = kvr_text_of_bytes(piece->body);
    begin_reply(self, 200, (kvr_text){0});
    if (is_duplex(self->response_mode)) {
        kvr_ext_echo(self->call, KVR_PART_RESPONSE_BODY, bytes, piece->end_of_stream);
    } else {
        kvr_ext_respond(self->call, KVR_PART_RESPONSE_BODY, NULL);
    }
    kvr_reply_scan_read(&self->scan, bytes);
    if (self->scan.has_output) {
        report_first_output(self);
    }
    if (piece->end_of_stream) {
        report_scan(self, KVR_REPORT_LEG_DONE);
    }
}

static void on_response_trailers(stream *self) {
    begin_reply(self, 200, (kvr_text){0});
    kvr_ext_respond(self->call, KVR_PART_RESPONSE_TRAILERS, NULL);
    report_scan(self, KVR_REPORT_LEG_DONE);
}

/* ---- The stream ---- */

static void on_message(void *state, kvr_grpc_call *call, const ProtobufCMessage *base) {
    stream *self = state;
    const Pb__Request *message = (const Pb__Request *)base;
    if (self->state == AWAITING_HEADERS && message->protocol_config) {
        self->states_modes = true;
        self->request_mode = message->protocol_config->request_body_mode;
        self->response_mode = message->protocol_config->response_body_mode;
    }
    if (self->state < CHOOSING) {
        read_subset(self, message);
    }
    bool has_head = self->state != AWAITING_HEADERS;
    if (message->observability_mode) { /* the gateway would ignore any answer */
        abandon(self);
    } else if (message->request_headers && !has_head) {
        on_request_headers(self, message->request_headers);
    } else if (message->request_body && has_head) {
        on_request_body(self, message->request_body);
    } else if (message->request_trailers && has_head) {
        on_request_trailers(self);
    } else if (message->response_headers) {
        on_response_headers(self, message);
    } else if (message->response_body) {
        on_response_body(self, message->response_body);
    } else if (message->response_trailers) {
        on_response_trailers(self);
    } else {
        kvr_grpc_fail(call, KVR_GRPC_BAD_MESSAGE,
                      "a message is empty or out of order; the request's headers come first, once");
        abandon(self);
    }
    count_memory(self);
}

/* NGINX half-closes right after the request, and still waits for the choice. */
static void on_half_close(void *state) {
    stream *self = state;
    self->is_half_closed = true;
    self->is_reply_unseen |= !self->states_modes && self->leg > 0 && !self->has_reply;
    if (self->state != CHOOSING) {
        kvr_grpc_finish(self->call, KVR_GRPC_OK, NULL);
    }
}

static void *on_open(void *context, kvr_grpc_call *call) {
    kvr_processor *processor = context;
    stream *self = malloc(sizeof *self);
    if (self) {
        *self = (stream){.processor = processor,
                         .call = call,
                         .request_mode = PB__BODY_MODE__FULL_DUPLEX_STREAMED,
                         .response_mode = PB__BODY_MODE__FULL_DUPLEX_STREAMED,
                         .opened_s = kvr_now_s()};
        kvr_list_append(&processor->arriving, &self->link);
        processor->open_streams++;
        processor->total_streams++;
    }
    return self;
}

/* When the reply bypasses the picker, the stream's end is all that it learns. That is no sign that
 * the client gave up, which would count against the engine. */
static void on_close(void *state) {
    stream *self = state;
    if (self->is_reply_unseen) {
        report_scan(self, KVR_REPORT_LEG_DONE);
    }
    abandon(self);
    self->processor->open_streams--;
    kvr_reply_scan_free(&self->scan);
    kvr_buf_free(&self->reply_headers);
    free(self);
}

const kvr_grpc_method kvr_process_method = {.path = "/" KVR_EXT_PROC_SERVICE "/Process",
                                            .request_type = &pb__request__descriptor,
                                            .on_open = on_open,
                                            .on_message = on_message,
                                            .on_half_close = on_half_close,
                                            .on_limit = on_limit,
                                            .on_close = on_close};

void kvr_processor_sweep(kvr_processor *processor, double now_s) {
    for (kvr_link *link = processor->arriving.first, *next; link; link = next) {
        next = link->next;
        stream *self = KVR_OWNER(link, stream, link);
        size_t received = kvr_grpc_received_bytes(self->call);
        if (now_s > self->opened_s + processor->slow_s + (double)received / SLOWEST_BYTES_PER_S) {
            kvr_grpc_note(processor->service, KVR_GRPC_TOO_SLOW, NULL);
            refuse(self, 408, "slow_request", "the request took too long to arrive");
        }
    }
}
