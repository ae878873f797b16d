#include <math.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "sim/model/scheduler.h"
#include "support/unit.h"

enum { BLOCK = 2, LONGEST = 16 };

/* Each letter of `blocks` is one block. */
static kvr_prompt prompt_of(const char *blocks) {
    static uint32_t tokens[LONGEST * BLOCK];
    uint32_t count = (uint32_t)strlen(blocks) * BLOCK;
    for (uint32_t i = 0; i < count; i++) {
        tokens[i] = (uint8_t)blocks[i / BLOCK];
    }
    return (kvr_prompt){.tokens = tokens, .token_count = count};
}

static kvr_batch store(kvr_cache *cache, const char *blocks) {
    kvr_prompt prompt = prompt_of(blocks);
    kvr_batch batch;
    assert_int_equal(kvr_cache_store(cache, &prompt, NULL, &batch), KVR_OK);
    return batch;
}

static void assert_hit(const kvr_cache *cache, const char *blocks, uint32_t gpu, uint32_t any) {
    kvr_prompt prompt = prompt_of(blocks);
    kvr_cache_hit hit = kvr_cache_peek(cache, &prompt);
    assert_int_equal(hit.gpu_tokens, gpu * BLOCK);
    assert_int_equal(hit.tokens, any * BLOCK);
}

TEST(evicts_the_oldest_prompt_from_its_tail) {
    kvr_cache *cache = kvr_cache_new(&(kvr_cache_options){.block_size = BLOCK, .gpu_blocks = 6});
    store(cache, "abc");
    store(cache, "def");
    assert_int_equal(store(cache, "abc").event_count, 0);
    store(cache, "gh");
    assert_hit(cache, "abc", 3, 3);
    assert_hit(cache, "def", 1, 1);

    store(cache, "12345678");
    assert_hit(cache, "12345678", 6, 6);
    assert_int_equal(kvr_cache_blocks(cache, KVR_TIER_GPU), 6);
    kvr_cache_free(cache);
}

TEST(the_host_tier_outlasts_the_gpu_until_a_reset) {
    kvr_cache *cache =
        kvr_cache_new(&(kvr_cache_options){BLOCK, .gpu_blocks = 3, .host_blocks = 9});
    store(cache, "abc");
    store(cache, "de");
    assert_hit(cache, "abc", 1, 3);

    kvr_batch batch;
    kvr_cache_reset(cache, &batch);
    assert_int_equal(batch.events[0].type, KVR_EVENT_CLEARED);
    assert_hit(cache, "abc", 0, 0);
    kvr_cache_free(cache);
}

static void apply(kvr_index *index, kvr_rank *rank, const kvr_batch *batch) {
    for (const kvr_event *event = batch->events; event < batch->events + batch->event_count;
         event++) {
        bool stored = event->type == KVR_EVENT_STORED;
        assert_int_equal(stored ? kvr_index_store(index, rank, event, KVR_GROUP_PREFIX)
                                : kvr_index_remove(index, rank, event),
                         KVR_OK);
    }
}

static kvr_prompt random_prompt(uint64_t *random) {
    char blocks[LONGEST] = {0};
    for (size_t i = 1 + kvr_random(random) % 7; i-- > 0;) {
        blocks[i] = kvr_random(random) % 4 ? 'a' : 'b';
    }
    kvr_prompt prompt = prompt_of(blocks);
    prompt.lora_name = kvr_text_of(kvr_random(random) % 8 ? NULL : "adapter");
    prompt.cache_salt = kvr_text_of(kvr_random(random) % 8 ? NULL : "salt");
    return prompt;
}

TEST(its_events_tell_an_index_the_true_hits) {
    kvr_cache *cache =
        kvr_cache_new(&(kvr_cache_options){BLOCK, .gpu_blocks = 20, .host_blocks = 60});
    kvr_index *index = kvr_index_new(0);
    kvr_rank *rank = kvr_index_add_rank(index, kvr_text_of("m"), NULL);
    uint64_t random = 1;
    for (int step = 0; step < 5000; step++) {
        kvr_prompt prompt = random_prompt(&random);
        const kvr_hit *hits = NULL;
        uint32_t count = 0;
        assert_int_equal(kvr_index_match(index, kvr_text_of("m"), &prompt, &hits, &count), KVR_OK);
        kvr_cache_hit peeked = kvr_cache_peek(cache, &prompt);
        assert_int_equal(count > 0 ? hits[0].tokens[KVR_TIER_GPU] : 0, peeked.gpu_tokens);
        assert_int_equal(count > 0 ? hits[0].tokens[KVR_TIER_CPU] : 0, peeked.tokens);

        kvr_cache_hit met;
        kvr_batch batch;
        assert_int_equal(kvr_cache_store(cache, &prompt, &met, &batch), KVR_OK);
        assert_memory_equal(&met, &peeked, sizeof met);
        apply(index, rank, &batch);
    }
    kvr_index_free(index);
    kvr_cache_free(cache);
}

typedef struct {
    kvr_job job;
    kvr_cache_hit hit;
    double first_token_s;
    double finish_s;
} timed_job;

