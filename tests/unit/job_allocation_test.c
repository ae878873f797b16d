/* Jobs under every order of events: the policy's books balance, and nothing stays booked or held.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/policy/buckets.h"
#include "support/failing_alloc.h"
#include "support/policies.h"
#include "support/scene.h"
#include "support/unit.h"

enum { WORKERS = 3, CLIENTS = 24, MAX_HELD = 6, MAX_HELD_BYTES = 400 };

/* A hook that sees something wrong fails, which the test notices. */
static const policy_text FILES[] = {
    {"request.lua", "return {\n"
                    "  accept = function(r)\n"
                    "    r.tenant, r.state.tries, r.state.id = 't' .. r.priority, 0, r.id\n"
                    "    if r.priority == 3 then return nil, 'no' end\n"
                    "    if not r.dry_run then kvroute.count('accept') end end,\n"
                    "  done = function(r)\n"
                    "    assert(r.state.tries == 0 and r.state.id == r.id)\n"
                    "    assert(r.id == 'sample' or r.headers.name == r.id)\n"
                    "    r.state.id = nil kvroute.count('done') end }"},
    {"score.lua",
     "return {\n"
     "  start = function(_, r) r.state.tries = r.state.tries + 1 kvroute.count('start') end,\n"
     "  finish = function(_, o) o.state.tries = o.state.tries - 1 kvroute.count('finish') end }"},
    {"queue.lua", "return { hold = function(w, r)\n"
                  "  if r.priority == 0 and r.waited_s > 0.4 then return nil, 'late' end\n"
                  "  return w.active_requests > 0 end }"}};

typedef struct {
    kvr_job *job;
    char *id; /* on the heap, so that a read after the job was detached is caught */
    kvr_pair header;
    bool held;
} client;

static kvr_router *router;
static kvr_worker *workers[WORKERS];
static client clients[CLIENTS];
static chain prompts[2];
static uint64_t random_state;
static uint64_t last_reservation;
static uint64_t releases;
static double now_s;

static uint32_t draw(uint32_t choices) {
    return (uint32_t)(kvr_random(&random_state) % choices);
}

static void note(client *from, const kvr_placement *placement) {
    from->held = placement->held;
    last_reservation = KVR_MAX(last_reservation, placement->decision.reservation_id);
    if (placement->decision.reservation_id && draw(4) > 0) {
        assert_int_equal(kvr_router_start(router, placement->decision.reservation_id), KVR_OK);
    }
}

static void forget(client *from) {
    free(from->id);
    *from = (client){0};
}

static void begin(client *from) {
    char id[24];
    snprintf(id, sizeof id, "%u", draw(1000000));
    from->id = kvr_text_dup(kvr_text_of(id));
    from->header = (kvr_pair){kvr_text_of("name"), kvr_text_of(from->id)};
    kvr_job_config config = {.size = sizeof config,
                             .context = from,
                             .id = kvr_text_of(from->id),
                             .priority = draw(4),
                             .headers = &from->header,
                             .header_count = 1,
                             .dry_run = draw(10) == 0};
    kvr_request request = request_for(&prompts[draw(2)], 1 + draw(SCENE_TOKENS));
    kvr_job_prompt prompt = {.size = sizeof prompt,
                             .model = request.model,
                             .prompt = request.prompt,
                             .sequences = draw(3)};
    kvr_status status = kvr_job_begin(router, &config, &from->job, NULL);
    assert_true(status != KVR_EREFUSED || kvr_text_is(kvr_router_refused_tenant(router), "t3") ||
                allocation_failed());
    if (status == KVR_OK) {
        assert_int_equal(kvr_job_set_prompt(from->job, &prompt), KVR_OK);
    } else {
        forget(from);
    }
}

static void place(client *from) {
    kvr_place_options options = {.size = sizeof options,
                                 .held_bytes = draw(150),
                                 .no_hold = draw(8) == 0,
                                 .no_expiry = draw(2)};
    kvr_placement placement;
    kvr_status status = kvr_job_place(from->job, &options, &placement);
    assert_int_equal(status == KVR_EINVAL, from->held);
    if (!from->held) {
        note(from, &placement);
    }
}

