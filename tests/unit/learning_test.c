/* Routing text by what tagged stores taught. */
#include <stdlib.h>

#include "support/chats.h"
#include "support/stage.h"

#define assert_tokens(got, wanted) assert_int_equal((int64_t)(got), (wanted))
#define LEARNING(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

static chat_engine engine;
static chat_engine other;
static double now_s;

static int set_up(void **state) {
    int status = set_stage(state);
    engine = (chat_engine){worker, .reply_words = 40};
    other = (chat_engine){add_worker(router, 2, NULL), .reply_words = 40};
    now_s = 0;
    return status;
}

static int tear_down(void **state) {
    chat_engine_free(&engine);
    chat_engine_free(&other);
    return strike_stage(state);
}

static void wait_s(double seconds) {
    settle(now_s += seconds);
}

static conversation opening(uint32_t seed) {
    conversation chat = chat_with((conversation){0}, KVR_PIECE_TEXT, seed, 700);
    return chat_with(chat, KVR_PIECE_USER, seed + 1000, 300);
}

static uint32_t whole_blocks(const conversation *chat) {
    chat_tokens tokens = chat_render(&engine, chat);
    free(tokens.items);
    return (uint32_t)tokens.count / CHAT_BLOCK * CHAT_BLOCK;
}

static kvr_candidate predicted(const chat_engine *where, conversation chat) {
    chat_try dry = chat_route(router, where->worker, &chat, NULL, false);
    chat_finish(router, &dry);
    return dry.chosen;
}

static double expected_tokens(const chat_engine *where, conversation chat) {
    kvr_candidate view = predicted(where, chat);
    return view.cached_tokens + view.guessed_tokens;
}

/* Serves the chat, lets its guesses expire, and returns by how much its hit exceeded the promise.
 */
static double turn(chat_engine *where, conversation chat) {
    chat_try sent = chat_route(router, where->worker, &chat, NULL, true);
    uint32_t hit = chat_serve(where, &chat, chat.session ? chat.session : sent.tag.text);
    chat_finish(router, &sent);
    wait_s(3);
    return hit - sent.chosen.cached_tokens;
}

static kvr_ask_reason ask(conversation chat) {
    kvr_digest *digest = chat_digest(&chat);
    kvr_ask_reason reason =
        kvr_router_should_ask(router, &(kvr_request){.model = kvr_text_of("m")}, digest);
    kvr_digest_free(digest);
    return reason;
}

static kvr_learning_stats stats(void) {
    kvr_learning_stats now;
    kvr_router_get_learning_stats(router, &now);
    return now;
}

static bool wants_tokens(const chat_try *sent) {
    kvr_digest_info info;
    kvr_digest_get_info(sent->digest, &info);
    return info.wants_tokens;
}

TEST(a_next_turn_is_promised_the_prompt_and_not_the_reply) {
    engine.step_blocks = 20;
    conversation chat = opening(1);
    turn(&engine, chat);
    kvr_candidate view = predicted(&engine, chat_next_turn(chat, 2, 100));
    assert_tokens(view.gpu_tokens, whole_blocks(&chat));
    assert_tokens(view.guessed_tokens, 0);
    assert_tokens(expected_tokens(&other, chat), 0);
    assert_int_equal(ask(chat_next_turn(chat, 2, 5000)), KVR_ASK_NO);
    assert_int_equal(kvr_worker_echo(worker), KVR_ECHO_YES);
}

TEST(evictions_and_untagged_copies_are_seen) {
    conversation chat = opening(1);
    turn(&engine, chat);
    chat_evict(&engine, 10);
    assert_tokens(expected_tokens(&engine, chat), 10 * CHAT_BLOCK);
    chat_evict(&engine, 0);
    assert_tokens(expected_tokens(&engine, chat), 0);
    chat_serve(&other, &chat, NULL);
    assert_tokens(predicted(&other, chat).gpu_tokens, whole_blocks(&chat));
}

TEST(a_salt_keeps_equal_texts_apart) {
    conversation chat = opening(1);
    chat.salt = "a";
    turn(&engine, chat);
    assert_tokens(predicted(&engine, chat).gpu_tokens, whole_blocks(&chat));
    chat.salt = "b";
    assert_tokens(expected_tokens(&engine, chat), 0);
}

