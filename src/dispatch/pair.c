#include "dispatch/pair.h"

#include <inttypes.h>

#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "io/json/writer.h"

void kvr_pairing_free(kvr_pairing *pairing) {
    kvr_buf_free(&pairing->handle);
    kvr_buf_free(&pairing->reply_headers);
    kvr_buf_free(&pairing->hit_headers);
    *pairing = (kvr_pairing){0};
}

bool kvr_fleet_has_roles(kvr_dispatch *dispatch) {
    const kvr_fleet *fleet = dispatch->options.fleet;
    if (dispatch->roles_version != kvr_fleet_version(fleet)) {
        dispatch->roles_version = kvr_fleet_version(fleet);
        dispatch->has_roles = false;
        for (size_t i = 0; i < kvr_fleet_count(fleet) && !dispatch->has_roles; i++) {
            dispatch->has_roles = kvr_fleet_at(fleet, i)->role != KVR_ROLE_BOTH;
        }
    }
    return dispatch->has_roles;
}

/* ---- A client's own transfer fields ---- */

bool kvr_pair_guards_fields(kvr_dispatch *dispatch) {
    return dispatch->options.strips_transfer_fields || kvr_fleet_has_roles(dispatch);
}

void kvr_pair_strip_fields(kvr_edits *edits) {
    static const char *const names[] = {
        KVR_TRANSFER_PARAMS, "ec_transfer_params", "bootstrap_host",     "bootstrap_port",
        "bootstrap_room",    "routed_dp_rank",     "data_parallel_rank", "disagg_prefill_dp_rank"};
    for (size_t i = 0; i < KVR_COUNT(names); i++) {
        kvr_edits_remove(edits, names[i]);
    }
}

/* vLLM merges these objects into the arguments in which its connector looks for the field. */
static const char *find_nested_field(const kvr_ticket *ticket) {
    static const char *const paths[] = {"vllm_xargs." KVR_TRANSFER_PARAMS,
                                        "sampling_params.extra_args." KVR_TRANSFER_PARAMS};
    for (size_t i = 0; i < KVR_COUNT(paths); i++) {
        if (kvr_request_body_find(&ticket->body, kvr_text_of(paths[i])).data) {
            return paths[i];
        }
    }
    kvr_text text = ticket->text;
    bool is_in_form =
        !ticket->is_editable && text.size > 0 &&
        memmem(text.data, text.size, KVR_TRANSFER_PARAMS, strlen(KVR_TRANSFER_PARAMS));
    return is_in_form ? KVR_TRANSFER_PARAMS : NULL;
}

bool kvr_pair_check_body(kvr_ticket *ticket) {
    if (!kvr_pair_guards_fields(ticket->dispatch)) {
        return true;
    }
    const char *field = find_nested_field(ticket);
    if (ticket->is_unreadable) {
        kvr_ticket_reject(ticket, KVR_REJECT_BAD_BODY,
                          "this router edits requests, so it needs plain, uncompressed JSON");
    } else if (field) {
        kvr_ticket_reject(ticket, KVR_REJECT_BAD_BODY, "%s: only the router may set it", field);
    }
    return ticket->state != KVR_TICKET_ENDED;
}

/* ---- Which requests and workers can be paired ---- */

static bool generates(const kvr_ticket *ticket) {
    return ticket->is_route || ticket->path->api < KVR_API_BY_LOAD;
}

bool kvr_pair_is_required(const kvr_ticket *ticket, const kvr_instance *decoder) {
    return decoder->connector == KVR_CONNECTOR_SGLANG && decoder->role == KVR_ROLE_DECODE &&
           generates(ticket) && (ticket->is_route || ticket->is_editable);
}

/* vLLM's transfer covers one sequence. Given two prompts, a decoder answers the second from the
 * first's KV, and caches that. The rest need state that is on the decoder, or a recomputation. */
static bool is_one_sequence(const kvr_ticket *ticket) {
    const kvr_request_body *body = &ticket->body;
    kvr_api api = ticket->path->api;
    kvr_text beams = kvr_request_body_find(body, kvr_text_of("use_beam_search"));
    kvr_text n =
        kvr_request_body_find(body, kvr_text_of("n")); /* the engine also takes "2" and 2.0 */
    return (api == KVR_API_CHAT || api == KVR_API_COMPLETIONS || api == KVR_API_RESPONSES ||
            api == KVR_API_MESSAGES) &&
           ticket->is_editable && body->prompt_count <= 1 && (!n.data || kvr_text_is(n, "1")) &&
           (!beams.data || kvr_text_is(beams, "false")) && !body->has_prompt_logprobs &&
           !body->response_id.data && !body->background;
}

bool kvr_pair_can_split(const kvr_ticket *ticket, const kvr_instance *decoder) {
    if (decoder->connector == KVR_CONNECTOR_SGLANG) {
        return kvr_pair_is_required(ticket, decoder);
    }
    return ticket->is_route || is_one_sequence(ticket);
}

