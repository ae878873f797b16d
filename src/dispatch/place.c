/* place.c: asking the router for a request's worker, and in a pair for its prefiller too. */
#include <event2/util.h>
#include <math.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "dispatch/tokens/tokens.h"

enum { SHOWN_NAME_BYTES = 200 };

/* ---- When there is no worker ---- */

void kvr_ticket_reject_model(kvr_ticket *ticket) {
    const kvr_catalog *catalog = &ticket->dispatch->catalog;
    kvr_text model = kvr_text_truncate(ticket->body.model, SHOWN_NAME_BYTES);
    if (!catalog->is_built) {
        kvr_ticket_reject_for_memory(ticket);
    } else if (!kvr_catalog_any_model(catalog)) {
        kvr_ticket_reject(ticket, KVR_REJECT_NO_WORKER,
                          "no engine is ready; GET /workers on the control port says why");
    } else if (model.size == 0) {
        kvr_ticket_reject(ticket, KVR_REJECT_BAD_BODY, "model: missing, and there are several");
    } else {
        kvr_ticket_reject(ticket, KVR_REJECT_UNKNOWN_MODEL,
                          "no worker serves the model '%.*s'%s; GET /v1/models lists them",
                          KVR_TEXT_ARG(model),
                          catalog->is_waiting ? ", though some are still starting" : "");
    }
}

static void reject_unavailable(kvr_ticket *ticket) {
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &(kvr_text){0});
    if (!pool) {
        kvr_ticket_reject_model(ticket);
    } else if (kvr_ticket_pinned_rank(ticket)) {
        kvr_ticket_reject(ticket, KVR_REJECT_NO_WORKER,
                          "the worker that holds the earlier response is down or draining");
    } else {
        kvr_ticket_reject(ticket, KVR_REJECT_NO_WORKER,
                          "every %s that serves '%s' is down%s or draining",
                          ticket->tries.is_local_only ? "prefill worker" : "worker", pool->name,
                          ticket->port->allows ? ", outside the gateway's subset" : "");
    }
}

static void fail(kvr_ticket *ticket, const kvr_placement *placement) {
    kvr_status status = placement->status;
    if (status == KVR_EREFUSED && ticket->tries.status == 0) {
        kvr_ticket_refuse(ticket, &placement->refusal);
    } else if (ticket->is_route) {
        kvr_ticket_fail_to_route(ticket, status);
    } else if (status == KVR_ELIMIT || status == KVR_ENOMEM) {
        kvr_ticket_reject_for_memory(ticket);
    } else if (ticket->tries.status != 0 || ticket->tries.failure.size > 0 ||
               ticket->tries.is_model_unknown) {
        kvr_ticket_give_up(ticket);
    } else {
        reject_unavailable(ticket);
    }
}

/* ---- Asking the router ---- */

static bool has_prefillers(kvr_ticket *ticket) {
    bool has_roles = kvr_fleet_has_roles(ticket->dispatch);
    const kvr_model_pool *pool =
        has_roles && !ticket->is_route ? kvr_ticket_pool(ticket, &(kvr_text){0}) : NULL;
    for (size_t i = 0; pool && i < pool->workers.count; i++) {
        if (kvr_model_pool_rank(pool, i)->instance->role != KVR_ROLE_BOTH) {
            return true;
        }
    }
    return has_roles && ticket->is_route;
}

static void ask(kvr_ticket *ticket, kvr_phase phase, kvr_placement *placement) {
    /* While the other half of a pair is booked or holds blocks, waiting would waste it. */
    bool is_half_done = phase == KVR_PHASE_PREFILL || ticket->pairing.handle.size > 0;
    kvr_place_options options = {.size = sizeof options,
                                 .phase = phase,
                                 .try_number = ticket->tries.count + 1,
                                 .held_bytes = ticket->request->body.size + ticket->rewritten.size,
                                 .no_hold = is_half_done || ticket->is_dry_run,
                                 .no_expiry = ticket->port->kind != KVR_PORT_ADVISES};
    kvr_job_place(ticket->job, &options, placement);
}

