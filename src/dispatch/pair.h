/* pair.h: prefill/decode pairs: what each connector needs in the two requests, and what a client
 * must never be able to put there. docs/pairs.md has the protocols. */
#ifndef KVR_DISPATCH_PAIR_H
#define KVR_DISPATCH_PAIR_H

#include "dispatch/edits.h"
#include "fleet/fleet.h"

#define KVR_TRANSFER_PARAMS "kv_transfer_params"

struct kvr_dispatch;
struct kvr_ticket;

/* What is counted about pairs. */
typedef enum {
    KVR_PAIR_REMOTE,       /* a try was sent to a prefiller */
    KVR_PAIR_SKIPPED,      /* `split` chose a local prefill */
    KVR_PAIR_UNSPLITTABLE, /* one transfer could not cover the request */
    KVR_PAIR_FALLBACK,     /* no prefiller was left, or a transfer had failed */
    KVR_PAIR_HANDLE_RELEASED,
    KVR_PAIR_HANDLE_LAPSED, /* no decoder could release it, so its lease must end */
    KVR_PAIR_EVENT_COUNT
} kvr_pair_event;

/* The transfer of a ticket's current try. Zeroed, there is none. */
typedef struct {
    kvr_connector connector;
    uint64_t transfer_id; /* SGLang's room, or Mooncake's transfer id */
    kvr_buf handle;       /* NIXL's, from the prefiller's reply, until a decoder may have read it */
    kvr_buf reply_headers; /* the lines that name the prefiller and its hit */
    kvr_buf hit_headers;
} kvr_pairing;

void kvr_pairing_free(kvr_pairing *pairing);

/* Whether any worker in the fleet is a prefiller or a decoder. */
bool kvr_fleet_has_roles(struct kvr_dispatch *dispatch);

/* Whether clients' transfer fields are kept from the engines. */
bool kvr_pair_guards_fields(struct kvr_dispatch *dispatch);

/* Adds the removal of those fields. */
void kvr_pair_strip_fields(kvr_edits *edits);

/* Rejects the request, and returns false, if it could have such a field that cannot be removed. */
bool kvr_pair_check_body(struct kvr_ticket *ticket);

/* Whether the engine refuses a request that comes without a prefiller. */
bool kvr_pair_is_required(const struct kvr_ticket *ticket, const kvr_instance *decoder);

/* Whether one transfer to this decoder can cover the request. */
bool kvr_pair_can_split(const struct kvr_ticket *ticket, const kvr_instance *decoder);

/* Whether the rank can prefill for the ticket's decoder. */
bool kvr_pair_can_prefill(const struct kvr_ticket *ticket, const kvr_fleet_rank *rank);

/* Whether the decoder is called only once the prefiller has answered. */
static inline bool kvr_pairing_is_serial(const kvr_pairing *pairing) {
    return pairing->connector == KVR_CONNECTOR_NIXL;
}

/* Adds what the connector needs in one leg's body. */
void kvr_pair_edit(const struct kvr_ticket *ticket, bool is_prefill, kvr_edits *edits);

/* ---- handle.c ---- */

/* Keeps the handle in a prefiller's reply, if it has one. */
void kvr_pairing_read_handle(kvr_pairing *pairing, kvr_text reply);

/* Has a decoder free the blocks of a handle that will not be used. Does nothing without one. */
void kvr_pair_release_handle(struct kvr_ticket *ticket);

void kvr_pair_cancel_releases(struct kvr_dispatch *dispatch);

#endif
