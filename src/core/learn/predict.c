/* predict.c: what the learned prompts say of a new text.
 *
 * A promise is a place that the text's tokens pass through, if equal text gives equal leading
 * tokens. A guess is a place that they probably pass. Both are matched like tokens, so only ranks
 * that hold the blocks now are credited. */
#include "core/index/match.h"
#include "core/learn/learner.h"
#include "core/router/roster.h"
#include "core/router/worker.h"

enum {
    MAX_PLACES = 4 * KVR_MAX_SIDE_PLACES,
    UNKNOWN_SHARE = 8, /* more than one part in so many is much of a text */
    CUE_TOKENS = 64    /* the most that a template is taken to print after the last piece */
};

static const double SETTLED_HABIT = 0.9;

typedef struct {
    kvr_learner *learner;
    const kvr_model_habits *model;
    const kvr_digest *digest;
    kvr_prediction found;
    bool has_guess;
} search;

/* The tokens before `size`, on the line between two anchors. */
static uint32_t interpolate(const kvr_model_habits *model, kvr_anchor from, kvr_anchor to,
                            kvr_text_size size) {
    double start = kvr_model_tokens(model, from.size);
    double span = kvr_model_tokens(model, to.size) - start;
    double share = span > 0 ? (kvr_model_tokens(model, size) - start) / span : 1;
    return kvr_whole_tokens(from.tokens + ((double)to.tokens - from.tokens) * KVR_MIN(share, 1));
}

/* The tokens before `size`, which may lie on either side of the anchor. */
static uint32_t estimate(const kvr_model_habits *model, kvr_anchor anchor, kvr_text_size size) {
    double beyond = kvr_model_tokens(model, size) - kvr_model_tokens(model, anchor.size);
    return beyond >= 0 ? kvr_whole_tokens(anchor.tokens + beyond)
                       : interpolate(model, (kvr_anchor){0}, anchor, size);
}

static uint32_t estimate_within(const kvr_model_habits *model, const kvr_learned_prompt *prompt,
                                kvr_text_size size) {
    bool past_base = kvr_model_tokens(model, size) >= kvr_model_tokens(model, prompt->base.size);
    return past_base ? interpolate(model, prompt->base, prompt->whole, size)
                     : interpolate(model, (kvr_anchor){0}, prompt->base, size);
}

/* ---- Searching the marks, from the deepest ---- */

static void offer_promise(search *work, kvr_block_ref place, uint64_t key, bool is_whole) {
    const kvr_tree *tree = work->learner->tree;
    if (kvr_place_tokens(tree, place) > kvr_place_tokens(tree, work->found.promise)) {
        work->found.promise = place;
        work->found.promise_key = key;
        work->found.promise_is_whole = is_whole;
    }
}

static bool wants_guess(const search *work, size_t at) {
    return !work->has_guess && (!kvr_digest_may_drop(work->digest, at) ||
                                kvr_model_has_habit(work->model, KVR_KEEPS_REASONING));
}

static void set_guess(search *work, size_t at, kvr_block_ref place, uint32_t tokens) {
    work->has_guess = true;
    work->found.guess = place;
    work->found.anchor = (kvr_anchor){work->digest->marks.items[at].size, tokens};
}

static void expect_habit(search *work, kvr_habit habit, kvr_block_ref place) {
    if (work->found.habit_place == KVR_NO_BLOCK) {
        work->found.habit = habit;
        work->found.habit_place = place;
    }
}

static void guess_from_prompt(search *work, size_t at, const kvr_learned_prompt *prompt) {
    const kvr_tree *tree = work->learner->tree;
    kvr_block_ref place = kvr_place_cut(tree, prompt->tip, prompt->whole.tokens);
    if (work->digest->marks.items[at].before_reply && place != prompt->tip) {
        kvr_habit habit = at < work->digest->last_user ? KVR_KEEPS_REPLY_AT_USER : KVR_KEEPS_REPLY;
        expect_habit(work, habit, prompt->tip);
        place = kvr_model_has_habit(work->model, habit) ? prompt->tip : place;
    }
    uint32_t tokens = prompt->whole.tokens;
    if (tokens == 0) { /* an orphan of another replica's */
        tokens = estimate(work->model, (kvr_anchor){0}, work->digest->marks.items[at].size);
    }
    set_guess(work, at, place, tokens);
    work->found.orphan = prompt->orphan.is_set ? prompt : NULL;
}

