/* service.h: one DNS name, looked up again and again, and the workers that it stands for. */
#ifndef KVR_DISCOVERY_SERVICE_H
#define KVR_DISCOVERY_SERVICE_H

#include "core/base/log.h"
#include "fleet/discovery/dns.h"
#include "fleet/fleet.h"

enum { KVR_DNS_RESULT_COUNT = KVR_DNS_NONE + 1 };

/* What all services share. It may change between lookups. */
typedef struct {
    struct event_base *base;
    kvr_fleet *fleet;
    double interval_s;
    struct sockaddr_in resolver;
    uint64_t lookups[KVR_DNS_RESULT_COUNT];
} kvr_service_context;

/* It is open for reading. */
typedef struct {
    kvr_service_context *context;
    kvr_spec spec;
    kvr_url url;
    struct event *timer;
    struct kvr_errand *errand;
    bool answered;    /* a lookup has ended, well or badly */
    uint32_t denials; /* answers in a row with no address */
    uint32_t address_count;
    uint64_t digest; /* of those addresses */
    kvr_limiter limiter;
} kvr_service;

/* `spec` has passed kvr_discovery_check_spec. NULL if memory ran out. */
kvr_service *kvr_service_new(kvr_service_context *context, const kvr_spec *spec);

/* Takes a spec with the same URL, and looks the name up again. False if memory ran out. */
bool kvr_service_edit(kvr_service *service, const kvr_spec *spec);

/* With `dismiss`, its workers leave the fleet. */
void kvr_service_free(kvr_service *service, bool dismiss);

#endif
