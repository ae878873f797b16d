/* dns.h: asks DNS for every address of a name.
 *
 * It uses the C library's resolver, which repeats a truncated query over
 * TCP. libevent 2.1's does not, and keeps only 32 addresses. */
#ifndef KVR_FLEET_DISCOVERY_DNS_H
#define KVR_FLEET_DISCOVERY_DNS_H

#include <netinet/in.h>

#include "io/net/address.h"

enum { KVR_MAX_DNS_ADDRESSES = 4096 }; /* more A records do not fit in a DNS message */

typedef enum {
    KVR_DNS_FAILED, /* no server gave a usable answer */
    KVR_DNS_FOUND,
    KVR_DNS_NONE /* the name does not exist, or has no address */
} kvr_dns_result;

/* Plain data. Set the first two, and zero the rest. */
typedef struct {
    kvr_address name;
    struct sockaddr_in resolver; /* zeroed for those in /etc/resolv.conf */
    kvr_dns_result result;
    int family; /* AF_INET or AF_INET6 */
    uint32_t count;
    unsigned char addresses[KVR_MAX_DNS_ADDRESSES][sizeof(struct in6_addr)];
} kvr_dns_query;

/* Blocks. It asks for IPv6 addresses only if there is no IPv4 one, as a pod with both is still one
 * engine. */
void kvr_dns_ask(kvr_dns_query *query);

#endif
