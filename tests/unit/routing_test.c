/* What a policy is shown: hits, load and guesses. */
#include <math.h>

#include "core/base/bounds.h"
#include "support/stage.h"

#define assert_tokens(got, wanted) assert_int_equal((int64_t)(got), (wanted))

static kvr_decision route(kvr_request request) {
    kvr_decision decision;
    assert_int_equal(kvr_router_route(router, &request, &decision), KVR_OK);
    return decision;
}

/* How the policy would see `whom`. */
static kvr_candidate seen(kvr_worker *whom, kvr_request request) {
    request.among = &whom;
    request.among_count = 1;
    return *route(request).chosen;
}

static uint64_t book(kvr_worker *whom, kvr_request request) {
    request.among = &whom;
    request.among_count = 1;
    request.reserve = true;
    return route(request).reservation_id;
}

static void serve(kvr_worker *whom, kvr_request request) {
    assert_int_equal(kvr_router_finish(router, book(whom, request), NULL), KVR_OK);
}

static kvr_request chat(const kvr_text *messages, uint32_t count) {
    return (kvr_request){.model = kvr_text_of("m"), .texts = messages, .text_count = count};
}

TEST(each_token_counts_once_in_its_fastest_tier) {
    SEND(worker, stored(&first, 0, 1), on_medium("CPU", stored(&first, 0, 3)),
         on_medium("STORAGE", stored(&first, 3, 3)), on_medium("EXTERNAL", stored(&first, 6, 4)));
    kvr_candidate view = seen(worker, request_for(&first, 100));
    assert_tokens(view.gpu_tokens, 4);
    assert_tokens(view.cpu_tokens, 8);
    assert_tokens(view.disk_tokens, 12);
    assert_tokens(view.external_tokens, 16);
    assert_tokens(view.cached_tokens, 40);
    assert_tokens(view.credit_tokens, 4 + 6 + 3 + 4);
    assert_tokens(view.resident_tokens, 4);
}

TEST(only_workers_that_are_up_are_candidates) {
    kvr_worker *other = add_worker(router, 2, NULL);
    SEND(worker, stored(&first, 0, 3));
    SEND(other, stored(&first, 0, 1));
    kvr_request request = request_for(&first, 100);
    assert_int_equal(route(request).common_tokens, 4);
    kvr_worker_set_state(worker, KVR_WORKER_DRAINING);
    assert_ptr_equal(route(request).chosen->worker, other);

    kvr_decision decision;
    kvr_worker_set_state(other, KVR_WORKER_DOWN);
    assert_int_equal(kvr_router_route(router, &request, &decision), KVR_EUNAVAILABLE);
    request.routing_group = kvr_text_of("blue");
    assert_int_equal(kvr_router_route(router, &request, &decision), KVR_ENOTFOUND);
    request = request_for(&first, KVR_MAX_PROMPT_TOKENS + 1);
    assert_int_equal(kvr_router_route(router, &request, &decision), KVR_ELIMIT);
}

TEST(engine_figures_and_evictions_show_their_age) {
    kvr_request request = request_for(&first, 8);
    assert_true(isnan(seen(worker, request).evicted_age_s));
    SEND(worker, stored(&first, 0, 2));
    settle(30);
    SEND(worker, removed(&first, 1, 1));
    kvr_worker_report(worker, 3, 7, 0.5);
    settle(34);
    assert_tokens(seen(worker, request).evicted_age_s, 30);
    assert_tokens(seen(worker, request).engine_waiting, 7);
    settle(36);
    assert_true(isnan(seen(worker, request).engine_waiting));
}

static void count_change(void *changes, kvr_worker *whom) {
    *(int *)changes += whom == worker;
}

