/* dns_name.h: one DNS name, looked up again and again, and the workers that it stands for. */
#ifndef KVR_FLEET_DISCOVERY_DNS_NAME_H
#define KVR_FLEET_DISCOVERY_DNS_NAME_H

#include "core/base/log.h"
#include "fleet/discovery/context.h"

/* It is open for reading. */
typedef struct {
    kvr_discovery_context *context;
    kvr_spec spec;
    kvr_url url;
    struct event *timer;
    struct kvr_thread_job *job;
    bool answered;          /* a lookup has ended, well or badly */
    uint32_t empty_answers; /* answers in a row with no address */
    uint32_t address_count;
    uint64_t digest; /* of those addresses */
    kvr_limiter limiter;
} kvr_dns_name;

/* `spec` has passed kvr_discovery_check_spec. NULL if memory ran out. */
kvr_dns_name *kvr_dns_name_new(kvr_discovery_context *context, const kvr_spec *spec);

/* Takes a spec with the same URL, and looks the name up again. False if memory ran out. */
bool kvr_dns_name_edit(kvr_dns_name *name, const kvr_spec *spec);

/* With `remove_workers`, its workers leave the fleet. */
void kvr_dns_name_free(kvr_dns_name *name, bool remove_workers);

#endif