/* Returns false if it has ended the ticket. */
static bool describe_prompt(kvr_ticket *ticket) {
    kvr_text lora_name;
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &lora_name);
    if (!pool) {
        fail(ticket, &(kvr_placement){.status = KVR_ENOTFOUND});
        return false;
    }
    kvr_buf_clear(&ticket->prompt_names);
    /* The pool may go while the request is held, and the body as soon as its reply begins. */
    kvr_buf_puts(&ticket->prompt_names, pool->model);
    size_t model_size = ticket->prompt_names.size;
    kvr_buf_add(&ticket->prompt_names, lora_name.data, lora_name.size);
    if (ticket->prompt_names.failed) {
        kvr_ticket_reject_for_memory(ticket);
        return false;
    }
    lora_name.data = lora_name.size > 0 ? ticket->prompt_names.data + model_size : NULL;
    ticket->prompt =
        (kvr_job_prompt){.size = sizeof ticket->prompt,
                         .model = {ticket->prompt_names.data, model_size},
                         .routing_group = kvr_text_of(ticket->dispatch->routing_group),
                         .prompt = {.lora_name = lora_name, .cache_salt = ticket->body.cache_salt}};
    kvr_record_set(ticket->record, KVR_RECORD_BASE_MODEL, ticket->prompt.model);
    kvr_tokens_describe(ticket, &ticket->prompt);
    return true;
}

void kvr_ticket_place(kvr_ticket *ticket) {
    if (!ticket->is_route && (!kvr_pair_check_body(ticket) || !describe_prompt(ticket))) {
        return;
    }
    kvr_placement placement = {.status = kvr_job_set_prompt(ticket->job, &ticket->prompt)};
    ticket->phase = has_prefillers(ticket) ? KVR_PHASE_DECODE : KVR_PHASE_WHOLE;
    if (placement.status == KVR_OK) {
        ask(ticket, ticket->phase, &placement);
    }
    kvr_ticket_placed(ticket, &placement);
}

/* ---- Pairs ---- */

static bool wants_prefiller(kvr_ticket *ticket, const kvr_candidate *chosen) {
    const kvr_instance *decoder = kvr_leg_rank(ticket, &ticket->main)->instance;
    kvr_pair_event event = KVR_PAIR_REMOTE;
    if (!kvr_pair_can_split(ticket, decoder)) {
        event = KVR_PAIR_UNSPLITTABLE;
    } else if (ticket->tries.is_local_only) {
        event = KVR_PAIR_FALLBACK;
    } else if (!kvr_job_split(ticket->job, chosen) && !kvr_pair_is_required(ticket, decoder)) {
        event = KVR_PAIR_SKIPPED;
    }
    ticket->dispatch->pairs[event] += event != KVR_PAIR_REMOTE && !ticket->is_dry_run;
    return event == KVR_PAIR_REMOTE;
}

/* Books a prefiller for the ticket's decoder. Returns false if the decoder cannot go on. */
static bool add_prefiller(kvr_ticket *ticket) {
    const kvr_instance *decoder = kvr_leg_rank(ticket, &ticket->main)->instance;
    kvr_pairing *pairing = &ticket->pairing;
    pairing->connector = decoder->connector;
    kvr_placement placement;
    ask(ticket, KVR_PHASE_PREFILL, &placement);
    bool is_paired = placement.status == KVR_OK &&
                     kvr_leg_book(ticket, &ticket->prefill, KVR_PHASE_PREFILL, &placement.decision);
    ticket->dispatch->pairs[is_paired ? KVR_PAIR_REMOTE : KVR_PAIR_FALLBACK] += !ticket->is_dry_run;
    if (is_paired) {
        ticket->prefill.is_paired = true;
        evutil_secure_rng_get_bytes(&pairing->transfer_id, sizeof pairing->transfer_id);
        return true;
    }
    if (!kvr_pair_is_required(ticket, decoder)) {
        return true;
    }
    if (placement.status == KVR_EREFUSED || ticket->is_route) {
        fail(ticket, &placement);
    } else {
        kvr_leg_close(ticket, &ticket->main, KVR_TRY_CANCELLED);
        ticket->tries.is_local_only = true;
        kvr_ticket_wake(ticket); /* to place it again, on a worker that needs no prefiller */
    }
    return false;
}

/* ---- Sending ---- */

static const kvr_instance *instance_of(const kvr_candidate *candidate) {
    return ((const kvr_fleet_rank *)kvr_worker_context(candidate->worker))->instance;
}

