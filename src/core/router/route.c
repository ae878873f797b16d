/* route.c: answering a request, with the facts alone or with the policy's choice. */
#include "core/index/match.h"
#include "core/router/ledger.h"
#include "core/router/roster.h"
#include "core/router/worker.h"

/* A request that has been matched against the index. */
typedef struct {
    kvr_router *router;
    const kvr_request *request;
    const kvr_partition *partition;
    uint64_t key;
    uint32_t text_tokens; /* estimated */
    kvr_question question;
} inquiry;

static kvr_status match(inquiry *work) {
    const kvr_request *request = work->request;
    const kvr_prompt *prompt = &request->prompt;
    work->partition = kvr_roster_partition(work->router, request->model, request->routing_group);
    if (!work->partition) {
        return KVR_ENOTFOUND;
    }
    if (KVR_MAX(prompt->lora_name.size, prompt->cache_salt.size) > KVR_MAX_NAME_BYTES) {
        return KVR_ELIMIT;
    }
    if (prompt->hash_count == 0) { /* block hashes have their identity inside */
        kvr_text none = {0};
        work->key = kvr_policy_key(work->router->policy, request->model,
                                   prompt->lora_name.size > 0 ? prompt->lora_name : none,
                                   prompt->cache_salt.size > 0 ? prompt->cache_salt : none);
    }
    return kvr_match(work->router->index, work->partition->space, prompt, work->key);
}

static const uint32_t *hit_of(const kvr_router *router, const kvr_worker *worker) {
    return kvr_worker_is_hidden(worker) ? NULL : kvr_rank_answer(router->index, worker->rank);
}

kvr_status kvr_router_query(kvr_router *router, const kvr_request *request,
                            const kvr_overlap **overlaps, uint32_t *count) {
    *overlaps = NULL;
    *count = 0;
    inquiry work = {.router = router, .request = request};
    kvr_status status = match(&work);
    if (status != KVR_OK) {
        return status;
    }
    if (!KVR_RESERVE(router->overlaps, work.partition->workers.count)) {
        return KVR_ENOMEM;
    }
    for (size_t i = 0; i < work.partition->workers.count; i++) {
        kvr_worker *worker = work.partition->workers.items[i];
        const uint32_t *hit = hit_of(router, worker);
        if (hit) {
            router->overlaps.items[(*count)++] = (kvr_overlap){worker,
                                                               worker->view.instance_id,
                                                               worker->view.dp_rank,
                                                               {hit[0], hit[1], hit[2], hit[3]}};
        }
    }
    *overlaps = router->overlaps.items;
    return KVR_OK;
}

/* ---- Candidates ---- */

static void measure_prompt(inquiry *work) {
    const kvr_request *request = work->request;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < request->text_count; i++) {
        bytes += request->texts[i].size;
    }
    uint64_t tokens = (bytes + KVR_BYTES_PER_TOKEN - 1) / KVR_BYTES_PER_TOKEN;
    work->text_tokens = (uint32_t)KVR_MIN(tokens, UINT32_MAX);
    if (request->prompt.hash_count > 0) {
        tokens = 0;
        for (size_t i = 0; tokens == 0 && i < work->partition->workers.count; i++) {
            const kvr_rank *rank = work->partition->workers.items[i]->rank;
            tokens = (uint64_t)request->prompt.hash_count * kvr_rank_block_size(rank);
        }
    } else if (request->prompt.token_count > 0) {
        tokens = request->prompt.token_count;
    }
    work->question = (kvr_question){.request = request,
                                    .prompt_tokens = (uint32_t)KVR_MIN(tokens, UINT32_MAX),
                                    .common_tokens = UINT32_MAX};
}

/* Text is only a stand-in: it counts where tokens or events are missing. */
static uint32_t guess_of(const inquiry *work, const kvr_worker *worker) {
    const kvr_guesses *guesses = &work->router->guesses;
    uint32_t by_tokens = kvr_guessed(guesses, worker->guesser, KVR_BY_TOKENS);
    uint64_t by_text = kvr_guessed(guesses, worker->guesser, KVR_BY_TEXT);
    if (by_text == 0 || work->text_tokens == 0 ||
        (work->request->prompt.token_count > 0 && !worker->guesser->blind)) {
        return by_tokens;
    }
    return KVR_MAX(by_tokens,
                   (uint32_t)(by_text * work->question.prompt_tokens / work->text_tokens));
}

