/* flight.h: the requests whose stores may still arrive, ours and other replicas'. */
#ifndef KVR_CORE_LEARN_FLIGHT_H
#define KVR_CORE_LEARN_FLIGHT_H

#include "core/learn/learner.h"

typedef struct kvr_session kvr_session;

struct kvr_flight {
    kvr_link link;
    uint64_t key; /* in the learner's flights, unless it has a session */
    kvr_session *session;
    kvr_lesson lesson;
    kvr_guess *guess;
    uint64_t instance_id;
    uint32_t dp_rank;
    uint64_t reservation_id;
    uint32_t predicted_tokens;
    uint32_t stored_tokens; /* how far its stores reach; estimated for orphans */
    uint32_t sure_tokens;   /* how far its prompt surely does */
    uint64_t last_hash;
    double sent_s;
    double last_s; /* its end; for another replica's, its last store */
    bool begun;    /* a store has come */
    bool replying; /* a store of one block has */
    bool prefilled;
    bool ended;
    bool computed;
    bool measured;
};

/* NULL if nothing has been learned of its text. */
static inline kvr_learned_prompt *kvr_flight_prompt(const kvr_learner *learner,
                                                    const kvr_flight *flight) {
    return kvr_table_get(&learner->prompts.by_key, flight->lesson.key);
}

/* Finds the tag's flight, or adds one for another replica's request. NULL if memory ran out. */
kvr_flight *kvr_flight_of_tag(kvr_learner *learner, const kvr_worker *worker, uint64_t text_key,
                              uint64_t reservation_id);

/* The prompt's stores are all there, as far as can be told. */
void kvr_flight_end_prefill(kvr_learner *learner, kvr_flight *flight);

/* Counts and reports the flight's hit. */
void kvr_flight_observe(kvr_learner *learner, const kvr_flight *flight, kvr_worker *worker,
                        uint32_t tokens);

/* ---- session.c ---- */

/* False if memory ran out. */
bool kvr_session_join(kvr_learner *learner, kvr_flight *flight);
void kvr_session_note_end(const kvr_flight *flight);
void kvr_session_leave(kvr_learner *learner, kvr_flight *flight);

/* NULL if we sent the instance no request with that id lately. */
kvr_session *kvr_session_find(const kvr_learner *learner, uint64_t instance_id, kvr_text id);

/* The flight that alone can have caused the store, or NULL. `store` is NULL for one that lies off
 * the prompt's path. */
kvr_flight *kvr_session_attribute(kvr_learner *learner, kvr_session *group, const kvr_event *store);

#endif