/* The best other instances. Few are wanted, so each is found by a pass of its own. */
static uint32_t find_fallbacks(const kvr_decision *decision, uint32_t wanted,
                               const kvr_instance *found[KVR_MAX_FALLBACKS]) {
    uint32_t count = 0;
    while (count < KVR_MIN(wanted, (uint32_t)KVR_MAX_FALLBACKS)) {
        const kvr_candidate *best = NULL;
        for (uint32_t i = 0; i < decision->candidate_count; i++) {
            const kvr_candidate *other = &decision->candidates[i];
            bool is_listed = other->instance_id == decision->chosen->instance_id;
            for (uint32_t j = 0; j < count; j++) {
                is_listed |= found[j]->id == other->instance_id;
            }
            if (!is_listed && !isnan(other->score) && (!best || other->score > best->score)) {
                best = other;
            }
        }
        if (!best) {
            break;
        }
        found[count++] = instance_of(best);
    }
    return count;
}

/* A gateway, or the sidecar behind it, makes both calls of a pair. */
static void advise(kvr_ticket *ticket, kvr_send *send) {
    if (ticket->main.is_paired) {
        send->prefiller = kvr_leg_rank(ticket, &ticket->prefill)->instance;
        send->prefill_dp_rank = (uint32_t)ticket->prefill.rank.dp_rank;
        send->prefill_reservation_id = ticket->prefill.reservation_id;
        kvr_leg_start(ticket, &ticket->prefill);
    }
    kvr_leg_send(ticket, &ticket->main, send);
    if (ticket->port->kind == KVR_PORT_ADVISES && ticket->state != KVR_TICKET_ENDED) {
        ticket->main.state = ticket->prefill.state = KVR_LEG_UNUSED;
        kvr_job_detach(ticket->job);
        ticket->job = NULL;
        ticket->record->status = KVR_HTTP_OK;
        kvr_ticket_end(ticket, KVR_RESULT_OK, NULL);
    }
}

static void send_legs(kvr_ticket *ticket) {
    bool has_prefill = ticket->prefill.state == KVR_LEG_BOOKED;
    if (has_prefill) {
        kvr_leg_send(ticket, &ticket->prefill, &(kvr_send){0});
    }
    if (ticket->state == KVR_TICKET_SENT &&
        !(has_prefill && kvr_pairing_is_serial(&ticket->pairing))) {
        kvr_leg_send(ticket, &ticket->main, &(kvr_send){0});
    }
}

static void use_decision(kvr_ticket *ticket, const kvr_decision *decision) {
    /* Placing a prefiller reuses the decision's memory. */
    const kvr_instance *fallbacks[KVR_MAX_FALLBACKS];
    kvr_candidate chosen = *decision->chosen;
    kvr_decision kept = *decision;
    kept.chosen = kept.candidates = &chosen;
    kept.candidate_count = 1;
    kvr_send send = {.fallback_count =
                         find_fallbacks(decision, ticket->port->fallback_count, fallbacks),
                     .fallbacks = fallbacks,
                     .decision = &kept};
    if (!kvr_leg_book(ticket, &ticket->main, ticket->phase, decision)) {
        kvr_ticket_reject_for_memory(ticket);
        return;
    }
    bool has_handle = ticket->pairing.handle.size > 0;
    if (ticket->phase == KVR_PHASE_DECODE && !has_handle &&
        wants_prefiller(ticket, decision->chosen) && !add_prefiller(ticket)) {
        return;
    }
    if (has_handle || ticket->prefill.state == KVR_LEG_BOOKED) {
        ticket->main.is_paired = true;
        kvr_router_set_remote_prefill(ticket->dispatch->options.router, kept.reservation_id, true);
    }
    ticket->dispatch->retries += ticket->tries.count++ > 0;
    ticket->state = KVR_TICKET_SENT;
    if (ticket->port->kind == KVR_PORT_RELAYS) {
        send_legs(ticket);
    } else {
        advise(ticket, &send);
    }
}

void kvr_ticket_placed(kvr_ticket *ticket, const kvr_placement *placement) {
    if (placement->status == KVR_OK && placement->held) {
        ticket->state = KVR_TICKET_HELD;
        ticket->dispatch->held_count++;
        kvr_record_hold(ticket->record, kvr_now_s());
    } else if (placement->status == KVR_OK) {
        use_decision(ticket, &placement->decision);
    } else {
        if (placement->status == KVR_EREFUSED && placement->decision.candidate_count > 0 &&
            !placement->decision.chosen) {
            kvr_ticket_record_try(ticket, ticket->phase, &placement->decision);
        }
        fail(ticket, placement);
    }
}
