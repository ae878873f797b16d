/* check.c: comparing a request's real path through the tree with what was predicted of it.
 *
 * Paths are compared, not hits, so an eviction between routing and prefill is no failure. */
#include "core/base/text.h"
#include "core/learn/learner.h"

static kvr_block_ref pin(kvr_learner *learner, kvr_block_ref place) {
    if (place != KVR_NO_BLOCK) {
        kvr_index_shared_pin(learner->prompts.shared, place);
    }
    return place;
}

static void unpin(kvr_learner *learner, kvr_block_ref *place) {
    kvr_index_shared_unpin(learner->prompts.shared, *place);
    *place = KVR_NO_BLOCK;
}

kvr_checks kvr_checks_begin(kvr_learner *learner, const kvr_digest *digest,
                            const kvr_prediction *prediction) {
    kvr_checks checks = {.promise = pin(learner, prediction->promise),
                         .promise_key = prediction->promise_key,
                         .promise_is_whole = prediction->promise_is_whole,
                         .habit_place = pin(learner, prediction->habit_place),
                         .habit = prediction->habit};
    const kvr_learned_mark *shared = prediction->shared_mark;
    size_t next = prediction->known_marks;
    if (shared && next < digest->marks.count && !digest->marks.items[next - 1].after_reasoning) {
        const kvr_mark *marks = digest->marks.items;
        checks.sibling = pin(learner, shared->prompt->end);
        checks.mark_key = shared->key;
        checks.mark_tokens = prediction->anchor.tokens;
        checks.gap_bytes =
            KVR_MIN(shared->gap_bytes, marks[next].size.bytes - marks[next - 1].size.bytes);
    }
    return checks;
}

void kvr_checks_end(kvr_learner *learner, kvr_checks *checks) {
    unpin(learner, &checks->promise);
    unpin(learner, &checks->habit_place);
    unpin(learner, &checks->sibling);
}

typedef struct {
    uint32_t common_tokens;
    uint32_t missed_tokens; /* of the expected path */
    uint32_t block_tokens;
} comparison;

/* False while it cannot be told whether `place` leads through `*expected`. Else it unpins that. */
static bool compare(kvr_learner *learner, kvr_block_ref *expected, kvr_block_ref place,
                    comparison *result) {
    const kvr_tree *tree = learner->tree;
    if (*expected == KVR_NO_BLOCK) {
        return false;
    }
    const kvr_node *got = kvr_tree_node(tree, place);
    const kvr_node *wanted = kvr_tree_node(tree, *expected);
    /* Workers with other block sizes have other paths for the same tokens. */
    if (got->shape != wanted->shape || got->identity->model_tree != wanted->identity->model_tree) {
        return false;
    }
    kvr_block_ref common = kvr_tree_common(tree, *expected, place);
    if (common == place && common != *expected) {
        return false;
    }
    uint32_t common_tokens = kvr_tree_end(tree, common);
    *result = (comparison){common_tokens, kvr_tree_end(tree, *expected) - common_tokens,
                           kvr_shape_tokens(got->shape)};
    unpin(learner, expected);
    return true;
}

static void report_verdict(kvr_learner *learner, kvr_text model, bool failing) {
    if (failing) {
        learner->totals.failing_models++;
        kvr_log(KVR_LOG_WARN,
                "model '%.*s': prompts keep failing to begin with the tokens that the same "
                "messages had before, as when a template prints the time; its requests are "
                "tokenized before routing, or else guessed, until predictions hold again",
                KVR_TEXT_ARG(model));
    } else {
        learner->totals.failing_models--;
        kvr_log(KVR_LOG_INFO,
                "model '%.*s': predictions hold again, so known histories are routed with no "
                "tokenizer",
                KVR_TEXT_ARG(model));
    }
}

static void judge_promise(kvr_learner *learner, const kvr_lesson *lesson, comparison result) {
    kvr_model_habits *model = kvr_learner_model(learner, lesson->model_tree->name_hash);
    const kvr_checks *checks = &lesson->checks;
    bool passed = result.missed_tokens == 0;
    learner->totals.checks_passed += passed;
    learner->totals.checks_failed += !passed;
    if (!passed && checks->promise_is_whole && !model->changes_tail &&
        result.missed_tokens < KVR_TAIL_TOKENS + result.block_tokens) {
        model->changes_tail = true; /* later promises stop short of the tail, which cures it */
        return;
    }
    if (!passed && checks->promise_is_whole) {
        kvr_prompts_forget(&learner->prompts,
                           kvr_table_get(&learner->prompts.by_key, checks->promise_key));
    } else if (!passed) {
        kvr_table_delete(&learner->prompts.marks, checks->promise_key);
    }
    if (kvr_model_note_check(model, passed)) {
        report_verdict(learner, lesson->model_tree->model, model->failing);
    }
}

/* Two texts that share a mark parted soon after it, so their common path ends about there. */
static void locate_mark(kvr_learner *learner, const kvr_checks *checks, uint32_t common_tokens) {
    kvr_learned_mark *mark = kvr_table_get(&learner->prompts.marks, checks->mark_key);
    if (!mark) {
        return;
    }
    /* A path far longer than the text suggests that the texts differed only in their spelling. */
    uint64_t slack = (uint64_t)checks->gap_bytes + KVR_TAIL_TOKENS;
    bool plausible = common_tokens <= checks->mark_tokens + checks->mark_tokens / 4 + slack;
    mark->parted_tokens = KVR_MAX(KVR_MIN(common_tokens, 2 * checks->mark_tokens), 1);
    mark->sure_tokens = plausible && common_tokens > slack ? (uint32_t)(common_tokens - slack) : 0;
}

void kvr_checks_run(kvr_learner *learner, kvr_lesson *lesson, kvr_block_ref place) {
    kvr_checks *checks = &lesson->checks;
    comparison result;
    if (compare(learner, &checks->promise, place, &result)) {
        judge_promise(learner, lesson, result);
    }
    if (compare(learner, &checks->habit_place, place, &result)) {
        /* Only the cue for the reply may differ, where reasoning is kept. */
        uint32_t allowed = checks->habit == KVR_KEEPS_REASONING ? KVR_TAIL_TOKENS : 0;
        kvr_model_note_habit(kvr_learner_model(learner, lesson->model_tree->name_hash),
                             checks->habit, result.missed_tokens <= allowed);
    }
    if (compare(learner, &checks->sibling, place, &result) && result.missed_tokens > 0) {
        locate_mark(learner, checks, result.common_tokens);
    }
}
