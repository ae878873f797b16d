#include "core/router/route.h"

#include "core/learn/learn.h"
#include "core/router/ledger.h"
#include "core/router/roster.h"
#include "core/router/shadow.h"
#include "core/router/worker.h"

static uint64_t key_of(kvr_router *router, const kvr_partition *partition,
                       const kvr_prompt *prompt) {
    if (prompt->hash_count > 0) { /* block hashes have their identity inside */
        return 0;
    }
    kvr_text none = {0};
    return kvr_policy_key(router->policy, partition->tree->model,
                          prompt->lora_name.size > 0 ? prompt->lora_name : none,
                          prompt->cache_salt.size > 0 ? prompt->cache_salt : none);
}

static bool is_too_long(const kvr_prompt *prompt) {
    return KVR_MAX(prompt->lora_name.size, prompt->cache_salt.size) > KVR_MAX_NAME_BYTES ||
           KVR_MAX(prompt->token_count, prompt->hash_count) > KVR_MAX_PROMPT_TOKENS;
}

/* Leaves the hits in the partition's ranks, until the next match. `hashes` may be NULL. */
static kvr_status match(kvr_router *router, const kvr_partition *partition,
                        const kvr_prompt *prompt, kvr_hash_memo *hashes, uint64_t *key) {
    if (is_too_long(prompt)) {
        return KVR_ELIMIT;
    }
    *key = key_of(router, partition, prompt);
    return kvr_match(router->index, partition->tree, prompt, *key, hashes);
}

static const uint32_t *hit_of(const kvr_router *router, const kvr_worker *worker) {
    return kvr_worker_is_hidden(worker) ? NULL : kvr_rank_answer(router->index, worker->rank);
}

