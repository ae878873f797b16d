/* ticket.h: one request inside dispatch, and what the files that work on it share.
 *
 *   NEW ─▶ AWAITING_MODEL ─▶ TOKENIZING ─▶ PLACING ─▶ SENT ─▶ RELAYING ─▶ ENDED
 *  admit.c     await.c        tokens/      place.c    leg.c
 *                                           │ ▲ ▲       │
 *                                          HELD └───────┘ retry.c, until the reply begins
 *
 * Any state can go to ENDED. Reports and timers only note facts in a ticket, and wake it. Then
 * dispatch.c's `advance`, the one function that frees a ticket, steps it as far as it can go. */
#ifndef KVR_DISPATCH_TICKET_H
#define KVR_DISPATCH_TICKET_H

#include "core/base/text.h"
#include "dispatch/catalog.h"
#include "dispatch/dispatch.h"
#include "dispatch/edits.h"
#include "dispatch/errors.h"
#include "dispatch/memo.h"
#include "dispatch/pair.h"
#include "dispatch/tokens/state.h"
#include "dispatch/upstream.h"
#include "io/loop/task.h"

enum {
    KVR_MAX_TRIES = 16,
    /* Of those, how many engines may take a request and fail it: it could be what kills them. */
    KVR_MAX_FAILED_TRIES = 3
};

struct kvr_dispatch {
    kvr_dispatch_options options;
    char *routing_group;
    kvr_fleet_observer observer;
    kvr_catalog catalog;
    kvr_memo responses; /* the kvr_rank_id that holds each stored response */
    kvr_token_state tokens;
    uint64_t roles_version; /* of the fleet, when `has_roles` was worked out */
    bool has_roles;

    kvr_table by_id;
    kvr_list tickets;
    kvr_list awake;    /* those of them that `advance` has yet to see */
    kvr_list awaiting; /* those in KVR_TICKET_AWAITING_MODEL */
    kvr_list releases; /* calls that free the blocks of unused handles */
    bool is_advancing;
    size_t held_count;
    kvr_task deadlines;
    kvr_task model_poll;
    kvr_task queue_poll;

    KVR_ARRAY(kvr_target) targets; /* scratch, as are the next two */
    kvr_buf lines;
    kvr_buf field;

    uint64_t active_requests; /* the tickets that have a body, so not those of POST /route */
    uint64_t retries;
    uint64_t rejections[KVR_REJECT_COUNT];
    uint64_t pairs[KVR_PAIR_EVENT_COUNT];
    kvr_limiter rejection_limiters[KVR_REJECT_COUNT];
    kvr_limiter handle_limiter;
};

typedef struct {
    uint64_t instance_id;
    uint64_t dp_rank;
} kvr_rank_id;

typedef enum {
    KVR_LEG_UNUSED,
    KVR_LEG_BOOKED,  /* it has a worker and a reservation */
    KVR_LEG_SENT,    /* the port has its SEND */
    KVR_LEG_REPORTED /* the port has ended it, and `report` says how */
} kvr_leg_state;

/* One call to one engine. It owns its reservation from kvr_leg_book to kvr_leg_close. */
typedef struct {
    kvr_leg_state state;
    uint32_t id;
    kvr_rank_id rank;
    kvr_upstream *upstream; /* NULL if the port only advises */
    uint64_t reservation_id;
    size_t record_index;
    bool is_paired; /* its prompt's KV comes from, or goes to, the other leg's engine */
    bool has_output;
    bool timed_out;
    double new_tokens; /* of its prompt, that its engine was not expected to have */
    double sent_s;
    double down_since_s;    /* 0 unless its engine is down */
    kvr_port_report report; /* the latest, without its texts */
    char *failure;          /* a copy of the report's, or NULL */
    kvr_leg_hit hit;
} kvr_leg;

typedef enum {
    KVR_TICKET_NEW,
    KVR_TICKET_AWAITING_MODEL, /* the engines are being asked for their models again */
    KVR_TICKET_TOKENIZING,
    KVR_TICKET_BACKING_OFF, /* before a concurrent pair is tried again */
    KVR_TICKET_PLACING,
    KVR_TICKET_HELD,     /* in the router's queue */
    KVR_TICKET_SENT,     /* the client has had nothing, so it can still move */
    KVR_TICKET_RELAYING, /* the client has had part of the reply, and the body is gone */
    KVR_TICKET_ENDED     /* the port has had its last command */
} kvr_ticket_state;

