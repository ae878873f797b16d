/* send.c: what one leg changes in the client's request, and adds to the reply. */
#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "dispatch/tokens/tokens.h"
#include "fleet/probe/probe.h"
#include "io/json/writer.h"

static const char RANK_HEADER[] = "X-data-parallel-rank";
static const char PREFILLER_HEADER[] = "x-prefiller-host-port";

const char *const kvr_own_reply_headers[] = {"x-request-id",
                                             "x-kvroute-request-id",
                                             "x-kvroute-worker",
                                             "x-kvroute-dp-rank",
                                             "x-kvroute-prefill-worker",
                                             "x-kvroute-prefill-dp-rank",
                                             KVR_HIT_HEADERS,
                                             NULL};

void kvr_ticket_put_own_call_headers(const kvr_ticket *ticket, const kvr_instance *instance,
                                     kvr_buf *lines) {
    kvr_text own = kvr_probe_authorization(instance->probe);
    kvr_text given = kvr_http_header(ticket->request->headers, "authorization");
    kvr_buf_puts(lines, "Content-Type: application/json\r\n");
    kvr_buf_add(lines, own.data, own.size);
    if (own.size == 0 && given.size > 0 && !ticket->dispatch->options.keys) {
        kvr_http_put_header(lines, "Authorization", given);
    }
}

/* ---- The request ---- */

static void name_rank(const kvr_ticket *ticket, const kvr_fleet_rank *rank, kvr_leg_draft *draft) {
    uint32_t dp_rank;
    kvr_leg_draft_drop_header(draft, RANK_HEADER);
    if (!kvr_fleet_rank_header(rank, &dp_rank)) {
        return;
    }
    kvr_http_put_number(draft->headers, RANK_HEADER, dp_rank);
    const char *field = kvr_instance_traits(rank->instance)->rank_field;
    if (field && ticket->is_editable && rank->instance->ranks.count > 1 &&
        strcmp(ticket->path->name, "/generate") == 0) {
        kvr_json_put_u64(kvr_edits_set(&draft->edits, field), dp_rank);
    }
}

/* The client's key was for kvroute. */
static void swap_key(const kvr_instance *instance, kvr_leg_draft *draft) {
    kvr_text own = kvr_probe_authorization(instance->probe);
    kvr_leg_draft_drop_header(draft, "authorization");
    kvr_leg_draft_drop_header(draft, "x-api-key");
    kvr_buf_add(draft->headers, own.data, own.size);
}

/* llm-d's sidecar dials what these headers name. */
static void guard_transfer(const kvr_ticket *ticket, kvr_leg_draft *draft) {
    bool guards_fields = kvr_pair_guards_fields(ticket->dispatch);
    if (!guards_fields && ticket->port->kind == KVR_PORT_RELAYS) {
        return;
    }
    kvr_leg_draft_drop_header(draft, PREFILLER_HEADER);
    kvr_leg_draft_drop_header(draft, "x-kv-cache-source-host-port");
    kvr_leg_draft_drop_header(draft, "x-encoder-hosts-ports");
    kvr_leg_draft_drop_header(draft, "x-data-parallel-host-port");
    if (guards_fields) {
        kvr_pair_strip_fields(&draft->edits);
    }
}

static void pair_up(const kvr_ticket *ticket, const kvr_leg *leg, kvr_leg_draft *draft) {
    const kvr_instance *prefiller = draft->send->prefiller;
    kvr_url url;
    if (!prefiller) {
        kvr_pair_edit(ticket, leg == &ticket->prefill, &draft->edits);
    } else if (kvr_url_parse(kvr_text_of(prefiller->url), &url, NULL) == KVR_OK) {
        kvr_buf_printf(draft->headers, "%s: ", PREFILLER_HEADER);
        kvr_address_write(draft->headers, &url.address);
        kvr_buf_puts(draft->headers, "\r\n");
    }
    /* Some connectors match the two calls by this. */
    if (!prefiller && !kvr_http_header(ticket->request->headers, "x-request-id").data) {
        char id[KVR_DECISION_ID_BYTES];
        kvr_decision_id_format(ticket->record->id, id);
        kvr_http_put_header(draft->headers, "x-request-id", kvr_text_of(id));
    }
}