TEST(load_is_booked_eased_and_released_once) {
    int changes = 0;
    kvr_router_watch_load(router, count_change, &changes);
    SEND(worker, stored(&first, 0, 10));
    kvr_request request = request_for(&first, 100);
    route(request);
    uint64_t id = book(worker, request);
    kvr_worker_set_outside_load(worker, &(kvr_load){2, 2000, 200});
    assert_tokens(seen(worker, request).active_requests, 3);
    assert_tokens(seen(worker, request).active_tokens, 2100);
    assert_tokens(seen(worker, request).pending_prefill_tokens, 260);

    assert_int_equal(kvr_router_prefill_complete(router, id), KVR_OK);
    assert_int_equal(kvr_router_prefill_complete(router, id), KVR_OK);
    assert_memory_equal(&(kvr_load[]){info_of(worker).load}, (&(kvr_load){1, 100, 0}),
                        sizeof(kvr_load));
    assert_int_equal(kvr_router_finish(router, id, NULL), KVR_OK);
    assert_int_equal(kvr_router_finish(router, id, NULL), KVR_ENOTFOUND);
    assert_int_equal(info_of(worker).load.active_tokens, 0);
    assert_int_equal(changes, 3);
}

TEST(a_reservation_goes_by_time_or_with_its_worker) {
    kvr_request request = request_for(&first, 100);
    book(worker, request);
    request.no_expiry = true;
    uint64_t kept = book(worker, request);
    settle(600);
    assert_int_equal(info_of(worker).load.active_requests, 1);
    assert_int_equal(totals().reservations_expired, 1);
    kvr_router_remove_worker(router, worker);
    assert_int_equal(kvr_router_finish(router, kept, NULL), KVR_ENOTFOUND);
    assert_int_equal(totals().guess_bytes, 0);
}

TEST(a_routed_prompt_is_a_guess_until_events_had_time_to_confirm_it) {
    kvr_request request = request_for(&first, 520);
    uint64_t id = book(worker, request);
    settle(100);
    assert_tokens(seen(worker, request).guessed_tokens, 512);
    assert_tokens(seen(worker, request_for(&first, 100)).guessed_tokens, 96);
    assert_int_equal(hit(&first, KVR_TIER_EXTERNAL), 0);
    request.prompt.cache_salt = kvr_text_of("red");
    assert_tokens(seen(worker, request).guessed_tokens, 0);

    request = request_for(&first, 520);
    SEND(worker, stored(&first, 0, 100));
    assert_tokens(seen(worker, request).guessed_tokens, 112);
    kvr_router_prefill_complete(router, id);
    settle(102);
    assert_tokens(seen(worker, request).guessed_tokens, 0);
    assert_int_equal(totals().guess_bytes, 0);
}

TEST(a_blind_worker_keeps_its_guesses_long) {
    kvr_request request = request_for(&first, 512);
    serve(worker, request);
    SEND(worker, stored(&first, 100, 28));
    settle(599);
    assert_tokens(seen(worker, request).guessed_tokens, 512);
    settle(600);
    assert_tokens(seen(worker, request).guessed_tokens, 0);
}

TEST(guesses_go_with_a_failure_a_clear_or_a_restart) {
    kvr_worker_set_eventless(worker, true);
    kvr_request request = request_for(&first, 512);
    kvr_router_finish(router, book(worker, request), &(kvr_outcome){.ok = false});
    assert_tokens(seen(worker, request).guessed_tokens, 0);
    serve(worker, request);
    SEND(worker, {.type = KVR_EVENT_CLEARED});
    assert_tokens(seen(worker, request).guessed_tokens, 0);
    serve(worker, request);
    kvr_worker_empty(worker);
    assert_tokens(seen(worker, request).guessed_tokens, 512);
    kvr_worker_restart(worker);
    assert_tokens(seen(worker, request).guessed_tokens, 0);
}

TEST(doubt_about_a_stream_voids_only_the_guesses_from_before) {
    kvr_request request = request_for(&first, 512);
    serve(worker, request);
    kvr_worker_set_hidden(worker, true);
    assert_tokens(seen(worker, request).guessed_tokens, 0);
    serve(worker, request);
    kvr_worker_set_hidden(worker, true);
    assert_tokens(seen(worker, request).guessed_tokens, 512);
}

