/* The model engines of a replay, and what they tell the router: events and load. */
#include <math.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "sim/replay/state.h"

/* An encoded batch, on its way to the router. */
typedef struct {
    kvr_link link;
    kvr_sim_timer timer;
    kvr_worker *worker;
    size_t size;
    char payload[];
} late_batch;

/* A block's first tokens are its hash and the rest are zeros, which is all that telling blocks
 * apart takes. */
void kvr_sim_spell(const uint64_t *hashes, uint32_t count, uint32_t block_size, uint32_t *tokens) {
    for (uint32_t i = 0; i < count; i++) {
        memcpy(tokens + (size_t)i * block_size, &hashes[i], block_size > 1 ? 8 : 4);
    }
}

static void deliver(kvr_sim_run *run, kvr_sim_timer *timer) {
    late_batch *late = KVR_OWNER(timer, late_batch, timer);
    kvr_sim_check(run, kvr_worker_ingest(late->worker, late->payload, late->size));
    kvr_list_remove(&run->late_batches, &late->link);
    free(late);
}

static void publish(kvr_sim_worker *from, kvr_tier tier, kvr_event event) {
    kvr_sim_run *run = from->run;
    event.medium = kvr_text_of(tier == KVR_TIER_GPU ? "GPU" : "CPU");
    kvr_batch batch = {.timestamp_s = run->now_s, .events = &event, .event_count = 1};
    if (run->options->event_delay_s == 0) {
        kvr_sim_check(run, kvr_worker_apply(from->worker, &batch, NULL));
        return;
    }
    kvr_text payload;
    if (!kvr_sim_check(run, kvr_encoder_encode(run->encoder, &batch, &payload))) {
        return;
    }
    late_batch *late = malloc(sizeof *late + payload.size);
    if (kvr_sim_allocated(run, late != NULL)) {
        *late = (late_batch){.worker = from->worker, .size = payload.size};
        memcpy(late->payload, payload.data, payload.size);
        kvr_list_append(&run->late_batches, &late->link);
        kvr_sim_at(run, run->now_s + run->options->event_delay_s, &late->timer, deliver);
    }
}

static bool make_room(kvr_sim_run *run, kvr_tokens *room, size_t count) {
    if (count > room->capacity) {
        free(room->items);
        room->items = calloc(2 * count, sizeof *room->items);
        room->capacity = room->items ? 2 * count : 0;
    }
    return kvr_sim_allocated(run, room->items != NULL);
}

static void on_stored(void *context, const kvr_sequence *sequence, kvr_tier tier, uint32_t first,
                      uint32_t end) {
    kvr_sim_worker *self = context;
    kvr_sim_run *run = self->run;
    const kvr_sim_flight *flight = KVR_OWNER(sequence, kvr_sim_leg, sequence)->flight;
    uint32_t size = run->trace->block_size, token_count = (end - first) * size;
    if (!make_room(run, &run->event_tokens, token_count)) {
        return;
    }
    kvr_sim_spell(sequence->hashes + first, end - first, size, run->event_tokens.items);
    publish(self, tier,
            (kvr_event){.type = KVR_EVENT_STORED,
                        .hashes = sequence->hashes + first,
                        .hash_count = end - first,
                        .has_parent = first > 0,
                        .parent = first > 0 ? sequence->hashes[first - 1] : 0,
                        .tokens = run->event_tokens.items,
                        .token_count = token_count,
                        .block_size = size,
                        .lora_name = flight->details->adapter,
                        /* vLLM names the salt only in a prompt's first block. */
                        .cache_salt = first > 0 ? (kvr_text){0} : flight->cache_salt});
}

static void on_removed(void *context, kvr_tier tier, const uint64_t *hashes, uint32_t count) {
    publish(context, tier,
            (kvr_event){.type = KVR_EVENT_REMOVED, .hashes = hashes, .hash_count = count});
}

/* A timer that an interruption overtook stays in the heap, and does nothing here. */
static void on_due(kvr_sim_run *run, kvr_sim_timer *timer) {
    kvr_sim_worker *self = KVR_OWNER(timer, kvr_sim_worker, timer);
    if (self->timer_s == run->now_s) {
        self->timer_s = INFINITY;
        kvr_scheduler_run(&self->scheduler);
        kvr_sim_wake(self);
    }
}

