/* Nothing but an arrival changes an engine's course. So before each arrival, every engine runs up
 * to that time by itself, and posts what the router should hear. The router then reads the post in
 * order of time, and routes the request. */
#include "sim/replay/replay.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/bounds.h"
#include "core/base/list.h"
#include "core/base/status.h"
#include "core/base/text.h"

enum { PROGRESS_REQUESTS = 256 };

static const char MODEL[] = "simulated";
static const double TICK_S = 0.1;

typedef struct replay replay;

typedef struct {
    replay *run;
    kvr_scheduler scheduler;
    kvr_cache *cache;
    kvr_worker *worker;
    kvr_worker_result *result;
} engine;

typedef struct {
    kvr_job job;
    const kvr_trace_request *request;
    uint64_t reservation_id;
    double arrival_s;
    double ttft_s;
} flight;

typedef enum { NEWS_EVENTS, NEWS_FIRST_TOKEN, NEWS_FINISH } news_kind;

/* Something that an engine has done, on its way to the router. */
typedef struct {
    news_kind kind;
    engine *from;
    const flight *about;
    size_t size;
    char payload[]; /* of events */
} news;

struct replay {
    const kvr_trace *trace;
    const kvr_replay_options *options;
    kvr_result *result;
    kvr_router *router;
    kvr_encoder *encoder;
    engine *engines;
    flight *flights;
    uint32_t *tokens; /* of the prompt at hand */
    double *ttfts_s;
    double *latencies_s;
    size_t finished;
    kvr_heap post;
    double tick_s;
    double poll_s;
};

/* A block's first token is its id and the rest are zeros, which is all that telling blocks apart
 * takes. */
static kvr_prompt prompt_of(replay *run, const kvr_trace_request *request) {
    uint32_t size = run->trace->block_size;
    uint32_t whole = request->prompt_tokens / size;
    for (uint32_t block = 0; block < whole; block++) {
        run->tokens[block * size] = run->trace->blocks.items[request->first_block + block];
    }
    run->tokens[whole * size] = UINT32_MAX - request->order; /* a partial block is its own */
    return (kvr_prompt){.tokens = run->tokens, .token_count = request->prompt_tokens};
}

static bool post(engine *from, news_kind kind, kvr_job *job, double time_s, kvr_text payload) {
    news *item = malloc(sizeof *item + payload.size);
    if (!item || !kvr_heap_push(&from->run->post, time_s, item)) {
        free(item);
        return false;
    }
    *item = (news){kind, from, KVR_OWNER(job, flight, job), payload.size};
    if (payload.size > 0) {
        memcpy(item->payload, payload.data, payload.size);
    }
    return true;
}

static bool on_started(void *context, kvr_job *job, double time_s, kvr_cache_hit *hit) {
    engine *self = context;
    replay *run = self->run;
    kvr_prompt prompt = prompt_of(run, KVR_OWNER(job, flight, job)->request);
    kvr_batch batch;
    if (kvr_cache_store(self->cache, &prompt, hit, &batch) != KVR_OK) {
        return false;
    }
    batch.timestamp_s = time_s;
    kvr_text payload;
    return batch.event_count == 0 ||
           (kvr_encoder_encode(run->encoder, &batch, &payload) == KVR_OK &&
            post(self, NEWS_EVENTS, job, time_s + run->options->event_delay_s, payload));
}

static bool on_first_token(void *context, kvr_job *job, double time_s) {
    engine *self = context;
    flight *about = KVR_OWNER(job, flight, job);
    about->ttft_s = time_s - about->arrival_s;
    return post(self, NEWS_FIRST_TOKEN, job, time_s, (kvr_text){0});
}

static bool on_finished(void *context, kvr_job *job, double time_s) {
    engine *self = context;
    replay *run = self->run;
    const flight *about = KVR_OWNER(job, flight, job);
    run->ttfts_s[run->finished] = about->ttft_s;
    run->latencies_s[run->finished++] = time_s - about->arrival_s;
    run->result->duration_s = fmax(run->result->duration_s, time_s);
    self->result->requests++;
    self->result->prompt_tokens += job->prompt_tokens;
    self->result->cached_tokens += job->cached_tokens;
    self->result->latency_s += time_s - about->arrival_s;
    self->result->prefill_s = self->scheduler.prefill_s;
    return post(self, NEWS_FINISH, job, time_s, (kvr_text){0});
}

