/* messages.h: reading the parts of ext_proc's requests, and sending its responses. */
#ifndef KVR_PORTS_PICKER_MESSAGES_H
#define KVR_PORTS_PICKER_MESSAGES_H

#include <picker.pb-c.h>

#include "io/http/server.h"
#include "ports/picker/grpc.h"

/* The part of an HTTP exchange that a response is about. */
typedef enum {
    KVR_PART_REQUEST_HEADERS,
    KVR_PART_REQUEST_BODY,
    KVR_PART_REQUEST_TRAILERS,
    KVR_PART_RESPONSE_HEADERS,
    KVR_PART_RESPONSE_BODY,
    KVR_PART_RESPONSE_TRAILERS
} kvr_http_part;

/* What the gateway must change. Zeroed, it is nothing. */
typedef struct {
    kvr_text set_headers;              /* lines, as from kvr_http_put_header */
    const char *const *remove_headers; /* NULL, or names up to a NULL */
    kvr_text destination;              /* absent, or the choice, for the metadata */
    kvr_text body;                     /* absent, or a buffered body's replacement */
} kvr_mutation;

static inline kvr_text kvr_text_of_bytes(ProtobufCBinaryData bytes) {
    return (kvr_text){bytes.data ? (const char *)bytes.data : "", bytes.len};
}

/* The first value of that name, in any case, or an absent text. */
kvr_text kvr_ext_header(const Pb__HttpHeaders *headers, const char *name);

/* Fills `request`, but for its body, with copies. Returns the memory that holds them, of `*size`
 * bytes, for the caller to free. NULL if memory ran out, or with a `*size` of 0 if the headers are
 * over HTTP's limits. */
void *kvr_ext_copy_head(const Pb__HttpHeaders *headers, kvr_http_request *request, size_t *size);

/* A value of the message's metadata, or NULL. */
const Pb__Value *kvr_ext_metadata(const Pb__Request *message, const char *space, const char *key);

/* `mutation` may be NULL, and must be for trailers. */
void kvr_ext_respond(kvr_grpc_call *call, kvr_http_part part, const kvr_mutation *mutation);

/* Sends a duplex body back, in pieces of a size that gateways take. */
void kvr_ext_echo(kvr_grpc_call *call, kvr_http_part part, kvr_text body, bool is_last);

/* Has the gateway answer its client with `reply`. `details` is for the gateway's log. */
void kvr_ext_respond_now(kvr_grpc_call *call, const kvr_http_reply *reply, const char *details);

#endif
