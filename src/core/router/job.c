/* job.c: a request's life, from `accept` to `done`. */
#include "core/router/job.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "core/router/ledger.h"
#include "core/router/route.h"
#include "core/router/shadow.h"

const char *kvr_result_name(kvr_result result) {
    static const char *const names[] = {"ok", "client_error", "engine_error", "cancelled",
                                        "refused"};
    return (size_t)result < KVR_COUNT(names) ? names[result] : "unknown";
}

/* ---- Beginning ---- */

static const kvr_tenant_load *find_tenant(const kvr_request_view *view) {
    kvr_router *router = view->job->router;
    kvr_tenant *tenant = kvr_tenants_find(&router->tenants, view->tenant);
    if (!tenant) {
        return NULL;
    }
    kvr_tenant_age(tenant, kvr_router_now(router));
    return &tenant->load;
}

static uint32_t count_workers(const kvr_request_view *view, const char *model, size_t size) {
    const kvr_job *job = view->job;
    return job->count_workers ? job->count_workers(view->context, (kvr_text){model, size})
                              : kvr_route_count(job->router, (kvr_text){model, size});
}

/* Makes room for the slot's return too, so that ending a job cannot fail. */
static bool take_state_slot(kvr_jobs *jobs, uint32_t *slot) {
    if (jobs->free_slots.count > 0) {
        *slot = jobs->free_slots.items[--jobs->free_slots.count];
        return true;
    }
    *slot = (uint32_t)jobs->count;
    return KVR_RESERVE(jobs->free_slots, jobs->count + 1);
}

/* The caller sets the tenant. NULL if memory ran out. */
static kvr_job *create(kvr_router *router, const kvr_request_view *view) {
    kvr_jobs *jobs = &router->jobs;
    kvr_job *job = malloc(sizeof *job);
    uint32_t slot = 0;
    if (!job || !take_state_slot(jobs, &slot)) {
        free(job);
        return NULL;
    }
    *job = (kvr_job){.view = *view,
                     .router = router,
                     .sequences = 1,
                     .begun_s = kvr_router_now(router),
                     .ttft_s = NAN};
    job->view.state_slot = slot;
    job->view.serial = (double)++jobs->last_serial;
    job->view.job = job;
    job->view.count_workers = count_workers;
    job->view.find_tenant = find_tenant;
    kvr_list_append(&jobs->open, &job->link);
    jobs->count++;
    return job;
}

static bool join_tenant(kvr_job *job) {
    kvr_router *router = job->router;
    job->tenant = kvr_tenants_acquire(&router->tenants, job->view.tenant, kvr_router_now(router));
    job->view.tenant_load = job->tenant ? &job->tenant->load : NULL;
    return job->tenant != NULL;
}

static void forget_hashes(kvr_job *job) {
    kvr_trails_free(&job->trails);
    kvr_hash_memo_free(&job->hashes);
    job->has_trails = job->reuses_hashes = false;
}

static void destroy(kvr_job *job) {
    kvr_router *router = job->router;
    kvr_jobs *jobs = &router->jobs;
    if (job->tenant) {
        kvr_tenants_release(&router->tenants, job->tenant, kvr_router_now(router));
    }
    kvr_list_remove(&jobs->open, &job->link);
    jobs->count--;
    jobs->free_slots.items[jobs->free_slots.count++] = job->view.state_slot;
    forget_hashes(job);
    kvr_shadow_forget(job);
    kvr_request_view_free(&job->view);
    free(job->copies);
    free(job);
}

static void note_edits(kvr_job *job, const kvr_job_config *config) {
    job->model = job->view.request.model;
    job->cache_salt = job->view.request.prompt.cache_salt;
    job->cache_salt = job->cache_salt.size > 0 ? job->cache_salt : (kvr_text){0};
    job->model_changed = !kvr_text_equal(job->model, config->model);
    /* Setting the client's own salt counts too, since the body may spell another elsewhere. */
    job->salt_changed =
        job->view.edits[KVR_EDIT_SALT] || !kvr_text_equal(job->cache_salt, config->cache_salt);
}