TEST(an_image_is_matched_by_text_and_never_by_tokens) {
    conversation chat = chat_with(opening(1), KVR_PIECE_MEDIA, 7, 50);
    conversation changed = chat_with(opening(1), KVR_PIECE_MEDIA, 8, 50);
    chat = chat_with(chat, KVR_PIECE_USER, 3, 200);
    changed = chat_with(changed, KVR_PIECE_USER, 3, 200);
    turn(&engine, chat);
    chat_serve(&other, &changed, NULL);
    assert_tokens(predicted(&engine, chat).gpu_tokens, whole_blocks(&chat));
    assert_tokens(predicted(&other, chat).gpu_tokens, 992); /* up to the image */
    assert_true(predicted(&engine, changed).gpu_tokens <= 992);

    chat_tokens tokens = chat_render(&engine, &chat);
    kvr_request query = {kvr_text_of("m"), .prompt = {tokens.items, .token_count = 1300}};
    assert_tokens(credited(router, worker, query, KVR_TIER_GPU), 992);
    free(tokens.items);
}

TEST(a_shared_system_prompt_is_estimated_and_then_located) {
    conversation system = chat_with((conversation){0}, KVR_PIECE_TEXT, 1, 1500);
    turn(&engine, chat_with(system, KVR_PIECE_USER, 2, 300));
    kvr_candidate view = predicted(&engine, chat_with(system, KVR_PIECE_USER, 3, 300));
    assert_tokens(view.cached_tokens, 0);
    assert_in_range((uint64_t)view.guessed_tokens, 1470, 1520);

    turn(&engine, chat_with(system, KVR_PIECE_USER, 3, 300));
    view = predicted(&engine, chat_with(system, KVR_PIECE_USER, 4, 300));
    assert_in_range((uint64_t)view.cached_tokens, 1400, 1488);
    assert_tokens(view.cached_tokens + view.guessed_tokens, 1488);
}

TEST(a_growing_completion_is_mostly_promised) {
    turn(&engine, chat_with((conversation){0}, KVR_PIECE_TEXT, 1, 3000));
    conversation longer = chat_with((conversation){0}, KVR_PIECE_TEXT, 1, 3500);
    assert_in_range((uint64_t)predicted(&engine, longer).cached_tokens, 2400, 2992);
    assert_in_range((uint64_t)expected_tokens(&engine, longer), 2900, 2992);
}

TEST(the_length_of_a_prompt_is_learned) {
    for (uint32_t seed = 1; seed < 4; seed++) {
        turn(&engine, opening(seed));
    }
    conversation chat = chat_with((conversation){0}, KVR_PIECE_USER, 9, 5000);
    chat_try dry = chat_route(router, worker, &chat, NULL, false);
    assert_in_range(dry.prompt_tokens, 4900, 5150); /* four bytes to a token would give 7,500 */
    chat_finish(router, &dry);
}

static conversation with_reasoning(conversation chat, uint32_t seed, kvr_piece_kind next) {
    return chat_with(chat_with(chat, KVR_PIECE_REASONING, seed, 200), next, seed + 1, 100);
}

TEST(reasoning_before_a_users_turn_is_not_promised) {
    conversation start = opening(1);
    conversation chat = with_reasoning(start, 10, KVR_PIECE_TEXT);
    turn(&engine, start);
    assert_tokens(turn(&engine, chat), 0);
    conversation asked = with_reasoning(chat, 20, KVR_PIECE_USER);
    assert_int_equal(ask(asked), KVR_ASK_REASONING);
    assert_tokens(predicted(&engine, asked).cached_tokens, whole_blocks(&start));
    assert_tokens(expected_tokens(&engine, asked), whole_blocks(&chat));

    assert_tokens(turn(&engine, asked), 0);
    conversation again = with_reasoning(asked, 30, KVR_PIECE_TEXT);
    assert_tokens(turn(&engine, again), 0);
    /* This template was seen to drop it, so it is no longer guessed either. */
    assert_tokens(expected_tokens(&engine, with_reasoning(again, 40, KVR_PIECE_USER)),
                  whole_blocks(&asked));
    assert_int_equal(stats().checks_failed, 0);
}

TEST(a_reply_is_guessed_once_replies_are_seen_to_come_back) {
    engine.reply_words = 200;
    conversation chat = opening(1);
    turn(&engine, chat);
    for (uint32_t seed = 2; seed < 4; seed++) {
        conversation before = chat;
        chat = chat_with(chat_with(chat, KVR_PIECE_REPLY, 1, 200), KVR_PIECE_USER, seed, 100);
        kvr_candidate view = predicted(&engine, chat);
        assert_tokens(view.cached_tokens, whole_blocks(&before));
        double beyond = turn(&engine, chat);
        assert_true(beyond >= 192);
        assert_tokens(view.guessed_tokens, seed == 2 ? 0 : (int64_t)beyond);
    }
}

