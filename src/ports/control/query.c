/* The three routes that take a prompt. Their successes allocate nothing and call no printf. */
#include "core/base/status.h"
#include "core/base/text.h"
#include "ports/control/body.h"

static int refuse_status(kvr_exchange *exchange, const kvr_request *request, kvr_status status) {
    kvr_text group = request->routing_group.data ? request->routing_group : kvr_text_of("default");
    switch (status) {
    case KVR_ENOTFOUND:
        return kvr_refuse(exchange, 404, "no worker has model_name '%.*s' and routing_group '%.*s'",
                          KVR_TEXT_ARG(request->model), KVR_TEXT_ARG(group));
    case KVR_EUNAVAILABLE:
        return kvr_refuse(exchange, 503, "every worker of model_name '%.*s' is down or draining",
                          KVR_TEXT_ARG(request->model));
    case KVR_ELIMIT:
        if (request->reserve) {
            return kvr_refuse(exchange, 429,
                              "reserve: as many are open as `max_reservations` allows; release "
                              "each with DELETE /reservations/{id}");
        }
        return kvr_refuse(exchange, 413, "the prompt is too long");
    default:
        return kvr_refuse(exchange, 503, "%s", kvr_status_name(status));
    }
}

/* The end of the overlaps that share the first one's instance. */
static const kvr_overlap *instance_end(const kvr_overlap *first, const kvr_overlap *end) {
    const kvr_overlap *next = first + 1;
    while (next < end && next->instance_id == first->instance_id) {
        next++;
    }
    return next;
}

static uint32_t best_hit(const kvr_overlap *rank, const kvr_overlap *end, kvr_tier tier) {
    uint32_t best = 0;
    for (; rank < end; rank++) {
        best = KVR_MAX(best, rank->tokens[tier]);
    }
    return best;
}

static void write_ranks(kvr_buf *out, const kvr_overlap *rank, const kvr_overlap *end,
                        uint32_t least) {
    kvr_buf_puts(out, "{");
    for (; rank < end; rank++) {
        if (rank->tokens[KVR_TIER_GPU] >= least) {
            kvr_buf_put_u64(kvr_json_u64_key(out, rank->dp_rank), rank->tokens[KVR_TIER_GPU]);
        }
    }
    kvr_json_close(out, '}');
}

/* Whole literals cost less than keys and commas, and this runs for each worker with a hit. */
static inline void put_after(kvr_buf *out, const char *literal, uint32_t tokens) {
    kvr_buf_puts(out, literal);
    kvr_buf_put_u64(out, tokens);
}

/* Dynamo's `disk` takes in external stores too. */
static void write_instance(kvr_buf *out, const kvr_overlap *first, const kvr_overlap *end) {
    uint32_t longest = best_hit(first, end, KVR_TIER_EXTERNAL);
    put_after(kvr_json_u64_key(out, first->instance_id), "{\"longest_matched\":", longest);
    put_after(out, ",\"gpu\":", best_hit(first, end, KVR_TIER_GPU));
    kvr_buf_puts(out, ",\"dp\":");
    write_ranks(out, first, end, 0);
    put_after(out, ",\"cpu\":", best_hit(first, end, KVR_TIER_CPU));
    put_after(out, ",\"disk\":", longest);
    kvr_json_close(out, '}');
}

static void write_overlaps(kvr_buf *out, const kvr_overlap *overlaps, uint32_t count) {
    const kvr_overlap *end = count > 0 ? overlaps + count : overlaps;
    kvr_buf_puts(out, "{\"scores\":{");
    for (const kvr_overlap *first = overlaps, *next; first != end; first = next) {
        next = instance_end(first, end);
        if (best_hit(first, next, KVR_TIER_GPU) > 0) {
            write_ranks(kvr_json_u64_key(out, first->instance_id), first, next, 1);
        }
    }
    kvr_buf_puts(out, "},\"frequencies\":[],\"instances\":{");
    for (const kvr_overlap *first = overlaps, *next; first != end; first = next) {
        next = instance_end(first, end);
        write_instance(out, first, next);
    }
    kvr_buf_puts(out, "}}");
}

