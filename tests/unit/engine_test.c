#include <math.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/heap.h"
#include "core/base/text.h"
#include "sim/model/cache.h"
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
    assert_int_equal(kvr_cache_store(cache, &prompt, (kvr_text){0}, NULL, &batch), KVR_OK);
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
        assert_int_equal(kvr_cache_store(cache, &prompt, (kvr_text){0}, &met, &batch), KVR_OK);
        assert_memory_equal(&met, &peeked, sizeof met);
        apply(index, rank, &batch);
    }
    kvr_index_free(index);
    kvr_cache_free(cache);
}

enum { MOST_BLOCKS = 256 };

typedef struct {
    kvr_sequence sequence;
    uint64_t text; /* sequences with the same text share their blocks */
    double at_s;
    double first_token_s;
    double finish_s;
    uint64_t hashes[MOST_BLOCKS];
    uint32_t blocks[MOST_BLOCKS];
} timed;

#define SEQUENCE(prompt, output) .sequence = {.prompt_tokens = (prompt), .output_tokens = (output)}

static void on_first_token(void *scheduler, kvr_sequence *sequence) {
    ((timed *)sequence)->first_token_s = ((kvr_scheduler *)scheduler)->due_s;
}

static void on_finished(void *scheduler, kvr_sequence *sequence) {
    ((timed *)sequence)->finish_s = ((kvr_scheduler *)scheduler)->due_s;
}

static void run_until(kvr_scheduler *scheduler, double time_s) {
    while (scheduler->due_s < time_s) {
        kvr_scheduler_run(scheduler);
        assert_true(scheduler->pool.in_use + scheduler->pool.evictable <= scheduler->pool.capacity);
    }
}

/* Runs the sequences to their ends, and returns the number of preemptions. */
static uint64_t run(kvr_engine_model model, timed *all, size_t count) {
    static const kvr_sequence_hooks hooks = {.first_token = on_first_token,
                                             .finished = on_finished};
    kvr_scheduler scheduler;
    kvr_scheduler_init(&scheduler, &model, &hooks, &scheduler);
    for (timed *next = all; next < all + count; next++) {
        for (uint32_t i = 0; i < MOST_BLOCKS; i++) {
            next->hashes[i] = kvr_hash_pair(next->text ? next->text : ~(uint64_t)(next - all), i);
        }
        next->sequence.hashes = next->hashes;
        next->sequence.blocks = next->blocks;
        run_until(&scheduler, next->at_s);
        kvr_scheduler_submit(&scheduler, &next->sequence, next->at_s);
    }
    run_until(&scheduler, INFINITY);
    assert_int_equal(scheduler.waiting_count + scheduler.running_count + scheduler.pool.in_use, 0);
    kvr_scheduler_free(&scheduler);
    return scheduler.preemptions;
}

/* Each step takes a second, and has a budget of 100 tokens. Blocks have 10. */
static kvr_engine_model plain_engine(uint32_t cache_tokens) {
    return (kvr_engine_model){
        {.step_s = 1}, 10, cache_tokens, .step_tokens = 100, .max_running = 8};
}

static void assert_times(const timed *one, double first_token_s, double finish_s) {
    assert_float_equal((float)one->first_token_s, (float)first_token_s, 1e-6F);
    assert_float_equal((float)one->finish_s, (float)finish_s, 1e-6F);
}

TEST(a_lone_sequence_takes_what_the_formula_says) {
    timed one = {SEQUENCE(10000, 101)};
    run((kvr_engine_model){kvr_default_speed, 64, 20000, 0, 8192, 1}, &one, 1);
    double first_token_s = 2 * 1e-3 + 10000 * 21e-6 + 9999 * 10000 / 2.0 * 0.8e-9;
    assert_times(&one, first_token_s, first_token_s + 100 * (7e-3 + 10049.5 * 43e-9));
}

TEST(a_hit_covers_an_earlier_output_but_never_the_last_token) {
    timed all[] = {{SEQUENCE(25, 16), .text = 1},
                   {SEQUENCE(55, 1), .text = 1, .at_s = 100},
                   {SEQUENCE(50, 1), .text = 1, .at_s = 200}};
    run(plain_engine(100), all, 3);
    assert_int_equal(all[1].sequence.cached_tokens, 40);
    assert_int_equal(all[2].sequence.cached_tokens, 40);
}