TEST(a_cue_that_the_next_turn_lacks_is_held_back) {
    engine.cue_token = 77;
    for (uint32_t seed = 1; seed < 4; seed++) { /* the cue ends a block */
        conversation chat = chat_with((conversation){0}, KVR_PIECE_USER, seed, 317);
        turn(&engine, chat);
        assert_tokens(turn(&engine, chat_next_turn(chat, 9, 100)), seed == 1 ? -CHAT_BLOCK : 0);
    }
    assert_int_equal(stats().failing_models, 0);
}

TEST(a_model_whose_predictions_fail_is_asked_until_they_hold) {
    conversation chat = opening(1);
    for (uint32_t i = 0; i < 4; i++) {
        engine.first_token++;
        turn(&engine, chat = chat_next_turn(chat, i + 2, 50));
    }
    assert_int_equal(ask(chat), KVR_ASK_FAILING);
    assert_tokens(predicted(&engine, chat).cached_tokens, 0);
    assert_int_equal(stats().failing_models, 1);
    assert_true(was_logged("model 'm': prompts keep failing"));
    for (uint32_t i = 0; i < 16; i++) {
        turn(&engine, chat = chat_next_turn(chat, i + 20, 50));
    }
    assert_int_equal(ask(chat), KVR_ASK_NO);
    assert_true(was_logged("predictions hold again"));
}

TEST(an_eviction_after_routing_is_no_failure) {
    conversation chat = opening(1);
    turn(&engine, chat);
    chat = chat_next_turn(chat, 2, 100);
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    chat_evict(&engine, 0);
    chat_serve(&engine, &chat, sent.tag.text);
    chat_finish(router, &sent);
    assert_int_equal(stats().checks_passed, 1);
    assert_int_equal(stats().checks_failed, 0);
}

static void keep_observation(void *kept, const kvr_observation *observation) {
    *(kvr_observation *)kept = *observation;
}

TEST(stores_show_the_hit_and_end_the_prefill) {
    kvr_observation seen = {0};
    kvr_router_watch_hits(router, keep_observation, &seen);
    conversation chat = opening(1);
    turn(&engine, chat);
    chat = chat_next_turn(chat, 2, 500);
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    assert_in_range(info_of(worker).load.pending_prefill_tokens, 480, 560);
    engine.reply_words = 0;
    uint32_t hit = chat_serve(&engine, &chat, sent.tag.text);
    assert_int_equal(info_of(worker).load.pending_prefill_tokens, 0);
    assert_int_equal(info_of(worker).load.active_requests, 1);
    assert_true(seen.worker == worker && seen.reservation_id == sent.reservation_id);
    assert_true(hit > 0 && seen.observed_tokens == hit && seen.predicted_tokens == hit);
    chat_finish(router, &sent);

    turn(&engine, chat); /* it stores nothing, as all of it is cached */
    assert_int_equal(seen.observed_tokens, whole_blocks(&chat));
    assert_int_equal(stats().observed_requests, 3);
}

TEST(a_single_block_is_promised_only_if_the_engine_counted_the_prompt) {
    conversation chat = opening(1);
    turn(&engine, chat);
    for (int counted = 0; counted < 2; counted++) {
        conversation before = chat;
        chat = chat_next_turn(chat, 2, 4); /* 16 tokens more */
        chat_try sent = chat_route(router, worker, &chat, NULL, true);
        chat_serve(&engine, &chat, sent.tag.text);
        kvr_digest_set_prompt_tokens(sent.digest, counted ? whole_blocks(&chat) + 12 : 0);
        chat_finish(router, &sent);
        assert_tokens(predicted(&engine, chat).gpu_tokens, whole_blocks(counted ? &chat : &before));
        assert_tokens(expected_tokens(&engine, chat), whole_blocks(&chat));
    }
}

static kvr_tag foreign_tag(const conversation *chat) {
    kvr_tag tag;
    kvr_digest *digest = chat_digest(chat);
    kvr_digest_tag(digest, 987654321, &tag);
    kvr_digest_free(digest);
    return tag;
}