static void promise_from_prompt(search *work, size_t at, const kvr_learned_prompt *prompt) {
    const kvr_tree *tree = work->learner->tree;
    /* The prompt ends with the cue for a reply, which a longer text has only if one follows. */
    bool same_tail = at + 1 == work->digest->marks.count ||
                     (work->digest->marks.items[at].before_reply && !work->model->changes_tail);
    uint32_t tokens = kvr_place_tokens(tree, prompt->end);
    tokens -= same_tail ? 0 : KVR_MIN(tokens, KVR_TAIL_TOKENS);
    offer_promise(work, kvr_place_cut(tree, prompt->end, tokens), prompt->key, true);
    for (size_t i = 0; i < prompt->sides.count && work->learner->places.count < MAX_PLACES; i++) {
        kvr_block_ref side = kvr_place_cut(tree, prompt->sides.items[i], tokens);
        if (side != KVR_NO_BLOCK) {
            work->learner->places.items[work->learner->places.count++] = side;
        }
    }
}

static void use_prompt(search *work, size_t at, kvr_learned_prompt *prompt) {
    kvr_prompts_touch(&work->learner->prompts, prompt);
    bool may_drop = kvr_digest_may_drop(work->digest, at);
    if (may_drop) {
        expect_habit(work, KVR_KEEPS_REASONING, prompt->end);
    }
    if (wants_guess(work, at)) {
        guess_from_prompt(work, at, prompt);
    }
    if (!may_drop) {
        promise_from_prompt(work, at, prompt);
    }
}

static void use_mark(search *work, size_t at, const kvr_learned_mark *known) {
    const kvr_tree *tree = work->learner->tree;
    const kvr_mark *mark = &work->digest->marks.items[at];
    const kvr_learned_prompt *prompt = known->prompt;
    if (wants_guess(work, at)) {
        kvr_prompts_touch(&work->learner->prompts, known->prompt);
        kvr_text_size size = mark->size;
        size.bytes += mark->ends_piece ? 0 : known->gap_bytes / 2; /* they part somewhere there */
        uint32_t tokens = known->parted_tokens > 0 ? known->parted_tokens
                                                   : estimate_within(work->model, prompt, size);
        set_guess(work, at, kvr_place_cut(tree, prompt->end, tokens), tokens);
    }
    if (!mark->after_reasoning) {
        /* No tokenizer makes more tokens than bytes. That says nothing across pieces, as a
         * template may print them in another order. */
        uint64_t after = (uint64_t)prompt->whole.size.bytes - mark->size.bytes + CUE_TOKENS;
        uint32_t end = kvr_place_tokens(tree, prompt->end);
        uint32_t sure = known->in_last_piece && end > after ? (uint32_t)(end - after) : 0;
        sure = KVR_MAX(sure, known->sure_tokens);
        if (sure > kvr_place_tokens(tree, work->found.promise)) {
            offer_promise(work, kvr_place_cut(tree, prompt->end, sure), known->key, false);
        }
    }
}