TEST(a_hit_pays_for_its_host_tokens) {
    timed all[] = {{SEQUENCE(61, 1), .text = 1},
                   {SEQUENCE(61, 1), .at_s = 100},
                   {SEQUENCE(61, 1), .text = 1, .at_s = 200}};
    kvr_engine_model model = plain_engine(100);
    model.host_tokens = 1000;
    model.speed.host_load_s = 0.1;
    run(model, all, 3);
    assert_int_equal(all[2].sequence.cached_tokens, 60);
    assert_times(&all[2], 200 + 1 + 3, 204); /* the second evicted three blocks of its tail */
}

TEST(a_prefill_waits_for_the_step_under_way_and_stalls_the_decodes) {
    timed all[] = {{SEQUENCE(1, 10)}, {SEQUENCE(15, 2), .at_s = 4.5}};
    kvr_engine_model model = plain_engine(100);
    model.speed.token_s = 1;
    model.step_tokens = 10;
    run(model, all, 2);
    assert_times(&all[1], 6 + 11 + 8, 28);
    assert_times(&all[0], 2, 28 + 4 * 2);
}

TEST(sequences_that_come_together_share_a_step_in_order) {
    timed all[] = {{SEQUENCE(40, 1)}, {SEQUENCE(40, 1)}, {SEQUENCE(40, 1)}};
    run(plain_engine(1000), all, 3);
    assert_times(&all[1], 1, 1);
    assert_times(&all[2], 2, 2);
}

TEST(a_prompt_that_does_not_fit_waits_and_blocks_those_behind_it) {
    timed all[] = {{SEQUENCE(61, 5)}, {SEQUENCE(41, 1)}, {SEQUENCE(5, 1)}};
    assert_int_equal(run(plain_engine(100), all, 3), 0);
    assert_times(&all[1], 6, 6);
    assert_times(&all[2], 6, 6);
}

TEST(a_shared_prefix_is_pinned_once) {
    timed all[] = {{SEQUENCE(61, 5), .text = 1}, {SEQUENCE(61, 5), .text = 1}};
    run(plain_engine(80), all, 2);
    assert_times(&all[1], 1, 5);
}

TEST(the_newest_is_preempted_and_recomputes_what_was_evicted) {
    timed all[] = {{SEQUENCE(45, 20)}, {SEQUENCE(45, 10)}};
    assert_int_equal(run(plain_engine(100), all, 2), 1);
    assert_times(&all[0], 1, 20);
    assert_times(&all[1], 1, 24);
}

TEST(every_sequence_ends_under_any_pressure) {
    enum { COUNT = 400 };
    timed *all = calloc(COUNT, sizeof *all);
    uint64_t random = 1;
    for (size_t i = 0; i < COUNT; i++) {
        all[i] = (timed){SEQUENCE(1 + (uint32_t)(kvr_random(&random) % 200),
                                  1 + (uint32_t)(kvr_random(&random) % 100)),
                         .text = kvr_random(&random) % 6, .at_s = 20.5 * (double)i};
    }
    kvr_engine_model model = plain_engine(300);
    model.host_tokens = 500;
    assert_true(run(model, all, COUNT) > 20);
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(all[i].finish_s - all[i].first_token_s >= all[i].sequence.output_tokens - 1);
        assert_true(all[i].first_token_s >= all[i].at_s + 1);
    }
    free(all);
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
        cmocka_unit_test(a_lone_sequence_takes_what_the_formula_says),
        cmocka_unit_test(a_hit_covers_an_earlier_output_but_never_the_last_token),
        cmocka_unit_test(a_hit_pays_for_its_host_tokens),
        cmocka_unit_test(a_prefill_waits_for_the_step_under_way_and_stalls_the_decodes),
        cmocka_unit_test(sequences_that_come_together_share_a_step_in_order),
        cmocka_unit_test(a_prompt_that_does_not_fit_waits_and_blocks_those_behind_it),
        cmocka_unit_test(a_shared_prefix_is_pinned_once),
        cmocka_unit_test(the_newest_is_preempted_and_recomputes_what_was_evicted),
        cmocka_unit_test(every_sequence_ends_under_any_pressure),
        cmocka_unit_test(the_heap_sorts_and_keeps_ties_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
