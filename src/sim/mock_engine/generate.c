/* An inference request's life: admission, the wait for its prefill, then a token at each step. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/base/timer.h"
#include "sim/mock_engine/reply.h"
#include "sim/mock_engine/state.h"
#include "sim/mock_engine/words.h"

static const double PAUSE_CHECK_S = 0.005;

typedef struct {
    kvr_visit visit;
    kvr_standin_rank *rank;
    kvr_ask ask; /* its tokens grow by the output */
    kvr_answer answer;
    const kvr_answer_shape *shape;
    struct event *timer;
} job;

static uint32_t store(job *self) {
    kvr_prompt prompt = kvr_ask_prompt(&self->ask, self->rank->settings->model);
    return kvr_standin_rank_store(self->rank, &prompt);
}

/* What it computed stays cached, even if its client left. */
static void retire(job *self) {
    store(self);
    kvr_standin_rank_end_step(self->rank);
    self->rank->requests--;
    self->rank->waiting -= self->answer.output_tokens == 0;
    self->rank->held_tokens -= self->answer.prompt_tokens;
}

static void free_job(job *self) {
    kvr_event_free(self->timer);
    kvr_ask_free(&self->ask);
    kvr_buf_free(&self->visit.out);
    free(self);
}

static void on_gone(void *context) {
    job *self = context;
    self->visit.engine->stats.aborted++;
    retire(self);
    free_job(self);
}

static void keep_response(job *self) {
    kvr_standin *engine = self->visit.engine;
    kvr_stored_response *slot =
        &engine->responses[engine->response_count++ % KVR_STANDIN_STORED_RESPONSES];
    free(slot->tokens.items);
    memcpy(slot->id, self->answer.id, sizeof slot->id);
    slot->tokens = self->ask.tokens;
    self->ask.tokens = (kvr_tokens){0};
}

static void complete(job *self) {
    self->visit.engine->stats.completed++;
    retire(self);
    if (self->ask.kind == KVR_ASK_RESPONSE) {
        keep_response(self);
    }
    if (self->ask.stream) {
        self->shape->close(&self->visit.out, &self->answer);
        kvr_http_end(self->visit.call, kvr_buf_text(&self->visit.out));
    } else {
        self->shape->whole(&self->visit.out, &self->answer);
        kvr_visit_reply(&self->visit, 200);
    }
    free_job(self);
}

static void make_token(job *self) {
    kvr_tokens *tokens = &self->ask.tokens;
    if (self->answer.output_tokens == 0) {
        self->rank->waiting--;
        kvr_standin_rank_end_step(self->rank);
        if (self->ask.stream) {
            self->shape->open(&self->visit.out, &self->answer);
        }
    }
    tokens->items[tokens->count++] = kvr_words_reply_token(self->answer.output_tokens++);
    if (self->ask.stream) {
        self->shape->token(&self->visit.out, &self->answer);
    }
}

static void on_writable(void *context) {
    job *self = context;
    kvr_timer_set(self->timer, self->rank->settings->token_ms / 1e3);
}

static void on_step(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    job *self = context;
    if (self->rank->settings->paused) {
        kvr_timer_set(self->timer, PAUSE_CHECK_S);
        return;
    }
    kvr_buf_clear(&self->visit.out);
    make_token(self);
    if (self->answer.output_tokens == self->ask.max_tokens) {
        complete(self);
    } else if (!self->ask.stream ||
               kvr_http_send(self->visit.call, kvr_buf_text(&self->visit.out))) {
        on_writable(self);
    }
}

static void admit(job *self) {
    kvr_standin *engine = self->visit.engine;
    const kvr_standin_settings *settings = engine->settings;
    kvr_answer *answer = &self->answer;
    self->shape = kvr_answer_shape_of(self->ask.kind);
    *answer = (kvr_answer){.ask = &self->ask,
                           .created = (uint64_t)time(NULL),
                           .prompt_tokens = (uint32_t)self->ask.tokens.count,
                           .cached_tokens = store(self)};
    snprintf(answer->id, sizeof answer->id, "%s%016" PRIx64, self->shape->id_prefix,
             kvr_random(&engine->random));

    engine->stats.requests++;
    engine->stats.prompt_tokens += answer->prompt_tokens;
    engine->stats.cached_tokens += answer->cached_tokens;
    self->rank->requests++;
    self->rank->waiting++;
    self->rank->held_tokens += answer->prompt_tokens;

    kvr_http_watch(self->visit.call, (kvr_http_watcher){on_gone, on_writable, self});
    if (self->ask.stream) { /* its head does not wait for the prefill */
        kvr_http_begin(self->visit.call,
                       &(kvr_http_reply){200, .content_type = "text/event-stream; charset=utf-8"});
    }
    double new_tokens = answer->prompt_tokens - answer->cached_tokens;
    kvr_timer_set(self->timer,
                  settings->prefill_ms / 1e3 + new_tokens * settings->prefill_us_per_token / 1e6);
}

/* A request without `previous_response_id` continues an empty past. NULL if the id is unknown. */
static const kvr_tokens *find_past(const kvr_standin *engine, const kvr_ask *ask) {
    static const kvr_tokens none;
    if (ask->previous_response_id.size == 0) {
        return &none;
    }
    for (size_t i = 0; i < KVR_STANDIN_STORED_RESPONSES; i++) {
        if (kvr_text_is(kvr_buf_text(&ask->previous_response_id), engine->responses[i].id)) {
            return &engine->responses[i].tokens;
        }
    }
    return NULL;
}

/* Puts `past` before the prompt, and makes room for the output after it. */
static bool lay_out(kvr_ask *ask, const kvr_tokens *past) {
    kvr_tokens *tokens = &ask->tokens;
    if (!KVR_RESERVE(*tokens, past->count + tokens->count + ask->max_tokens)) {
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
static kvr_standin_rank *choose_rank(kvr_standin *engine, const kvr_http_request *request) {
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
static bool prepare(job *self, kvr_visit *visit) {
    kvr_standin *engine = visit->engine;
    const kvr_tokens *past = find_past(engine, &self->ask);
    self->rank = choose_rank(engine, visit->request);
    self->timer = evtimer_new(engine->base, on_step, self);
    if (!past) {
        kvr_visit_refuse(visit, 404, "Response with id '%s' not found.",
                         kvr_buf_string(&self->ask.previous_response_id));
    } else if (!self->rank) {
        kvr_visit_refuse(visit, 400, "data_parallel_rank is out of range [0, %u).",
                         engine->settings->ranks);
    } else if (!self->timer || !lay_out(&self->ask, past)) {
        kvr_visit_refuse(visit, 500, "Out of memory.");
    } else {
        return true;
    }
    return false;
}

void kvr_standin_generate(kvr_visit *visit) {
    job *self = calloc(1, sizeof *self);
    if (!self) {
        kvr_visit_refuse(visit, 500, "Out of memory.");
    } else if (kvr_visit_read(visit, &self->ask) && prepare(self, visit)) {
        self->visit = *visit;
        admit(self);
    } else {
        free_job(self);
    }
}