static void set_time(replay *run, double time_s) {
    kvr_router_set_time(run->router, time_s);
    if (time_s >= run->tick_s) {
        run->tick_s = time_s + TICK_S;
        while (kvr_router_tick(run->router, time_s)) {
        }
    }
}

static kvr_status deliver(replay *run, const news *item) {
    const flight *about = item->about;
    if (item->kind == NEWS_EVENTS) {
        return kvr_worker_ingest(item->from->worker, item->payload, item->size);
    }
    if (item->kind == NEWS_FIRST_TOKEN) {
        return kvr_router_prefill_complete(run->router, about->reservation_id);
    }
    kvr_outcome outcome = {.ok = true,
                           .cached_tokens = about->job.cached_tokens,
                           .output_tokens = about->job.output_tokens};
    return kvr_router_finish(run->router, about->reservation_id, &outcome);
}

static kvr_status advance(replay *run, double time_s) {
    for (size_t i = 0; i < run->options->workers; i++) {
        if (!kvr_scheduler_advance(&run->engines[i].scheduler, time_s)) {
            return KVR_ENOMEM;
        }
    }
    kvr_status status = KVR_OK;
    for (kvr_heap_entry due; status == KVR_OK && kvr_heap_pop(&run->post, time_s, &due);) {
        set_time(run, due.key);
        status = deliver(run, due.value);
        free(due.value);
    }
    return status;
}

static void report_load(replay *run) {
    for (size_t i = 0; i < run->options->workers; i++) {
        const kvr_scheduler *scheduler = &run->engines[i].scheduler;
        double usage = (double)scheduler->prompt_tokens / run->options->cache_tokens;
        kvr_worker_report(run->engines[i].worker, scheduler->running, scheduler->waiting,
                          fmin(1, usage));
    }
}

/* Of the polls that fell due since the last arrival, only the latest can matter. */
static kvr_status advance_and_poll(replay *run, double time_s) {
    double period_s = run->options->poll_s;
    double poll_s = period_s > 0 ? time_s - fmod(time_s, period_s) : time_s;
    if (period_s == 0 || poll_s > run->poll_s) {
        kvr_status status = advance(run, poll_s);
        if (status != KVR_OK) {
            return status;
        }
        set_time(run, run->poll_s = poll_s);
        report_load(run);
    }
    return poll_s < time_s ? advance(run, time_s) : KVR_OK;
}

/* The policy is told nothing of the output's length. */
static kvr_status route(replay *run, flight *next) {
    char session[16];
    snprintf(session, sizeof session, "%u", next->request->session);
    kvr_request request = {.model = kvr_text_of(MODEL),
                           .prompt = prompt_of(run, next->request),
                           .session = kvr_text_of(next->request->session > 0 ? session : NULL),
                           .reserve = true,
                           .no_expiry = true};
    kvr_decision decision;
    set_time(run, next->arrival_s);
    kvr_status status = kvr_router_route(run->router, &request, &decision);
    if (status == KVR_OK) {
        engine *chosen = kvr_worker_context(decision.chosen->worker);
        next->reservation_id = decision.reservation_id;
        kvr_scheduler_submit(&chosen->scheduler, &next->job);
    }
    run->result->refused += status == KVR_EREFUSED;
    return status == KVR_EREFUSED ? KVR_OK : status;
}

static kvr_status replay_all(replay *run) {
    const kvr_replay_options *options = run->options;
    size_t count = run->trace->requests.count;
    kvr_status status = KVR_OK;
    for (size_t i = 0; i < count && status == KVR_OK; i++) {
        if (options->progress && i % PROGRESS_REQUESTS == 0) {
            options->progress(options->context, (double)i / (double)count);
        }
        const kvr_trace_request *request = &run->trace->requests.items[i];
        flight *next = &run->flights[i];
        *next = (flight){.job = {.prompt_tokens = request->prompt_tokens,
                                 .output_tokens = request->output_tokens},
                         .request = request,
                         .arrival_s = request->time_s / options->speedup};
        status = advance_and_poll(run, next->arrival_s);
        status = status == KVR_OK ? route(run, next) : status;
    }
    return status == KVR_OK ? advance(run, INFINITY) : status;
}

