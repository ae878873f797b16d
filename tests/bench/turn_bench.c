/* What a follow-up turn of 25,000 tokens costs: reading its body, hashing its text, matching it
 * against what tags taught, and deciding with the default policy. There is no socket. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "dispatch/request_body.h"
#include "support/scene.h"
#include "support/stopwatch.h"

enum { WORKERS = 16, SESSIONS = 64, ROUNDS = 20, BLOCK = 16, PROMPT_TOKENS = 25008 };

typedef struct {
    const char *name;
    uint32_t messages;
    uint32_t words_per_line; /* each line break is an escape */
} chat_shape;

static const chat_shape SHAPES[] = {{"document", 1, 200}, {"chat", 41, 60}, {"agent", 201, 10}};

typedef struct {
    double read_ns, hash_ns, decide_ns;
} turn_cost;

/* A word of about four bytes stands for a token. */
static void write_chat(kvr_buf *out, const chat_shape *shape, uint64_t seed, uint32_t messages) {
    static const char *const words[] = {"the ", "of ", "cache ", "is ", "block ", "a ", "line "};
    kvr_buf_puts(out, "{\"model\":\"m\",\"stream\":true,\"max_tokens\":512,\"messages\":[");
    for (uint32_t i = 0; i < messages; i++) {
        kvr_buf_printf(out, "%s{\"role\":\"%s\",\"content\":\"", i > 0 ? "," : "",
                       i % 2 ? "assistant" : "user");
        uint32_t count = i < shape->messages ? PROMPT_TOKENS / shape->messages : 50;
        for (uint32_t word = 1; word <= count; word++) {
            kvr_buf_puts(out, words[kvr_random(&seed) % KVR_COUNT(words)]);
            kvr_buf_puts(out, word % shape->words_per_line == 0 ? "\\n" : "");
        }
        kvr_buf_puts(out, "\"}");
    }
    kvr_buf_puts(out, "]}");
}

static void store_prompt(kvr_worker *worker, uint64_t seed, const kvr_tag *tag) {
    static uint32_t tokens[PROMPT_TOKENS];
    static uint64_t hashes[PROMPT_TOKENS / BLOCK];
    for (size_t i = 0; i < PROMPT_TOKENS; i++) {
        hashes[i / BLOCK] = kvr_random(&seed);
        tokens[i] = (uint32_t)(hashes[i / BLOCK] % 100000);
    }
    kvr_event event = {.type = KVR_EVENT_STORED,
                       .hashes = hashes,
                       .hash_count = KVR_COUNT(hashes),
                       .tokens = tokens,
                       .token_count = PROMPT_TOKENS,
                       .block_size = BLOCK,
                       .session_id = kvr_text_of(tag->text)};
    kvr_worker_apply(worker, &(kvr_batch){.events = &event, .event_count = 1}, NULL);
}

static kvr_decision decide(kvr_router *router, const kvr_request_body *body, kvr_digest *digest,
                           kvr_job **job) {
    kvr_job_prompt prompt = {.size = sizeof prompt,
                             .model = body->model,
                             .texts = body->texts.items,
                             .text_count = (uint32_t)body->texts.count,
                             .digest = digest};
    kvr_job_config config = {.size = sizeof config, .model = body->model};
    kvr_job_refusal refusal;
    kvr_placement placement;
    kvr_router_should_ask(router, &(kvr_request){.model = body->model}, digest); /* for its cost */
    if (kvr_job_begin(router, &config, job, &refusal) != KVR_OK ||
        kvr_job_set_prompt(*job, &prompt) != KVR_OK ||
        kvr_job_place(*job, NULL, &placement) != KVR_OK) {
        fputs("the request was not placed\n", stderr);
        exit(1);
    }
    kvr_router_start(router, placement.decision.reservation_id);
    return placement.decision;
}

/* A first turn is stored. A follow-up is only placed, and must find all of the first. */
static void take_turn(kvr_router *router, kvr_text text, uint64_t session, bool is_first,
                      turn_cost *cost) {
    double start_ns = cpu_ns();
    kvr_request_body body = {0};
    kvr_request_body_read(&body, KVR_API_CHAT, text, NULL);
    double read_ns = cpu_ns();
    kvr_digest *digest =
        kvr_digest_new(&(kvr_digest_config){.size = sizeof(kvr_digest_config),
                                            .pieces = body.pieces.items,
                                            .piece_count = (uint32_t)body.pieces.count,
                                            .template_hash = body.template_hash});
    double hashed_ns = cpu_ns();
    kvr_job *job;
    kvr_decision decision = decide(router, &body, digest, &job);
    kvr_tag tag;
    kvr_digest_tag(digest, decision.reservation_id, &tag);
    cost->decide_ns += cpu_ns() - hashed_ns;
    cost->hash_ns += hashed_ns - read_ns;
    cost->read_ns += read_ns - start_ns;

    kvr_job_outcome outcome = {sizeof outcome, KVR_RESULT_CANCELLED, 0, NAN, NAN};
    if (is_first) {
        store_prompt(decision.chosen->worker, session, &tag);
        kvr_digest_set_prompt_tokens(digest, PROMPT_TOKENS + 8);
        outcome.result = KVR_RESULT_OK;
    } else if (decision.chosen->cached_tokens < PROMPT_TOKENS - BLOCK) {
        fprintf(stderr, "a follow-up was promised %.0f tokens\n", decision.chosen->cached_tokens);
        exit(1);
    }
    kvr_job_end(job, &outcome);
    kvr_digest_free(digest);
    kvr_request_body_free(&body);
}

static void measure(const chat_shape *shape) {
    kvr_router *router = kvr_router_new(NULL);
    for (uint32_t i = 0; i < WORKERS; i++) {
        add_worker(router, i, NULL);
    }
    kvr_buf follow_ups[SESSIONS] = {0};
    kvr_buf text = {0};
    turn_cost cost = {0};
    for (uint32_t i = 0; i < SESSIONS; i++) {
        kvr_buf_clear(&text);
        write_chat(&text, shape, kvr_mix(i), shape->messages);
        take_turn(router, kvr_buf_text(&text), kvr_mix(i), true, &(turn_cost){0});
        write_chat(&follow_ups[i], shape, kvr_mix(i), shape->messages + 2);
    }
    for (uint32_t i = 0; i < SESSIONS * ROUNDS; i++) {
        kvr_buf_clear(&text); /* it is copied, as a socket's read would */
        kvr_buf_add(&text, follow_ups[i % SESSIONS].data, follow_ups[i % SESSIONS].size);
        kvr_router_tick(router, i);
        take_turn(router, kvr_buf_text(&text), 0, false, &cost);
    }
    double per_us = 1e3 * SESSIONS * ROUNDS;
    printf("%-9s %8u %6zu %8.1f %8.1f %10.1f %9.1f\n", shape->name, shape->messages + 2,
           text.size / 1000, cost.read_ns / per_us, cost.hash_ns / per_us, cost.decide_ns / per_us,
           (cost.read_ns + cost.hash_ns + cost.decide_ns) / per_us);
    for (uint32_t i = 0; i < SESSIONS; i++) {
        kvr_buf_free(&follow_ups[i]);
    }
    kvr_buf_free(&text);
    kvr_router_free(router);
}

int main(void) {
    kvr_watchdog_arm();
    printf("%-9s %8s %6s %8s %8s %10s %9s\n", "shape", "messages", "kB", "read us", "hash us",
           "decide us", "total us");
    for (size_t i = 0; i < KVR_COUNT(SHAPES); i++) {
        measure(&SHAPES[i]);
    }
    return 0;
}