static bool on_started(void *context, kvr_job *job, double time_s, kvr_cache_hit *hit) {
    (void)context, (void)time_s;
    *hit = ((timed_job *)job)->hit;
    return true;
}

static bool on_first_token(void *context, kvr_job *job, double time_s) {
    (void)context;
    ((timed_job *)job)->first_token_s = time_s;
    return true;
}

static bool on_finished(void *context, kvr_job *job, double time_s) {
    (void)context;
    ((timed_job *)job)->finish_s = time_s;
    return true;
}

/* Submits the jobs `gap_s` apart, from time 0, and runs them to their ends. */
static void run(kvr_engine_speed speed, timed_job *jobs, size_t count, double gap_s) {
    static const kvr_job_hooks hooks = {on_started, on_first_token, on_finished};
    kvr_scheduler scheduler = {.speed = &speed, .hooks = &hooks};
    for (size_t i = 0; i < count; i++) {
        assert_true(kvr_scheduler_advance(&scheduler, (double)i * gap_s));
        kvr_scheduler_submit(&scheduler, &jobs[i].job);
    }
    assert_true(kvr_scheduler_advance(&scheduler, INFINITY));
    assert_true(scheduler.waiting == 0 && scheduler.running == 0 && scheduler.prompt_tokens == 0);
    kvr_scheduler_free(&scheduler);
}

static void assert_times(const timed_job *job, double first_token_s, double finish_s) {
    assert_float_equal((float)job->first_token_s, (float)first_token_s, 1e-6F);
    assert_float_equal((float)job->finish_s, (float)finish_s, 1e-6F);
}

TEST(a_lone_job_takes_what_the_formula_says) {
    timed_job job = {.job = {.prompt_tokens = 10000, .output_tokens = 101}};
    run(kvr_default_speed, &job, 1, 0);
    double first_token_s = 2 * 8e-3 + 10000 * 32e-6 + 9999 * 10000 / 2.0 * 1e-9;
    assert_times(&job, first_token_s, first_token_s + 100 * (8e-3 + 10000 * 40e-9));
}

TEST(a_hit_pays_for_its_host_tokens_and_its_last_token) {
    timed_job job = {.job = {.prompt_tokens = 100, .output_tokens = 1}, .hit = {60, 100}};
    run((kvr_engine_speed){.step_s = 1, .prefill_s = 0.5, .host_load_s = 0.1, .step_tokens = 9},
        &job, 1, 0);
    assert_int_equal(job.job.cached_tokens, 99);
    assert_times(&job, 5.5, 5.5);
}

TEST(a_prefill_waits_for_the_step_under_way_and_stalls_the_decodes) {
    timed_job jobs[] = {{.job = {.prompt_tokens = 1, .output_tokens = 10}},
                        {.job = {.prompt_tokens = 15, .output_tokens = 2}}};
    run((kvr_engine_speed){.step_s = 1, .prefill_s = 1, .step_tokens = 10}, jobs, 2, 3.5);
    assert_times(&jobs[0], 2, 26);
    assert_times(&jobs[1], 4 + 11 + 6, 22);
}

TEST(jobs_that_come_together_share_a_step_in_order) {
    timed_job jobs[] = {{.job = {.prompt_tokens = 4, .output_tokens = 1}},
                        {.job = {.prompt_tokens = 4, .output_tokens = 1}},
                        {.job = {.prompt_tokens = 4, .output_tokens = 1}}};
    run((kvr_engine_speed){.step_s = 1, .step_tokens = 10}, jobs, 3, 0);
    assert_times(&jobs[1], 1, 1);
    assert_times(&jobs[2], 2, 2);
}

TEST(the_heap_sorts_and_keeps_ties_in_order) {
    kvr_heap heap = {0};
    uint64_t random = 1;
    for (int i = 0; i < 1000; i++) {
        assert_true(kvr_heap_push(&heap, (double)(kvr_random(&random) % 50), NULL));
    }
    kvr_heap_entry last = {.key = -1};
    assert_false(kvr_heap_pop(&heap, -1, &last));
    int count = 0;
    for (kvr_heap_entry next; kvr_heap_pop(&heap, INFINITY, &next); last = next, count++) {
        assert_true(next.key > last.key || (next.key == last.key && next.order > last.order));
    }
    assert_int_equal(count, 1000);
    free(heap.entries.items);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(evicts_the_oldest_prompt_from_its_tail),
        cmocka_unit_test(the_host_tier_outlasts_the_gpu_until_a_reset),
        cmocka_unit_test(its_events_tell_an_index_the_true_hits),
        cmocka_unit_test(a_lone_job_takes_what_the_formula_says),
        cmocka_unit_test(a_hit_pays_for_its_host_tokens_and_its_last_token),
        cmocka_unit_test(a_prefill_waits_for_the_step_under_way_and_stalls_the_decodes),
        cmocka_unit_test(jobs_that_come_together_share_a_step_in_order),
        cmocka_unit_test(the_heap_sorts_and_keeps_ties_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
