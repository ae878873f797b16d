/* targets.c: which workers a request may go to. The policy chooses among them. */
#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/ticket.h"
#include "dispatch/usage.h"

/* After this many 429s, a request passes over the engines that have just given others one. So an
 * overloaded fleet sees each request a few times, and a worker that has room is still found. */
enum { FREE_PUSHBACKS = 3 };
static const double PUSHBACK_MEMORY_S = 1;

kvr_fleet_rank *kvr_ticket_pinned_rank(const kvr_ticket *ticket) {
    kvr_dispatch *dispatch = ticket->dispatch;
    kvr_text id = ticket->body.response_id;
    kvr_text known = id.data ? kvr_memo_get(&dispatch->responses, kvr_response_id_digest(id)) : id;
    if (!known.data) {
        return NULL;
    }
    kvr_rank_id holder;
    memcpy(&holder, known.data, sizeof holder);
    const kvr_instance *instance = kvr_fleet_find(dispatch->options.fleet, holder.instance_id);
    bool is_ours = instance && kvr_catalog_covers(&dispatch->catalog, instance);
    return is_ours ? kvr_instance_rank(instance, (uint32_t)holder.dp_rank) : NULL;
}

static bool may_name_no_model(const kvr_ticket *ticket) {
    return ticket->path->api == KVR_API_STORED || strcmp(ticket->request->method, "POST") != 0 ||
           (ticket->port->kind != KVR_PORT_RELAYS && !ticket->body.model.data);
}

const kvr_model_pool *kvr_ticket_pool(const kvr_ticket *ticket, kvr_text *lora_name) {
    kvr_catalog *catalog = &ticket->dispatch->catalog;
    if (!kvr_catalog_update(catalog)) {
        return NULL;
    }
    kvr_text model = ticket->body.model;
    const kvr_fleet_rank *pinned = model.data ? NULL : kvr_ticket_pinned_rank(ticket);
    if (pinned) {
        model = kvr_text_of(pinned->instance->model);
    } else if (may_name_no_model(ticket) && kvr_catalog_any_model(catalog)) {
        model = kvr_text_of(kvr_catalog_any_model(catalog));
    }
    return (ticket->has_awaited ? kvr_catalog_find_unlisted : kvr_catalog_find)(
        catalog, model, ticket->body.lora_path, lora_name);
}

static bool suits_role(const kvr_ticket *ticket, kvr_phase phase, const kvr_fleet_rank *rank) {
    const kvr_instance *instance = rank->instance;
    if (phase == KVR_PHASE_PREFILL) {
        return kvr_pair_can_prefill(ticket, rank);
    }
    if (ticket->pairing.handle.size > 0 && instance->connector != ticket->pairing.connector) {
        return false;
    }
    return instance->role != KVR_ROLE_PREFILL &&
           !(ticket->tries.is_local_only && kvr_pair_is_required(ticket, instance));
}

static bool is_ruled_out(const kvr_tries *tries, const kvr_fleet_rank *rank) {
    const kvr_instance *instance = rank->instance;
    for (unsigned i = 0; i < tries->excluded_count; i++) {
        if (tries->excluded[i] == instance->id ||
            (tries->is_model_unknown && tries->excluded[i] == kvr_model_key(instance))) {
            return true;
        }
    }
    return (tries->was_declined && kvr_fleet_rank_state(rank) != KVR_WORKER_UP) ||
           (tries->too_short > 0 &&
            kvr_instance_facts(instance)->max_model_len <= tries->too_short) ||
           (tries->pushbacks >= FREE_PUSHBACKS &&
            kvr_now_s() < kvr_upstream_of(instance)->pushback_s + PUSHBACK_MEMORY_S);
}

static bool is_allowed(const kvr_ticket *ticket, kvr_phase phase, const kvr_fleet_rank *rank) {
    /* A gateway's subset is of destinations, and a prefiller is none. */
    bool is_in_subset = phase == KVR_PHASE_PREFILL || !ticket->port->allows ||
                        ticket->port->allows(ticket->port_context, rank->instance);
    return is_in_subset && suits_role(ticket, phase, rank) && !is_ruled_out(&ticket->tries, rank);
}

static bool has_rank(const kvr_model_pool *pool, const kvr_fleet_rank *rank) {
    for (size_t i = 0; rank && i < pool->workers.count; i++) {
        if (pool->workers.items[i] == rank->worker) {
            return true;
        }
    }
    return false;
}

uint32_t kvr_ticket_targets(void *context, kvr_phase phase, const kvr_target **targets) {
    kvr_ticket *ticket = context;
    kvr_dispatch *dispatch = ticket->dispatch;
    kvr_text lora_name;
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &lora_name);
    if (!pool || !KVR_RESERVE(dispatch->targets, pool->workers.count)) {
        return 0;
    }
    const kvr_fleet_rank *pinned = kvr_ticket_pinned_rank(ticket);
    pinned = has_rank(pool, pinned) ? pinned : NULL;
    bool takes_any = !pinned && ticket->tries.count == 0 && !ticket->port->allows &&
                     !kvr_fleet_has_roles(dispatch);
    uint32_t count = 0;
    for (size_t i = 0; i < pool->workers.count; i++) {
        const kvr_fleet_rank *rank = takes_any ? NULL : kvr_model_pool_rank(pool, i);
        if (takes_any || ((!pinned || rank == pinned) && is_allowed(ticket, phase, rank))) {
            dispatch->targets.items[count++] = (kvr_target){
                .worker = pool->workers.items[i],
                .has_adapter = lora_name.size > 0 && kvr_model_pool_has_adapter(pool, i)};
        }
    }
    *targets = dispatch->targets.items;
    return count;
}

uint32_t kvr_ticket_count_workers(void *context, kvr_text model) {
    kvr_catalog *catalog = &((kvr_ticket *)context)->dispatch->catalog;
    const kvr_model_pool *pool =
        kvr_catalog_update(catalog)
            ? kvr_catalog_find(catalog, model, (kvr_text){0}, &(kvr_text){0})
            : NULL;
    uint32_t count = 0;
    for (size_t i = 0; pool && i < pool->workers.count; i++) {
        const kvr_fleet_rank *rank = kvr_model_pool_rank(pool, i);
        count +=
            rank->instance->role != KVR_ROLE_PREFILL && kvr_fleet_rank_state(rank) == KVR_WORKER_UP;
    }
    return count;
}

bool kvr_ticket_has_another(kvr_ticket *ticket, const kvr_leg *leg) {
    bool is_prefill = leg == &ticket->prefill;
    if (is_prefill && ticket->pairing.connector != KVR_CONNECTOR_SGLANG) {
        return true; /* the decoder itself */
    }
    const kvr_target *targets;
    uint32_t count =
        kvr_ticket_targets(ticket, is_prefill ? KVR_PHASE_PREFILL : KVR_PHASE_WHOLE, &targets);
    for (uint32_t i = 0; i < count; i++) {
        const kvr_fleet_rank *rank = kvr_worker_context(targets[i].worker);
        bool is_own = leg->state != KVR_LEG_UNUSED && rank->instance->id == leg->rank.instance_id;
        if (!is_own && kvr_fleet_rank_state(rank) == KVR_WORKER_UP) {
            return true;
        }
    }
    return false;
}