/* Returns true if earlier marks can add nothing. */
static bool visit(search *work, const kvr_model_tree *model_tree, size_t at) {
    const kvr_prompts *all = &work->learner->prompts;
    const kvr_mark *mark = &work->digest->marks.items[at];
    uint64_t key = kvr_prompt_key(model_tree, mark->key);
    kvr_learned_prompt *prompt = mark->ends_piece ? kvr_table_get(&all->by_key, key) : NULL;
    const kvr_learned_mark *known = prompt ? NULL : kvr_table_get(&all->marks, key);
    if ((prompt || known) && work->found.known_marks == 0) {
        work->found.known_marks = at + 1;
        work->found.known_history = prompt && at + 1 >= work->digest->last_reply &&
                                    (mark->before_reply || at + 1 == work->digest->marks.count);
        work->found.may_have_dropped = kvr_digest_may_drop(work->digest, at);
        work->found.shared_mark = known;
    }
    if (prompt) {
        use_prompt(work, at, prompt);
    } else if (known) {
        use_mark(work, at, known);
    }
    /* Earlier turns have the side places of the blocks that they stored. */
    size_t places = work->learner->places.count;
    return prompt && work->found.promise_is_whole && (places == 1 || places == MAX_PLACES);
}

kvr_prediction kvr_predict(kvr_learner *learner, const kvr_model_tree *model_tree,
                           kvr_digest *digest) {
    search work = {learner, kvr_learner_model(learner, model_tree->name_hash), .digest = digest};
    if (KVR_RESERVE(learner->places, MAX_PLACES)) {
        learner->places.count = 1;
        for (size_t at = digest->marks.count; at-- > 0 && !visit(&work, model_tree, at);) {
        }
    }
    kvr_prediction *found = &work.found;
    found->prompt_tokens = estimate(work.model, found->anchor, kvr_digest_end(digest).size);
    digest->estimated_tokens = found->prompt_tokens;
    digest->info.known_bytes =
        found->known_marks > 0 ? digest->marks.items[found->known_marks - 1].size.bytes : 0;
    digest->info.promised = found->promise != KVR_NO_BLOCK && !work.model->failing;
    return *found;
}

/* ---- Matching ---- */

void kvr_predict_trail(kvr_learner *learner, const kvr_model_tree *model_tree,
                       const kvr_digest *digest, const kvr_prediction *prediction) {
    const kvr_model_habits *model = kvr_learner_model(learner, model_tree->name_hash);
    kvr_trail *trail = &learner->trails.by[KVR_BY_TEXT];
    learner->trails.seed = model_tree->name_hash;
    trail->count = KVR_RESERVE(*trail, digest->marks.count) ? digest->marks.count : 0;
    for (size_t at = 0; at < trail->count; at++) {
        const kvr_mark *mark = &digest->marks.items[at];
        trail->items[at] = (kvr_step){mark->key, estimate(model, prediction->anchor, mark->size)};
    }
}

static kvr_status match_place(kvr_learner *learner, kvr_block_ref place) {
    if (place == KVR_NO_BLOCK) {
        return kvr_match_places(learner->router->index, NULL, 0, 0);
    }
    learner->places.items[0] = place;
    return kvr_match_places(learner->router->index, learner->places.items, learner->places.count,
                            kvr_tree_end(learner->tree, place));
}

static bool has_orphan(const kvr_worker *worker, const kvr_orphan_block *orphan) {
    return worker->view.instance_id == orphan->instance_id &&
           worker->view.dp_rank == orphan->dp_rank && kvr_rank_entry(worker->rank, orphan->hash);
}

/* `walked` tells whether the ranks' answers are those for the guessed place. */
static void note_guesses(kvr_router *router, const kvr_partition *partition,
                         const kvr_prediction *found, bool has_tokens, bool walked) {
    for (size_t i = 0; i < partition->workers.count; i++) {
        const kvr_worker *worker = partition->workers.items[i];
        const uint32_t *hit = walked ? kvr_rank_answer(router->index, worker->rank) : NULL;
        uint32_t tokens = hit ? hit[KVR_TIER_EXTERNAL] : 0;
        if (found->orphan && has_orphan(worker, &found->orphan->orphan)) {
            tokens = KVR_MAX(tokens, found->anchor.tokens);
        }
        tokens = kvr_worker_is_hidden(worker) ? 0 : tokens;
        /* Where like text was sent counts only if tokens or events are missing. */
        if (worker->guesser && (!has_tokens || worker->guesser->blind)) {
            uint32_t sent = kvr_guessed(&router->guesses, worker->guesser, KVR_BY_TEXT);
            tokens = KVR_MAX(tokens, sent);
        }
        worker->rank->text_guess = KVR_MIN(tokens, found->prompt_tokens);
    }
}