static void write_request(kvr_ticket *ticket, kvr_leg *leg, const kvr_fleet_rank *rank,
                          kvr_leg_draft *draft) {
    kvr_dispatch *dispatch = ticket->dispatch;
    guard_transfer(ticket, draft);
    name_rank(ticket, rank, draft);
    if (dispatch->options.keys) {
        swap_key(rank->instance, draft);
    }
    if (leg->is_paired) {
        pair_up(ticket, leg, draft);
    }
    kvr_tokens_edit_leg(ticket, leg, draft);
    if (ticket->is_editable && kvr_edits_change(&draft->edits, &ticket->body)) {
        kvr_edits_apply(&draft->edits, &ticket->body, ticket->text, &draft->send->body);
    } else {
        kvr_buf_add(&draft->send->body, ticket->rewritten.data, ticket->rewritten.size);
    }
}

/* ---- The reply ---- */

/* The prefill leg may be closed before the decoder is called, so the pairing keeps its lines. A
 * decoder reports its prefiller's hit as its own. */
static void describe_prefiller(kvr_ticket *ticket) {
    kvr_pairing *pairing = &ticket->pairing;
    const kvr_leg *leg = &ticket->prefill;
    if (leg->state != KVR_LEG_UNUSED && pairing->reply_headers.size == 0) {
        kvr_http_put_header(&pairing->reply_headers, "x-kvroute-prefill-worker",
                            kvr_text_of(kvr_leg_rank(ticket, leg)->instance->name));
        kvr_http_put_number(&pairing->reply_headers, "x-kvroute-prefill-dp-rank",
                            leg->rank.dp_rank);
        kvr_hit_put_headers(ticket, leg, &pairing->hit_headers);
    }
}

/* Returns where the lines about the hit start. */
static size_t write_reply_headers(kvr_ticket *ticket, const kvr_leg *leg,
                                  const kvr_fleet_rank *rank, kvr_buf *lines) {
    const kvr_pairing *pairing = &ticket->pairing;
    kvr_ticket_put_ids(ticket, lines);
    kvr_http_put_header(lines, "x-kvroute-worker", kvr_text_of(rank->instance->name));
    kvr_http_put_number(lines, "x-kvroute-dp-rank", leg->rank.dp_rank);
    if (!leg->is_paired) {
        size_t hit_start = lines->size;
        kvr_hit_put_headers(ticket, leg, lines);
        return hit_start;
    }
    describe_prefiller(ticket);
    kvr_buf_add(lines, pairing->reply_headers.data, pairing->reply_headers.size);
    kvr_buf_add(lines, pairing->hit_headers.data, pairing->hit_headers.size);
    return lines->size - pairing->hit_headers.size;
}

/* Returns false if memory ran out. */
static bool fill(kvr_ticket *ticket, kvr_leg *leg, const kvr_fleet_rank *rank, kvr_send *send) {
    kvr_buf *lines = &ticket->dispatch->lines;
    kvr_leg_draft draft = {.send = send, .headers = lines};
    kvr_buf_clear(lines);
    write_request(ticket, leg, rank, &draft);
    kvr_edits_free(&draft.edits);
    size_t reply_start = lines->size;
    size_t hit_start = write_reply_headers(ticket, leg, rank, lines);
    if (lines->failed || send->body.failed) {
        kvr_buf_free(&send->body);
        return false;
    }
    send->headers = (kvr_text){lines->data, reply_start};
    send->reply_headers = (kvr_text){lines->data + reply_start, hit_start - reply_start};
    send->hit_headers = (kvr_text){lines->data + hit_start, lines->size - hit_start};
    return true;
}

void kvr_leg_send(kvr_ticket *ticket, kvr_leg *leg, kvr_send *send) {
    const kvr_fleet_rank *rank = kvr_leg_rank(ticket, leg);
    send->instance = rank->instance;
    send->dp_rank = rank->dp_rank;
    send->url = kvr_text_of(rank->instance->url);
    send->ca_file = rank->instance->ca_file;
    send->is_prefill = leg == &ticket->prefill;
    if (!ticket->is_route && !fill(ticket, leg, rank, send)) {
        kvr_ticket_reject_for_memory(ticket);
        return;
    }
    kvr_leg_start(ticket, leg);
    ticket->port->command(ticket->port_context, &(kvr_command){.type = KVR_COMMAND_SEND,
                                                               .leg = leg->id,
                                                               .decision_id = ticket->record->id,
                                                               .send = *send});
}