kvr_status kvr_router_query(kvr_router *router, const kvr_request *request,
                            const kvr_overlap **overlaps, uint32_t *count) {
    *overlaps = NULL;
    *count = 0;
    const kvr_partition *partition =
        kvr_roster_partition(router, request->model, request->routing_group);
    uint64_t key = 0;
    kvr_status status =
        partition ? match(router, partition, &request->prompt, NULL, &key) : KVR_ENOTFOUND;
    if (status != KVR_OK) {
        return status;
    }
    if (!KVR_RESERVE(router->overlaps, partition->workers.count)) {
        return KVR_ENOMEM;
    }
    for (size_t i = 0; i < partition->workers.count; i++) {
        kvr_worker *worker = partition->workers.items[i];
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

/* ---- Who may take the job ---- */

static bool is_up(const kvr_worker *worker) {
    return worker->state == KVR_WORKER_UP && !worker->implicit;
}

static bool is_outlier(const kvr_worker *worker) {
    return worker->facts.traits.condition >= KVR_CONDITION_RESTING;
}

uint32_t kvr_route_count(const kvr_router *router, kvr_text model) {
    const kvr_partition *partition = kvr_roster_partition(router, model, (kvr_text){0});
    uint32_t count = 0;
    for (size_t i = 0; partition && i < partition->workers.count; i++) {
        const kvr_worker *worker = partition->workers.items[i];
        count +=
            is_up(worker) && !is_outlier(worker) && worker->facts.traits.role != KVR_ROLE_PREFILL;
    }
    return count;
}

static kvr_status list_partition(const kvr_job *job) {
    kvr_router *router = job->router;
    const kvr_request *request = &job->view.request;
    const kvr_partition *partition =
        kvr_roster_partition(router, request->model, request->routing_group);
    if (!partition) {
        return KVR_ENOTFOUND;
    }
    kvr_worker *const *workers = request->among ? request->among : partition->workers.items;
    size_t count = request->among ? request->among_count : partition->workers.count;
    if (!KVR_RESERVE(router->eligible, count)) {
        return KVR_ENOMEM;
    }
    bool prefills = job->view.phase == KVR_PHASE_PREFILL;
    bool needs_adapter = request->prompt.lora_name.size > 0;
    for (size_t i = 0; i < count; i++) {
        kvr_worker *worker = workers[i];
        if (is_up(worker) && worker->partition == partition &&
            (request->among || (worker->facts.traits.role == KVR_ROLE_PREFILL) == prefills)) {
            worker->facts.has_adapter = !needs_adapter;
            router->eligible.items[router->eligible.count++] = worker;
        }
    }
    return KVR_OK;
}

static kvr_status list_targets(const kvr_job *job) {
    kvr_router *router = job->router;
    const kvr_target *targets = NULL;
    uint32_t count = job->targets(job->view.context, job->view.phase, &targets);
    if (!KVR_RESERVE(router->eligible, count)) {
        return KVR_ENOMEM;
    }
    bool needs_adapter = job->view.request.prompt.lora_name.size > 0;
    for (uint32_t i = 0; i < count; i++) {
        kvr_worker *worker = targets[i].worker;
        if (is_up(worker)) {
            worker->facts.has_adapter = targets[i].has_adapter || !needs_adapter;
            router->eligible.items[router->eligible.count++] = worker;
        }
    }
    return KVR_OK;
}

/* Drops the outliers, unless they are all that there is: Envoy's panic mode, for one request. */
static void drop_outliers(kvr_router *router) {
    kvr_worker **workers = router->eligible.items;
    size_t kept = 0;
    for (size_t i = 0; i < router->eligible.count; i++) {
        if (!is_outlier(workers[i])) {
            workers[kept++] = workers[i];
        }
    }
    router->eligible.count = KVR_MIN(kept > 0 ? kept : router->eligible.count, KVR_MAX_WORKERS);
}

/* ---- Candidates ---- */

/* A job while it is matched against one partition. */
typedef struct {
    kvr_job *job;
    const kvr_partition *partition;
    uint32_t text_tokens;    /* estimated */
    uint32_t matched_tokens; /* the length of the one prompt that is matched */
} job_match;

static uint32_t saturate(uint64_t tokens) {
    return (uint32_t)KVR_MIN(tokens, UINT32_MAX);
}

static uint32_t block_size_of(const kvr_partition *partition) {
    uint32_t size = 0;
    for (size_t i = 0; partition && size == 0 && i < partition->workers.count; i++) {
        size = kvr_rank_block_size(partition->workers.items[i]->rank);
    }
    return size;
}

static void measure_prompt(job_match *work) {
    kvr_request_view *view = &work->job->view;
    const kvr_request *request = &view->request;
    const kvr_prompt *prompt = &request->prompt;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < request->text_count; i++) {
        bytes += request->texts[i].size;
    }
    work->text_tokens = saturate((bytes + KVR_BYTES_PER_TOKEN - 1) / KVR_BYTES_PER_TOKEN);
    if (work->job->digest) {
        work->text_tokens = kvr_learn_prompt_tokens(work->job->digest);
    }
    if (prompt->hash_count > 0) {
        work->matched_tokens =
            saturate((uint64_t)prompt->hash_count * block_size_of(work->partition));
    } else {
        work->matched_tokens = prompt->token_count > 0 ? prompt->token_count : work->text_tokens;
    }
    view->has_tokens = prompt->token_count > 0 || prompt->hash_count > 0;
    view->prompt_tokens = saturate((uint64_t)work->matched_tokens + work->job->other_tokens);
}

void kvr_route_measure(kvr_job *job) {
    measure_prompt(&(job_match){.job = job});
}

static kvr_status match_job(job_match *work) {
    kvr_job *job = work->job;
    kvr_router *router = job->router;
    const kvr_request *request = &job->view.request;
    uint64_t key = 0;
    kvr_status status = match(router, work->partition, &request->prompt,
                              job->reuses_hashes ? &job->hashes : NULL, &key);
    if (status != KVR_OK) {
        return status;
    }
    if (!job->has_trails && (router->guesses.count > 0 || !job->view.dry_run)) {
        /* A digest has its own trail for the text. */
        kvr_trails_make(&job->trails,
                        job->digest ? &(kvr_request){.prompt = request->prompt} : request);
        job->has_trails = true;
    }
    job->trails.seed = kvr_hash_pair(work->partition->tree->name_hash, key);
    kvr_guesses_match(&router->guesses, &job->trails);
    if (job->digest) {
        status = kvr_learn_match(router, work->partition, request, job->digest);
    }
    if (!job->detached) {
        measure_prompt(work);
    }
    return status;
}

/* A guess by text counts only where tokens or events are missing. */
static uint32_t guess_of(const job_match *work, const kvr_worker *worker) {
    const kvr_guesses *guesses = &work->job->router->guesses;
    uint32_t by_tokens = kvr_guessed(guesses, worker->guesser, KVR_BY_TOKENS);
    if (work->job->digest) {
        return KVR_MAX(by_tokens, kvr_learn_guess(worker));
    }
    uint64_t by_text = kvr_guessed(guesses, worker->guesser, KVR_BY_TEXT);
    if (by_text == 0 || work->text_tokens == 0 ||
        (work->job->view.request.prompt.token_count > 0 && !worker->guesser->blind)) {
        return by_tokens;
    }
    return KVR_MAX(by_tokens, (uint32_t)(by_text * work->matched_tokens / work->text_tokens));
}

/* Returns the tokens that the worker is thought to hold. */
static uint32_t describe(const job_match *work, const kvr_worker *worker,
                         kvr_candidate *candidate) {
    const kvr_router *router = work->job->router;
    kvr_worker_view(worker, router, candidate);
    const uint32_t *hit = hit_of(router, worker);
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
    return held;
}

kvr_status kvr_route_describe(kvr_job *job, kvr_worker *worker, kvr_candidate *candidate) {
    job_match work = {.job = job, .partition = worker->partition};
    kvr_status status = match_job(&work);
    if (status == KVR_OK) {
        candidate->credit_tokens = describe(&work, worker, candidate);
    }
    return status;
}

/* A match lasts only until the next, so each partition's workers are described right after theirs.
 * Sets `*last` to the partition that was matched last. */
static kvr_status describe_eligible(kvr_job *job, const kvr_partition **last) {
    kvr_router *router = job->router;
    kvr_worker **workers = router->eligible.items;
    size_t count = router->eligible.count;
    uint32_t common = UINT32_MAX;
    for (size_t first = 0; first < count; first++) {
        if (!workers[first]) {
            continue;
        }
        job_match work = {.job = job, .partition = *last = workers[first]->partition};
        kvr_status status = match_job(&work);
        if (status != KVR_OK) {
            return status;
        }
        for (size_t i = first; i < count; i++) {
            if (workers[i] && workers[i]->partition == work.partition) {
                uint32_t held = describe(&work, workers[i], &router->candidates.items[i]);
                common = KVR_MIN(common, held);
                workers[i] = NULL;
            }
        }
    }
    job->view.common_tokens = common;
    router->candidates.count = count;
    return KVR_OK;
}

static kvr_status gather(kvr_job *job, const kvr_partition **last) {
    kvr_router *router = job->router;
    router->eligible.count = 0;
    kvr_status status = job->targets ? list_targets(job) : list_partition(job);
    if (status != KVR_OK) {
        return status;
    }
    if (router->eligible.count == 0) { /* a request that can never be served should hear that */
        return is_too_long(&job->view.request.prompt) ? KVR_ELIMIT : KVR_EUNAVAILABLE;
    }
    drop_outliers(router);
    return KVR_RESERVE(router->candidates, router->eligible.count) ? describe_eligible(job, last)
                                                                   : KVR_ENOMEM;
}

/* ---- Choosing ---- */

static void choose(const kvr_job *job, bool first, kvr_placement *placement) {
    kvr_router *router = job->router;
    kvr_candidate *candidates = router->candidates.items;
    uint32_t count = (uint32_t)router->candidates.count;
    kvr_choice choice = kvr_policy_choose(router->policy, kvr_job_view(job), candidates, count,
                                          !job->options.no_hold);
    *placement = (kvr_placement){
        .status = choice.refused ? KVR_EREFUSED : KVR_OK,
        .held = choice.held,
        .decision = {.chosen = choice.refused || choice.held ? NULL : &candidates[choice.index],
                     .candidates = candidates,
                     .candidate_count = count,
                     .prompt_tokens = job->view.prompt_tokens,
                     .common_tokens = job->view.common_tokens,
                     .refusal = choice.refusal.reason,
                     .policy_version = kvr_policy_version(router->policy)},
        .refusal = choice.refusal};
    if (first) {
        kvr_shadow_choose(job, choice);
    }
    router->totals.decisions += !choice.held;
    router->totals.refused_decisions += choice.refused;
}

void kvr_route_job(kvr_job *job, bool first, kvr_placement *placement) {
    kvr_router *router = job->router;
    bool books = !job->view.dry_run;
    const kvr_partition *matched = NULL;
    kvr_status status = books && router->ledger.open.count >= router->options.max_reservations
                            ? KVR_ELIMIT
                            : gather(job, &matched);
    if (status != KVR_OK) {
        *placement = (kvr_placement){.status = status};
        return;
    }
    choose(job, first, placement);
    const kvr_candidate *chosen = placement->decision.chosen;
    if (!chosen || !books) {
        return;
    }
    if (chosen->worker->partition != matched) { /* its guess must be left under its own model */
        status = match_job(&(job_match){.job = job, .partition = chosen->worker->partition});
    }
    placement->status = status == KVR_OK ? kvr_ledger_book(job, &placement->decision) : status;
}
