#include "core/learn/model.h"

#include "core/router/guess.h"

enum {
    MIN_SAMPLE_BYTES = 256, /* a shorter prompt is mostly its template */
    FAILURES_TO_FAIL = 3,
    FAILING_WINDOW = 0xff,   /* the last 8 checks */
    RECOVERY_WINDOW = 0xffff /* the last 16 */
};

static const double DECAY = 0.95;
static const double STEP = 0.25;

kvr_model_habits kvr_model_defaults(void) {
    /* The habits start so near to even that the first observation decides. */
    return (kvr_model_habits){.bytes = 16 * KVR_BYTES_PER_TOKEN,
                              .tokens = 16,
                              .media_tokens = 1024,
                              .habits = {[KVR_KEEPS_REASONING] = 0.55,
                                         [KVR_KEEPS_REPLY] = 0.45,
                                         [KVR_KEEPS_REPLY_AT_USER] = 0.45}};
}

double kvr_model_tokens(const kvr_model_habits *model, kvr_text_size size) {
    return size.bytes * model->tokens / model->bytes + size.media * model->media_tokens;
}

void kvr_model_note_tokens(kvr_model_habits *model, kvr_text_size size, uint32_t tokens) {
    if (size.media > 0) {
        double rest = tokens - kvr_model_tokens(model, (kvr_text_size){size.bytes, 0});
        model->media_tokens += (KVR_MAX(rest / size.media, 1) - model->media_tokens) / 2;
    } else if (size.bytes >= MIN_SAMPLE_BYTES && tokens > 0) {
        model->bytes = model->bytes * DECAY + size.bytes;
        model->tokens = model->tokens * DECAY + tokens;
    }
}

void kvr_model_note_habit(kvr_model_habits *model, kvr_habit habit, bool held) {
    double rate = model->habits[habit] + (held - model->habits[habit]) * STEP;
    model->habits[habit] = KVR_MAX(rate, 0.01);
}

bool kvr_model_note_check(kvr_model_habits *model, bool passed) {
    bool was_failing = model->failing;
    model->failures = model->failures << 1 | !passed;
    model->failing = was_failing
                         ? (model->failures & RECOVERY_WINDOW) != 0
                         : __builtin_popcount(model->failures & FAILING_WINDOW) >= FAILURES_TO_FAIL;
    return model->failing != was_failing;
}
