/* router.c: the router's life, policies, time and totals. */
#include "core/router/router.h"
#include "core/learn/learn.h"

#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/router/job.h"
#include "core/router/ledger.h"
#include "core/router/roster.h"

static double or_default(double value, double fallback) {
    return value > 0 ? value : fallback;
}

static void set_options(kvr_router *router, kvr_router_options given) {
    given.index_bytes = given.index_bytes > 0 ? given.index_bytes : UINT64_C(8) << 30;
    given.reservation_s = or_default(given.reservation_s, 600);
    given.engine_report_s = or_default(given.engine_report_s, 5);
    if (given.max_reservations == 0) {
        given.max_reservations = KVR_MAX_RESERVATIONS;
    }
    router->options = given;
    kvr_router_set_queue_limits(router, &(kvr_queue_limits){.size = sizeof(kvr_queue_limits)});
    router->ledger.last_id = given.reservation_base;
    router->guesses.max_bytes = given.guess_bytes > 0 ? given.guess_bytes : 32 << 20;
    router->guesses.lasting_s = or_default(given.guess_s, 600);
    router->guesses.brief_s = or_default(given.confirm_s, 2);
}

kvr_router *kvr_router_new(const kvr_router_options *options) {
    kvr_router *router = calloc(1, sizeof *router);
    if (!router) {
        return NULL;
    }
    set_options(router, options ? *options : (kvr_router_options){0});
    router->index = kvr_index_new(router->options.index_bytes);
    router->decoder = kvr_decoder_new();
    router->learner = router->index ? kvr_learner_new(router) : NULL;
    kvr_policy *policy =
        router->learner && router->decoder ? kvr_policy_load(NULL, NULL, NULL) : NULL;
    if (!policy) {
        kvr_router_free(router);
        return NULL;
    }
    kvr_router_set_policy(router, policy);
    return router;
}

void kvr_router_free(kvr_router *router) {
    if (!router) {
        return;
    }
    kvr_jobs_free(router);
    kvr_queue_free(&router->queue);
    kvr_tenants_free(&router->tenants);
    kvr_token_buckets_free(&router->buckets);
    kvr_roster_free(router);
    kvr_learner_free(router->learner);
    kvr_guesses_free(&router->guesses);
    kvr_index_free(router->index);
    kvr_decoder_free(router->decoder);
    kvr_policy_free(router->policy);
    kvr_policy_free(router->shadow);
    for (size_t i = 0; i < router->media.count; i++) {
        free((void *)router->media.items[i].name.data);
    }
    kvr_tally_free(&router->refusals);
    kvr_tally_free(&router->shadow_refusals);
    free(router->eligible.items);
    free(router->media.items);
    free(router->changes.items);
    free(router->judgements.items);
    free(router->candidates.items);
    free(router->shadow_candidates.items);
    free(router->overlaps.items);
    free(router);
}

/* ---- Policies ---- */

uint64_t kvr_router_hook_errors(const kvr_router *router, uint32_t hook) {
    kvr_hook_info info;
    return kvr_policy_get_hook(router->policy, hook, &info)
               ? info.errors + router->hook_errors[hook]
               : 0;
}

static void keep_policy_counters(kvr_router *router) {
    for (kvr_hook_id hook = 0; hook < KVR_ALL_HOOKS; hook++) {
        router->hook_errors[hook] = kvr_router_hook_errors(router, hook);
    }
    router->job_totals.slow_policy_warnings += kvr_policy_slow_warnings(router->policy);
}

static uint64_t ask_key(void *policy, kvr_text model, kvr_text lora_name, kvr_text cache_salt) {
    return kvr_policy_key(policy, model, lora_name, cache_salt);
}

kvr_policy *kvr_router_swap_policy(kvr_router *router, kvr_policy *policy) {
    kvr_policy *before = router->policy;
    if (!policy || policy == before) {
        return NULL;
    }
    if (before) {
        keep_policy_counters(router);
    }
    router->policy = policy;
    kvr_policy_set_buckets(policy, &router->buckets, false);
    kvr_queue_wake(&router->queue);
    kvr_policy_set_time(policy, kvr_router_now(router));
    kvr_identities_set_key(&router->index->shared.identities, ask_key, policy);
    kvr_identities_regroup(&router->index->shared.identities);
    return before;
}