static void describe(inquiry *work, const kvr_worker *worker, kvr_candidate *candidate) {
    kvr_worker_look(worker, work->router, candidate);
    const uint32_t *hit = hit_of(work->router, worker);
    uint32_t cached = 0;
    if (hit) {
        cached = hit[KVR_TIER_EXTERNAL];
        candidate->gpu_tokens = hit[KVR_TIER_GPU];
        candidate->cpu_tokens = hit[KVR_TIER_CPU] - hit[KVR_TIER_GPU];
        candidate->disk_tokens = hit[KVR_TIER_DISK] - hit[KVR_TIER_CPU];
        candidate->external_tokens = cached - hit[KVR_TIER_DISK];
        candidate->cached_tokens = cached;
    }
    uint32_t guessed = guess_of(work, worker);
    uint32_t held = KVR_MAX(cached, guessed);
    candidate->guessed_tokens = held - cached;
    work->question.common_tokens = KVR_MIN(work->question.common_tokens, held);
}

static kvr_status gather(inquiry *work) {
    kvr_router *router = work->router;
    const kvr_request *request = work->request;
    kvr_worker *const *workers = request->among ? request->among : work->partition->workers.items;
    size_t offered = request->among ? request->among_count : work->partition->workers.count;
    if (!KVR_RESERVE(router->candidates, offered)) {
        return KVR_ENOMEM;
    }
    size_t count = 0;
    for (size_t i = 0; i < offered && count < KVR_MAX_WORKERS; i++) {
        const kvr_worker *worker = workers[i];
        if (worker->state == KVR_WORKER_UP && !worker->implicit &&
            worker->partition == work->partition) {
            describe(work, worker, &router->candidates.items[count++]);
        }
    }
    router->candidates.count = count;
    return count > 0 ? KVR_OK : KVR_EUNAVAILABLE;
}

/* ---- Choosing ---- */

static uint64_t expected_tokens(const kvr_candidate *candidates, kvr_choice choice) {
    const kvr_candidate *chosen = &candidates[choice.index];
    return choice.refused ? 0 : (uint64_t)(chosen->cached_tokens + chosen->guessed_tokens);
}

static void try_shadow(const inquiry *work, kvr_choice live) {
    kvr_router *router = work->router;
    size_t count = router->candidates.count;
    if (!KVR_RESERVE(router->shadow_candidates, count)) {
        return;
    }
    kvr_candidate *copies = router->shadow_candidates.items;
    memcpy(copies, router->candidates.items, count * sizeof *copies);
    kvr_choice own = kvr_policy_choose(router->shadow, &work->question, copies, (uint32_t)count);
    bool agrees = own.refused == live.refused;
    if (agrees && !live.refused) { /* breaking a tie the other way is no disagreement */
        agrees = own.index == live.index ||
                 (!router->shadow_picks && copies[own.index].score == copies[live.index].score);
    }
    router->totals.shadow_decisions++;
    router->totals.shadow_disagreements += !agrees;
    router->totals.shadow_cached_tokens += expected_tokens(copies, own);
    router->totals.shadow_live_cached_tokens += expected_tokens(copies, live);
}

static kvr_status choose(const inquiry *work, kvr_decision *decision) {
    kvr_router *router = work->router;
    kvr_candidate *candidates = router->candidates.items;
    uint32_t count = (uint32_t)router->candidates.count;
    kvr_choice choice = kvr_policy_choose(router->policy, &work->question, candidates, count);
    choice.index = choice.refused ? 0 : choice.index;
    *decision = (kvr_decision){.chosen = choice.refused ? NULL : &candidates[choice.index],
                               .candidates = candidates,
                               .candidate_count = count,
                               .prompt_tokens = work->question.prompt_tokens,
                               .common_tokens = work->question.common_tokens,
                               .refusal = choice.refused ? choice.reason : NULL,
                               .policy_version = kvr_policy_version(router->policy)};
    if (router->shadow) {
        try_shadow(work, choice);
    }
    router->totals.decisions++;
    router->totals.refused_decisions += choice.refused;
    return choice.refused ? KVR_EREFUSED : KVR_OK;
}

kvr_status kvr_router_route(kvr_router *router, const kvr_request *request,
                            kvr_decision *decision) {
    *decision = (kvr_decision){0};
    if (request->reserve && router->ledger.open.count >= router->options.max_reservations) {
        return KVR_ELIMIT;
    }
    inquiry work = {.router = router, .request = request};
    kvr_status status = match(&work);
    if (status != KVR_OK) {
        return status;
    }
    measure_prompt(&work);
    kvr_guesses_look_up(&router->guesses, request,
                        kvr_hash_pair(work.partition->space->name_hash, work.key));
    status = gather(&work);
    status = status == KVR_OK ? choose(&work, decision) : status;
    return status == KVR_OK && request->reserve ? kvr_ledger_book(router, request, decision)
                                                : status;
}
