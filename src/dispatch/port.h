/* port.h: the messages between a port and dispatch.
 *
 * A port owns a client's connection and carries bytes. Dispatch owns the request's ticket, and
 * makes every choice. A leg is one call to one engine.
 *
 *   port → dispatch   submit, then reports: BEGAN, FIRST_OUTPUT, LEG_DONE, SERVED_BY, CANCEL
 *   dispatch → port   commands: SEND, STOP and CHECK, then exactly one of REPLY and END
 *
 * No message is sent for a chunk. A report about a ticket or a leg that has ended is ignored, so
 * messages may cross. Commands can arrive before the call that caused them returns, so a port
 * submits or reports as its last act; only BEGAN and FIRST_OUTPUT cause no command for
 * their own ticket. Texts in a message last only for the call. */
#ifndef KVR_DISPATCH_PORT_H
#define KVR_DISPATCH_PORT_H

#include "dispatch/request_body.h"
#include "io/http/server.h"

typedef struct kvr_dispatch kvr_dispatch;
struct kvr_instance;

enum { KVR_MAX_FALLBACKS = 15, KVR_MAX_DROPPED_HEADERS = 9 };

/* ---- Commands ---- */

typedef enum {
    KVR_COMMAND_SEND,
    KVR_COMMAND_STOP,  /* close the leg's connection; no report follows */
    KVR_COMMAND_CHECK, /* its engine is down: end the leg if it was silent since the last CHECK */
    KVR_COMMAND_REPLY, /* last: answer the client with `reply` */
    KVR_COMMAND_END    /* last: abort the client's reply, if that is unfinished */
} kvr_command_type;

/* Send the client's request to an engine. */
typedef struct {
    uint32_t dp_rank;
    kvr_text url;        /* absent only for POST /route */
    const char *ca_file; /* NULL, or the authorities of an https:// engine */
    /* The reply is for dispatch, not for the client: read it to its end, and report it. */
    bool is_prefill;
    /* Static names of the client's headers, up to a NULL. */
    const char *dropped_headers[KVR_MAX_DROPPED_HEADERS + 1];
    kvr_text headers;       /* lines to add to the request */
    kvr_buf body;           /* empty, or the body to send instead, which the port must free */
    kvr_text reply_headers; /* lines to add to the reply, in place of kvr_own_reply_headers */
    kvr_text hit_headers;   /* more, unless the engine refuses the client's key */

    /* The rest is only for ports that do not relay. */
    const struct kvr_instance *instance;
    const struct kvr_instance *prefiller; /* NULL, or the other half of a pair */
    uint32_t prefill_dp_rank;
    uint32_t fallback_count;
    const struct kvr_instance *const *fallbacks; /* best first, and not booked */
    const kvr_decision
        *decision; /* with `chosen` and the reservation's id, but no other candidate */
    uint64_t prefill_reservation_id;
} kvr_send;

typedef struct {
    kvr_command_type type;
    uint32_t leg;         /* counts a ticket's legs from 1 */
    uint64_t decision_id; /* for GET /decisions/{id} */
    kvr_send send;
    kvr_http_reply reply;
    /* If the reply is kvroute's own: its code, its message, and any reason of the policy's. */
    const char *code;
    const char *message;
    const char *refusal;
    kvr_status router_status; /* KVR_OK, unless the router could not place it */
} kvr_command;

/* The reply headers that kvroute sets, up to a NULL. */
extern const char *const kvr_own_reply_headers[];

typedef enum {
    KVR_PORT_RELAYS,  /* it calls the engines, so a request can be retried, and a pair driven */
    KVR_PORT_WATCHES, /* a gateway calls one engine, and the port sees the reply */
    KVR_PORT_ADVISES  /* the ticket ends with its SEND; the caller releases the reservation by id */
} kvr_port_kind;

typedef struct {
    kvr_port_kind kind;
    void (*command)(void *context, kvr_command *command);
    /* NULL, or whether the request may go to this engine. */
    bool (*allows)(void *context, const struct kvr_instance *instance);
    uint32_t fallback_count; /* wanted with each SEND */
} kvr_port;

/* ---- Submitting ---- */

typedef struct {
    const kvr_port *port;
    void *context;
    /* Borrowed until the port reports BEGAN, or gets its last command. */
    const kvr_http_request *request;
    /* NULL finds it from `request`. Dispatch itself answers /v1/models and unknown paths. */
    const kvr_path *path;
    kvr_text tenant; /* unless a key names one; `accept` may change both */
    double priority;
    /* For POST /route, in place of a body to read. Borrowed only for the call. */
    const kvr_request *prompt;

    /* kvr_submission_read fills these. */
    uint64_t ticket_id;
    double arrived_s;
    enum { KVR_FORM_NONE, KVR_FORM_JSON, KVR_FORM_MULTIPART } body_form;
    kvr_request_body body;
    kvr_status body_status;
    kvr_error body_error;
} kvr_submission;

static inline bool kvr_request_only_reads(const kvr_http_request *request) {
    return strcmp(request->method, "GET") == 0 || strcmp(request->method, "HEAD") == 0;
}

/* Gives the submission its id and reads its body. Any thread may call it. */
void kvr_submission_read(kvr_submission *submission);

/* Takes `submission->body` over. */
void kvr_dispatch_submit(kvr_dispatch *dispatch, kvr_submission *submission);

/* ---- Reports ---- */

typedef enum {
    KVR_REPORT_BEGAN,        /* the client has had part of the reply, so the request cannot move */
    KVR_REPORT_FIRST_OUTPUT, /* the engine is past its prefill; it implies BEGAN */
    KVR_REPORT_LEG_DONE,
    KVR_REPORT_SERVED_BY, /* a gateway used another engine than the one that it was given */
    KVR_REPORT_CANCEL     /* the client left; `leg` and `usage` are optional */
} kvr_port_report_type;

typedef enum {
    KVR_LEG_REPLIED,     /* whatever the status */
    KVR_LEG_UNREACHABLE, /* the engine cannot have seen the request */
    KVR_LEG_BROKEN,      /* it may have, and its reply was missing or cut short */
    KVR_LEG_STALE,       /* likewise, on a pooled connection that brought no byte */
    KVR_LEG_EXHAUSTED    /* this process is out of memory, descriptors or ports */
} kvr_leg_end;

/* What a reply said of itself. NaN is unknown. */
typedef struct {
    double prompt_tokens;
    double cached_tokens;
    double output_tokens;
    uint64_t piece_count;
} kvr_reply_usage;

typedef struct {
    kvr_port_report_type type;
    uint32_t leg;
    int status;       /* the engine's, or 0 before its head */
    int error_status; /* 0, or that of an error event in a stream */
    bool is_stream;
    kvr_leg_end end;          /* for LEG_DONE */
    uint64_t response_digest; /* 0, or kvr_response_id_digest of a stored response's id */
    uint64_t instance_id;     /* for SERVED_BY */

    const char *failure; /* unless the end is KVR_LEG_REPLIED */
    kvr_reply_usage usage;
    /* Of a reply that the client has not seen: an error, or a prefill's. */
    kvr_text headers;
    kvr_text body;
} kvr_port_report;

void kvr_dispatch_report(kvr_dispatch *dispatch, uint64_t ticket_id, const kvr_port_report *report);

#endif
