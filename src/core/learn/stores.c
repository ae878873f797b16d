/* stores.c: telling which request caused a store, and which of its blocks hold the prompt.
 *
 * An engine stores a prompt in one event for each prefill step, and then the reply one block at a
 * time. So an event of several blocks that continues a request's earlier ones is prefill. A single
 * block may be either, and is only ever guessed. */
#include "core/learn/flight.h"
#include "core/router/ledger.h"

static kvr_block_ref place_of(const kvr_worker *worker, uint64_t hash) {
    const kvr_entry *entry = kvr_rank_entry(worker->rank, hash);
    return entry ? entry->value : KVR_NO_BLOCK;
}

static bool is_prefill(const kvr_flight *flight, const kvr_event *store) {
    if (store->hash_count == 1 || !flight->begun) {
        return store->hash_count > 1;
    }
    /* A busy engine can prefill a single block, and SGLang stores a whole reply at once. In
     * either case the prompt must be clearly unfinished. */
    bool in_doubt = flight->replying || flight->session;
    return !in_doubt || flight->stored_tokens < 0.8 * flight->lesson.estimated_tokens;
}

static void follow_placed(kvr_learner *learner, kvr_flight *flight, kvr_worker *worker,
                          const kvr_event *store, kvr_block_ref last) {
    uint32_t end = kvr_tree_end(learner->tree, last);
    uint32_t start = end - KVR_MIN(end, store->token_count);
    bool is_first_own = !flight->begun && flight->lesson.digest;
    if (is_first_own && !worker->rank->options.copies_as_set) { /* a full report lists the hit */
        kvr_flight_observe(learner, flight, worker, start);
    }
    /* Of another replica's request, the first store that is seen may be in mid-reply. */
    if (is_prefill(flight, store) || is_first_own) {
        flight->sure_tokens = store->hash_count > 1 ? end : start;
    }
    flight->lesson.saw_prefill |= store->hash_count > 1;
    flight->stored_tokens = end;
    kvr_teach_place(learner, &flight->lesson,
                    kvr_place_cut(learner->tree, last, flight->sure_tokens), last);
}

static void follow_orphan(kvr_learner *learner, kvr_flight *flight, const kvr_worker *worker,
                          const kvr_event *store) {
    kvr_learned_prompt *prompt = !flight->begun || is_prefill(flight, store)
                                     ? kvr_lesson_prompt(learner, &flight->lesson)
                                     : NULL;
    if (prompt) {
        prompt->orphan =
            (kvr_orphan_block){worker->view.instance_id, store->hashes[store->hash_count - 1],
                               worker->view.dp_rank, true};
        prompt->whole.tokens = KVR_MAX(prompt->whole.tokens, flight->lesson.estimated_tokens);
    }
    flight->stored_tokens =
        (flight->begun ? flight->stored_tokens : flight->predicted_tokens) + store->token_count;
}

static void report_progress(kvr_learner *learner, kvr_flight *flight, const kvr_event *store) {
    uint32_t total = flight->lesson.estimated_tokens;
    uint32_t left = total - KVR_MIN(total, flight->stored_tokens);
    /* The prompt's length is an estimate, good to about a tenth of its new part. */
    uint32_t error = (total - KVR_MIN(total, flight->lesson.base.tokens)) / 10;
    left = flight->replying || left < store->block_size + error ? 0 : left;
    kvr_ledger_set_prefill(learner->router, flight->reservation_id, left);
    if (left == 0 || flight->ended) {
        kvr_flight_end_prefill(learner, flight);
    }
}

