#include "ports/picker/messages.h"

#include <ctype.h>
#include <stdlib.h>

#include "core/base/cut.h"
#include "ports/gateway/gateway.h"

enum { PIECE_BYTES = 62000, MAX_EDITS = 32, MAX_NAME_BYTES = 64 };

/* ---- Reading ---- */

static kvr_pair pair_of(const Pb__Header *header) {
    return (kvr_pair){kvr_text_of_bytes(header->key),
                      kvr_text_of_bytes(header->raw_value.len ? header->raw_value : header->value)};
}

static size_t count_of(const Pb__HttpHeaders *headers) {
    return headers->headers ? headers->headers->n_headers : 0;
}

kvr_text kvr_ext_header(const Pb__HttpHeaders *headers, const char *name) {
    for (size_t i = 0; i < count_of(headers); i++) {
        kvr_pair header = pair_of(headers->headers->headers[i]);
        if (kvr_text_is_nocase(header.name, name)) {
            return header.value;
        }
    }
    return (kvr_text){0};
}

static kvr_text copy_terminated(kvr_text text, char **room) {
    kvr_text copy = {memcpy(*room, text.data, text.size), text.size};
    (*room)[text.size] = '\0';
    *room += text.size + 1;
    return copy;
}

void *kvr_ext_copy_head(const Pb__HttpHeaders *headers, kvr_http_request *request, size_t *size) {
    size_t count = count_of(headers);
    size_t text_size = 1;
    for (size_t i = 0; i < count; i++) {
        kvr_pair header = pair_of(headers->headers->headers[i]);
        text_size += header.name.size + header.value.size + 2;
    }
    bool fits = count <= KVR_HTTP_MAX_HEADERS && text_size <= KVR_HTTP_MAX_HEAD_BYTES;
    *size = fits ? count * sizeof(kvr_pair) + text_size : 0;
    kvr_pair *pairs = fits ? malloc(*size) : NULL;
    if (!pairs) {
        return NULL;
    }
    *request = (kvr_http_request){.method = "POST", .headers.items = pairs};
    char *room = (char *)(pairs + count);
    for (size_t i = 0; i < count; i++) {
        kvr_pair header = pair_of(headers->headers->headers[i]);
        header.name = copy_terminated(header.name, &room);
        header.value = copy_terminated(header.value, &room);
        if (kvr_text_is(header.name, ":method")) {
            request->method = header.value.data;
        } else if (kvr_text_is(header.name, ":path")) {
            request->query = header.value;
            request->path = kvr_text_cut(&request->query, '?');
        } else if (header.name.data[0] != ':') {
            pairs[request->headers.count++] = header;
        }
    }
    return pairs;
}

const Pb__Value *kvr_ext_metadata(const Pb__Request *message, const char *space, const char *key) {
    const Pb__Metadata *metadata = message->metadata_context;
    for (size_t i = 0; metadata && i < metadata->n_filter_metadata; i++) {
        const Pb__Namespace *entry = metadata->filter_metadata[i];
        const Pb__Struct *fields =
            kvr_text_is(kvr_text_of_bytes(entry->key), space) ? entry->value : NULL;
        for (size_t at = 0; fields && at < fields->n_fields; at++) {
            if (kvr_text_is(kvr_text_of_bytes(fields->fields[at]->key), key)) {
                return fields->fields[at]->value;
            }
        }
    }
    return NULL;
}

/* ---- Writing ---- */

static ProtobufCBinaryData bytes_of(kvr_text text) {
    return (ProtobufCBinaryData){text.size, (uint8_t *)text.data};
}

/* A HeaderMutation, and the messages that it points to. The headers are kvroute's own, so few. */
typedef struct {
    Pb__HeaderMutation mutation;
    Pb__HeaderOption *pointers[MAX_EDITS];
    Pb__HeaderOption options[MAX_EDITS];
    Pb__Header headers[MAX_EDITS];
    ProtobufCBinaryData removals[MAX_EDITS];
    char names[2 * MAX_EDITS][MAX_NAME_BYTES];
    size_t name_count;
} header_edits;

static ProtobufCBinaryData lower_case(header_edits *edits, kvr_text name) {
    char *room = edits->names[edits->name_count++];
    size_t size = KVR_MIN(name.size, (size_t)MAX_NAME_BYTES);
    for (size_t i = 0; i < size; i++) {
        room[i] = (char)tolower((unsigned char)name.data[i]);
    }
    return bytes_of((kvr_text){room, size});
}

static void set_header(header_edits *edits, kvr_pair header) {
    size_t at = edits->mutation.n_set_headers;
    if (at == MAX_EDITS) {
        return;
    }
    pb__header__init(&edits->headers[at]);
    edits->headers[at].key = lower_case(edits, header.name);
    edits->headers[at].raw_value = bytes_of(header.value);
    pb__header_option__init(&edits->options[at]);
    edits->options[at].header = &edits->headers[at];
    edits->pointers[at] = &edits->options[at];
    edits->mutation.n_set_headers++;
}

/* Gateways differ in whether they set or remove first, so no header is in both lists. */
static void remove_header(header_edits *edits, const char *name) {
    Pb__HeaderMutation *mutation = &edits->mutation;
    for (size_t i = 0; i < mutation->n_set_headers; i++) {
        if (kvr_text_is_nocase(kvr_text_of_bytes(edits->headers[i].key), name)) {
            return;
        }
    }
    if (mutation->n_remove_headers < MAX_EDITS) {
        edits->removals[mutation->n_remove_headers++] = lower_case(edits, kvr_text_of(name));
    }
}

