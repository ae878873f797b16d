#include "sim/model/scheduler.h"

#include <math.h>

#include "core/base/sorted.h"

const kvr_engine_speed kvr_default_speed = {.step_s = 1e-3,
                                            .weights_s = 6e-3,
                                            .token_s = 21e-6,
                                            .attention_s = 0.8e-9,
                                            .context_s = 43e-9,
                                            .host_load_s = 4e-6};

/* A step, while it is being scheduled. */
typedef struct {
    uint32_t budget;
    uint32_t decodes;
    uint32_t repeats; /* how often it could be taken as it is */
    uint64_t host_tokens;
    double positions;
    double context_tokens;
    bool preempted;
} step;

kvr_engine_speed kvr_speed_slowed(kvr_engine_speed speed, double factor) {
    return (kvr_engine_speed){factor * speed.step_s,    factor * speed.weights_s,
                              factor * speed.token_s,   factor * speed.attention_s,
                              factor * speed.context_s, factor * speed.host_load_s,
                              factor * speed.request_s};
}

void kvr_scheduler_init(kvr_scheduler *scheduler, const kvr_engine_model *model,
                        const kvr_sequence_hooks *hooks, void *context) {
    *scheduler = (kvr_scheduler){.due_s = INFINITY,
                                 .model = *model,
                                 .hooks = hooks,
                                 .context = context,
                                 .pool.capacity = model->cache_tokens / model->block_size,
                                 .host.capacity = model->host_tokens / model->block_size};
}

void kvr_scheduler_free(kvr_scheduler *scheduler) {
    kvr_pool_free(&scheduler->pool);
    kvr_lru_free(&scheduler->host);
}

/* The last token is never computed, so it needs no room. */
bool kvr_scheduler_fits(const kvr_scheduler *scheduler, uint64_t tokens) {
    return tokens - 1 <= (uint64_t)scheduler->pool.capacity * scheduler->model.block_size;
}

double kvr_scheduler_usage(const kvr_scheduler *scheduler) {
    return (double)scheduler->pool.in_use / KVR_MAX(scheduler->pool.capacity, 1);
}

static kvr_sequence *sequence_of(kvr_link *link) {
    return link ? KVR_OWNER(link, kvr_sequence, link) : NULL;
}

static uint32_t known_tokens(const kvr_sequence *sequence) {
    return sequence->prompt_tokens + sequence->generated_tokens;
}

/* ---- Blocks ---- */

static uint32_t blocks_for(const kvr_scheduler *scheduler, uint32_t tokens) {
    return (tokens + scheduler->model.block_size - 1) / scheduler->model.block_size;
}

/* False if too few are available. */
static bool take_blocks(kvr_scheduler *scheduler, kvr_sequence *sequence, uint32_t tokens) {
    if (tokens <= sequence->held_blocks * scheduler->model.block_size) {
        return true;
    }
    kvr_pool *pool = &scheduler->pool;
    uint32_t lacking = blocks_for(scheduler, tokens) - sequence->held_blocks;
    if (lacking > kvr_pool_available(pool)) {
        return false;
    }
    sequence->held_blocks += lacking;
    pool->evicted.count = 0;
    scheduler->out_of_memory |= !kvr_pool_take(pool, lacking);
    if (pool->evicted.count > 0 && scheduler->hooks->removed) {
        scheduler->hooks->removed(scheduler->context, KVR_TIER_GPU, pool->evicted.items,
                                  (uint32_t)pool->evicted.count);
    }
    return true;
}

/* A block that another sequence cached first is shared. Those come before any new one. */
static void cache_blocks(kvr_scheduler *scheduler, kvr_sequence *sequence, uint32_t tokens) {
    kvr_pool *pool = &scheduler->pool;
    uint32_t first_new = sequence->full_blocks;
    while ((sequence->full_blocks + 1) * scheduler->model.block_size <= tokens) {
        uint64_t hash = sequence->hashes[sequence->full_blocks];
        uint32_t block = first_new == sequence->full_blocks ? kvr_pool_find(pool, hash) : 0;
        if (block != 0) {
            kvr_pool_give_back(pool, 1);
            kvr_pool_pin(pool, block);
            first_new++;
        } else if ((block = kvr_pool_fill(pool, hash)) == 0) {
            scheduler->out_of_memory = true;
            return;
        }
        sequence->blocks[sequence->full_blocks++] = block;
    }
    if (first_new < sequence->full_blocks && scheduler->hooks->stored) {
        scheduler->hooks->stored(scheduler->context, sequence, KVR_TIER_GPU, first_new,
                                 sequence->full_blocks);
    }
}

