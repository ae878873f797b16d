/* traffic.h: the events of a busy fleet, for benchmarks.
 *
 * Prompt number `n` goes to worker `n % TRAFFIC_WORKERS`. It is one system prompt followed by
 * tokens of its own, so any prompt can be made again from its number. */
#ifndef KVR_SUPPORT_TRAFFIC_H
#define KVR_SUPPORT_TRAFFIC_H

#include "kvroute.h"

enum { TRAFFIC_WORKERS = 16, TRAFFIC_SYSTEM_TOKENS = 512, TRAFFIC_PROMPT_TOKENS = 12288 };

typedef enum {
    TRAFFIC_DENSE,
    TRAFFIC_WINDOW, /* a sliding-window group beside full attention */
    TRAFFIC_MAMBA,  /* a state at every 32nd block beside full attention */
    TRAFFIC_HOST,   /* every block is also offloaded, and named there by its hash alone */
    TRAFFIC_PAGES   /* SGLang's pages of one token, removed a node at a time */
} traffic_model;

typedef struct traffic traffic;

/* These end the program if memory runs out. */
traffic *traffic_new(traffic_model model);
void traffic_free(traffic *fleet);

/* How many blocks each prompt adds after the system prompt. */
uint32_t traffic_prompt_blocks(const traffic *fleet);

/* What these return lasts until the next call. */
kvr_prompt traffic_prompt(traffic *fleet, uint64_t number);

/* The message that stores a prompt. Where `resident` prompts came before it, it first evicts the
 * oldest, tail first and with one event for each block, as vLLM does. */
kvr_text traffic_message(traffic *fleet, uint64_t number, uint64_t resident);
kvr_text traffic_clear(traffic *fleet);

#endif
