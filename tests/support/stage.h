/* stage.h: a fresh router with one worker for each test, and its log. Include it once. */
#ifndef KVR_SUPPORT_STAGE_H
#define KVR_SUPPORT_STAGE_H

#include "core/base/text.h"
#include "support/policies.h"
#include "support/scene.h"
#include "support/unit.h"

#define STAGED(test) cmocka_unit_test_setup_teardown(test, set_stage, strike_stage)

static kvr_router *router;
static kvr_worker *worker;
static kvr_buf logged;
static chain first;
static chain second;

static int set_stage(void **unused) {
    (void)unused;
    kvr_log_set_sink(log_to_buf, &logged);
    first = make_chain(1);
    second = make_chain(2);
    router = kvr_router_new(NULL);
    worker = router ? add_worker(router, 1, NULL) : NULL;
    return worker ? 0 : -1;
}

static int strike_stage(void **unused) {
    (void)unused;
    kvr_router_free(router);
    kvr_buf_free(&logged);
    return 0;
}

/* Starts over with other options. Either may be NULL. */
static inline void restage(const kvr_router_options *options, const kvr_worker_config *config) {
    kvr_router_free(router);
    router = kvr_router_new(options);
    worker = add_worker(router, 1, config);
}

static inline kvr_policy *policy_of(const char *file, const char *text) {
    kvr_error error;
    kvr_policy *policy = load_policy_text(file, text, NULL, &error);
    if (!policy) {
        fail_msg("%s", error.message);
    }
    return policy;
}

/* The worker's hit on a whole chain. */
static inline uint32_t hit(const chain *blocks, kvr_tier tier) {
    return credited(router, worker, request_for(blocks, SCENE_TOKENS), tier);
}

static inline uint32_t salted_hit(const chain *blocks, const char *salt, kvr_tier tier) {
    kvr_request request = request_for(blocks, SCENE_TOKENS);
    request.prompt.cache_salt = kvr_text_of(salt);
    return credited(router, worker, request, tier);
}

static inline kvr_router_stats totals(void) {
    kvr_router_stats stats;
    kvr_router_get_stats(router, &stats);
    return stats;
}

static inline kvr_worker_info info_of(kvr_worker *whom) {
    kvr_worker_info info;
    kvr_worker_get_info(whom, &info);
    return info;
}

/* Moves the time on, and does all the work that is due. */
static inline void settle(double now_s) {
    while (kvr_router_tick(router, now_s)) {
    }
}

static inline bool was_logged(const char *words) {
    return strstr(kvr_buf_string(&logged), words) != NULL;
}

#endif
