/* model.h: what has been learned of one model's tokenizer and chat template. */
#ifndef KVR_CORE_LEARN_MODEL_H
#define KVR_CORE_LEARN_MODEL_H

#include <math.h>

#include "core/base/bounds.h"
#include "core/learn/digest.h"

/* Things that some templates and clients do, and others do not. */
typedef enum {
    KVR_KEEPS_REASONING,     /* earlier reasoning stays in the prompt after a user's turn */
    KVR_KEEPS_REPLY,         /* a reply comes back with the tokens that were generated */
    KVR_KEEPS_REPLY_AT_USER, /* the same, when a user's turn follows it */
    KVR_HABIT_COUNT
} kvr_habit;

typedef struct {
    double bytes; /* these two are decaying sums over prompts */
    double tokens;
    double media_tokens;            /* for one image or the like */
    double habits[KVR_HABIT_COUNT]; /* how often each held lately, from 0 to 1 */
    uint32_t failures;              /* a bit for each recent check, the latest lowest */
    bool failing;
    bool changes_tail; /* a prompt's last tokens differ in the next turn */
} kvr_model_habits;

kvr_model_habits kvr_model_defaults(void);

double kvr_model_tokens(const kvr_model_habits *model, kvr_text_size size);

static inline uint32_t kvr_whole_tokens(double tokens) {
    return (uint32_t)KVR_MIN(ceil(tokens), KVR_MAX_PROMPT_TOKENS);
}

/* A prompt of that size had so many tokens. */
void kvr_model_note_tokens(kvr_model_habits *model, kvr_text_size size, uint32_t tokens);

void kvr_model_note_habit(kvr_model_habits *model, kvr_habit habit, bool held);

static inline bool kvr_model_has_habit(const kvr_model_habits *model, kvr_habit habit) {
    return model->habits[habit] >= 0.5;
}

/* Records whether a prompt began as had been learned. Returns true if `failing` changed. */
bool kvr_model_note_check(kvr_model_habits *model, bool passed);

#endif