static void act_as_client(client *from) {
    uint32_t action = draw(10);
    if (!from->job) {
        begin(from);
    } else if (action < 7) {
        place(from);
    } else if (action == 7) {
        kvr_job_withdraw(from->job);
        from->held = false;
    } else if (action == 8) {
        kvr_job_end(from->job, NULL);
        forget(from);
    } else {
        kvr_job_detach(from->job);
        forget(from);
    }
}

static void act_on_reservation(uint64_t id) {
    kvr_worker *worker = workers[draw(WORKERS)];
    uint32_t action = draw(8);
    if (action == 0) {
        kvr_router_start(router, id);
    } else if (action == 1) {
        kvr_router_prefill_complete(router, id);
    } else if (action == 2) {
        kvr_router_set_remote_prefill(router, id, draw(2));
    } else if (action == 3 && worker) {
        kvr_router_move(router, id, worker);
    } else {
        kvr_router_finish(router, id, &(kvr_outcome){draw(2), NAN, 5});
    }
}

static void release(void) {
    kvr_placement placement;
    kvr_job *job = kvr_router_release(router, &placement);
    if (job) {
        kvr_job_info info;
        kvr_job_get_info(job, &info);
        client *from = info.context;
        assert_true(from->held && !info.held && !placement.held);
        releases += placement.status == KVR_OK;
        note(from, &placement);
    }
}

static void replace_worker(uint32_t at) {
    if (workers[at]) {
        kvr_router_remove_worker(router, workers[at]);
    }
    workers[at] = add_worker(router, at + 1, NULL);
    if (workers[at]) {
        SEND(workers[at], stored(&prompts[0], 0, 1 + at));
    }
}

static void step(void) {
    uint32_t action = draw(100);
    if (action < 45) {
        act_as_client(&clients[draw(CLIENTS)]);
    } else if (action < 70) {
        act_on_reservation(last_reservation - draw(5));
    } else if (action < 92) {
        release();
    } else if (action < 98) {
        kvr_router_tick(router, now_s += 0.1 * draw(4));
    } else {
        replace_worker(draw(WORKERS));
    }
    kvr_job_stats stats;
    kvr_router_get_job_stats(router, &stats);
    assert_in_range(stats.held, 0, MAX_HELD);
    assert_in_range(stats.held_bytes, 0, MAX_HELD_BYTES);
}

static double counter(const char *name) {
    kvr_policy_info info = policy_info(kvr_router_policy(router));
    for (uint32_t i = 0; i < info.counter_count; i++) {
        if (strcmp(info.counters[i].name, name) == 0) {
            return info.counters[i].value;
        }
    }
    return 0;
}

static void expect_empty(void) {
    for (size_t i = 0; i < CLIENTS; i++) {
        kvr_job_end(clients[i].job, NULL);
        forget(&clients[i]);
    }
    for (uint64_t id = 1; id <= last_reservation; id++) {
        kvr_router_finish(router, id, NULL);
    }
    kvr_job_stats stats;
    kvr_router_get_job_stats(router, &stats);
    assert_int_equal(stats.jobs + stats.held + stats.held_bytes, 0);
    assert_false(kvr_router_release_due(router));
    for (size_t i = 0; i < WORKERS; i++) {
        kvr_worker_info info = {0};
        if (workers[i]) {
            kvr_worker_get_info(workers[i], &info);
        }
        assert_memory_equal(&info.load, &(kvr_load){0}, sizeof info.load);
    }
}

/* Leaves the router open. False if memory ran out before the first step. */
static bool play(uint64_t seed, int steps) {
    random_state = seed;
    last_reservation = 0;
    now_s = 0;
    router = kvr_router_new(&(kvr_router_options){.reservation_s = 1});
    kvr_policy *policy = router ? load_policy_texts(FILES, KVR_COUNT(FILES), NULL, NULL) : NULL;
    if (!policy) {
        return false;
    }
    kvr_router_set_policy(router, policy);
    kvr_router_set_queue_limits(
        router, &(kvr_queue_limits){sizeof(kvr_queue_limits), MAX_HELD, MAX_HELD_BYTES, 1});
    for (uint32_t at = 0; at < WORKERS; at++) {
        workers[at] = NULL;
        replace_worker(at);
    }
    for (int i = 0; i < steps; i++) {
        step();
    }
    expect_empty();
    return true;
}