TEST(another_replicas_tag_teaches_too) {
    conversation chat = opening(1);
    kvr_tag tag = foreign_tag(&chat);
    assert_true(kvr_is_tag(kvr_text_of(tag.text)) && !kvr_is_tag(kvr_text_of("mine")));
    engine.step_blocks = 20;
    chat_serve(&engine, &chat, tag.text);
    assert_tokens(predicted(&engine, chat_next_turn(chat, 2, 50)).gpu_tokens, whole_blocks(&chat));
    assert_int_equal(stats().observed_requests, 0);
}

TEST(another_replicas_request_that_is_first_seen_in_mid_reply_promises_nothing) {
    conversation chat = opening(1);
    chat_serve(&engine, &chat, NULL);
    engine.reply_words = 50; /* one block more */
    conversation replied = chat_with(chat, KVR_PIECE_REPLY, 1, 45);
    chat_serve(&engine, &replied, foreign_tag(&chat).text);
    assert_tokens(predicted(&engine, chat_next_turn(chat, 2, 50)).cached_tokens, 0);
}

TEST(unknown_text_is_asked_about_only_if_the_index_may_hold_it) {
    turn(&engine, opening(1));
    assert_int_equal(ask(opening(2)), KVR_ASK_NO);
    assert_int_equal(ask(chat_next_turn(opening(2), 3, 50)), KVR_ASK_UNKNOWN_TEXT);
    conversation stranger = opening(3);
    chat_serve(&engine, &stranger, "kvr1-not-a-whole-tag");
    assert_int_equal(ask(opening(2)), KVR_ASK_UNKNOWN_TEXT);
    assert_int_equal(ask(chat_next_turn(opening(1), 3, 50)), KVR_ASK_NO);
    wait_s(601);
    assert_int_equal(ask(opening(2)), KVR_ASK_NO);
}

static void teach_tokens(const chat_try *sent, const conversation *chat) {
    chat_tokens tokens = chat_render(&engine, chat);
    kvr_request request = {kvr_text_of("m"),
                           .prompt = {tokens.items, .token_count = (uint32_t)tokens.count}};
    assert_int_equal(kvr_router_learn_tokens(router, &request, sent->digest), KVR_OK);
    free(tokens.items);
}

TEST(an_engine_with_no_echo_is_learned_from_tokens) {
    engine.no_echo = true;
    turn(&engine, opening(9));
    assert_int_equal(kvr_worker_echo(worker), KVR_ECHO_NO);
    conversation chat = opening(1);
    assert_int_equal(ask(chat), KVR_ASK_UNKNOWN_TEXT);
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    assert_true(wants_tokens(&sent));
    teach_tokens(&sent, &chat); /* before its stores */
    assert_false(wants_tokens(&sent));
    assert_tokens(predicted(&engine, chat).cached_tokens, 0);
    chat_serve(&engine, &chat, sent.tag.text);
    chat_finish(router, &sent);
    wait_s(3);
    assert_int_equal(ask(chat_next_turn(chat, 2, 50)), KVR_ASK_NO);
    assert_tokens(predicted(&engine, chat_next_turn(chat, 2, 50)).gpu_tokens, whole_blocks(&chat));
    chat_evict(&engine, 0);
    assert_tokens(expected_tokens(&engine, chat), 0);
}

TEST(a_clients_session_teaches_only_while_it_is_alone) {
    conversation chats[] = {opening(1), opening(2), opening(3)};
    for (size_t i = 0; i < KVR_COUNT(chats); i++) {
        chats[i].session = "mine";
    }
    turn(&engine, chats[0]);
    assert_tokens(predicted(&engine, chats[0]).gpu_tokens, whole_blocks(&chats[0]));

    chat_try one = chat_route(router, worker, &chats[1], NULL, true);
    assert_false(wants_tokens(&one));
    chat_try two = chat_route(router, worker, &chats[2], NULL, true);
    assert_true(wants_tokens(&one) && wants_tokens(&two));
    chat_serve(&engine, &chats[2], "mine");
    chat_serve(&engine, &chats[1], "mine");
    assert_tokens(predicted(&engine, chats[1]).cached_tokens, 0);
    assert_int_equal(stats().ambiguous, 2);
    chat_finish(router, &one);
    chat_finish(router, &two);
}

