/* scheduler.h: a model of an engine's time and memory, after vLLM 0.32's scheduler.
 *
 * In each step the running sequences, oldest first, take one token or their next prefill chunk,
 * and blocks to hold it. When no block is left, the newest is preempted. Then waiting sequences
 * enter in order, while the step has budget and their prompts fit. Times are the caller's. */
#ifndef KVR_SIM_MODEL_SCHEDULER_H
#define KVR_SIM_MODEL_SCHEDULER_H

#include "core/base/list.h"
#include "kvroute.h"
#include "sim/model/lru.h"
#include "sim/model/pool.h"

/* A step of T tokens takes step_s + max(weights_s, T * token_s), and the next three terms. */
typedef struct {
    double step_s;
    double weights_s;
    double token_s;
    double attention_s; /* for each token that it prefills, times that token's position */
    double context_s;   /* for each token in the contexts that are decoding */
    double host_load_s; /* for each token that it fetches from the host tier */
    double request_s;   /* outside the steps: from a request's sending to its queueing */
} kvr_engine_speed;

/* Llama 3.1 8B on one H100, from published kernel timings. */
extern const kvr_engine_speed kvr_default_speed;

kvr_engine_speed kvr_speed_slowed(kvr_engine_speed speed, double factor);

typedef struct {
    kvr_engine_speed speed;
    uint32_t block_size;
    uint32_t cache_tokens; /* below 2^31, as is the next */
    uint32_t host_tokens;
    uint32_t step_tokens; /* a step's budget; at least 1, as is the next */
    uint32_t max_running;
} kvr_engine_model;

/* One request on one engine. The caller sets the first group, zeroes the rest, and keeps it in
 * place until it has finished and has no blocks. */
typedef struct {
    uint32_t prompt_tokens; /* at least 1, as is the next */
    uint32_t output_tokens;
    const uint64_t *hashes; /* of each whole block of the prompt and the output together */
    uint32_t *blocks;       /* room for as many numbers */
    uint32_t given_tokens;  /* its hit is at least this long, whatever the cache holds */
    bool pulls;             /* another engine has computed its prompt */
    bool lends;             /* it keeps its blocks past its end, until kvr_scheduler_release */

    uint32_t cached_tokens; /* its hit, when it first entered */
    uint32_t generated_tokens;
    uint32_t computed_tokens;
    uint32_t step_tokens; /* in the step under way */
    uint32_t held_blocks;
    uint32_t full_blocks; /* those of them that are cached */
    bool has_entered;
    kvr_link link;
} kvr_sequence;

/* They must not call their own scheduler. `finished` may free the sequence. The first three may be
 * NULL, the third only if no sequence pulls. */
typedef struct {
    void (*stored)(void *context, const kvr_sequence *sequence, kvr_tier tier, uint32_t first_block,
                   uint32_t end_block);
    void (*removed)(void *context, kvr_tier tier, const uint64_t *hashes, uint32_t count);
    /* The sequence has blocks to pull `tokens` into, and waits for kvr_scheduler_resume. */
    void (*pull)(void *context, kvr_sequence *sequence, uint32_t tokens);
    void (*first_token)(void *context, kvr_sequence *sequence);
    void (*finished)(void *context, kvr_sequence *sequence);
} kvr_sequence_hooks;

/* Callers may read the first group. */
typedef struct {
    double due_s; /* when to call kvr_scheduler_run; infinite while there is nothing to do */
    uint32_t waiting_count;
    uint32_t running_count;
    uint64_t preemptions;
    double prefill_s; /* all the time spent on prefills so far */
    bool out_of_memory;

    kvr_engine_model model;
    const kvr_sequence_hooks *hooks;
    void *context;
    kvr_pool pool;
    kvr_lru host;
    kvr_list waiting;
    kvr_list running;
    /* Steps in which all only decode, within their blocks, are taken together. */
    uint32_t steps; /* under way */
    double begun_s;
    double first_step_s;
    double growth_s; /* by how much each of them outlasts the one before */
} kvr_scheduler;

void kvr_scheduler_init(kvr_scheduler *scheduler, const kvr_engine_model *model,
                        const kvr_sequence_hooks *hooks, void *context);
void kvr_scheduler_free(kvr_scheduler *scheduler);

/* Whether a sequence of this many tokens in all could run, if it were alone. */
bool kvr_scheduler_fits(const kvr_scheduler *scheduler, uint64_t tokens);

/* The share of the blocks that are in use. */
double kvr_scheduler_usage(const kvr_scheduler *scheduler);

/* Each of these four may move `due_s`. Sequences that are submitted at one time share a step. */
void kvr_scheduler_submit(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s);
void kvr_scheduler_resume(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s);
void kvr_scheduler_release(kvr_scheduler *scheduler, kvr_sequence *sequence, double now_s);

/* At `due_s`: ends the steps under way, and begins the next. */
void kvr_scheduler_run(kvr_scheduler *scheduler);

#endif
