/* An inference request's life: admission, the wait for its prefill, then a token at each step. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "io/json/writer.h"
#include "sim/mock_engine/reply.h"
#include "sim/mock_engine/state.h"
#include "sim/mock_engine/words.h"

static const double PAUSE_CHECK_S = 0.005;

typedef struct {
    kvr_mock_call call;
    kvr_mock_engine_rank *rank;
    kvr_mock_request input; /* its tokens grow by the output */
    kvr_mock_reply reply;
    const kvr_mock_format *format;
    struct event *timer;
    kvr_http_fetch *pull; /* of a remote prefill's blocks, while it lasts */
    bool begun;           /* it is past the setting `hang` */
    bool computing;       /* its prompt is in the cache */
} job;

static uint32_t store(job *self) {
    kvr_prompt prompt = kvr_mock_request_prompt(&self->input, self->rank->settings->model);
    return kvr_mock_engine_rank_store(self->rank, &prompt, kvr_buf_text(&self->input.session_id));
}

/* What it computed stays cached, even if its client left. */
static void retire(job *self) {
    if (self->computing) {
        store(self);
    }
    kvr_mock_engine_rank_end_step(self->rank);
    self->rank->requests--;
    self->rank->waiting -= self->reply.output_tokens == 0;
    self->rank->held_tokens -= self->reply.prompt_tokens;
}

static void free_job(job *self) {
    kvr_event_free(self->timer);
    kvr_mock_request_free(&self->input);
    kvr_buf_free(&self->call.out);
    free(self);
}

static void on_gone(void *context) {
    job *self = context;
    self->call.engine->stats.aborted++;
    if (!self->computing) {
        kvr_http_fetch_cancel(self->pull);
        kvr_mock_nixl_release(self->call.engine, &self->input);
    }
    retire(self);
    free_job(self);
}

static void keep_response(job *self) {
    kvr_mock_engine *engine = self->call.engine;
    kvr_stored_response *slot =
        &engine->responses[engine->response_count++ % KVR_MOCK_ENGINE_STORED_RESPONSES];
    free(slot->tokens.items);
    memcpy(slot->id, self->reply.id, sizeof slot->id);
    slot->tokens = self->input.tokens;
    self->input.tokens = (kvr_tokens){0};
}

/* A stream has sent its head by now, so its error is an event. */
static void fail(job *self, int status) {
    static const char message[] = "Internal server error";
    kvr_buf *out = &self->call.out;
    self->call.engine->stats.failed++;
    retire(self);
    if (self->input.stream) {
        self->format->open(out, &self->reply);
        bool anthropic = self->input.kind == KVR_MOCK_MESSAGE;
        kvr_buf_puts(out, anthropic ? "event: error\ndata: " : "data: ");
        kvr_mock_put_error(out, self->input.kind, status, kvr_text_of(message));
        kvr_buf_puts(out, anthropic ? "\n\n" : "\n\ndata: [DONE]\n\n");
        kvr_http_end(self->call.http, kvr_buf_text(out));
    } else {
        kvr_mock_call_refuse(&self->call, status, message);
    }
    free_job(self);
}

static void complete(job *self) {
    kvr_buf handle = {0};
    self->call.engine->stats.completed++;
    retire(self);
    if (self->input.transfer.remote_decode) {
        kvr_prompt prompt = kvr_mock_request_prompt(&self->input, self->rank->settings->model);
        prompt.token_count = self->reply.prompt_tokens;
        kvr_mock_nixl_hold(self->call.engine, self->rank, &prompt, self->reply.cached_tokens,
                           &handle);
    }
    if (self->input.kind == KVR_MOCK_RESPONSE) {
        keep_response(self);
    }
    if (self->input.stream) {
        self->format->close(&self->call.out, &self->reply);
        kvr_http_end(self->call.http, kvr_buf_text(&self->call.out));
    } else {
        self->format->whole(&self->call.out, &self->reply);
        if (handle.size > 0 && !self->call.out.failed) {
            self->call.out.size--; /* reopens the object */
            kvr_json_put_raw(kvr_json_key(&self->call.out, "kv_transfer_params"),
                             kvr_buf_text(&handle));
            kvr_json_close(&self->call.out, '}');
        }
        kvr_mock_call_reply(&self->call, 200);
    }
    kvr_buf_free(&handle);
    free_job(self);
}

