/* handle.c: NIXL's handle, by which a decoder reads the blocks that a prefiller holds for it. */
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/ticket.h"

enum { RELEASE_TIMEOUT_S = 10 };

void kvr_pairing_read_handle(kvr_pairing *pairing, kvr_text reply) {
    kvr_json json;
    kvr_json_start(&json, reply);
    if (kvr_json_object(&json) && kvr_json_find(&json, KVR_TRANSFER_PARAMS) &&
        kvr_json_peek(&json) == KVR_JSON_OBJECT) {
        kvr_text handle = kvr_json_skip(&json);
        kvr_buf_add(&pairing->handle, handle.data, handle.size);
    }
}

static kvr_instance *find_releaser(const kvr_ticket *ticket) {
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &(kvr_text){0});
    for (size_t i = 0; pool && i < pool->workers.count; i++) {
        const kvr_fleet_rank *rank = kvr_model_pool_rank(pool, i);
        if (rank->instance->role != KVR_ROLE_PREFILL &&
            rank->instance->connector == KVR_CONNECTOR_NIXL &&
            kvr_fleet_rank_state(rank) != KVR_WORKER_DOWN) {
            return rank->instance;
        }
    }
    return NULL;
}

/* A call that outlives its ticket. */
typedef struct {
    kvr_link link;
    kvr_dispatch *dispatch;
    kvr_upstream *upstream;
    kvr_http_fetch *fetch;
    kvr_buf body;
} release;

static void end_release(release *call, bool was_received) {
    kvr_dispatch *dispatch = call->dispatch;
    dispatch->pairs[was_received ? KVR_PAIR_HANDLE_RELEASED : KVR_PAIR_HANDLE_LAPSED]++;
    if (!was_received) {
        kvr_log_limited(&dispatch->handle_limiter, kvr_now_s(), KVR_LOG_WARN,
                        "no decoder took a prefill's handle, so the prefiller holds its blocks "
                        "until their lease ends; check the decoders");
    }
    kvr_list_remove(&dispatch->releases, &call->link);
    kvr_http_fetch_cancel(call->fetch);
    kvr_upstream_release(call->upstream);
    kvr_buf_free(&call->body);
    free(call);
}

static void on_released(void *context, const kvr_http_response *response) {
    release *call = context;
    call->fetch = NULL;
    end_release(call, response->status == KVR_HTTP_NOT_FOUND);
}

/* A prefiller has no route that frees the blocks, but a decoder that refuses a request with their
 * handle tells it to. So the request names a model that nobody serves. */
static void start_release(release *call, const kvr_ticket *ticket, kvr_instance *decoder) {
    kvr_buf_printf(&call->body, "{\"model\":\"kvroute-release\",\"prompt\":\"x\",\"%s\":%.*s}",
                   KVR_TRANSFER_PARAMS, KVR_TEXT_ARG(kvr_buf_text(&ticket->pairing.handle)));
    kvr_buf lines = {0};
    kvr_ticket_put_own_call_headers(ticket, decoder, &lines);
    call->upstream = kvr_upstream_hold(call->dispatch->options.base, decoder);
    if (call->upstream && !lines.failed && !call->body.failed) {
        call->fetch =
            kvr_http_fetch_start(call->upstream->client,
                                 &(kvr_http_fetch_options){.method = "POST",
                                                           .path = kvr_text_of("/v1/completions"),
                                                           .headers = kvr_buf_text(&lines),
                                                           .body = kvr_buf_text(&call->body),
                                                           .timeout_s = RELEASE_TIMEOUT_S,
                                                           .callback = on_released,
                                                           .context = call});
    }
    kvr_buf_free(&lines);
}

void kvr_pair_release_handle(kvr_ticket *ticket) {
    release *call = ticket->pairing.handle.size > 0 ? malloc(sizeof *call) : NULL;
    if (call) {
        *call = (release){.dispatch = ticket->dispatch};
        kvr_list_append(&ticket->dispatch->releases, &call->link);
        kvr_instance *decoder = find_releaser(ticket);
        if (decoder) {
            start_release(call, ticket, decoder);
        }
        if (!call->fetch) {
            end_release(call, false);
        }
    }
    kvr_buf_free(&ticket->pairing.handle);
}

void kvr_pair_cancel_releases(kvr_dispatch *dispatch) {
    for (kvr_link *link = dispatch->releases.first, *next; link; link = next) {
        next = link->next;
        end_release(KVR_OWNER(link, release, link), false);
    }
}
