/* dispatch.h: takes each request from its body to its outcome, with no client socket. Ports reach
 * it through the messages of port.h. Use it from the router's thread alone. */
#ifndef KVR_DISPATCH_DISPATCH_H
#define KVR_DISPATCH_DISPATCH_H

#include "core/base/prom.h"
#include "dispatch/decisions.h"
#include "dispatch/keys.h"
#include "dispatch/port.h"
#include "dispatch/tokens/options.h"
#include "fleet/metrics.h"

/* What it points to outlives dispatch. Zero is the default of what follows `decisions`. */
typedef struct {
    struct event_base *base;
    kvr_router *router;
    kvr_fleet *fleet;
    kvr_decisions *decisions;
    const kvr_keys *keys; /* NULL asks for none */
    const char
        *routing_group;    /* of the workers that requests with a body go to; NULL is "default" */
    double first_output_s; /* a try with no output by then moves to another worker; 0 is never */
    bool strips_transfer_fields; /* even while no worker has a role */
    kvr_token_options tokens;
} kvr_dispatch_options;

/* NULL if memory ran out. */
kvr_dispatch *kvr_dispatch_new(const kvr_dispatch_options *options);

/* Ends the tickets that are left. Free the ports first, and the fleet after. Accepts NULL. */
void kvr_dispatch_free(kvr_dispatch *dispatch);

/* Applies the deadlines that have passed by `now_s`. A timer calls it four times a second. */
void kvr_dispatch_check_deadlines(kvr_dispatch *dispatch, double now_s);

/* Reconsiders the held requests for a moment, and returns true if more of that is due. A task calls
 * it while any are held. */
bool kvr_dispatch_release_held(kvr_dispatch *dispatch);

/* ---- series.c ---- */

/* The kvroute_proxy_* series: those by instance, and the rest. */
extern const kvr_instance_families kvr_dispatch_families;
void kvr_dispatch_write_totals(const kvr_dispatch *dispatch, kvr_prom *prom);

/* NULL, or static text that says how the instance's hits fall short of the predictions. */
const char *kvr_dispatch_warning(const kvr_instance *instance);

/* Totals since the start. */
kvr_hit_totals kvr_dispatch_get_hits(const kvr_dispatch *dispatch);

#endif
