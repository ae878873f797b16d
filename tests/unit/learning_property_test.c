/* Learned matches against token matches, while small caches evict, nodes are reused, prompts are
 * forgotten, engines restart and the learned prompts are saved and restored. */
#include <stdlib.h>

#include "core/base/hash.h"
#include "support/chats.h"
#include "support/stage.h"

enum { SEEDS = 12, STEPS = 250, ENGINES = 3, CHATS = 10 };

typedef struct {
    uint64_t seed;
    uint64_t random;
    double now_s;
    chat_engine engines[ENGINES];
    conversation chats[CHATS];
    kvr_saving *saving;
    kvr_buf saved;
    uint64_t promised_tokens;
    uint64_t held_tokens;
} world;

static uint32_t below(world *all, uint32_t limit) {
    return (uint32_t)(kvr_random(&all->random) % limit);
}

static conversation new_chat(world *all) {
    conversation chat = {.salt = below(all, 3) == 0 ? "salt" : NULL};
    chat = chat_with(chat, KVR_PIECE_TEXT, 100 + below(all, 3), 150);
    return chat_with(chat, KVR_PIECE_USER, 200 + below(all, 1000), 20 + below(all, 300));
}

static conversation grown(world *all, conversation chat) {
    if (below(all, 4) == 0) {
        chat = chat_with(chat, KVR_PIECE_REASONING, below(all, UINT32_MAX), 50);
    }
    chat = chat_with(chat, KVR_PIECE_REPLY, 1 + below(all, 2), 40); /* seed 1 is the real reply */
    kvr_piece_kind kind = below(all, 2) ? KVR_PIECE_USER : KVR_PIECE_TEXT;
    return chat_with(chat, kind, below(all, UINT32_MAX), 1 + below(all, 200));
}

static uint32_t token_match(const chat_engine *engine, const conversation *chat) {
    chat_tokens tokens = chat_render(engine, chat);
    kvr_request request = {kvr_text_of("m"),
                           .prompt = {tokens.items, .token_count = (uint32_t)tokens.count,
                                      .cache_salt = kvr_text_of(chat->salt)}};
    uint32_t held = credited(router, engine->worker, request, KVR_TIER_GPU);
    free(tokens.items);
    return held;
}

static uint32_t learned_match(const chat_engine *engine, const conversation *chat) {
    chat_try dry = chat_route(router, engine->worker, chat, NULL, false);
    chat_finish(router, &dry);
    return (uint32_t)dry.chosen.cached_tokens;
}

static void check(world *all, const conversation *chat, uint32_t slack) {
    for (size_t i = 0; i < ENGINES; i++) {
        uint32_t held = token_match(&all->engines[i], chat);
        uint32_t promised = learned_match(&all->engines[i], chat);
        if (promised > held || held - promised > slack) {
            fail_msg("seed %d: %u tokens were promised, and %u are held", (int)all->seed, promised,
                     held);
        }
        all->promised_tokens += promised;
        all->held_tokens += held;
    }
}

static void serve(world *all, const conversation *chat) {
    chat_engine *engine = &all->engines[below(all, ENGINES)];
    engine->step_blocks = below(all, 2) * (2 + below(all, 8));
    if (below(all, 8) == 0) { /* another client's */
        chat_serve(engine, chat, NULL);
        return;
    }
    chat_tokens tokens = chat_render(engine, chat);
    bool asks = engine->no_echo || below(all, 8) == 0;
    chat_try sent = chat_route(router, engine->worker, chat, asks ? &tokens : NULL, true);
    uint32_t hit = chat_serve(engine, chat, sent.tag.text);
    chat_finish(router, &sent);
    /* It is known to its last block, unless prefill took single blocks, which may be the reply's.
     */
    uint32_t stored = (uint32_t)tokens.count / CHAT_BLOCK - hit / CHAT_BLOCK;
    if (stored > 1 && hit > 0) {
        check(all, chat, engine->step_blocks > 0 ? CHAT_BLOCK : 0);
    }
    free(tokens.items);
}

/* A save runs across many steps, and is restored into what has been learned since. */
static void save_a_slice(world *all) {
    all->saving = all->saving ? all->saving : kvr_saving_new_learned(router);
    if (!save_step(all->saving, &all->saved)) {
        kvr_saving_free(all->saving);
        all->saving = NULL;
        kvr_restoring *restoring = kvr_restoring_new_learned(router, kvr_buf_text(&all->saved));
        assert_int_equal(kvr_restoring_finish(restoring, NULL, NULL), KVR_OK);
        kvr_restoring_free(restoring);
        kvr_buf_clear(&all->saved);
    }
}

static void step(world *all) {
    conversation *chat = &all->chats[below(all, CHATS)];
    *chat = chat->count == 0 || chat->count > 20 || below(all, 10) == 0 ? new_chat(all)
                                                                        : grown(all, *chat);
    check(all, chat, UINT32_MAX);
    serve(all, chat);
    chat_engine *engine = &all->engines[below(all, ENGINES)];
    uint32_t event = below(all, 40);
    if (event == 0) {
        engine->blocks.count = 0;
        kvr_worker_restart(engine->worker);
    } else if (event < 4) {
        chat_evict(engine, below(all, 60));
    } else if (event < 10) {
        save_a_slice(all);
    }
    settle(all->now_s += below(all, 3));
}

TEST(a_learned_match_never_exceeds_the_token_match_and_is_nearly_all_of_it) {
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        restage(NULL, NULL);
        kvr_router_set_learned_bytes(router, seed % 2 ? 30000 : 0);
        world all = {seed, .random = seed};
        for (size_t i = 0; i < ENGINES; i++) {
            all.engines[i] = (chat_engine){i == 0 ? worker : add_worker(router, i + 1, NULL),
                                           .capacity = 250, .reply_words = 40,
                                           .keeps_reasoning = seed % 3 == 0, .no_echo = i == 2};
        }
        for (int i = 0; i < STEPS; i++) {
            step(&all);
        }
        kvr_learning_stats stats;
        kvr_router_get_learning_stats(router, &stats);
        assert_int_equal(stats.checks_failed, 0);
        assert_true((stats.forgotten > 0) == (seed % 2 == 1));
        assert_true(all.promised_tokens * 10 > all.held_tokens * 7);
        kvr_saving_free(all.saving);
        kvr_buf_free(&all.saved);
        for (size_t i = 0; i < ENGINES; i++) {
            chat_engine_free(&all.engines[i]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STAGED(a_learned_match_never_exceeds_the_token_match_and_is_nearly_all_of_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