bool kvr_pair_can_prefill(const kvr_ticket *ticket, const kvr_fleet_rank *rank) {
    kvr_connector connector = rank->instance->connector;
    bool is_addressable = connector != KVR_CONNECTOR_MOONCAKE || kvr_fleet_rank_engine_id(rank) ||
                          ticket->port->kind != KVR_PORT_RELAYS;
    return rank->instance->role == KVR_ROLE_PREFILL && connector == ticket->pairing.connector &&
           is_addressable;
}

/* ---- The connectors ---- */

static void ask_for_one_token(kvr_api api, kvr_edits *edits) {
    kvr_json_put_bool(kvr_edits_set(edits, "stream"), false);
    kvr_edits_remove(edits, "stream_options");
    kvr_edits_remove(edits, "min_tokens");
    if (api == KVR_API_RESPONSES) {
        kvr_json_put_u64(kvr_edits_set(edits, "max_output_tokens"), 1);
        kvr_json_put_bool(kvr_edits_set(edits, "store"), false);
    } else {
        kvr_json_put_u64(kvr_edits_set(edits, "max_tokens"), 1);
        kvr_edits_remove(edits, "max_completion_tokens");
    }
}

/* Leaves the object open. */
static kvr_buf *open_params(kvr_edits *edits, bool is_prefill) {
    kvr_buf *out = kvr_edits_set(edits, KVR_TRANSFER_PARAMS);
    kvr_json_open(out, '{');
    kvr_json_put_bool(kvr_json_key(out, "do_remote_decode"), is_prefill);
    kvr_json_put_bool(kvr_json_key(out, "do_remote_prefill"), !is_prefill);
    return out;
}

static void edit_for_nixl(const kvr_ticket *ticket, bool is_prefill, kvr_edits *edits) {
    if (is_prefill) {
        ask_for_one_token(ticket->path->api, edits);
        kvr_json_close(open_params(edits, true), '}');
    } else {
        kvr_json_put_raw(kvr_edits_set(edits, KVR_TRANSFER_PARAMS),
                         kvr_buf_text(&ticket->pairing.handle));
    }
}

/* As in a URL, where an IPv6 address has brackets. */
static void put_host(kvr_buf *out, const kvr_instance *instance) {
    const char *host = kvr_instance_host(instance);
    kvr_buf_printf(out, strchr(host, ':') ? "[%s]" : "%s", host);
}

static void edit_for_mooncake(const kvr_ticket *ticket, bool is_prefill, kvr_edits *edits) {
    if (is_prefill) {
        ask_for_one_token(ticket->path->api, edits);
    }
    kvr_buf *out = open_params(edits, is_prefill);
    kvr_buf_printf(kvr_json_key(out, "transfer_id"), "\"xfer-%016" PRIx64 "\"",
                   ticket->pairing.transfer_id);
    if (!is_prefill) {
        const kvr_fleet_rank *prefiller = kvr_leg_rank(ticket, &ticket->prefill);
        kvr_buf_puts(kvr_json_key(out, "remote_bootstrap_addr"), "\"http://");
        put_host(out, prefiller->instance);
        kvr_buf_printf(out, ":%u\"", (unsigned)prefiller->instance->bootstrap_port);
        kvr_json_put_string(kvr_json_key(out, "remote_engine_id"),
                            kvr_fleet_rank_engine_id(prefiller));
    }
    kvr_json_close(out, '}');
}

/* Both sides get the same fields. A list of prompts takes the rooms that follow this one. */
static void edit_for_sglang(const kvr_ticket *ticket, kvr_edits *edits) {
    const kvr_fleet_rank *prefiller = kvr_leg_rank(ticket, &ticket->prefill);
    kvr_buf *host = kvr_edits_set(edits, "bootstrap_host");
    kvr_buf_puts(host, "\"");
    put_host(host, prefiller->instance);
    kvr_buf_puts(host, "\"");
    kvr_json_put_u64(kvr_edits_set(edits, "bootstrap_port"), prefiller->instance->bootstrap_port);
    kvr_json_put_u64(kvr_edits_set(edits, "bootstrap_room"),
                     (ticket->pairing.transfer_id >> 2) + 1);
    uint32_t dp_rank;
    if (kvr_fleet_rank_header(prefiller, &dp_rank)) {
        kvr_json_put_u64(kvr_edits_set(edits, "disagg_prefill_dp_rank"), dp_rank);
    }
}

void kvr_pair_edit(const kvr_ticket *ticket, bool is_prefill, kvr_edits *edits) {
    if (ticket->pairing.connector == KVR_CONNECTOR_SGLANG) {
        edit_for_sglang(ticket, edits);
    } else if (ticket->pairing.connector == KVR_CONNECTOR_MOONCAKE) {
        edit_for_mooncake(ticket, is_prefill, edits);
    } else {
        edit_for_nixl(ticket, is_prefill, edits);
    }
}