/* The host gets a sequence's blocks as the GPU unpins them, before it can evict any. */
static void offload(kvr_scheduler *scheduler, const kvr_sequence *sequence) {
    uint32_t count = KVR_MIN(sequence->full_blocks, scheduler->host.capacity);
    uint32_t held = 0, evicted = 0;
    kvr_pool *pool = &scheduler->pool;
    if (!KVR_RESERVE(pool->evicted, count) ||
        !kvr_lru_use(&scheduler->host, sequence->hashes, count, &held, pool->evicted.items,
                     &evicted)) {
        scheduler->out_of_memory = true;
        return;
    }
    if (evicted > 0 && scheduler->hooks->removed) {
        scheduler->hooks->removed(scheduler->context, KVR_TIER_CPU, pool->evicted.items, evicted);
    }
    if (held < count && scheduler->hooks->stored) {
        scheduler->hooks->stored(scheduler->context, sequence, KVR_TIER_CPU, held, count);
    }
}

/* Tail first, so that a prompt's head is evicted last. */
static void free_blocks(kvr_scheduler *scheduler, kvr_sequence *sequence) {
    if (scheduler->host.capacity > 0) {
        offload(scheduler, sequence);
    }
    kvr_pool_give_back(&scheduler->pool, sequence->held_blocks - sequence->full_blocks);
    while (sequence->full_blocks > 0) {
        kvr_pool_unpin(&scheduler->pool, sequence->blocks[--sequence->full_blocks]);
    }
    sequence->held_blocks = sequence->computed_tokens = 0;
}

/* ---- Beginning a step ---- */

static void preempt_newest(kvr_scheduler *scheduler) {
    kvr_link *link = scheduler->running.last;
    kvr_list_remove(&scheduler->running, link);
    free_blocks(scheduler, sequence_of(link));
    kvr_list_insert_after(&scheduler->waiting, NULL, link);
    scheduler->running_count--;
    scheduler->waiting_count++;
    scheduler->preemptions++;
}

/* Returns false if the sequence had to preempt itself. */
static bool schedule(kvr_scheduler *scheduler, kvr_sequence *sequence, step *next) {
    uint32_t computed = sequence->computed_tokens;
    uint32_t left = known_tokens(sequence) - computed;
    uint32_t tokens = KVR_MIN(next->budget, left);
    while (!take_blocks(scheduler, sequence, computed + tokens)) {
        bool itself = scheduler->running.last == &sequence->link;
        preempt_newest(scheduler);
        next->preempted = true;
        if (itself) {
            return false;
        }
    }
    sequence->step_tokens = tokens;
    next->budget -= tokens;
    cache_blocks(scheduler, sequence, computed + tokens);
    if (left == 1 && sequence->generated_tokens > 0) {
        uint32_t room = sequence->held_blocks * scheduler->model.block_size - computed;
        uint32_t to_go = sequence->output_tokens - sequence->generated_tokens;
        next->repeats = KVR_MIN(next->repeats, KVR_MIN(room, to_go));
        next->context_tokens += computed;
        next->decodes++;
    } else {
        next->repeats = 1;
        next->positions += tokens * (computed + (tokens - 1) / 2.0);
    }
    return true;
}

/* Pins the sequence's hit on the GPU, if the rest of it would fit too. A hit never covers the last
 * token, which yields the first output. */
static bool pin_hit(kvr_scheduler *scheduler, kvr_sequence *sequence) {
    kvr_pool *pool = &scheduler->pool;
    uint32_t most = (known_tokens(sequence) - 1) / scheduler->model.block_size;
    uint32_t needed = blocks_for(scheduler, known_tokens(sequence));
    uint32_t hit = 0;
    while (hit < most && (sequence->blocks[hit] = kvr_pool_find(pool, sequence->hashes[hit]))) {
        needed -= pool->blocks.items[sequence->blocks[hit++]].users > 0;
    }
    if (needed > kvr_pool_available(pool)) {
        return false;
    }
    for (uint32_t i = 0; i < hit; i++) {
        kvr_pool_pin(pool, sequence->blocks[i]);
    }
    sequence->held_blocks = sequence->full_blocks = hit;
    return true;
}

static void enter(kvr_scheduler *scheduler, kvr_sequence *sequence, step *next) {
    uint32_t size = scheduler->model.block_size, last = known_tokens(sequence) - 1;
    uint32_t hit = sequence->full_blocks;
    while (hit < last / size && kvr_lru_has(&scheduler->host, sequence->hashes[hit])) {
        next->host_tokens += size;
        hit++;
    }
    bool first_time = !sequence->has_entered;
    sequence->has_entered = true;
    sequence->computed_tokens = hit * size;
    if (first_time) {
        sequence->computed_tokens = KVR_MAX(hit * size, KVR_MIN(sequence->given_tokens, last));
        sequence->cached_tokens = sequence->computed_tokens;
    }
    kvr_list_remove(&scheduler->waiting, &sequence->link);
    if (first_time && sequence->pulls) {
        take_blocks(scheduler, sequence, last + 1);
        sequence->computed_tokens = last;
        scheduler->hooks->pull(scheduler->context, sequence, last + 1 - sequence->cached_tokens);
        return;
    }
    kvr_list_append(&scheduler->running, &sequence->link);
    scheduler->waiting_count--;
    scheduler->running_count++;
    schedule(scheduler, sequence, next);
}