static void follow(kvr_learner *learner, kvr_flight *flight, kvr_worker *worker,
                   const kvr_event *store) {
    /* Another sample of the request, or its recomputation, says nothing new of the prompt. */
    if (flight->begun && (!store->has_parent || store->parent != flight->last_hash)) {
        return;
    }
    flight->last_hash = store->hashes[store->hash_count - 1];
    kvr_block_ref last = place_of(worker, flight->last_hash);
    if (kvr_is_placed(last)) {
        follow_placed(learner, flight, worker, store, last);
    } else if (last == KVR_UNPLACED) {
        follow_orphan(learner, flight, worker, store);
    }
    if (!flight->begun && kvr_is_placed(last) && flight->lesson.key != 0) {
        ++*(flight->session ? &learner->totals.learned_from_sessions
                            : &learner->totals.learned_from_tags);
    }
    flight->begun = true;
    flight->replying |= store->hash_count == 1;
    if (flight->lesson.digest && !flight->prefilled) {
        flight->lesson.digest->info.wants_tokens = false;
        report_progress(learner, flight, store);
    }
}

/* Records a store's blocks that lie off the prompt's path, as those of another size do. */
static void follow_sides(kvr_learner *learner, const kvr_flight *flight, const kvr_worker *worker,
                         const kvr_event *store) {
    kvr_learned_prompt *prompt = kvr_flight_prompt(learner, flight);
    for (uint32_t i = 0; prompt && i < store->hash_count; i++) {
        kvr_block_ref place = place_of(worker, store->hashes[i]);
        uint32_t sure = KVR_MIN(flight->sure_tokens, kvr_place_tokens(learner->tree, prompt->end));
        if (kvr_is_placed(place) && kvr_tree_end(learner->tree, place) <= sure) {
            kvr_prompts_add_side(&learner->prompts, prompt, place);
        }
    }
}

static kvr_flight *flight_of(kvr_learner *learner, kvr_worker *worker, const kvr_event *store,
                             bool on_path) {
    uint64_t text_key = 0;
    uint64_t reservation_id = 0;
    kvr_flight *flight = NULL;
    if (kvr_tag_read(store->session_id, &text_key, &reservation_id)) {
        worker->rank->layout.echo = KVR_ECHO_YES;
        flight = kvr_flight_of_tag(learner, worker, text_key, reservation_id);
    } else {
        kvr_session *group = kvr_session_find(learner, worker->view.instance_id, store->session_id);
        if (!group) {
            kvr_rank_note_untagged(worker->rank);
            return NULL;
        }
        flight = kvr_session_attribute(learner, group, on_path ? store : NULL);
        worker->rank->layout.echoes_sessions = true;
    }
    return flight && flight->lesson.model_tree == worker->rank->model_tree ? flight : NULL;
}

/* Whether the store is of the group whose blocks make up a prompt's path: the first that needs
 * every block. */
static bool is_on_path(const kvr_rank *rank, const kvr_change *store) {
    for (uint32_t group = 0; group < rank->layout.groups.count; group++) {
        if (rank->layout.groups.items[group].rule == KVR_GROUP_PREFIX) {
            return store->places && store->group == group;
        }
    }
    return store->places;
}

static bool is_gpu_store(const kvr_change *change) {
    return change->action == KVR_DO_STORE && change->tier == KVR_TIER_GPU;
}

void kvr_learn_batch(kvr_worker *worker, const kvr_change *changes, uint32_t count) {
    kvr_learner *learner = worker->router->learner;
    bool echoed = false;
    for (const kvr_change *store = changes; store < changes + count; store++) {
        if (!store->places || !is_gpu_store(store)) {
            continue;
        }
        if (store->event->session_id.size == 0) {
            kvr_rank_note_untagged(worker->rank);
        } else if (is_on_path(worker->rank, store)) {
            kvr_flight *flight = flight_of(learner, worker, store->event, true);
            echoed = true;
            if (flight) {
                follow(learner, flight, worker, store->event);
            }
        }
    }
    for (uint32_t i = 0; echoed && worker->rank->layout.mixed_shapes && i < count; i++) {
        const kvr_event *store = changes[i].event;
        if (is_gpu_store(&changes[i]) && store->session_id.size > 0 &&
            !is_on_path(worker->rank, &changes[i])) {
            const kvr_flight *flight = flight_of(learner, worker, store, false);
            if (flight) {
                follow_sides(learner, flight, worker, store);
            }
        }
    }
    if (echoed) {
        kvr_prompts_trim(&learner->prompts);
    }
}