TEST(reservations_past_the_limit_are_refused_until_one_ends) {
    restage(&(kvr_router_options){.max_reservations = 1}, NULL);
    kvr_request request = request_for(&first, 100);
    uint64_t id = book(worker, request);
    request.reserve = true;
    assert_int_equal(kvr_router_route(router, &request, &(kvr_decision){0}), KVR_ELIMIT);
    assert_int_equal(kvr_router_finish(router, id, NULL), KVR_OK);
    assert_int_not_equal(book(worker, request), 0);
}

TEST(a_chat_follows_its_own_history_by_text) {
    char system[4001];
    memset(system, 's', sizeof system);
    const kvr_text mine[] = {{system, 4000}, kvr_text_of("hi, you!"), kvr_text_of("and next")};
    const kvr_text theirs[] = {{system, 4000}, kvr_text_of("good day")};
    kvr_worker *other = add_worker(router, 2, NULL);
    serve(worker, chat(mine, 2));
    serve(other, chat(theirs, 2));
    settle(100);
    assert_int_equal(route(chat(mine, 3)).prompt_tokens, 1004);
    assert_tokens(seen(worker, chat(mine, 3)).guessed_tokens, 1002);
    assert_tokens(seen(other, chat(mine, 3)).guessed_tokens, 1000);

    /* With tokens, text counts only where events tell too little. */
    kvr_request both = chat(mine, 3);
    both.prompt = request_for(&first, 502).prompt;
    assert_tokens(seen(worker, both).guessed_tokens, 0);
    kvr_worker_set_eventless(worker, true);
    assert_tokens(seen(worker, both).guessed_tokens, 501);
}

TEST(the_oldest_guesses_make_room) {
    restage(&(kvr_router_options){.guess_bytes = 64 << 10},
            &(kvr_worker_config){.eventless = true});
    for (uint32_t seed = 1; seed <= 200; seed++) {
        second = make_chain(seed);
        serve(worker, request_for(&second, SCENE_TOKENS));
        assert_in_range(totals().guess_bytes, 1, 64 << 10);
    }
    assert_tokens(seen(worker, request_for(&first, SCENE_TOKENS)).guessed_tokens, 0);
    assert_tokens(seen(worker, request_for(&second, SCENE_TOKENS)).guessed_tokens, SCENE_TOKENS);
}

TEST(a_shadow_is_compared_but_decides_nothing) {
    add_worker(router, 2, NULL);
    SEND(worker, stored(&first, 0, 100));
    kvr_router_set_shadow(router, policy_of("score.lua", "return {score = function(w) "
                                                         "return -w.cached_tokens end}"));
    assert_ptr_equal(route(request_for(&first, 500)).chosen->worker, worker);
    for (int i = 0; i < 20; i++) { /* ties */
        route(request_for(&second, 500));
    }
    assert_int_equal(totals().shadow_decisions, 21);
    assert_int_equal(totals().shadow_disagreements, 1);
    assert_int_equal(totals().shadow_live_cached_tokens, 400);
    assert_int_equal(totals().shadow_cached_tokens, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STAGED(each_token_counts_once_in_its_fastest_tier),
        STAGED(only_workers_that_are_up_are_candidates),
        STAGED(engine_figures_and_evictions_show_their_age),
        STAGED(load_is_booked_eased_and_released_once),
        STAGED(a_reservation_goes_by_time_or_with_its_worker),
        STAGED(a_routed_prompt_is_a_guess_until_events_had_time_to_confirm_it),
        STAGED(a_blind_worker_keeps_its_guesses_long),
        STAGED(guesses_go_with_a_failure_a_clear_or_a_restart),
        STAGED(doubt_about_a_stream_voids_only_the_guesses_from_before),
        STAGED(reservations_past_the_limit_are_refused_until_one_ends),
        STAGED(a_chat_follows_its_own_history_by_text),
        STAGED(the_oldest_guesses_make_room),
        STAGED(a_shadow_is_compared_but_decides_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
