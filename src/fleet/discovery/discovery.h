/* discovery.h: keeps one worker in the fleet for each address of a DNS name, and for each pod of a
 * Kubernetes InferencePool, label selector or Service. */
#ifndef KVR_FLEET_DISCOVERY_DISCOVERY_H
#define KVR_FLEET_DISCOVERY_DISCOVERY_H

#include "core/base/prom.h"
#include "fleet/fleet.h"

typedef struct kvr_discovery kvr_discovery;

/* The first two outlive the discovery. The rest is copied. */
typedef struct {
    struct event_base *base;
    kvr_fleet *fleet;
    /* Each has a DNS name as its URL's host, or a URL as in kube_url.h. An event endpoint at that
     * name, or at "pod", moves to each address. */
    const kvr_spec *specs;
    size_t spec_count;              /* may be 0 */
    double interval_s;              /* 0 is 5 */
    const char *resolver;           /* "IPV4[:PORT]", or NULL for those in /etc/resolv.conf */
    const char *kubernetes_account; /* the service account's directory; NULL is a pod's own */
} kvr_discovery_options;

/* Each checks one option, and asks no resolver. */
kvr_status kvr_discovery_check_spec(const kvr_spec *spec, kvr_error *error);
kvr_status kvr_discovery_check_resolver(const char *resolver, kvr_error *error);

/* Starts the first lookups. NULL on failure. */
kvr_discovery *kvr_discovery_new(const kvr_discovery_options *options, kvr_error *error);

/* Takes the options of a reloaded configuration. Names that stay keep their workers, and the
 * workers of the others leave. An invalid option changes nothing. */
kvr_status kvr_discovery_update(kvr_discovery *discovery, const kvr_discovery_options *options,
                                kvr_error *error);

/* True once the first lookup or list of each spec given at the start has ended, well or badly. */
bool kvr_discovery_ready(const kvr_discovery *discovery);

/* The priority of a followed pool's InferenceObjective, or 0 if there is none of that name. */
double kvr_discovery_priority(const kvr_discovery *discovery, kvr_text objective);

void kvr_discovery_write_metrics(const kvr_discovery *discovery, kvr_prom *prom);

/* Its workers stay in the fleet. Accepts NULL. */
void kvr_discovery_free(kvr_discovery *discovery);

#endif