/* What the earlier tries have ruled out. */
typedef struct {
    unsigned count;
    unsigned failures;  /* in which an engine may have taken the request, and failed */
    unsigned pushbacks; /* that got 429 */
    unsigned excluded_count;
    uint64_t excluded[KVR_MAX_TRIES]; /* instances' ids, or kvr_model_key for all of a model */
    uint64_t too_short;               /* a max_model_len that has refused the prompt */
    bool was_declined; /* the last engine was healthy, so only another such is worth a try */
    bool is_local_only;
    bool is_model_unknown; /* engines that might have loaded it on demand have not */

    /* What the client gets if no other try is made: an engine's reply, or else an error. */
    int status;
    int error_status; /* the same, unless the error is an event in a stream */
    kvr_buf headers;
    kvr_buf body;
    kvr_rejection rejection;
    kvr_buf failure;
} kvr_tries;

typedef struct kvr_ticket {
    kvr_dispatch *dispatch;
    uint64_t id;
    kvr_ticket_state state;
    const kvr_port *port;
    void *port_context;
    bool is_route;        /* it is for POST /route, and has a prompt in place of a body */
    const kvr_path *path; /* NULL for that, and for a path that is not forwarded */
    double arrived_s;
    kvr_record *record;
    kvr_job *job;
    void *job_storage; /* what the job borrows until its end */

    kvr_link link;
    kvr_link of_awake;
    kvr_link of_awaiting;
    bool is_awake;
    bool is_awaiting;
    bool has_awaited;
    bool client_left;
    bool has_begun;

    /* These go when the reply begins. */
    const kvr_http_request *request;
    kvr_text text; /* the body: the client's, or `rewritten` */
    kvr_buf rewritten;
    kvr_request_body body;
    bool is_editable;   /* the body is JSON that was read to its end */
    bool is_unreadable; /* it should be JSON, and is left for the engine to judge */
    bool is_dry_run;
    kvr_token_job tokens;

    kvr_job_prompt prompt;
    kvr_buf prompt_names; /* its model and adapter */
    kvr_tries tries;
    kvr_phase phase; /* of the main leg */
    uint32_t leg_count;
    kvr_leg main; /* its reply is for the client */
    kvr_leg prefill;
    kvr_pairing pairing;
    kvr_task backoff;
} kvr_ticket;

/* What a leg changes in the client's request. */
typedef struct {
    kvr_send *send;
    kvr_buf *headers; /* lines to add */
    kvr_edits edits;
} kvr_leg_draft;

static inline void kvr_leg_draft_drop_header(kvr_leg_draft *draft, const char *name) {
    size_t count = 0;
    while (draft->send->dropped_headers[count]) {
        count++;
    }
    draft->send->dropped_headers[count] = count < KVR_MAX_DROPPED_HEADERS ? name : NULL;
}

static inline uint64_t kvr_model_key(const kvr_instance *instance) {
    return kvr_text_hash(kvr_text_of(instance->model), 0);
}

/* ---- dispatch.c ---- */

/* Has the ticket advanced: at once, and so perhaps freed, unless another is being advanced. */
void kvr_ticket_wake(kvr_ticket *ticket);

/* ---- ending.c: each leaves the ticket in KVR_TICKET_ENDED, with its legs closed ---- */

/* With `reply`, or with NULL when the port has the reply already, or there is none to give. */
void kvr_ticket_end(kvr_ticket *ticket, kvr_result result, const kvr_http_reply *reply);