static void make_token(job *self) {
    kvr_tokens *tokens = &self->input.tokens;
    if (self->reply.output_tokens == 0) {
        self->rank->waiting--;
        kvr_mock_engine_rank_end_step(self->rank);
        if (self->input.stream) {
            self->format->open(&self->call.out, &self->reply);
        }
    }
    tokens->items[tokens->count++] = kvr_words_reply_token(self->reply.output_tokens++);
    if (tokens->count % self->rank->settings->block_size == 0) { /* a store for each full block */
        store(self);
        kvr_mock_engine_rank_end_step(self->rank);
    }
    if (self->input.stream) {
        self->format->token(&self->call.out, &self->reply);
    }
}

static void on_writable(void *context) {
    job *self = context;
    kvr_timer_set(self->timer, self->rank->settings->token_ms / 1e3);
}

static void compute(job *self) {
    kvr_mock_engine *engine = self->call.engine;
    const kvr_mock_engine_settings *settings = engine->settings;
    const kvr_mock_transfer *transfer = &self->input.transfer;
    kvr_mock_reply *reply = &self->reply;
    self->computing = true;
    reply->cached_tokens = store(self);
    engine->stats.cached_tokens += reply->cached_tokens;
    double new_tokens = reply->prompt_tokens - reply->cached_tokens;
    if (transfer->remote_prefill) {
        new_tokens = 1;
        reply->cached_tokens =
            transfer->has_cached_tokens ? transfer->cached_tokens : reply->prompt_tokens;
    }
    kvr_timer_set(self->timer,
                  settings->prefill_ms / 1e3 + new_tokens * settings->prefill_us_per_token / 1e6);
}

/* vLLM does not notice that a handle is stale, or that it covers one sequence of several. */
static void on_pulled(void *context, const kvr_http_response *response) {
    job *self = context;
    kvr_mock_engine_stats *stats = &self->call.engine->stats;
    self->pull = NULL;
    if (response->result != KVR_FETCH_OK || response->status == 404) {
        fail(self, 500);
        return;
    }
    stats->pulls++;
    stats->corruptions +=
        response->status != 200 || self->input.prompt_count > 1 || self->input.choice_count > 1;
    compute(self);
}

static void begin(job *self) {
    kvr_mock_engine *engine = self->call.engine;
    self->begun = true;
    if (self->input.stream) { /* its head does not wait for the prefill */
        kvr_http_begin(self->call.http,
                       &(kvr_http_reply){200, .content_type = "text/event-stream; charset=utf-8"});
    }
    if (engine->settings->fail_status) {
        kvr_mock_nixl_release(engine, &self->input);
        fail(self, (int)engine->settings->fail_status);
    } else if (!self->input.transfer.remote_prefill) {
        compute(self);
    } else if (!(self->pull = kvr_mock_nixl_pull(engine, &self->input, on_pulled, self))) {
        fail(self, 500);
    }
}

static void on_step(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    job *self = context;
    if (self->rank->settings->hang || (self->begun && self->rank->settings->paused)) {
        kvr_timer_set(self->timer, PAUSE_CHECK_S);
        return;
    }
    if (!self->begun) {
        begin(self);
        return;
    }
    kvr_buf_clear(&self->call.out);
    make_token(self);
    if (self->reply.output_tokens == self->input.max_tokens) {
        complete(self);
    } else if (!self->input.stream ||
               kvr_http_send(self->call.http, kvr_buf_text(&self->call.out))) {
        on_writable(self);
    }
}

static void admit(job *self) {
    kvr_mock_engine *engine = self->call.engine;
    const kvr_mock_engine_settings *settings = engine->settings;
    kvr_mock_reply *reply = &self->reply;
    self->format = kvr_mock_format_of(self->input.kind);
    *reply = (kvr_mock_reply){.input = &self->input,
                              .created = (uint64_t)time(NULL),
                              .prompt_tokens = (uint32_t)self->input.tokens.count};
    snprintf(reply->id, sizeof reply->id, "%s%016" PRIx64, self->format->id_prefix,
             kvr_random(&engine->random));

    engine->stats.requests++;
    engine->stats.prompt_tokens += reply->prompt_tokens;
    self->rank->requests++;
    self->rank->waiting++;
    self->rank->held_tokens += reply->prompt_tokens;

    kvr_http_watch(self->call.http, (kvr_http_watcher){on_gone, on_writable, self});
    if (settings->hang) {
        kvr_timer_set(self->timer, PAUSE_CHECK_S);
    } else {
        begin(self);
    }
}