TEST(a_strangers_stores_under_the_same_session_undo_the_lesson) {
    conversation chat = opening(1);
    conversation stranger = opening(2);
    chat.session = "mine";
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    chat_serve(&engine, &stranger, "mine");
    chat_serve(&engine, &chat, "mine");
    assert_true(wants_tokens(&sent));
    chat_finish(router, &sent);
    assert_tokens(predicted(&engine, chat).cached_tokens, 0);
}

TEST(a_tagged_orphan_is_guessed_while_the_worker_has_it) {
    conversation chat = opening(1);
    engine.muted = true;
    chat_serve(&engine, &chat, NULL);
    engine.muted = false;
    chat = chat_next_turn(chat, 2, 100);
    chat_serve(&engine, &chat, foreign_tag(&chat).text);
    chat = chat_next_turn(chat, 3, 100);
    assert_tokens(predicted(&engine, chat).cached_tokens, 0);
    assert_true(expected_tokens(&engine, chat) > 1000);
    assert_tokens(expected_tokens(&other, chat), 0);
    chat_evict(&engine, 30);
    assert_tokens(expected_tokens(&engine, chat), 0);
}

TEST(memory_is_bounded_and_the_prompts_in_use_stay) {
    kvr_router_set_learned_bytes(router, 40000);
    engine.capacity = 200;
    for (uint32_t seed = 2; seed < 100; seed++) {
        turn(&engine, opening(seed));
        assert_tokens(turn(&engine, opening(1)), 0);
        assert_true(stats().bytes <= 40000);
    }
    assert_true(stats().forgotten > 50);
    chat_evict(&engine, 0);
    kvr_router_set_learned_bytes(router, 1);
    wait_s(1);
    assert_int_equal(stats().bytes, 0);
    assert_int_equal(totals().index.runs, 1); /* the root */
}

TEST(a_worker_can_leave_while_its_requests_are_followed) {
    conversation chat = opening(1);
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    chat_serve(&engine, &chat, sent.tag.text);
    kvr_router_remove_worker(router, worker);
    kvr_router_remove_worker(router, other.worker);
    chat_finish(router, &sent);
    wait_s(3);
    other.worker = add_worker(router, 2, NULL);
    assert_tokens(expected_tokens(&other, chat), 0);
    chat_serve(&other, &chat, NULL);
    assert_tokens(predicted(&other, chat).gpu_tokens, whole_blocks(&chat));
}

static kvr_buf save_learned(void) {
    kvr_buf saved = {0};
    kvr_saving *saving = kvr_saving_new_learned(router);
    while (save_step(saving, &saved)) {
    }
    kvr_saving_free(saving);
    return saved;
}

static kvr_status restore_learned(kvr_text saved) {
    kvr_restoring *restoring = kvr_restoring_new_learned(router, saved);
    kvr_status status = kvr_restoring_finish(restoring, NULL, NULL);
    kvr_restoring_free(restoring);
    return status;
}

TEST(what_was_learned_is_restored_before_any_worker_exists) {
    conversation chat = opening(1);
    chat.salt = "a";
    turn(&engine, chat);
    kvr_buf learned = save_learned();
    kvr_buf cache = {0};
    assert_int_equal(kvr_worker_save(worker, write_to_buf, &cache), KVR_OK);
    kvr_router_free(router);

    router = kvr_router_new(NULL);
    assert_int_equal(restore_learned(kvr_buf_text(&learned)), KVR_OK);
    engine.worker = add_worker(router, 1, NULL);
    assert_tokens(expected_tokens(&engine, chat), 0);
    assert_int_equal(kvr_worker_restore(engine.worker, cache.data, cache.size, 0, NULL), KVR_OK);
    assert_tokens(predicted(&engine, chat_next_turn(chat, 2, 9)).gpu_tokens, whole_blocks(&chat));
    chat.pieces[1].seed++; /* only the system prompt is known */
    assert_in_range((uint64_t)expected_tokens(&engine, chat), 670, 720);
    assert_int_equal(kvr_worker_echo(engine.worker), KVR_ECHO_YES);
    assert_int_equal(ask(opening(2)), KVR_ASK_NO);
    kvr_buf_free(&learned);
    kvr_buf_free(&cache);
}

