/* advice.h: whether routing to an engine is exact, and which of its flags would make it so. */
#ifndef KVR_FLEET_PROBE_ADVICE_H
#define KVR_FLEET_PROBE_ADVICE_H

#include "fleet/engines/facts.h"

typedef enum {
    KVR_EVENTS_CONNECTING, /* too early to say */
    KVR_EVENTS_NONE,       /* no endpoint is known */
    KVR_EVENTS_UNREACHED,  /* nothing answers at the endpoint */
    KVR_EVENTS_AWAITED,    /* the router listens, and no batch has come */
    KVR_EVENTS_FOLLOWED
} kvr_events_state;

/* Where the router gets a prompt's place in the index. Zeroed, it only asks a tokenizer. */
typedef struct {
    bool learns; /* from tagged events */
    bool never_asks;
} kvr_token_use;

/* Appends a phrase that starts with "exact", "guessed" or "by load". `endpoint` is that of a rank
 * in the state `events`, or NULL. */
void kvr_advice_write(kvr_buf *out, const kvr_facts *facts, kvr_events_state events,
                      const char *endpoint, kvr_token_use use);

#endif
