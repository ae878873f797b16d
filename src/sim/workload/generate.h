/* generate.h: a generated workload of multi-turn chats, for runs with no trace. */
#ifndef KVR_SIM_CHATS_H
#define KVR_SIM_CHATS_H

#include "sim/workload/trace.h"

/* All but the first three are means of exponential distributions. */
typedef struct {
    uint64_t chats;   /* at least 1, as is the next */
    uint64_t systems; /* how many different system prompts they have */
    uint64_t system_tokens;
    double turns; /* at least 1 */
    double message_tokens;
    double output_tokens;
    double start_gap_s; /* from one chat's first turn to the next chat's */
    double turn_gap_s;
} kvr_chat_options;

extern const kvr_chat_options kvr_default_chats;

bool kvr_chats_are_default(const kvr_chat_options *options);

/* Each turn's prompt is the one before, its output and a new message. Whatever the result, free the
 * trace. */
kvr_status kvr_chats_generate(kvr_trace *trace, const kvr_chat_options *options, uint64_t seed,
                              kvr_error *error);

#endif