TEST(a_damaged_record_of_prompts_does_no_harm) {
    conversation chat = chat_with((conversation){0}, KVR_PIECE_USER, 1, 60);
    turn(&engine, chat);
    kvr_buf saved = save_learned();
    for (size_t at = 0; at < saved.size; at++) {
        assert_int_equal(restore_learned((kvr_text){saved.data, at}), KVR_EINVAL);
        kvr_router_set_learned_bytes(router, 1);
        wait_s(1);
        kvr_router_set_learned_bytes(router, 0);
        saved.data[at] ^= 0x41;
        restore_learned(kvr_buf_text(&saved));
        saved.data[at] ^= 0x41;
        assert_true(expected_tokens(&engine, chat) <= 64 + 48);
    }
    kvr_buf_free(&saved);
}

TEST(a_group_with_finer_blocks_is_matched_too) {
    conversation chat = chat_with((conversation){0}, KVR_PIECE_USER, 1, 60);
    chat_try sent = chat_route(router, worker, &chat, NULL, true);
    chain coarse = first;
    coarse.hashes[0] = second.hashes[0];
    coarse.hashes[1] = second.hashes[1];
    coarse.hashes[2] = second.hashes[2];
    kvr_event full = in_group(0, "full_attention", 0, stored(&coarse, 0, 3));
    full.block_size = 4 * SCENE_BLOCK;
    full.token_count = 3 * full.block_size;
    kvr_event window = in_group(1, "sliding_window", 9, stored(&first, 0, 12));
    full.session_id = window.session_id = kvr_text_of(sent.tag.text);
    SEND(worker, window, full);
    chat_finish(router, &sent);
    wait_s(3);
    assert_tokens(hit(&first, KVR_TIER_GPU), 48);
    assert_tokens(predicted(&engine, chat).gpu_tokens, 48);
    SEND(worker, in_group(1, "sliding_window", 9, removed(&first, 10, 1)));
    assert_tokens(hit(&first, KVR_TIER_GPU), 32);
    assert_tokens(predicted(&engine, chat).gpu_tokens, 32);
}

TEST(lmcaches_chunks_are_matched_too) {
    conversation chat = opening(1);
    turn(&engine, chat);
    chat_tokens tokens = chat_render(&engine, &chat);
    SEND(worker, {KVR_EVENT_STORED, 3, first.hashes, .medium = kvr_text_of("CPU"),
                  .tokens = tokens.items, .token_count = 768, .block_size = 256});
    free(tokens.items);
    chat_evict(&engine, 4);
    kvr_candidate view = predicted(&engine, chat);
    assert_tokens(view.gpu_tokens, 64);
    assert_tokens(view.cpu_tokens, 768 - 64);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        LEARNING(a_next_turn_is_promised_the_prompt_and_not_the_reply),
        LEARNING(evictions_and_untagged_copies_are_seen),
        LEARNING(a_salt_keeps_equal_texts_apart),
        LEARNING(an_image_is_matched_by_text_and_never_by_tokens),
        LEARNING(a_shared_system_prompt_is_estimated_and_then_located),
        LEARNING(a_growing_completion_is_mostly_promised),
        LEARNING(the_length_of_a_prompt_is_learned),
        LEARNING(reasoning_before_a_users_turn_is_not_promised),
        LEARNING(a_reply_is_guessed_once_replies_are_seen_to_come_back),
        LEARNING(a_cue_that_the_next_turn_lacks_is_held_back),
        LEARNING(a_model_whose_predictions_fail_is_asked_until_they_hold),
        LEARNING(an_eviction_after_routing_is_no_failure),
        LEARNING(stores_show_the_hit_and_end_the_prefill),
        LEARNING(a_single_block_is_promised_only_if_the_engine_counted_the_prompt),
        LEARNING(another_replicas_tag_teaches_too),
        LEARNING(another_replicas_request_that_is_first_seen_in_mid_reply_promises_nothing),
        LEARNING(unknown_text_is_asked_about_only_if_the_index_may_hold_it),
        LEARNING(an_engine_with_no_echo_is_learned_from_tokens),
        LEARNING(a_clients_session_teaches_only_while_it_is_alone),
        LEARNING(a_strangers_stores_under_the_same_session_undo_the_lesson),
        LEARNING(a_tagged_orphan_is_guessed_while_the_worker_has_it),
        LEARNING(memory_is_bounded_and_the_prompts_in_use_stay),
        LEARNING(a_worker_can_leave_while_its_requests_are_followed),
        LEARNING(what_was_learned_is_restored_before_any_worker_exists),
        LEARNING(a_damaged_record_of_prompts_does_no_harm),
        LEARNING(a_group_with_finer_blocks_is_matched_too),
        LEARNING(lmcaches_chunks_are_matched_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