TEST(books_balance_in_any_order_of_events) {
    for (uint64_t seed = 1; seed <= 10; seed++) {
        assert_true(play(seed, 3000));
        const char *error = policy_info(kvr_router_policy(router)).last_error;
        if (error || counter("accept") != counter("done") ||
            counter("start") != counter("finish")) {
            fail_msg("seed %u: %s", (unsigned)seed, error ? error : "the books do not balance");
        }
        assert_true(counter("done") > 50 && counter("finish") > 50);
        kvr_router_free(router);
    }
    assert_true(releases > 100);
}

static void play_briefly(void) {
    play(1, 100);
    kvr_router_free(router);
}

TEST(each_allocation_may_fail) {
    assert_true(fail_each_allocation(play_briefly) > 100);
}

TEST(a_router_frees_the_jobs_that_are_left) {
    assert_true(play(1, 0));
    for (size_t i = 0; i < CLIENTS; i++) {
        begin(&clients[i]);
        if (clients[i].job) {
            place(&clients[i]);
        }
    }
    kvr_job_stats stats;
    kvr_router_get_job_stats(router, &stats);
    assert_true(stats.held > 0 && stats.jobs > stats.held);
    kvr_router_free(router); /* the leak checker is the judge */
    for (size_t i = 0; i < CLIENTS; i++) {
        forget(&clients[i]);
    }
}

TEST(buckets_are_bounded_and_keep_the_ones_in_use) {
    kvr_token_buckets buckets = {0};
    kvr_draw abuser = {.key = 0, .amount = 1, .per_s = 1, .burst = 1};
    assert_true(kvr_token_buckets_take(&buckets, &abuser, 0, false) == 0);
    for (uint64_t key = 1; key < KVR_MAX_TOKEN_BUCKETS + 10; key++) {
        assert_true(kvr_token_buckets_take(&buckets, &(kvr_draw){key, 1, 1, 1}, 0, false) == 0);
        assert_true(kvr_token_buckets_take(&buckets, &abuser, 0, false) == 1);
    }
    assert_int_equal(buckets.by_key.count, KVR_MAX_TOKEN_BUCKETS);
    assert_int_equal(buckets.evicted, 10);
    kvr_token_buckets_free(&buckets);
}

/* Routes until the first warning, or at most `calls` times. */
static uint64_t slow_warnings(const char *score, int calls, kvr_buf *log) {
    kvr_policy *policy =
        load_policy_text("score.lua", score, &(kvr_policy_options){.time_limit_s = 10}, NULL);
    kvr_candidate candidate;
    kvr_log_set_sink(log_to_buf, log);
    for (int i = 0; i < calls && kvr_policy_slow_warnings(policy) == 0; i++) {
        choose_among(policy, &candidate, 1, 100);
    }
    kvr_log_set_sink(log_to_buf, NULL);
    assert_null(policy_info(policy).last_error);
    uint64_t warnings = kvr_policy_slow_warnings(policy);
    kvr_policy_free(policy);
    return warnings;
}

TEST(a_slow_hook_draws_a_warning_and_a_busy_one_does_not) {
    kvr_buf log = {0};
    assert_true(kvr_watchdog_arm());
    assert_int_equal(
        slow_warnings("return { score = function() return #('a'):rep(300):gsub('b', '') end }",
                      50000, &log),
        0);
    assert_int_equal(
        slow_warnings(
            "return { score = function(_, request)\n"
            "  return request.prompt_tokens == 100 and ('a'):rep(2000):find('a-b') or 0 end }",
            1000, &log),
        1);
    kvr_watchdog_disarm();
    assert_non_null(strstr(kvr_buf_string(&log), "hook score is slow"));
    assert_non_null(strstr(kvr_buf_string(&log), "score.lua:1"));
    kvr_buf_free(&log);
}

int main(void) {
    kvr_log_set_sink(log_to_buf, NULL);
    prompts[0] = make_chain(1);
    prompts[1] = make_chain(2);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(books_balance_in_any_order_of_events),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_router_frees_the_jobs_that_are_left),
        cmocka_unit_test(buckets_are_bounded_and_keep_the_ones_in_use),
        cmocka_unit_test(a_slow_hook_draws_a_warning_and_a_busy_one_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