static kvr_status add_engine(replay *run, uint32_t index) {
    static const kvr_job_hooks hooks = {on_started, on_first_token, on_finished};
    const kvr_replay_options *options = run->options;
    uint32_t size = run->trace->block_size;
    kvr_cache_options cache = {size, options->cache_tokens / size, options->host_tokens / size,
                               index};
    engine *self = &run->engines[index];
    *self = (engine){.run = run,
                     .scheduler = {.speed = &options->speed, .hooks = &hooks, .context = self},
                     .cache = kvr_cache_new(&cache),
                     .result = &run->result->workers[index]};
    kvr_worker_config config = {.instance_id = index + 1,
                                .model = kvr_text_of(MODEL),
                                .capacity_tokens = options->cache_tokens,
                                .context = self};
    return self->cache ? kvr_router_add_worker(run->router, &config, &self->worker, NULL)
                       : KVR_ENOMEM;
}

static kvr_status prepare(replay *run) {
    size_t count = run->trace->requests.count;
    size_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        longest = KVR_MAX(longest, run->trace->requests.items[i].prompt_tokens);
    }
    uint32_t workers = run->options->workers;
    run->encoder = kvr_encoder_new(KVR_ENCODING_MAP);
    run->engines = calloc(workers, sizeof *run->engines);
    run->flights = calloc(count + 1, sizeof *run->flights);
    run->tokens = calloc(longest + 1, sizeof *run->tokens);
    run->ttfts_s = calloc(count + 1, sizeof *run->ttfts_s);
    run->latencies_s = calloc(count + 1, sizeof *run->latencies_s);
    run->result->workers = calloc(workers, sizeof *run->result->workers);
    if (!run->encoder || !run->engines || !run->flights || !run->tokens || !run->ttfts_s ||
        !run->latencies_s || !run->result->workers) {
        return KVR_ENOMEM;
    }
    run->result->worker_count = workers;
    kvr_status status = KVR_OK;
    for (uint32_t i = 0; i < workers && status == KVR_OK; i++) {
        status = add_engine(run, i);
    }
    return status;
}

static void summarize(replay *run) {
    kvr_distribution_of(&run->result->ttft, run->ttfts_s, run->finished);
    kvr_distribution_of(&run->result->latency, run->latencies_s, run->finished);
    kvr_router_stats stats;
    kvr_router_get_stats(run->router, &stats);
    for (size_t hook = 0; hook < KVR_HOOK_COUNT; hook++) {
        run->result->policy_errors += stats.policy_errors[hook];
    }
}

static void release(replay *run) {
    for (kvr_heap_entry left; kvr_heap_pop(&run->post, INFINITY, &left);) {
        free(left.value);
    }
    free(run->post.entries.items);
    for (size_t i = 0; run->engines && i < run->options->workers; i++) {
        kvr_scheduler_free(&run->engines[i].scheduler);
        kvr_cache_free(run->engines[i].cache);
    }
    kvr_router_free(run->router);
    kvr_encoder_free(run->encoder);
    free(run->engines);
    free(run->flights);
    free(run->tokens);
    free(run->ttfts_s);
    free(run->latencies_s);
}

kvr_status kvr_replay(const kvr_trace *trace, const kvr_replay_options *options, kvr_policy *policy,
                      kvr_result *result, kvr_error *error) {
    *result = (kvr_result){.policy = result->policy};
    replay run = {.trace = trace, .options = options, .result = result, .poll_s = -1};
    run.router = kvr_router_new(NULL);
    if (!run.router) {
        kvr_policy_free(policy);
        return kvr_fail(error, KVR_ENOMEM, "out of memory");
    }
    kvr_router_set_policy(run.router, policy);
    kvr_status status = prepare(&run);
    status = status == KVR_OK ? replay_all(&run) : status;
    if (status == KVR_OK) {
        summarize(&run);
    } else if (status == KVR_ELIMIT) {
        kvr_fail(error, status,
                 "more than %d requests were in flight; add workers or slow the trace",
                 KVR_MAX_RESERVATIONS);
    } else {
        kvr_fail(error, status, "the replay failed: %s", kvr_status_name(status));
    }
    release(&run);
    return status;
}
