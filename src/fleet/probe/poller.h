/* poller.h: reads one engine's load about once a second, from whichever route it has. */
#ifndef KVR_FLEET_PROBE_POLLER_H
#define KVR_FLEET_PROBE_POLLER_H

#include "fleet/engines/traits.h"
#include "io/http/client.h"

/* Set the first seven fields, zero the rest, and call kvr_poller_init. Free its client before
 * kvr_poller_free. */
typedef struct {
    kvr_http_client *client;
    const kvr_buf *authorization;
    const kvr_facts *facts;
    bool wants_metrics; /* so its Prometheus text is preferred to a cheaper route */
    /* Asked before each poll. `wakes` says that the poll would keep an idle engine from sleeping.
     */
    bool (*should_poll)(void *context, bool wakes);
    /* `load` is new. `metrics` is the Prometheus text, or absent. */
    void (*on_load)(void *context, kvr_text metrics);
    void *context;

    kvr_engine_load load;
    struct event *timer;
    bool polling;
    bool was_idle; /* at the last poll */
    bool lacks_loads;
    bool lacks_metrics;
    uint64_t random;
} kvr_poller;

/* False if memory ran out. */
bool kvr_poller_init(kvr_poller *poller, struct event_base *base, uint64_t seed);
void kvr_poller_free(kvr_poller *poller);

/* Polls at once, and from then on for as long as it lives. */
void kvr_poller_start(kvr_poller *poller);

/* Forgets all that it knew of the engine's process. */
void kvr_poller_reset(kvr_poller *poller);

#endif