/* A request without `previous_response_id` continues an empty past. NULL if the id is unknown. */
static const kvr_tokens *find_past(const kvr_mock_engine *engine, const kvr_mock_request *input) {
    static const kvr_tokens none;
    if (input->previous_response_id.size == 0) {
        return &none;
    }
    for (size_t i = 0; i < KVR_MOCK_ENGINE_STORED_RESPONSES; i++) {
        if (kvr_text_is(kvr_buf_text(&input->previous_response_id), engine->responses[i].id)) {
            return &engine->responses[i].tokens;
        }
    }
    return NULL;
}

/* Puts `past` before the prompt, and makes room for the output after it. */
static bool lay_out(kvr_mock_request *input, const kvr_tokens *past) {
    kvr_tokens *tokens = &input->tokens;
    if (!KVR_RESERVE(*tokens, past->count + tokens->count + input->max_tokens)) {
        return false;
    }
    if (past->count > 0) {
        memmove(tokens->items + past->count, tokens->items, tokens->count * sizeof *tokens->items);
        memcpy(tokens->items, past->items, past->count * sizeof *tokens->items);
        tokens->count += past->count;
    }
    return true;
}

/* The rank that the header asks for, or else the least busy. NULL if there is no such rank. */
static kvr_mock_engine_rank *choose_rank(kvr_mock_engine *engine, const kvr_http_request *request) {
    uint64_t number = 0;
    if (!kvr_text_to_u64(kvr_http_header(request->headers, "x-data-parallel-rank"), &number)) {
        number = 0;
        for (uint32_t i = 1; i < engine->settings->ranks; i++) {
            number = engine->ranks[i].requests < engine->ranks[number].requests ? i : number;
        }
    }
    return number < engine->settings->ranks ? &engine->ranks[number] : NULL;
}

/* Returns false if it had to refuse the request. */
static bool prepare(job *self, kvr_mock_call *call) {
    kvr_mock_engine *engine = call->engine;
    const kvr_tokens *past = find_past(engine, &self->input);
    self->rank = choose_rank(engine, call->request);
    self->timer = evtimer_new(engine->base, on_step, self);
    const kvr_mock_transfer *transfer = &self->input.transfer;
    if (self->input.session_id.size == 0) {
        kvr_text header = kvr_http_header(call->request->headers, "x-session-id");
        kvr_buf_add(&self->input.session_id, header.data, header.size);
    }
    if (transfer->remote_prefill && (transfer->lease == 0 || transfer->peer.port == 0)) {
        kvr_mock_call_refuse(call, 500, "EngineCore encountered an issue.");
        event_base_loopbreak(engine->base); /* vLLM exits */
    } else if (engine->settings->fail_status &&
               !(self->input.stream && engine->settings->fail_in_stream)) {
        kvr_mock_call_fail(call);
    } else if (!past) {
        kvr_mock_call_refuse(call, 404, "Response with id '%s' not found.",
                             kvr_buf_string(&self->input.previous_response_id));
    } else if (!self->rank) {
        kvr_mock_call_refuse(call, 400, "data_parallel_rank is out of range [0, %u).",
                             engine->settings->ranks);
    } else if (!self->timer || !lay_out(&self->input, past)) {
        kvr_mock_call_refuse(call, 500, "Out of memory.");
    } else {
        return true;
    }
    kvr_mock_nixl_release(engine, &self->input);
    return false;
}

void kvr_mock_engine_generate(kvr_mock_call *call) {
    job *self = calloc(1, sizeof *self);
    if (!self) {
        kvr_mock_call_refuse(call, 500, "Out of memory.");
    } else if (kvr_mock_call_read(call, &self->input) && prepare(self, call)) {
        self->call = *call;
        admit(self);
    } else {
        free_job(self);
    }
}
