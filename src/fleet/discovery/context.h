/* context.h: what every source of workers shares, and turning an address into a worker's spec. */
#ifndef KVR_FLEET_DISCOVERY_CONTEXT_H
#define KVR_FLEET_DISCOVERY_CONTEXT_H

#include "fleet/discovery/dns.h"
#include "fleet/fleet.h"

enum { KVR_DNS_RESULT_COUNT = KVR_DNS_NONE + 1 };

/* How a list or a watch of the Kubernetes API ended. */
typedef enum {
    KVR_KUBE_OK,
    KVR_KUBE_EXPIRED, /* its version is too old, so the objects are listed again */
    KVR_KUBE_UNAUTHORIZED,
    KVR_KUBE_FORBIDDEN,
    KVR_KUBE_NOT_FOUND,
    KVR_KUBE_FAILED,
    KVR_KUBE_RESULT_COUNT
} kvr_kube_result;

/* A reload may change the settings between two requests. */
typedef struct {
    struct event_base *base;
    kvr_fleet *fleet;
    double interval_s;
    struct sockaddr_in resolver;
    char *account; /* the directory of the service account's token, ca.crt and namespace */
    uint64_t lookups[KVR_DNS_RESULT_COUNT];
    uint64_t kube_requests[KVR_KUBE_RESULT_COUNT];
} kvr_discovery_context;

/* If `*url`, an address of a spec, has the host `name`, gives it the host `ip` instead, and adds
 * `port_offset` to its port. False if memory ran out. */
bool kvr_replace_host(char **url, const char *name, const char *ip, uint32_t port_offset);

/* Makes `*kept` a copy of `spec`. False if memory ran out, which changes nothing. */
bool kvr_replace_spec(kvr_spec *kept, const kvr_spec *spec);

#endif