static int serve_overlaps(kvr_exchange *exchange, kvr_body_kind kind) {
    kvr_body body = {0};
    int refusal = kvr_body_read(exchange, kind, &body);
    if (refusal) {
        return refusal;
    }
    const kvr_overlap *overlaps;
    uint32_t count;
    kvr_status status =
        kvr_router_query(exchange->daemon->router, &body.request, &overlaps, &count);
    if (status != KVR_OK) {
        return refuse_status(exchange, &body.request, status);
    }
    write_overlaps(exchange->out, overlaps, count);
    return 200;
}

int kvr_serve_query(kvr_exchange *exchange) {
    return serve_overlaps(exchange, KVR_BODY_QUERY);
}

int kvr_serve_query_by_hash(kvr_exchange *exchange) {
    return serve_overlaps(exchange, KVR_BODY_HASHES);
}

/* A policy sees the request's headers, except the one that holds the control port's token. */
static uint32_t public_headers(kvr_http_headers headers, kvr_pair shown[KVR_HTTP_MAX_HEADERS]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < headers.count; i++) {
        if (!kvr_text_is_nocase(headers.items[i].name, "authorization")) {
            shown[count++] = headers.items[i];
        }
    }
    return count;
}

static void write_choice(kvr_buf *out, const kvr_fleet *fleet, const kvr_decision *decision) {
    const kvr_candidate *chosen = decision->chosen;
    const kvr_instance *instance = kvr_fleet_find(fleet, chosen->instance_id);
    kvr_json_put_u64(kvr_json_key(out, "instance_id"), chosen->instance_id);
    kvr_json_put_u64(kvr_json_key(out, "dp_rank"), chosen->dp_rank);
    kvr_json_put_string(kvr_json_key(out, "url"), instance ? instance->url : NULL);
    kvr_json_put_double(kvr_json_key(out, "score"), chosen->score);
    kvr_json_put_u64(kvr_json_key(out, "cached_tokens"), (uint64_t)chosen->cached_tokens);
    kvr_json_put_u64(kvr_json_key(out, "guessed_tokens"), (uint64_t)chosen->guessed_tokens);
    if (decision->reservation_id != 0) {
        char id[KVR_DECISION_ID_BYTES];
        kvr_decision_id_format(decision->reservation_id, id);
        kvr_json_put_string(kvr_json_key(out, "reservation_id"), id);
    }
}

static void write_refusal(kvr_buf *out, const kvr_decision *decision) {
    kvr_error error;
    kvr_error_set(&error, "the policy chose no worker: %s",
                  decision->refusal ? decision->refusal : "it gave no reason");
    kvr_json_put_string(kvr_json_key(out, "error"), error.message);
    kvr_json_put_string(kvr_json_key(out, "refusal"), decision->refusal);
}

int kvr_serve_route(kvr_exchange *exchange) {
    kvr_daemon *daemon = exchange->daemon;
    kvr_body body = {0};
    int refusal = kvr_body_read(exchange, KVR_BODY_ROUTE, &body);
    if (refusal) {
        return refusal;
    }
    kvr_pair headers[KVR_HTTP_MAX_HEADERS];
    body.request.headers = headers;
    body.request.header_count = public_headers(exchange->request->headers, headers);
    kvr_decision decision;
    kvr_status status = kvr_router_route(daemon->router, &body.request, &decision);
    if (status != KVR_OK && status != KVR_EREFUSED) {
        return refuse_status(exchange, &body.request, status);
    }
    const kvr_record *record =
        kvr_decisions_add(daemon->decisions, "route", exchange->now_s, &body.request, &decision);
    char id[KVR_DECISION_ID_BYTES];
    kvr_decision_id_format(record->id, id);
    kvr_buf *out = exchange->out;
    kvr_json_open(out, '{');
    if (status == KVR_OK) {
        write_choice(out, daemon->fleet, &decision);
    } else {
        write_refusal(out, &decision);
    }
    kvr_json_put_string(kvr_json_key(out, "policy_version"), decision.policy_version);
    kvr_json_put_string(kvr_json_key(out, "decision_id"), id);
    if (body.explain) {
        kvr_json_put_u64(kvr_json_key(out, "prompt_tokens"), decision.prompt_tokens);
        kvr_json_put_u64(kvr_json_key(out, "common_tokens"), decision.common_tokens);
        kvr_write_candidates(daemon->fleet, record, out);
    }
    kvr_json_close(out, '}');
    return status == KVR_OK ? 200 : 503;
}
