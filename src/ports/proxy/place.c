/* place.c: asking the router for a request's worker. */
#include <math.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "fleet/probe/probe.h"
#include "ports/proxy/exchange.h"

enum { SHOWN_NAME_BYTES = 200 };

kvr_member *kvr_place_home(const kvr_exchange *exchange) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_text id = exchange->order.response_id;
    kvr_text known = id.data ? kvr_memo_get(&proxy->responses, kvr_response_id_digest(id)) : id;
    if (!known.data) {
        return NULL;
    }
    kvr_home home;
    memcpy(&home, known.data, sizeof home);
    const kvr_instance *instance = kvr_fleet_find(proxy->options.fleet, home.instance_id);
    bool is_ours = instance && kvr_catalog_covers(&proxy->catalog, instance);
    return is_ours ? kvr_instance_member(instance, (uint32_t)home.dp_rank) : NULL;
}

static const kvr_offer *find_offer(const kvr_exchange *exchange, kvr_text *lora_name) {
    const kvr_catalog *catalog = &exchange->proxy->catalog;
    kvr_text model = exchange->order.model;
    const kvr_member *home = model.data ? NULL : kvr_place_home(exchange);
    bool names_none =
        exchange->path->api == KVR_API_STORED || strcmp(exchange->request->method, "OPTIONS") == 0;
    if (home) {
        model = kvr_text_of(home->instance->model);
    } else if (names_none && catalog->offers.count > 0) {
        model = kvr_text_of(catalog->offers.items[0]->model);
    }
    return kvr_catalog_find(catalog, model, exchange->order.lora_path, lora_name);
}

static void fail_for_model(kvr_exchange *exchange) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_text model = exchange->order.model;
    model.size = KVR_MIN(model.size, (size_t)SHOWN_NAME_BYTES);
    if (proxy->catalog.offers.count == 0) {
        kvr_exchange_fail(exchange, KVR_FAULT_NO_WORKER,
                          "no engine is ready; GET /workers on the control port says why");
    } else if (model.size == 0) {
        kvr_exchange_fail(exchange, KVR_FAULT_BAD_BODY, "model: missing, and there are several");
    } else {
        kvr_exchange_fail(exchange, KVR_FAULT_UNKNOWN_MODEL,
                          "no worker serves the model '%.*s'%s; GET /v1/models lists them",
                          KVR_TEXT_ARG(model),
                          proxy->catalog.is_waiting ? ", though some are still starting" : "");
    }
}

const kvr_offer *kvr_place_offer(kvr_exchange *exchange, kvr_text *lora_name) {
    if (!kvr_catalog_update(&exchange->proxy->catalog)) {
        kvr_exchange_fail(exchange, KVR_FAULT_OVERLOADED, "out of memory");
        return NULL;
    }
    const kvr_offer *offer = find_offer(exchange, lora_name);
    if (!offer && !exchange->has_waited) {
        kvr_await(exchange);
    } else if (!offer) {
        fail_for_model(exchange);
    }
    return offer;
}

static bool was_tried(const kvr_exchange *exchange, const kvr_member *member) {
    for (unsigned i = 0; i < exchange->try_count; i++) {
        if (exchange->tried[i] == member->instance->id) {
            return true;
        }
    }
    return false;
}

/* Leaves in `proxy->among` the workers that are up, and that the request may still go to. */
static void narrow(kvr_exchange *exchange, const kvr_offer *offer) {
    kvr_proxy *proxy = exchange->proxy;
    const kvr_member *home = kvr_place_home(exchange);
    bool is_bound = home && strcmp(home->instance->model, offer->model) == 0;
    proxy->among.count = 0;
    for (size_t i = 0; i < offer->workers.count; i++) {
        const kvr_member *member = kvr_offer_member(offer, i);
        if ((!is_bound || member == home) && !was_tried(exchange, member) &&
            kvr_member_state(member) == KVR_WORKER_UP && !KVR_PUSH(proxy->among, member->worker)) {
            return;
        }
    }
}

bool kvr_place_has_another(kvr_exchange *exchange) {
    kvr_text lora_name;
    bool may_try = exchange->try_count < KVR_MAX_TRIES &&
                   exchange->failed_tries < KVR_MAX_FAILED_TRIES &&
                   kvr_catalog_update(&exchange->proxy->catalog);
    const kvr_offer *offer = may_try ? find_offer(exchange, &lora_name) : NULL;
    if (offer) {
        narrow(exchange, offer);
    }
    return offer && exchange->proxy->among.count > 0;
}

static kvr_request request_for(kvr_exchange *exchange, const kvr_offer *offer, kvr_text lora_name) {
    kvr_proxy *proxy = exchange->proxy;
    const kvr_order *order = &exchange->order;
    kvr_http_headers headers = exchange->request->headers;
    kvr_text session = kvr_http_header(headers, "x-session-id");
    kvr_request request = {.model = kvr_text_of(offer->model),
                           .routing_group = kvr_text_of(proxy->routing_group),
                           .prompt = {.tokens = order->tokens.items,
                                      .token_count = (uint32_t)order->tokens.count,
                                      .lora_name = lora_name,
                                      .cache_salt = order->cache_salt},
                           .texts = order->texts.items,
                           .text_count = (uint32_t)order->texts.count,
                           .max_tokens = order->max_tokens,
                           .session = session.size > 0 ? session : order->session,
                           .headers = headers.items,
                           .header_count = headers.count,
                           .among = offer->workers.items,
                           .among_count = (uint32_t)offer->workers.count,
                           .reserve = true,
                           .no_expiry = true};
    if (exchange->try_count > 0 || order->response_id.data) {
        narrow(exchange, offer);
        request.among = proxy->among.count > 0 ? proxy->among.items : request.among;
        request.among_count = (uint32_t)proxy->among.count;
    }
    return request;
}