kvr_status kvr_learn_match(kvr_router *router, const kvr_partition *partition,
                           const kvr_request *request, kvr_digest *digest) {
    kvr_learner *learner = router->learner;
    const kvr_model_tree *model_tree = partition->tree;
    kvr_prediction found = kvr_predict(learner, model_tree, digest);
    bool has_tokens = request->prompt.token_count > 0 || request->prompt.hash_count > 0;
    if (router->guesses.count > 0) {
        kvr_prediction scaled = found;
        if (request->prompt.token_count > 0) {
            scaled.anchor = (kvr_anchor){kvr_digest_end(digest).size, request->prompt.token_count};
        }
        kvr_predict_trail(learner, model_tree, digest, &scaled);
        kvr_guesses_match_too(&router->guesses, &learner->trails, KVR_BY_TEXT);
    }
    found.prompt_tokens =
        request->prompt.token_count > 0 ? request->prompt.token_count : found.prompt_tokens;
    kvr_block_ref promise = digest->info.promised ? found.promise : KVR_NO_BLOCK;
    bool walks = !has_tokens && found.guess != promise;
    kvr_status status = walks ? match_place(learner, found.guess) : KVR_OK;
    note_guesses(router, partition, &found, has_tokens, walks);
    return has_tokens || status != KVR_OK ? status : match_place(learner, promise);
}

uint32_t kvr_learn_prompt_tokens(const kvr_digest *digest) {
    return digest->estimated_tokens;
}

uint32_t kvr_learn_guess(const kvr_worker *worker) {
    return worker->rank->text_guess;
}

/* ---- When to ask a tokenizer ---- */

/* What the workers that send events have in common. */
typedef struct {
    bool any;
    bool untagged; /* some hold blocks that no tag has named */
    bool mixed;    /* some have blocks that a list of tokens does not teach */
} fleet_facts;

static fleet_facts survey(const kvr_partition *partition) {
    fleet_facts facts = {0};
    for (size_t i = 0; i < partition->workers.count; i++) {
        const kvr_worker *worker = partition->workers.items[i];
        const kvr_layout *layout = &worker->rank->layout;
        if (!worker->eventless) {
            bool silent =
                layout->echo != KVR_ECHO_YES && !layout->echoes_sessions && worker->rank->block_map;
            facts.any = true;
            facts.untagged |= silent || kvr_rank_has_untagged(worker->rank);
            facts.mixed |= silent && layout->mixed_shapes;
        }
    }
    return facts;
}

kvr_ask_reason kvr_router_should_ask(kvr_router *router, const kvr_request *request,
                                     kvr_digest *digest) {
    const kvr_partition *partition =
        kvr_roster_partition(router, request->model, request->routing_group);
    fleet_facts facts = partition ? survey(partition) : (fleet_facts){0};
    if (!facts.any || digest->marks.count == 0) {
        return KVR_ASK_NO;
    }
    const kvr_model_tree *model_tree = partition->tree;
    const kvr_model_habits *model = kvr_learner_model(router->learner, model_tree->name_hash);
    kvr_prediction found = kvr_predict(router->learner, model_tree, digest);
    if (model->failing || facts.mixed) {
        return model->failing ? KVR_ASK_FAILING : KVR_ASK_LAYOUT;
    }
    if (found.may_have_dropped && model->habits[KVR_KEEPS_REASONING] < SETTLED_HABIT) {
        return KVR_ASK_REASONING;
    }
    const kvr_digest_info *info = &digest->info;
    bool much_unknown = (info->text_bytes - info->known_bytes) * UNKNOWN_SHARE > info->text_bytes;
    bool later_turn = digest->last_reply > 0 && digest->last_reply >= found.known_marks;
    return !found.known_history && much_unknown && (facts.untagged || later_turn)
               ? KVR_ASK_UNKNOWN_TEXT
               : KVR_ASK_NO;
}
