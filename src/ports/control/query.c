/* The two routes that report hits. Their successes allocate nothing and call no printf. */
#include "core/base/status.h"
#include "core/base/text.h"
#include "ports/control/body.h"

int kvr_refuse_for_router(kvr_control_call *call, const kvr_request *request, kvr_status status) {
    kvr_text group = request->routing_group.data ? request->routing_group : kvr_text_of("default");
    switch (status) {
    case KVR_ENOTFOUND:
        return kvr_refuse(call, 404, "no worker has model_name '%.*s' and routing_group '%.*s'",
                          KVR_TEXT_ARG(request->model), KVR_TEXT_ARG(group));
    case KVR_EUNAVAILABLE:
        return kvr_refuse(call, 503, "every worker of model_name '%.*s' is down or draining",
                          KVR_TEXT_ARG(request->model));
    case KVR_ELIMIT:
        if (request->reserve) {
            return kvr_refuse(call, 429,
                              "reserve: as many are open as `max_reservations` allows; release "
                              "each with DELETE /reservations/{id}");
        }
        return kvr_refuse(call, 413, "the prompt is too long");
    default:
        return kvr_refuse(call, 503, "%s", kvr_status_name(status));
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

static int serve_overlaps(kvr_control_call *call, kvr_body_kind kind) {
    kvr_body body = {0};
    int refusal = kvr_body_read(call, kind, &body);
    if (refusal) {
        return refusal;
    }
    const kvr_overlap *overlaps;
    uint32_t count;
    kvr_status status = kvr_router_query(call->control->router, &body.request, &overlaps, &count);
    if (status != KVR_OK) {
        return kvr_refuse_for_router(call, &body.request, status);
    }
    write_overlaps(call->out, overlaps, count);
    return 200;
}

int kvr_serve_query(kvr_control_call *call) {
    return serve_overlaps(call, KVR_BODY_QUERY);
}

int kvr_serve_query_by_hash(kvr_control_call *call) {
    return serve_overlaps(call, KVR_BODY_HASHES);
}