kvr_status kvr_job_begin(kvr_router *router, const kvr_job_config *config, kvr_job **job,
                         kvr_job_refusal *refusal) {
    *job = NULL;
    if (config->size < sizeof *config || !isfinite(config->priority)) {
        return KVR_EINVAL;
    }
    kvr_job *begun =
        create(router, &(kvr_request_view){.priority = config->priority,
                                           .stream = config->stream,
                                           .dry_run = config->dry_run,
                                           .request = {.model = config->model,
                                                       .prompt.cache_salt = config->cache_salt,
                                                       .max_tokens = config->max_tokens,
                                                       .session = config->session,
                                                       .headers = config->headers,
                                                       .header_count = config->header_count},
                                           .id = config->id,
                                           .path = config->path,
                                           .tenant = config->tenant,
                                           .field = config->field,
                                           .context = config->context});
    if (!begun) {
        return KVR_ENOMEM;
    }
    begun->targets = config->targets;
    begun->count_workers = config->count_workers;
    kvr_shadow_accept(begun); /* first, so that it sees the request and the buckets untouched */
    kvr_choice choice = kvr_policy_accept(router->policy, &begun->view);
    if (!choice.refused && !config->dry_run) {
        begun->generation = kvr_policy_generation(router->policy);
    }
    if (choice.refused || !join_tenant(begun)) {
        if (choice.refused && refusal) {
            *refusal = choice.refusal;
        }
        char *room = router->refused_tenant;
        kvr_text tenant = kvr_text_truncate(begun->view.tenant, sizeof router->refused_tenant);
        router->refused_tenant_size = kvr_text_copy(tenant, &room).size;
        kvr_job_end(begun, &(kvr_job_outcome){sizeof(kvr_job_outcome), KVR_RESULT_REFUSED,
                                              choice.refusal.http_status, NAN, NAN});
        return choice.refused ? KVR_EREFUSED : KVR_ENOMEM;
    }
    note_edits(begun, config);
    *job = begun;
    return KVR_OK;
}

kvr_text kvr_router_refused_tenant(const kvr_router *router) {
    size_t size = router->refused_tenant_size;
    return (kvr_text){size > 0 ? router->refused_tenant : NULL, size};
}

void kvr_job_get_info(const kvr_job *job, kvr_job_info *info) {
    const kvr_request_view *view = &job->view;
    double held_s = view->held ? kvr_router_now(job->router) - view->held_since_s : 0;
    *info = (kvr_job_info){.context = view->context,
                           .model = job->model,
                           .cache_salt = job->cache_salt,
                           .session = view->request.session,
                           .tenant = view->tenant,
                           .priority = view->priority,
                           .model_changed = job->model_changed,
                           .salt_changed = job->salt_changed,
                           .held = view->held,
                           .waited_s = view->waited_s + held_s};
}

/* ---- Placing ---- */

kvr_status kvr_job_set_prompt(kvr_job *job, const kvr_job_prompt *prompt) {
    if (prompt->size < sizeof *prompt || job->view.held) {
        return KVR_EINVAL;
    }
    kvr_request *request = &job->view.request;
    request->model = prompt->model;
    request->routing_group = prompt->routing_group;
    request->prompt = prompt->prompt;
    request->texts = prompt->texts;
    request->text_count = prompt->text_count;
    job->digest = prompt->digest;
    job->other_tokens = prompt->other_tokens;
    job->sequences = KVR_MAX(prompt->sequences, 1);
    forget_hashes(job);
    return KVR_OK;
}

kvr_status kvr_job_place(kvr_job *job, const kvr_place_options *options, kvr_placement *placement) {
    *placement = (kvr_placement){0};
    if (job->view.held || (options && (options->size < sizeof *options ||
                                       (uint32_t)options->phase > KVR_PHASE_DECODE))) {
        return placement->status = KVR_EINVAL;
    }
    job->options = options ? *options : (kvr_place_options){0};
    job->options.no_hold |= job->view.dry_run;
    job->view.phase = job->options.phase;
    job->view.try_number = KVR_MAX(job->options.try_number, 1);
    if (!job->options.no_hold && kvr_queue_join_pending(job)) {
        placement->held = true;
        return KVR_OK;
    }
    kvr_route_job(job, true, placement);
    if (placement->held) {
        kvr_queue_hold(job, placement);
    }
    return placement->status;
}

bool kvr_job_split(kvr_job *job, const kvr_candidate *decoder) {
    bool remote = kvr_policy_split(job->router->policy, decoder, kvr_job_view(job));
    kvr_shadow_split(job, decoder, remote);
    return remote;
}

