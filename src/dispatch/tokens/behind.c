/* behind.c: where no store will teach a request's text, a tokenizer does. The request does not wait
 * for it, and the call can outlive the ticket. */
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "dispatch/tokens/internal.h"

enum { MAX_KEPT_BYTES = 128 << 20, TIMEOUT_S = 10 };

struct kvr_behind_call {
    kvr_link link;
    kvr_dispatch *dispatch;
    kvr_ticket *ticket; /* NULL once that has ended, and then the digest is this call's to free */
    kvr_digest *digest;
    kvr_tokenizer_call call;
    size_t bytes;
    kvr_request request; /* its texts are in `names` */
    char names[];
};

static void drop(kvr_behind_call *behind) {
    kvr_token_state *state = &behind->dispatch->tokens;
    if (behind->ticket) {
        behind->ticket->tokens.behind = NULL;
    } else {
        kvr_digest_free(behind->digest);
    }
    kvr_tokenizer_close(&behind->call);
    kvr_list_remove(&state->behind, &behind->link);
    state->behind_bytes -= behind->bytes;
    free(behind);
}

static void count_failure(kvr_dispatch *dispatch, const char *cause) {
    dispatch->tokens.behind_failures++;
    kvr_log_limited(&dispatch->tokens.behind_limiter, kvr_now_s(), KVR_LOG_WARN,
                    "a request could not be tokenized behind its reply (%s), so its next turn may "
                    "wait for a tokenizer; check the engines' CPU and logs",
                    cause);
}

static bool wants_tokens(const kvr_digest *digest) {
    kvr_digest_info info;
    kvr_digest_get_info(digest, &info);
    return info.wants_tokens;
}

static kvr_behind_call *open_call(kvr_ticket *ticket, kvr_text model) {
    kvr_dispatch *dispatch = ticket->dispatch;
    const kvr_prompt *prompt = &ticket->prompt.prompt;
    size_t name_bytes = model.size + prompt->lora_name.size + prompt->cache_salt.size;
    size_t bytes = name_bytes + ticket->text.size;
    kvr_behind_call *behind = dispatch->tokens.behind_bytes + bytes <= MAX_KEPT_BYTES
                                  ? malloc(sizeof *behind + name_bytes)
                                  : NULL;
    if (!behind) {
        return NULL;
    }
    *behind = (kvr_behind_call){.dispatch = dispatch,
                                .ticket = ticket,
                                .digest = ticket->tokens.digest,
                                .bytes = bytes,
                                .request.routing_group = kvr_text_of(dispatch->routing_group)};
    char *room = behind->names;
    behind->request.model = kvr_text_copy(model, &room);
    behind->request.prompt.lora_name = kvr_text_copy(prompt->lora_name, &room);
    behind->request.prompt.cache_salt = kvr_text_copy(prompt->cache_salt, &room);
    kvr_list_append(&dispatch->tokens.behind, &behind->link);
    dispatch->tokens.behind_bytes += bytes;
    ticket->tokens.behind = behind;
    return behind;
}

void kvr_behind_prepare(kvr_ticket *ticket, const kvr_fleet_rank *rank) {
    kvr_token_job *job = &ticket->tokens;
    if (!job->digest || job->has_asked_behind || ticket->body.tokens.count > 0 || !rank->source) {
        return;
    }
    bool is_sure = wants_tokens(job->digest);
    if (!is_sure && !job->has_own_session && kvr_worker_echo(rank->worker) == KVR_ECHO_YES) {
        return;
    }
    const kvr_model_pool *pool = kvr_ticket_pool(ticket, &(kvr_text){0});
    if (!pool || kvr_tokenizer_obstacle(ticket, pool) || job->blindness) {
        return;
    }
    job->has_asked_behind = true;
    kvr_behind_call *behind = open_call(ticket, kvr_text_of(rank->instance->model));
    if (!behind) {
        count_failure(ticket->dispatch, "too many are waiting");
    } else if (kvr_tokenizer_prepare(&behind->call, ticket, pool) != KVR_NOT_BLIND) {
        drop(behind); /* the next turn will be counted as blind, with the reason */
    } else if (behind->call.body.size == 0) {
        kvr_buf_add(&behind->call.body, ticket->text.data, ticket->text.size);
    }
}

static void on_tokens(void *context, const kvr_http_response *response) {
    kvr_behind_call *behind = context;
    kvr_dispatch *dispatch = behind->dispatch;
    kvr_tokens tokens = {0};
    if (kvr_tokenizer_read(&behind->call, response, &tokens) == KVR_TOKENIZED) {
        dispatch->tokens.tokenizations[behind->call.source]++;
        behind->request.prompt.tokens = tokens.items;
        behind->request.prompt.token_count = (uint32_t)tokens.count;
        kvr_router_learn_tokens(dispatch->options.router, &behind->request, behind->digest);
    } else {
        count_failure(dispatch, response->failure ? response->failure : "the engine refused");
    }
    free(tokens.items);
    drop(behind);
}

void kvr_behind_send_if_due(kvr_ticket *ticket) {
    kvr_behind_call *behind = ticket->tokens.behind;
    if (!behind || behind->call.fetch || !wants_tokens(behind->digest)) {
        return;
    }
    if (kvr_tokenizer_send(&behind->call, (kvr_text){0}, TIMEOUT_S, on_tokens, behind)) {
        ticket->dispatch->tokens.asks[KVR_ASK_BEHIND]++;
    } else {
        count_failure(ticket->dispatch, "out of memory");
        drop(behind);
    }
}

void kvr_behind_end(kvr_ticket *ticket) {
    kvr_token_job *job = &ticket->tokens;
    kvr_behind_call *behind = job->behind;
    if (!behind) {
        kvr_digest_free(job->digest);
    } else {
        behind->ticket = NULL;
        if (!behind->call.fetch) {
            drop(behind);
        }
    }
    job->behind = NULL;
    job->digest = NULL;
}

void kvr_behind_cancel_all(kvr_dispatch *dispatch) {
    for (kvr_link *link = dispatch->tokens.behind.first, *next; link; link = next) {
        next = link->next;
        drop(KVR_OWNER(link, kvr_behind_call, link));
    }
}
