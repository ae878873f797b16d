/* Both sides of a prefill/decode pair, as vLLM's NixlConnector plays them. No KV moves: a decoder
 * tells the prefill worker which lease it read, and the hash of the prompt that it expects. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "sim/mock_engine/state.h"

typedef struct kvr_mock_lease {
    kvr_mock_engine *engine;
    kvr_mock_engine_rank *rank;
    uint64_t id; /* its upper half names the process */
    uint64_t prompt_hash;
    uint32_t prompt_tokens;
    struct event *timer;
} lease;

static uint64_t hash_tokens(const uint32_t *tokens, size_t count) {
    return kvr_hash(tokens, count * sizeof *tokens, 0);
}

static void end_lease(lease *ended) {
    kvr_mock_engine *engine = ended->engine;
    size_t at = 0;
    while (engine->leases.items[at] != ended) {
        at++;
    }
    engine->leases.items[at] = engine->leases.items[--engine->leases.count];
    engine->stats.leases--;
    ended->rank->held_tokens -= ended->prompt_tokens;
    event_free(ended->timer);
    free(ended);
}

static void on_expiry(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    lease *expired = context;
    expired->engine->stats.expired_leases++;
    end_lease(expired);
}

void kvr_mock_nixl_hold(kvr_mock_engine *engine, kvr_mock_engine_rank *rank,
                        const kvr_prompt *prompt, uint32_t cached_tokens, kvr_buf *handle) {
    lease *held = malloc(sizeof *held);
    struct event *timer = held ? evtimer_new(engine->base, on_expiry, held) : NULL;
    if (!timer || !KVR_PUSH(engine->leases, held)) {
        kvr_event_free(timer);
        free(held);
        return;
    }
    *held = (lease){engine,
                    rank,
                    (uint64_t)getpid() << 32 | (uint32_t)kvr_random(&engine->random),
                    hash_tokens(prompt->tokens, prompt->token_count),
                    prompt->token_count,
                    timer};
    kvr_timer_set(timer, engine->settings->lease_s);
    rank->held_tokens += prompt->token_count;
    engine->stats.remote_prefills++;
    engine->stats.leases++;

    const kvr_address *address = kvr_mock_engine_address(engine);
    kvr_buf_printf(handle,
                   "{\"do_remote_prefill\":true,\"do_remote_decode\":false,"
                   "\"remote_block_ids\":[[1]],\"remote_engine_id\":\"mock-%u\","
                   "\"remote_request_id\":\"%" PRIu64 "\",\"remote_host\":\"%s\","
                   "\"remote_port\":%u,\"tp_size\":1,\"remote_num_tokens\":%u,"
                   "\"transfer_mode\":\"pull\",\"remote_prefill_cached_tokens\":%u}",
                   rank->number, held->id, address->host, address->port, prompt->token_count,
                   cached_tokens);
}

void kvr_mock_nixl_serve(kvr_mock_call *call) {
    kvr_mock_engine *engine = call->engine;
    uint64_t id = 0, prompt_hash = 0;
    kvr_text_to_u64(kvr_http_header(call->request->headers, "lease"), &id);
    kvr_text_to_u64(kvr_http_header(call->request->headers, "prompt"), &prompt_hash);
    if (id >> 32 != (uint64_t)getpid()) { /* the worker that gave it has died */
        kvr_mock_call_reply(call, 404);
        return;
    }
    bool intact = false;
    for (size_t i = 0; i < engine->leases.count; i++) {
        if (engine->leases.items[i]->id == id) {
            intact = engine->leases.items[i]->prompt_hash == prompt_hash;
            end_lease(engine->leases.items[i]);
            break;
        }
    }
    kvr_mock_call_reply(call, intact ? 200 : 410);
}

static kvr_http_client *client_of(kvr_mock_engine *engine, const kvr_address *address) {
    for (size_t i = 0; i < engine->peers.count; i++) {
        const kvr_mock_peer *peer = &engine->peers.items[i];
        if (peer->address.port == address->port && strcmp(peer->address.host, address->host) == 0) {
            return peer->client;
        }
    }
    kvr_http_client *client = kvr_http_client_new(engine->base, &(kvr_url){.address = *address});
    if (client && !KVR_PUSH(engine->peers, (kvr_mock_peer){*address, client})) {
        kvr_http_client_free(client);
        return NULL;
    }
    return client;
}

kvr_http_fetch *kvr_mock_nixl_pull(kvr_mock_engine *engine, const kvr_mock_request *input,
                                   kvr_http_callback callback, void *context) {
    const kvr_address *peer = &input->transfer.peer;
    kvr_http_client *client = kvr_address_is_loopback(peer) ? client_of(engine, peer) : NULL;
    char headers[128];
    snprintf(headers, sizeof headers,
             "lease: %" PRIu64 "\r\nprompt: %" PRIu64 "\r\nconnection: close\r\n",
             input->transfer.lease, hash_tokens(input->tokens.items, input->tokens.count));
    kvr_http_fetch_options options = {.method = "POST",
                                      .path = kvr_text_of("/nixl"),
                                      .headers = kvr_text_of(headers),
                                      .timeout_s = 10,
                                      .callback = callback,
                                      .context = context};
    return client ? kvr_http_fetch_start(client, &options) : NULL;
}

static void ignore_reply(void *context, const kvr_http_response *response) {
    (void)context, (void)response;
}

void kvr_mock_nixl_release(kvr_mock_engine *engine, const kvr_mock_request *input) {
    if (input->transfer.remote_prefill && input->transfer.lease != 0) {
        kvr_mock_nixl_pull(engine, input, ignore_reply, NULL);
    }
}

void kvr_mock_nixl_free(kvr_mock_engine *engine) {
    for (size_t i = engine->leases.count; i-- > 0;) {
        end_lease(engine->leases.items[i]);
    }
    for (size_t i = 0; i < engine->peers.count; i++) {
        kvr_http_client_free(engine->peers.items[i].client);
    }
    free(engine->leases.items);
    free(engine->peers.items);
}