/* What the engine could serve: it reuses whole blocks, and always computes the last token. */
static double usable(const kvr_candidate *candidate, uint32_t prompt_tokens, uint32_t block_size) {
    double most = prompt_tokens > 0 ? prompt_tokens - 1 : 0;
    double held = fmin(candidate->cached_tokens + candidate->guessed_tokens, most);
    double whole = floor(held / block_size) * block_size;
    /* A hybrid model's hit may end inside a block. */
    return candidate->cached_tokens <= most ? fmax(whole, candidate->cached_tokens) : whole;
}

static kvr_hit_report expectation(const kvr_decision *decision) {
    const kvr_candidate *chosen = decision->chosen;
    const kvr_candidate *best = chosen;
    for (uint32_t i = 0; i < decision->candidate_count; i++) {
        const kvr_candidate *other = &decision->candidates[i];
        if (other->cached_tokens + other->guessed_tokens >
            best->cached_tokens + best->guessed_tokens) {
            best = other;
        }
    }
    kvr_worker_info info;
    kvr_worker_get_info(chosen->worker, &info);
    uint32_t block_size = KVR_MAX(info.block_size, 1);
    double predicted_tokens = usable(chosen, decision->prompt_tokens, block_size);
    double best_tokens = usable(best, decision->prompt_tokens, block_size);
    return (kvr_hit_report){.prompt_tokens = decision->prompt_tokens,
                            .best_tokens = fmax(best_tokens, predicted_tokens),
                            .predicted_tokens = predicted_tokens,
                            .guessed_tokens = fmax(predicted_tokens - chosen->cached_tokens, 0)};
}

static void send_to_chosen(kvr_exchange *exchange, const kvr_request *request,
                           const kvr_decision *decision) {
    kvr_proxy *proxy = exchange->proxy;
    kvr_attempt *attempt = &exchange->attempt;
    const kvr_member *member = kvr_worker_context(decision->chosen->worker);
    attempt->backend = kvr_backend_hold(proxy->options.base, member->instance);
    if (!attempt->backend) {
        kvr_router_finish(proxy->options.router, decision->reservation_id,
                          &(kvr_outcome){false, NAN, NAN});
        kvr_exchange_fail(exchange, KVR_FAULT_OVERLOADED, "out of memory");
        return;
    }
    attempt->reservation_id = decision->reservation_id;
    attempt->home = (kvr_home){member->instance->id, member->dp_rank};
    attempt->is_estimate = request->prompt.token_count == 0;
    attempt->expected = expectation(decision);
    /* The engine's figure for these covers other tokens than were routed. */
    attempt->is_comparable = decision->prompt_tokens > 0 && !exchange->order.has_many_prompts &&
                             !exchange->order.response_id.data;
    if (proxy->recorder && exchange->try_count == 0 && decision->prompt_tokens > 0) {
        kvr_recorder_describe(proxy->recorder, request, exchange->arrived_s, &exchange->trace_line);
    }
    proxy->retries += exchange->try_count > 0;
    exchange->tried[exchange->try_count++] = member->instance->id;
    kvr_forward(exchange, member);
}

static void fail_for_status(kvr_exchange *exchange, kvr_status status, const kvr_offer *offer,
                            const kvr_decision *decision) {
    const kvr_member *home = kvr_place_home(exchange);
    if (status == KVR_EREFUSED) {
        kvr_exchange_fail(exchange, KVR_FAULT_POLICY_REFUSED,
                          "the routing policy refused the request: %s",
                          decision->refusal ? decision->refusal : "it gave no reason");
    } else if (status == KVR_ELIMIT || status == KVR_ENOMEM) {
        kvr_exchange_fail(exchange, KVR_FAULT_OVERLOADED,
                          "the router is out of memory or of reservations");
    } else if (home) {
        kvr_exchange_fail(exchange, KVR_FAULT_NO_WORKER,
                          "the worker that holds the earlier response is down or draining");
    } else {
        kvr_exchange_fail(exchange, KVR_FAULT_NO_WORKER,
                          "every worker that serves '%s' is down or draining", offer->name);
    }
}

void kvr_place(kvr_exchange *exchange) {
    const kvr_proxy_options *options = &exchange->proxy->options;
    kvr_text lora_name;
    const kvr_offer *offer = kvr_place_offer(exchange, &lora_name);
    if (!offer) {
        return;
    }
    double now_s = kvr_now_s();
    kvr_request request = request_for(exchange, offer, lora_name);
    kvr_decision decision;
    kvr_router_set_time(options->router, now_s);
    kvr_status status = kvr_router_route(options->router, &request, &decision);
    if (status == KVR_OK || status == KVR_EREFUSED) {
        kvr_record *record =
            kvr_decisions_add(options->decisions, exchange->path->name, now_s, &request, &decision);
        record->blind = kvr_blindness_name(exchange->blindness);
        exchange->attempt.decision_id = record->id;
    }
    if (status == KVR_OK) {
        send_to_chosen(exchange, &request, &decision);
    } else {
        fail_for_status(exchange, status, offer, &decision);
    }
}