static Pb__HeaderMutation *edit_headers(header_edits *edits, const kvr_mutation *mutation) {
    pb__header_mutation__init(&edits->mutation);
    edits->mutation.set_headers = edits->pointers;
    edits->mutation.remove_headers = edits->removals;
    edits->name_count = 0;
    kvr_text lines = mutation->set_headers;
    for (kvr_pair header; kvr_next_header_line(&lines, &header);) {
        set_header(edits, header);
    }
    for (const char *const *name = mutation->remove_headers; name && *name; name++) {
        remove_header(edits, *name);
    }
    return &edits->mutation;
}

static void send_part(kvr_grpc_call *call, kvr_http_part part, Pb__Common *common,
                      Pb__OuterStruct *metadata) {
    Pb__Empty empty = PB__EMPTY__INIT;
    Pb__Phase phase = PB__PHASE__INIT;
    phase.response = common;
    Pb__Response response = PB__RESPONSE__INIT;
    response.request_headers = part == KVR_PART_REQUEST_HEADERS ? &phase : NULL;
    response.request_body = part == KVR_PART_REQUEST_BODY ? &phase : NULL;
    response.request_trailers = part == KVR_PART_REQUEST_TRAILERS ? &empty : NULL;
    response.response_headers = part == KVR_PART_RESPONSE_HEADERS ? &phase : NULL;
    response.response_body = part == KVR_PART_RESPONSE_BODY ? &phase : NULL;
    response.response_trailers = part == KVR_PART_RESPONSE_TRAILERS ? &empty : NULL;
    response.dynamic_metadata = metadata;
    kvr_grpc_send(call, &response.base);
}

/* The metadata is {"envoy.lb": {KVR_DESTINATION: destination}}. */
static void send_choice(kvr_grpc_call *call, kvr_http_part part, Pb__Common *common,
                        kvr_text destination) {
    Pb__Value value = PB__VALUE__INIT;
    value.string_value = bytes_of(destination);
    Pb__Field field = PB__FIELD__INIT;
    field.key = bytes_of(kvr_text_of(KVR_DESTINATION));
    field.value = &value;
    Pb__Struct inner = PB__STRUCT__INIT;
    inner.n_fields = 1;
    inner.fields = (Pb__Field *[]){&field};
    Pb__OuterValue outer_value = PB__OUTER_VALUE__INIT;
    outer_value.struct_value = &inner;
    Pb__OuterField outer_field = PB__OUTER_FIELD__INIT;
    outer_field.key = bytes_of(kvr_text_of("envoy.lb"));
    outer_field.value = &outer_value;
    Pb__OuterStruct outer = PB__OUTER_STRUCT__INIT;
    outer.fields = &outer_field;
    common->clear_route_cache = true;
    send_part(call, part, common, &outer);
}

void kvr_ext_respond(kvr_grpc_call *call, kvr_http_part part, const kvr_mutation *mutation) {
    if (!mutation) {
        send_part(call, part, NULL, NULL);
        return;
    }
    header_edits edits;
    Pb__BodyMutation body = PB__BODY_MUTATION__INIT;
    body.body = bytes_of(mutation->body);
    Pb__Common common = PB__COMMON__INIT;
    common.header_mutation = edit_headers(&edits, mutation);
    common.body_mutation = mutation->body.data ? &body : NULL;
    if (mutation->destination.data) {
        send_choice(call, part, &common, mutation->destination);
    } else {
        send_part(call, part, &common, NULL);
    }
}

void kvr_ext_echo(kvr_grpc_call *call, kvr_http_part part, kvr_text body, bool is_last) {
    Pb__HttpBody piece = PB__HTTP_BODY__INIT;
    Pb__BodyMutation mutation = PB__BODY_MUTATION__INIT;
    mutation.streamed_response = &piece;
    Pb__Common common = PB__COMMON__INIT;
    common.body_mutation = &mutation;
    size_t at = 0;
    do {
        size_t size = KVR_MIN(body.size - at, (size_t)PIECE_BYTES);
        piece.body = bytes_of((kvr_text){body.data + at, size});
        at += size;
        piece.end_of_stream = is_last && at == body.size;
        send_part(call, part, &common, NULL);
    } while (at < body.size);
}

void kvr_ext_respond_now(kvr_grpc_call *call, const kvr_http_reply *reply, const char *details) {
    header_edits edits;
    Pb__HttpStatus status = PB__HTTP_STATUS__INIT;
    status.code = reply->status;
    Pb__Immediate immediate = PB__IMMEDIATE__INIT;
    immediate.status = &status;
    immediate.headers = edit_headers(&edits, &(kvr_mutation){.set_headers = reply->headers});
    set_header(&edits, (kvr_pair){kvr_text_of("content-type"), kvr_text_of("application/json")});
    immediate.body = bytes_of(reply->body);
    immediate.details = bytes_of(kvr_text_of(details));
    Pb__Response response = PB__RESPONSE__INIT;
    response.immediate_response = &immediate;
    kvr_grpc_send(call, &response.base);
}
