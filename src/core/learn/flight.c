#include "core/learn/flight.h"

#include <stdlib.h>

#include "core/router/roster.h"
#include "core/router/worker.h"

enum { MAX_FOREIGN_FLIGHTS = 1 << 16, EXPIRY_SLICE = 32 };

static const double FOREIGN_IDLE_S = 60;

static uint64_t tag_key(uint64_t instance_id, uint64_t text_key, uint64_t reservation_id) {
    return kvr_hash_pair(kvr_hash_pair(instance_id, text_key), reservation_id);
}

/* ---- Our own requests ---- */

static void leave_guess(kvr_learner *learner, kvr_flight *flight, const kvr_candidate *chosen,
                        const kvr_prediction *prediction) {
    kvr_worker *worker = chosen->worker;
    /* Marking a long text takes time, and adds nothing where nearly all of it is cached. */
    bool adds_little = chosen->gpu_tokens * 16 >= flight->lesson.estimated_tokens * 15.0;
    if (worker->guesser && !adds_little) {
        kvr_predict_trail(learner, flight->lesson.model_tree, flight->lesson.digest, prediction);
        flight->guess = kvr_guess_new(&learner->router->guesses, worker->guesser, &learner->trails,
                                      KVR_BY_TEXT);
    }
}

static bool track(kvr_learner *learner, kvr_flight *flight) {
    const kvr_digest *digest = flight->lesson.digest;
    if (digest->session != 0) {
        return kvr_session_join(learner, flight);
    }
    flight->key = tag_key(flight->instance_id, kvr_digest_end(digest).key, flight->reservation_id);
    return kvr_table_put(&learner->flights, flight->key, flight);
}

kvr_flight *kvr_learn_sent(kvr_router *router, kvr_digest *digest, const kvr_request *request,
                           const kvr_candidate *chosen, uint64_t reservation_id) {
    kvr_learner *learner = router->learner;
    const kvr_worker *worker = chosen->worker;
    kvr_flight *flight = malloc(sizeof *flight);
    if (!flight) {
        return NULL;
    }
    kvr_prediction prediction = kvr_predict(learner, worker->rank->model_tree, digest);
    uint32_t token_count = request->prompt.token_count;
    prediction.prompt_tokens = token_count > 0 ? token_count : prediction.prompt_tokens;
    bool all_on_gpu = chosen->gpu_tokens == chosen->cached_tokens;
    *flight = (kvr_flight){
        .lesson = kvr_lesson_begin(learner, worker->rank->model_tree, digest, &prediction),
        .instance_id = chosen->instance_id,
        .dp_rank = chosen->dp_rank,
        .reservation_id = reservation_id,
        .predicted_tokens =
            (uint32_t)(chosen->gpu_tokens + (all_on_gpu ? chosen->guessed_tokens : 0)),
        .sent_s = kvr_router_now(router)};
    if (!track(learner, flight)) {
        kvr_lesson_end(learner, &flight->lesson);
        free(flight);
        return NULL;
    }
    leave_guess(learner, flight, chosen, &prediction);
    const kvr_layout *layout = &worker->rank->layout;
    bool echoes = layout->echo == KVR_ECHO_YES || (flight->session && layout->echoes_sessions);
    if (token_count > 0 && (!echoes || flight->session)) {
        kvr_teach_tokens(learner, worker->partition, &flight->lesson, &request->prompt);
    } else if (!echoes && !worker->eventless &&
               !(prediction.known_history && prediction.known_marks == digest->marks.count)) {
        kvr_digest_want_tokens(digest);
    }
    return flight;
}

void kvr_flight_end_prefill(kvr_learner *learner, kvr_flight *flight) {
    flight->prefilled = true;
    kvr_teach_marks(learner, &flight->lesson);
    const kvr_learned_prompt *prompt = kvr_flight_prompt(learner, flight);
    if (prompt && (prompt->tip != KVR_NO_BLOCK || prompt->orphan.is_set)) {
        kvr_guess_drop(&learner->router->guesses, flight->guess);
        flight->guess = NULL;
    }
}

/* Settles the prompt's length, and learns the model's bytes to a token from it. */
static void measure(kvr_learner *learner, kvr_flight *flight) {
    kvr_lesson *lesson = &flight->lesson;
    const kvr_learned_prompt *prompt = kvr_flight_prompt(learner, flight);
    uint32_t tokens = lesson->digest->prompt_tokens;
    if (prompt && prompt->tip != KVR_NO_BLOCK && flight->begun) {
        if (tokens > 0) {
            kvr_teach_place(learner, lesson, prompt->end, prompt->tip);
            prompt = kvr_flight_prompt(learner, flight);
        }
        tokens = prompt ? prompt->whole.tokens : tokens;
    }
    flight->measured = tokens > 0;
    if (flight->measured && !lesson->digest->taught) {
        kvr_model_note_tokens(kvr_learner_model(learner, lesson->model_tree->name_hash),
                              kvr_digest_end(lesson->digest).size, tokens);
    }
}

void kvr_learn_ended(kvr_router *router, kvr_flight *flight, bool computed) {
    if (!flight) {
        return;
    }
    kvr_learner *learner = router->learner;
    flight->ended = true;
    flight->computed = computed;
    flight->last_s = kvr_router_now(router);
    kvr_list_append(&learner->ended, &flight->link);
    if (flight->session) {
        kvr_session_note_end(flight);
    }
    if (!computed) {
        kvr_guess_drop(&router->guesses, flight->guess);
        flight->guess = NULL;
        return;
    }
    measure(learner, flight);
    if (flight->begun && !flight->prefilled) {
        kvr_flight_end_prefill(learner, flight);
    }
    kvr_prompts_trim(&learner->prompts);
}