void kvr_sim_wake(kvr_sim_worker *worker) {
    kvr_sim_allocated(worker->run, !worker->scheduler.out_of_memory);
    if (worker->scheduler.due_s < worker->timer_s) {
        worker->timer_s = worker->scheduler.due_s;
        kvr_sim_at(worker->run, worker->timer_s, &worker->timer, on_due);
    }
}

void kvr_sim_report_load(kvr_sim_run *run) {
    for (uint32_t i = 0; i < run->worker_count; i++) {
        const kvr_scheduler *scheduler = &run->workers[i].scheduler;
        kvr_worker_report(run->workers[i].worker, scheduler->running_count,
                          scheduler->waiting_count, kvr_scheduler_usage(scheduler));
    }
}

static void add_worker(kvr_sim_run *run, const kvr_sim_group *group) {
    static const kvr_sequence_hooks hooks = {on_stored, on_removed, kvr_sim_pull,
                                             kvr_sim_first_token, kvr_sim_finished};
    kvr_engine_model model = run->options->engine;
    model.speed = kvr_speed_slowed(model.speed, group->slowdown);
    model.block_size = run->trace->block_size;
    model.cache_tokens = group->cache_tokens ? group->cache_tokens : model.cache_tokens;
    kvr_sim_worker *self = &run->workers[run->worker_count++];
    *self = (kvr_sim_worker){.run = run, .group = group, .timer_s = INFINITY};
    kvr_scheduler_init(&self->scheduler, &model, &hooks, self);
    kvr_worker_config config = {.instance_id = run->worker_count,
                                .model = group->model.size > 0 ? group->model : run->any_model,
                                .labels = group->labels,
                                .label_count = group->label_count,
                                .capacity_tokens = model.cache_tokens,
                                .context = self};
    if (kvr_sim_check(run, kvr_router_add_worker(run->router, &config, &self->worker, NULL))) {
        kvr_worker_set_role(self->worker, group->role);
        kvr_worker_set_max_model_len(self->worker, model.cache_tokens);
    }
    run->result->prefill_workers += group->role == KVR_ROLE_PREFILL;
}

/* The trace's model, if it has just one. */
static kvr_text name_any_model(const kvr_trace *trace) {
    kvr_text name = {0};
    for (size_t i = 0; i < trace->requests.count; i++) {
        const kvr_trace_details *details = trace->requests.items[i].details;
        if (details && details->model.size > 0 && !kvr_text_equal(name, details->model)) {
            if (name.size > 0) {
                return kvr_text_of("simulated");
            }
            name = details->model;
        }
    }
    return name.size > 0 ? name : kvr_text_of("simulated");
}

void kvr_sim_add_workers(kvr_sim_run *run) {
    const kvr_sim_options *options = run->options;
    uint32_t count = 0;
    for (size_t i = 0; i < options->group_count; i++) {
        count += options->groups[i].count;
    }
    run->any_model = name_any_model(run->trace);
    run->encoder = kvr_encoder_new(KVR_ENCODING_MAP);
    run->workers = calloc(count + 1, sizeof *run->workers);
    run->targets = calloc(count + 1, sizeof *run->targets);
    run->result->workers = calloc(count + 1, sizeof *run->result->workers);
    if (!kvr_sim_allocated(run,
                           run->encoder && run->workers && run->targets && run->result->workers)) {
        return;
    }
    run->result->worker_count = count;
    for (size_t i = 0; i < options->group_count; i++) {
        for (uint32_t n = 0; n < options->groups[i].count; n++) {
            add_worker(run, &options->groups[i]);
        }
    }
}

void kvr_sim_free_workers(kvr_sim_run *run) {
    for (kvr_link *link = run->late_batches.first, *next = NULL; link; link = next) {
        next = link->next;
        free(KVR_OWNER(link, late_batch, link));
    }
    for (uint32_t i = 0; i < run->worker_count; i++) {
        kvr_scheduler_free(&run->workers[i].scheduler);
    }
    kvr_encoder_free(run->encoder);
    free(run->workers);
    free(run->targets);
    free(run->event_tokens.items);
}