kvr_status kvr_router_route(kvr_router *router, const kvr_request *request,
                            kvr_decision *decision) {
    *decision = (kvr_decision){0};
    kvr_job *job =
        create(router, &(kvr_request_view){.request = *request, .dry_run = !request->reserve});
    if (!job) {
        return KVR_ENOMEM;
    }
    join_tenant(job); /* the unnamed one, which cannot fail */
    kvr_place_options options = {
        .size = sizeof options, .no_hold = true, .no_expiry = request->no_expiry};
    kvr_placement placement;
    if (kvr_job_place(job, &options, &placement) == KVR_OK && request->reserve) {
        kvr_router_start(router, placement.decision.reservation_id);
    }
    kvr_job_detach(job);
    *decision = placement.decision;
    return placement.status;
}

/* ---- Ending ---- */

static void run_done(kvr_job *job, const kvr_job_outcome *outcome) {
    kvr_router *router = job->router;
    kvr_outcome_view view = {.view = job->tenant ? kvr_job_view(job) : &job->view,
                             .outcome = *outcome,
                             .prompt_tokens = job->view.prompt_tokens,
                             .predicted_tokens = job->predicted_tokens,
                             .ttft_s = job->ttft_s,
                             .latency_s = kvr_router_now(router) - job->begun_s};
    if (job->generation == kvr_policy_generation(router->policy)) {
        kvr_policy_done(router->policy, &view);
    }
    kvr_shadow_done(job, &view);
}

void kvr_job_end(kvr_job *job, const kvr_job_outcome *outcome) {
    if (!job) {
        return;
    }
    outcome = outcome ? outcome : &kvr_success;
    job->detached = false; /* or its last reservation would end it again */
    kvr_job_withdraw(job);
    kvr_ledger_finish_job(job, outcome);
    run_done(job, outcome);
    destroy(job);
}

/* Only `start` and `done` can still read the headers. */
static bool needs_headers(const kvr_policy *policy) {
    return policy &&
           (kvr_policy_has(policy, KVR_HOOK_DONE) || kvr_policy_has(policy, KVR_HOOK_START));
}

/* Without memory, the texts that hooks see later are absent. */
static void copy_borrowed(kvr_job *job) {
    kvr_request_view *view = &job->view;
    kvr_request *request = &view->request;
    kvr_text *texts[] = {&view->id,
                         &view->path,
                         &view->tenant,
                         &request->model,
                         &request->session,
                         &request->prompt.lora_name,
                         &request->prompt.cache_salt,
                         NULL};
    for (size_t i = 0; texts[i]; i++) {
        texts[i]->size = KVR_MIN(texts[i]->size, KVR_MAX_NAME_BYTES);
    }
    bool with_headers = needs_headers(job->router->policy) || needs_headers(job->router->shadow);
    uint32_t header_count = with_headers ? request->header_count : 0;
    request->headers = job->copies = kvr_pairs_copy(request->headers, header_count, texts);
    request->header_count = job->copies ? header_count : 0;
    for (size_t i = 0; !job->copies && texts[i]; i++) {
        *texts[i] = (kvr_text){0};
    }
}

void kvr_job_detach(kvr_job *job) {
    if (!job->reservations.first) {
        kvr_job_end(job, NULL);
        return;
    }
    kvr_job_withdraw(job);
    copy_borrowed(job);
    const kvr_request *request = &job->view.request;
    kvr_job_set_prompt(job,
                       &(kvr_job_prompt){.size = sizeof(kvr_job_prompt),
                                         .model = request->model,
                                         .prompt = {.lora_name = request->prompt.lora_name,
                                                    .cache_salt = request->prompt.cache_salt}});
    job->view.field = NULL;
    job->targets = NULL;
    job->count_workers = NULL;
    job->detached = true;
}

void kvr_jobs_free(kvr_router *router) {
    for (kvr_link *link = router->jobs.open.first, *next; link; link = next) {
        next = link->next;
        kvr_job *job = KVR_OWNER(link, kvr_job, link);
        kvr_ledger_drop_job(job);
        destroy(job);
    }
    free(router->jobs.free_slots.items);
}

void kvr_router_get_job_stats(const kvr_router *router, kvr_job_stats *stats) {
    *stats = router->job_totals;
    stats->jobs = router->jobs.count;
    stats->held = router->queue.entries.count;
    stats->held_bytes = router->queue.bytes;
    stats->buckets = router->buckets.by_key.count;
    stats->buckets_evicted = router->buckets.evicted;
    stats->slow_policy_warnings += kvr_policy_slow_warnings(router->policy);
    stats->shadow_refusals = router->shadow_refusals.items;
    stats->shadow_refusal_count = (uint32_t)router->shadow_refusals.count;
}