/* With one of kvroute's own errors, which is counted and logged. */
void kvr_ticket_reject(kvr_ticket *ticket, kvr_rejection rejection, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void kvr_ticket_reject_for_memory(kvr_ticket *ticket);

/* With the policy's refusal. */
void kvr_ticket_refuse(kvr_ticket *ticket, const kvr_job_refusal *refusal);

/* For POST /route, whose port words the router's failures itself. */
void kvr_ticket_fail_to_route(kvr_ticket *ticket, kvr_status status);

/* Appends the headers that name the request. */
void kvr_ticket_put_ids(const kvr_ticket *ticket, kvr_buf *lines);

/* ---- admit.c ---- */

/* Checks the key, the path and the body, runs `accept`, and applies its rewrites. */
void kvr_ticket_admit(kvr_ticket *ticket, const kvr_submission *submission);

/* ---- models.c ---- */

/* Answers a request whose path is not forwarded. */
void kvr_ticket_answer_here(kvr_ticket *ticket);

/* ---- await.c ---- */

/* Goes on to KVR_TICKET_TOKENIZING if a worker serves the model. Otherwise it first has the engines
 * asked again. */
void kvr_await_model(kvr_ticket *ticket);

/* Does nothing unless the ticket is waiting. */
void kvr_await_cancel(kvr_ticket *ticket);

/* The work of `model_poll`. */
bool kvr_await_poll(void *dispatch, double now_s);

/* ---- targets.c ---- */

/* The workers that serve the request's model, or NULL. It lasts until the fleet changes. */
const kvr_model_pool *kvr_ticket_pool(const kvr_ticket *ticket, kvr_text *lora_name);

/* The rank that holds the stored response that the request needs, or NULL if that is unknown. */
kvr_fleet_rank *kvr_ticket_pinned_rank(const kvr_ticket *ticket);

/* The job's kvr_targets_fn. */
uint32_t kvr_ticket_targets(void *context, kvr_phase phase, const kvr_target **targets);

/* For `request:workers_for`: the healthy workers that would answer a request for this model. */
uint32_t kvr_ticket_count_workers(void *context, kvr_text model);

/* Whether a healthy worker other than the leg's could take its part. */
bool kvr_ticket_has_another(kvr_ticket *ticket, const kvr_leg *leg);

/* ---- place.c ---- */

/* Ends a ticket whose model no worker serves. */
void kvr_ticket_reject_model(kvr_ticket *ticket);

/* Lets the policy choose a worker. */
void kvr_ticket_place(kvr_ticket *ticket);

/* Acts on that choice, which may have been made as the request left the queue. */
void kvr_ticket_placed(kvr_ticket *ticket, const kvr_placement *placement);

/* ---- leg.c ---- */

/* Adds a decision to the request's record, and returns its index there. */
size_t kvr_ticket_record_try(kvr_ticket *ticket, kvr_phase phase, const kvr_decision *decision);

/* Takes the decision's reservation over. False if memory ran out, which releases it. */
bool kvr_leg_book(kvr_ticket *ticket, kvr_leg *leg, kvr_phase phase, const kvr_decision *decision);

/* NULL once its worker has been removed. */
kvr_fleet_rank *kvr_leg_rank(const kvr_ticket *ticket, const kvr_leg *leg);

/* Runs the policy's `start`. */
void kvr_leg_start(kvr_ticket *ticket, kvr_leg *leg);

/* Notes a port's report about one of the ticket's legs. */
void kvr_leg_take_report(kvr_ticket *ticket, const kvr_port_report *report);

/* Gives up on an engine that is too slow, or is down and sends nothing. */
void kvr_leg_check_deadlines(kvr_ticket *ticket, kvr_leg *leg, double now_s);

/* The reply's status, or that of the error event in its stream; 0 if there is none. */
static inline int kvr_leg_status(const kvr_leg *leg) {
    return leg->report.error_status ? leg->report.error_status : leg->report.status;
}

/* How a reported leg went. */
kvr_try kvr_leg_outcome(const kvr_ticket *ticket, const kvr_leg *leg);

/* Stops the leg if it is running, releases its load, and counts it. Accepts an unused leg.
 * Returns the outcome as a policy sees it. */
kvr_result kvr_leg_close(kvr_ticket *ticket, kvr_leg *leg, kvr_try outcome);

/* ---- send.c ---- */

/* Gives the port the SEND of a booked leg, whose worker is still there. `send` is zeroed, but for
 * what only some ports need. */
void kvr_leg_send(kvr_ticket *ticket, kvr_leg *leg, kvr_send *send);

/* Appends the headers of a JSON call that kvroute itself makes for the request. With no key of its
 * own for the engine, it calls in the client's name. */
void kvr_ticket_put_own_call_headers(const kvr_ticket *ticket, const kvr_instance *instance,
                                     kvr_buf *lines);

/* ---- retry.c ---- */

/* Acts on the legs that have been reported: goes on with a pair, tries again, or ends the ticket.
 */
void kvr_ticket_settle_legs(kvr_ticket *ticket);

/* The work of `backoff`. */
bool kvr_ticket_end_backoff(void *context, double now_s);

/* Whether the limits on tries would allow another, after so many more failures. */
bool kvr_ticket_may_retry(const kvr_ticket *ticket, unsigned more_failures);

/* Ends a ticket for which no other try can be made, with the outcome of its last. */
void kvr_ticket_give_up(kvr_ticket *ticket);

#endif