void kvr_flight_observe(kvr_learner *learner, const kvr_flight *flight, kvr_worker *worker,
                        uint32_t tokens) {
    learner->totals.observed_requests++;
    learner->totals.observed_tokens += tokens;
    learner->totals.predicted_tokens += flight->predicted_tokens;
    if (learner->watcher) {
        kvr_observation seen = {worker, flight->reservation_id, flight->predicted_tokens, tokens};
        learner->watcher(learner->watcher_context, &seen);
    }
}

/* ---- Other replicas' requests ---- */

static void destroy(kvr_learner *learner, kvr_flight *flight) {
    kvr_list_remove(flight->lesson.digest ? &learner->ended : &learner->foreign, &flight->link);
    learner->foreign_count -= !flight->lesson.digest;
    if (flight->session) {
        kvr_session_leave(learner, flight);
    } else if (kvr_table_get(&learner->flights, flight->key) == flight) {
        kvr_table_delete(&learner->flights, flight->key);
    }
    kvr_guess_drop(&learner->router->guesses, flight->guess);
    kvr_lesson_end(learner, &flight->lesson);
    free(flight);
}

kvr_flight *kvr_flight_of_tag(kvr_learner *learner, const kvr_worker *worker, uint64_t text_key,
                              uint64_t reservation_id) {
    uint64_t key = tag_key(worker->view.instance_id, text_key, reservation_id);
    kvr_flight *flight = kvr_table_get(&learner->flights, key);
    if (flight && flight->lesson.digest) {
        return flight;
    }
    if (flight) {
        kvr_list_remove(&learner->foreign, &flight->link);
    } else {
        if (learner->foreign_count == MAX_FOREIGN_FLIGHTS) {
            destroy(learner, KVR_OWNER(learner->foreign.first, kvr_flight, link));
        }
        flight = text_key != 0 ? calloc(1, sizeof *flight) : NULL;
        if (!flight || !kvr_table_put(&learner->flights, key, flight)) {
            free(flight);
            return NULL;
        }
        kvr_model_tree *model_tree = worker->rank->model_tree;
        model_tree->uses++;
        flight->key = key;
        flight->lesson = (kvr_lesson){model_tree, .key = kvr_prompt_key(model_tree, text_key)};
        learner->foreign_count++;
    }
    flight->last_s = kvr_router_now(learner->router);
    kvr_list_append(&learner->foreign, &flight->link);
    return flight;
}

/* ---- Expiry ---- */

static kvr_worker *worker_of(const kvr_router *router, const kvr_flight *flight) {
    const kvr_partition *partition = kvr_table_get(&router->instances, flight->instance_id);
    return partition ? kvr_roster_find(partition, flight->instance_id, flight->dp_rank) : NULL;
}

/* No store named the request: its whole prompt was cached, or the engine echoes nothing. */
static void explain_silence(kvr_learner *learner, const kvr_flight *flight, kvr_worker *worker) {
    kvr_layout *layout = &worker->rank->layout;
    uint64_t size = kvr_rank_block_size(worker->rank);
    uint32_t counted = flight->lesson.digest->prompt_tokens;
    uint32_t tokens = counted > 0 ? counted : flight->lesson.estimated_tokens;
    bool all_cached = flight->predicted_tokens + 2 * size > tokens;
    if (all_cached && layout->echo == KVR_ECHO_YES) {
        uint64_t whole = counted > 0 ? (counted - 1) / size * size : flight->predicted_tokens;
        kvr_flight_observe(learner, flight, worker, (uint32_t)whole);
    } else if (!all_cached && layout->untagged_s >= flight->sent_s) {
        layout->echo = KVR_ECHO_NO;
    }
}

static void retire(kvr_learner *learner, kvr_flight *flight) {
    kvr_worker *worker = flight->computed ? worker_of(learner->router, flight) : NULL;
    if (worker) {
        if (!flight->measured) {
            measure(learner, flight);
        }
        if (!flight->begun && !flight->session && kvr_rank_block_size(worker->rank) > 0) {
            explain_silence(learner, flight, worker);
        }
        if (kvr_worker_is_blind(worker) || !kvr_flight_prompt(learner, flight)) {
            kvr_guess_keep(&learner->router->guesses, flight->guess,
                           kvr_router_now(learner->router));
            flight->guess = NULL;
        }
    }
    destroy(learner, flight);
}

static kvr_flight *first_due(const kvr_list *flights, double since_s) {
    kvr_flight *flight = flights->first ? KVR_OWNER(flights->first, kvr_flight, link) : NULL;
    return flight && flight->last_s <= since_s ? flight : NULL;
}

bool kvr_flights_expire(kvr_learner *learner, double now_s) {
    for (int i = 0; i < EXPIRY_SLICE; i++) {
        kvr_flight *flight = first_due(&learner->ended, now_s - learner->router->guesses.brief_s);
        flight = flight ? flight : first_due(&learner->foreign, now_s - FOREIGN_IDLE_S);
        if (!flight) {
            return false;
        }
        retire(learner, flight);
    }
    return true;
}
