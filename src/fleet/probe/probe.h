/* probe.h: keeps asking one engine about itself: its models, ranks and event endpoints, its health
 * and its load. It logs what goes wrong, and what to do about it. */
#ifndef KVR_PROBE_PROBE_H
#define KVR_PROBE_PROBE_H

#include "fleet/engines/facts.h"
#include "fleet/probe/load.h"
#include "io/http/client.h"

typedef struct kvr_probe kvr_probe;

/* The strings are copied. Every callback is required, and none may free the probe. */
typedef struct {
    const char *url;
    const char *key_file; /* NULL, or a file that holds the engine's API key */
    void *context;
    /* The facts are new or have changed, and last until the next such call. There is at least one
     * rank. There may be no model, if the engine would not list them. */
    void (*on_facts)(void *context, const kvr_facts *facts);
    /* The first verdict, and each change. An engine is not up before its facts are known. */
    void (*on_health)(void *context, bool up);
    void (*on_load)(void *context, const kvr_rank_load *load);
    /* Another process now serves the URL, so guesses about its cache are void. */
    void (*on_restart)(void *context);
} kvr_probe_options;

/* Starts asking. NULL for a bad URL or key file, or if memory ran out. */
kvr_probe *kvr_probe_new(struct event_base *base, const kvr_probe_options *options,
                         kvr_error *error);

/* Accepts NULL. */
void kvr_probe_free(kvr_probe *probe);

/* Empty before the first `on_facts`. */
const kvr_facts *kvr_probe_facts(const kvr_probe *probe);

/* NULL, or why the engine is down or not yet set up. */
const char *kvr_probe_problem(const kvr_probe *probe);

/* Logs whether routing to this engine is exact or guessed, and which flag would make it exact.
 * It says nothing that it said last time. */
void kvr_probe_announce(kvr_probe *probe, bool has_events);

/* The Authorization line for kvroute's own calls, or an empty text. */
kvr_text kvr_probe_authorization(const kvr_probe *probe);

/* Another request to the engine failed. If it was unreachable, `on_health` runs before this
 * returns. Either way its health is checked soon. */
void kvr_probe_suspect(kvr_probe *probe, const kvr_http_response *failure);

/* Whether it is down because its health check gets no answer at all. */
bool kvr_probe_is_frozen(const kvr_probe *probe);

/* Returns the time as of which its models are known, or infinity while it is down. If that is
 * before `since_s`, it asks for them again, at most a few times a second. */
double kvr_probe_refresh(kvr_probe *probe, double since_s);

#endif
