/* resolver.h: turning a host name into addresses without blocking the loop.
 *
 * It runs getaddrinfo on a short-lived thread, so names mean what they mean to curl on the same
 * machine, whatever nsswitch.conf says. */
#ifndef KVR_IO_NET_RESOLVER_H
#define KVR_IO_NET_RESOLVER_H

#include <netinet/in.h>

#include "io/net/address.h"

enum { KVR_MAX_HOST_ADDRESSES = 8 };

struct event_base;
typedef struct kvr_lookup kvr_lookup;

typedef union {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
} kvr_sockaddr;

typedef struct {
    int failure; /* for gai_strerror, if there is no address */
    uint32_t count;
    kvr_sockaddr items[KVR_MAX_HOST_ADDRESSES];
} kvr_sockaddrs;

/* False unless the host is a number, which needs no lookup. */
bool kvr_places_of_number(const kvr_address *address, kvr_sockaddrs *addresses);

/* The lookup is no more when `done` runs. NULL if resources ran out. */
kvr_lookup *kvr_lookup_start(struct event_base *base, const kvr_address *address,
                             void (*done)(void *context, const kvr_sockaddrs *addresses),
                             void *context);

/* Accepts NULL. */
void kvr_lookup_cancel(kvr_lookup *lookup);

#endif
