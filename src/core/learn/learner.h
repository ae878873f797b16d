/* learner.h: the state that the files of this folder share. */
#ifndef KVR_CORE_LEARN_LEARNER_H
#define KVR_CORE_LEARN_LEARNER_H

#include "core/learn/learn.h"
#include "core/learn/model.h"
#include "core/learn/prompts.h"

/* How many of a prompt's last tokens may be the template's cue for the reply. */
enum { KVR_TAIL_TOKENS = 16 };

struct kvr_learner {
    kvr_router *router;
    kvr_tree *tree;
    kvr_prompts prompts;
    kvr_table models; /* by the name of their tree */
    kvr_model_habits other_models;

    kvr_table flights;  /* by instance and tag */
    kvr_table sessions; /* by instance and the client's session id */
    kvr_list ended;     /* our own flights, in the order of their ends */
    kvr_list foreign;   /* other replicas', in the order of their last stores */
    size_t foreign_count;

    kvr_observe_fn watcher;
    void *watcher_context;
    kvr_learning_stats totals;

    /* Memory that calls reuse. */
    KVR_ARRAY(kvr_block_ref) places; /* a prediction's side places, after one free slot */
    kvr_trails trails;
};

/* What learned prompts say of a text. Its pointers last until a prompt is forgotten. */
typedef struct {
    size_t known_marks; /* up to the deepest known one */
    bool known_history; /* the previous turn's prompt has been learned */
    bool may_have_dropped;
    kvr_anchor anchor; /* the deepest point whose tokens can be told */
    uint32_t prompt_tokens;

    kvr_block_ref promise;
    uint64_t promise_key;
    bool promise_is_whole; /* it comes from a whole prompt, not from a mark inside one */
    kvr_block_ref guess;
    const kvr_learned_prompt *orphan;

    /* The text passes through this place if the model has the habit. */
    kvr_block_ref habit_place;
    kvr_habit habit;

    /* The deepest known mark, if it lies inside a prompt. */
    const kvr_learned_mark *shared_mark;
} kvr_prediction;

/* The places that a request's tokens are expected to pass, each pinned until they show. */
typedef struct {
    kvr_block_ref promise;
    uint64_t promise_key;
    bool promise_is_whole;
    kvr_block_ref habit_place;
    kvr_habit habit;
    kvr_block_ref sibling; /* the end of a prompt that shares the mark */
    uint64_t mark_key;
    uint32_t mark_tokens; /* estimated */
    uint32_t gap_bytes;   /* the two texts differ within so many after the mark */
} kvr_checks;

/* A text whose place is being learned. */
typedef struct {
    kvr_model_tree *model_tree;
    uint64_t key;
    kvr_digest *digest; /* NULL for another replica's request */
    kvr_anchor base;
    uint32_t estimated_tokens;
    bool saw_prefill; /* so a single block is very likely the reply's */
    kvr_checks checks;
} kvr_lesson;

/* Never NULL: past a limit, models share one entry. */
kvr_model_habits *kvr_learner_model(kvr_learner *learner, uint64_t name_hash);

/* ---- predict.c ---- */

/* Also fills the learner's `places`. */
kvr_prediction kvr_predict(kvr_learner *learner, const kvr_model_tree *model_tree,
                           kvr_digest *digest);

/* Fills the learner's `trails` with the digest's marks. */
void kvr_predict_trail(kvr_learner *learner, const kvr_model_tree *model_tree,
                       const kvr_digest *digest, const kvr_prediction *prediction);

/* ---- check.c ---- */

kvr_checks kvr_checks_begin(kvr_learner *learner, const kvr_digest *digest,
                            const kvr_prediction *prediction);

/* The text's tokens lead to `place`. Each check is made once, when the place is deep enough. */
void kvr_checks_run(kvr_learner *learner, kvr_lesson *lesson, kvr_block_ref place);
void kvr_checks_end(kvr_learner *learner, kvr_checks *checks);

/* ---- teach.c ---- */

/* It holds a use of the model tree and of the digest, until kvr_lesson_end. */
kvr_lesson kvr_lesson_begin(kvr_learner *learner, kvr_model_tree *model_tree, kvr_digest *digest,
                            const kvr_prediction *prediction);
void kvr_lesson_end(kvr_learner *learner, kvr_lesson *lesson);

/* The lesson's prompt. NULL if it has no text, or memory ran out. */
kvr_learned_prompt *kvr_lesson_prompt(kvr_learner *learner, const kvr_lesson *lesson);

/* The request's blocks go on to `tip`. Those up to `end` surely hold its prompt alone. */
void kvr_teach_place(kvr_learner *learner, kvr_lesson *lesson, kvr_block_ref end,
                     kvr_block_ref tip);

/* The whole prompt has been placed, so the marks inside it can be used. */
void kvr_teach_marks(kvr_learner *learner, const kvr_lesson *lesson);

/* As kvr_router_learn_tokens. */
kvr_status kvr_teach_tokens(kvr_learner *learner, const kvr_partition *partition,
                            kvr_lesson *lesson, const kvr_prompt *prompt);

/* ---- flight.c ---- */

/* Ends a slice of the flights that no more stores will come for by `now_s`. Returns true if more
 * are due. */
bool kvr_flights_expire(kvr_learner *learner, double now_s);

#endif
