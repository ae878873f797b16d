/* probe.h: keeps asking one engine about itself: its models, ranks and event endpoints, its health
 * and its load. It logs what goes wrong, and what to do about it. */
#ifndef KVR_FLEET_PROBE_PROBE_H
#define KVR_FLEET_PROBE_PROBE_H

#include "fleet/engines/traits.h"
#include "io/http/client.h"

typedef struct kvr_probe kvr_probe;

/* The strings are copied. Every callback is required, and none may free the probe. */
typedef struct {
    const char *url;
    const char *key_file; /* NULL, or a file that holds the engine's API key */
    const char *ca_file;  /* NULL, or the authorities that vouch for an https:// engine */
    bool wants_metrics;   /* `on_load` is to get the Prometheus text if the engine has any */
    void *context;
    /* The facts are new or have changed, and last until the next such call. There is at least one
     * rank. There may be no model, if the engine would not list them. */
    void (*on_facts)(void *context, const kvr_facts *before, const kvr_facts *facts);
    /* The first verdict, and each change of it or of kvr_probe_may_serve. An engine is not up
     * before its facts are known. */
    void (*on_health)(void *context, bool up);
    /* `metrics` is the Prometheus text that `load` was read from, or absent. */
    void (*on_load)(void *context, const kvr_engine_load *load, kvr_text metrics);
    /* Whether the router has requests in flight on it. */
    bool (*is_busy)(void *context);
    /* Another process now serves the URL, so guesses about its cache are void. It began after
     * about `gone_s`. */
    void (*on_restart)(void *context, double gone_s);
} kvr_probe_options;

/* Starts asking. NULL for a bad URL, key file or CA file, or if memory ran out. */
kvr_probe *kvr_probe_new(struct event_base *base, const kvr_probe_options *options,
                         kvr_error *error);

/* Accepts NULL. */
void kvr_probe_free(kvr_probe *probe);

/* Empty before the first `on_facts`. */
const kvr_facts *kvr_probe_facts(const kvr_probe *probe);

/* NULL, or why the engine is down or not yet set up. */
const char *kvr_probe_error(const kvr_probe *probe);

/* What the last poll gave. */
const kvr_engine_load *kvr_probe_load(const kvr_probe *probe);

const kvr_url *kvr_probe_url(const kvr_probe *probe);

/* The Authorization line for kvroute's own calls, or an empty text. */
kvr_text kvr_probe_authorization(const kvr_probe *probe);

/* Another request to the engine failed. If it was unreachable, `on_health` runs before this
 * returns. Either way its health is checked soon. */
void kvr_probe_suspect(kvr_probe *probe, const kvr_http_response *failure);

/* Whether it is down because its health check gets no answer at all. */
bool kvr_probe_is_frozen(const kvr_probe *probe);

/* Whether it is down, but might still serve a request: it is paused, or it accepts connections and
 * fails its health check. */
bool kvr_probe_may_serve(const kvr_probe *probe);

/* Returns the time as of which its models are known, or infinity while it is down. If that is
 * before `since_s`, it asks for them again, less than once a second. */
double kvr_probe_refresh(kvr_probe *probe, double since_s);

#endif
