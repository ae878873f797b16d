/* generate.h: generated workloads of chats and coding agents, for runs with no trace.
 * A turn's prompt is the one before, its answer and a new message. It waits for that answer. */
#ifndef KVR_SIM_WORKLOAD_GENERATE_H
#define KVR_SIM_WORKLOAD_GENERATE_H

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
    double turn_gap_s;  /* from an answer to the next turn */
} kvr_chat_options;

extern const kvr_chat_options kvr_default_chats;

bool kvr_chats_are_default(const kvr_chat_options *options);

/* Each adds to the trace; for both in one trace, add the agents first. Whatever the result, free
 * the trace. */
kvr_status kvr_generate_agents(kvr_trace *trace, uint64_t sessions, uint64_t seed,
                               kvr_error *error);
kvr_status kvr_generate_chats(kvr_trace *trace, const kvr_chat_options *options, uint64_t seed,
                              kvr_error *error);

#endif