void kvr_router_set_policy(kvr_router *router, kvr_policy *policy) {
    kvr_policy_free(kvr_router_swap_policy(router, policy));
}

kvr_policy *kvr_router_policy(kvr_router *router) {
    return router->policy;
}

kvr_policy *kvr_router_swap_shadow(kvr_router *router, kvr_policy *policy) {
    kvr_policy *before = policy != router->shadow ? router->shadow : NULL;
    router->shadow = policy;
    if (policy) {
        kvr_policy_set_buckets(policy, &router->buckets, true);
        kvr_policy_set_time(policy, kvr_router_now(router));
    }
    return before;
}

void kvr_router_set_shadow(kvr_router *router, kvr_policy *policy) {
    kvr_policy_free(kvr_router_swap_shadow(router, policy));
}

kvr_policy *kvr_router_shadow(kvr_router *router) {
    return router->shadow;
}

/* ---- Media ---- */

kvr_status kvr_router_map_medium(kvr_router *router, kvr_text medium, kvr_tier tier,
                                 kvr_error *error) {
    kvr_tier built_in = KVR_TIER_GPU;
    if (tier >= KVR_TIER_COUNT) {
        return kvr_fail(error, KVR_EINVAL, "there is no tier %u", (unsigned)tier);
    }
    if (kvr_medium_tier(medium, &built_in)) {
        return built_in == tier
                   ? KVR_OK
                   : kvr_fail(error, KVR_EEXIST, "the medium '%.*s' is built in, as the %s tier",
                              KVR_TEXT_ARG(medium), kvr_tier_name(built_in));
    }
    for (size_t i = 0; i < router->media.count; i++) {
        const kvr_mapped_medium *mapped = &router->media.items[i];
        if (kvr_text_equal(mapped->name, medium)) { /* moving it would strand its blocks */
            return mapped->tier == tier
                       ? KVR_OK
                       : kvr_fail(error, KVR_EEXIST, "the medium '%.*s' is already the %s tier",
                                  KVR_TEXT_ARG(medium), kvr_tier_name(mapped->tier));
        }
    }
    if (router->media.count == KVR_MAX_MAPPED_MEDIA) {
        return kvr_fail(error, KVR_ELIMIT, "at most %d media can be mapped", KVR_MAX_MAPPED_MEDIA);
    }
    char *name = kvr_text_dup(medium);
    if (!name || !KVR_PUSH(router->media, (kvr_mapped_medium){{name, medium.size}, tier})) {
        free(name);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    return KVR_OK;
}

/* ---- Time and totals ---- */

void kvr_router_set_time(kvr_router *router, double now_s) {
    kvr_index_set_time(router->index, now_s);
    kvr_policy_set_time(router->policy, now_s);
    if (router->shadow) {
        kvr_policy_set_time(router->shadow, now_s);
    }
}

bool kvr_router_tick(kvr_router *router, double now_s) {
    kvr_router_set_time(router, now_s);
    bool more = kvr_ledger_expire(router);
    more |= kvr_learner_tick(router->learner);
    more |= kvr_guesses_expire(&router->guesses, now_s);
    return kvr_index_tick(router->index, now_s) || more;
}

void kvr_router_get_stats(kvr_router *router, kvr_router_stats *stats) {
    *stats = router->totals;
    kvr_index_get_stats(router->index, &stats->index);
    for (kvr_hook hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        stats->policy_errors[hook] = kvr_router_hook_errors(router, hook);
    }
    stats->refusals = router->refusals.items;
    stats->refusal_count = (uint32_t)router->refusals.count;
    stats->reservations = router->ledger.open.count;
    stats->guesses = router->guesses.count;
    stats->guess_bytes = kvr_guesses_bytes(&router->guesses);
}
