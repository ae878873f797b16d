/* learn.h: the router's calls into learning. docs/learning.md has the rules.
 *
 *   digest.c   text to marks, and tags          flight.c   requests whose stores may yet arrive
 *   prompts.c  marks to places in the index     session.c  those that carry no tag
 *   predict.c  what is known of a new text      stores.c   which blocks hold a request's prompt
 *   model.c    each model's habits              teach.c    recording that, or a list of tokens
 *   save.c     all of it, for a snapshot        check.c    whether predictions held */
#ifndef KVR_CORE_LEARN_LEARN_H
#define KVR_CORE_LEARN_LEARN_H

#include "core/router/router.h"

typedef struct kvr_learner kvr_learner;

/* One try of a request, from when it is sent until its last stores must have arrived. */
typedef struct kvr_flight kvr_flight;

/* NULL if memory ran out. Free it after the workers, and before the guesses and the index. */
kvr_learner *kvr_learner_new(kvr_router *router);
void kvr_learner_free(kvr_learner *learner);

/* Does one slice of what is due, and returns true if more is. */
bool kvr_learner_tick(kvr_learner *learner);

/* Call it after kvr_match and kvr_guesses_match. If the request has no tokens, it replaces the
 * ranks' answers with those for the digest's text. */
kvr_status kvr_learn_match(kvr_router *router, const kvr_partition *partition,
                           const kvr_request *request, kvr_digest *digest);

/* These two read the last match. A guess includes the tokens that are cached. */
uint32_t kvr_learn_prompt_tokens(const kvr_digest *digest);
uint32_t kvr_learn_guess(const kvr_worker *worker);

/* The request was booked on `chosen`. NULL if memory ran out. */
kvr_flight *kvr_learn_sent(kvr_router *router, kvr_digest *digest, const kvr_request *request,
                           const kvr_candidate *chosen, uint64_t reservation_id);

/* Its reservation is over. `computed` tells whether the engine got through the prompt.
 * Accepts NULL. */
void kvr_learn_ended(kvr_router *router, kvr_flight *flight, bool computed);

/* Reads the stores of a batch that has just been applied to the worker. */
void kvr_learn_batch(kvr_worker *worker, const kvr_change *changes, uint32_t count);

#endif