static double end_of(const kvr_scheduler *scheduler, double steps) {
    return scheduler->begun_s +
           steps * (scheduler->first_step_s + scheduler->growth_s * (steps - 1) / 2);
}

static void time_step(kvr_scheduler *scheduler, const step *next, uint32_t tokens) {
    const kvr_engine_speed *speed = &scheduler->model.speed;
    double decode_s = fmax(speed->weights_s, speed->token_s * next->decodes);
    double prefill_s = fmax(0, speed->token_s * tokens - decode_s) +
                       speed->attention_s * next->positions +
                       speed->host_load_s * (double)next->host_tokens;
    scheduler->prefill_s += prefill_s;
    scheduler->steps = next->preempted || next->host_tokens > 0 ? 1 : next->repeats;
    scheduler->begun_s = scheduler->due_s;
    scheduler->first_step_s =
        speed->step_s + decode_s + prefill_s + speed->context_s * next->context_tokens;
    scheduler->growth_s = speed->context_s * next->decodes;
    scheduler->due_s = end_of(scheduler, scheduler->steps);
}

static void begin_steps(kvr_scheduler *scheduler) {
    step next = {.budget = scheduler->model.step_tokens, .repeats = UINT32_MAX};
    kvr_sequence *sequence = sequence_of(scheduler->running.first);
    while (sequence && next.budget > 0 && schedule(scheduler, sequence, &next)) {
        sequence = sequence_of(sequence->link.next);
    }
    while (!next.preempted && next.budget > 0 &&
           scheduler->running_count < scheduler->model.max_running &&
           (sequence = sequence_of(scheduler->waiting.first)) && pin_hit(scheduler, sequence)) {
        enter(scheduler, sequence, &next);
    }
    if (next.budget < scheduler->model.step_tokens) {
        time_step(scheduler, &next, scheduler->model.step_tokens - next.budget);
    } else if (!next.preempted) {
        scheduler->due_s = INFINITY;
    }
}

/* ---- Ending a step ---- */

static void advance(kvr_scheduler *scheduler, kvr_sequence *sequence) {
    sequence->computed_tokens += sequence->step_tokens * scheduler->steps;
    sequence->step_tokens = 0;
    if (sequence->computed_tokens < known_tokens(sequence)) {
        return;
    }
    cache_blocks(scheduler, sequence, sequence->computed_tokens);
    if (sequence->generated_tokens == 0) {
        scheduler->hooks->first_token(scheduler->context, sequence);
    }
    sequence->generated_tokens += scheduler->steps;
    if (sequence->generated_tokens == sequence->output_tokens) {
        kvr_list_remove(&scheduler->running, &sequence->link);
        scheduler->running_count--;
        if (!sequence->lends) {
            free_blocks(scheduler, sequence);
        }
        scheduler->hooks->finished(scheduler->context, sequence);
    }
}

void kvr_scheduler_run(kvr_scheduler *scheduler) {
    kvr_link *link = scheduler->steps > 0 ? scheduler->running.first : NULL;
    while (link) {
        kvr_sequence *sequence = sequence_of(link);
        link = link->next;
        advance(scheduler, sequence);
    }
    scheduler->steps = 0;
    begin_steps(scheduler);
}

/* Something has changed, so no step begins after `now_s` without being scheduled afresh. */
static void interrupt(kvr_scheduler *scheduler, double now_s) {
    if (scheduler->steps == 0) {
        scheduler->due_s = now_s;
        return;
    }
    KVR_LOWER_BOUND(over, scheduler->steps - 1, end_of(scheduler, (double)over + 1) < now_s);
    scheduler->steps = (uint32_t)over + 1;
    scheduler->due_s = end_of(scheduler, scheduler->steps);
}

void kvr_scheduler_submit(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s) {
    kvr_list_append(&scheduler->waiting, &sequence->link);
    scheduler->waiting_count++;
    interrupt(scheduler, now_s);
}

void kvr_scheduler_resume(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s) {
    kvr_list_append(&scheduler->running, &sequence->link);
    scheduler->waiting_count--;
    scheduler->running_count++;
    interrupt(scheduler, now_s);
}

void kvr_scheduler_release(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s) {
    free_blocks(scheduler, sequence);
    interrupt(scheduler, now_s);
}
