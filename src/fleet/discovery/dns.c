#include "fleet/discovery/dns.h"

#include <arpa/nameser.h>
#include <netdb.h>
#include <resolv.h>

#include "core/base/array.h"
#include "core/base/clock.h"

enum { TIMEOUT_S = 2, TRIES = 2 };

static kvr_dns_result read_answer(kvr_dns_query *query, const unsigned char *bytes, int size,
                                  ns_type type) {
    ns_msg message;
    if (ns_initparse(bytes, size, &message) != 0 || ns_msg_getflag(message, ns_f_tc)) {
        return KVR_DNS_FAILED;
    }
    size_t address_size = type == ns_t_a ? sizeof(struct in_addr) : sizeof(struct in6_addr);
    for (int i = 0; i < ns_msg_count(message, ns_s_an); i++) {
        ns_rr record;
        if (ns_parserr(&message, ns_s_an, i, &record) != 0) {
            return KVR_DNS_FAILED;
        }
        if (record.type == type && record.rdlength == address_size &&
            query->count < KVR_MAX_DNS_ADDRESSES) {
            memcpy(query->addresses[query->count++], record.rdata, address_size);
        }
    }
    return query->count > 0 ? KVR_DNS_FOUND : KVR_DNS_NONE;
}

/* With no `domain` it takes the name as given. */
static kvr_dns_result query_domain(res_state state, kvr_dns_query *query, const char *domain,
                                   int family) {
    query->family = family;
    query->count = 0;
    unsigned char answer[NS_MAXMSG];
    ns_type type = query->family == AF_INET ? ns_t_a : ns_t_aaaa;
    int size = res_nquerydomain(state, query->name.host, domain, ns_c_in, (int)type, answer,
                                sizeof answer);
    if (size >= 0) {
        return read_answer(query, answer, KVR_MIN(size, NS_MAXMSG), type);
    }
    bool is_absent = state->res_h_errno == HOST_NOT_FOUND || state->res_h_errno == NO_DATA;
    return is_absent ? KVR_DNS_NONE : KVR_DNS_FAILED;
}

/* Lists the domains to try, in the order of resolv.conf(5). */
static size_t list_domains(res_state state, const char *name, const char *domains[MAXDNSRCH + 1]) {
    size_t dots = 0;
    for (const char *at = name; *at; at++) {
        dots += *at == '.';
    }
    bool absolute = name[strlen(name) - 1] == '.';
    size_t count = 0;
    if (dots >= state->ndots) {
        domains[count++] = NULL;
    }
    for (size_t i = 0; !absolute && i < MAXDNSRCH && state->dnsrch[i]; i++) {
        domains[count++] = state->dnsrch[i];
    }
    if (dots < state->ndots) {
        domains[count++] = NULL;
    }
    return count;
}

/* res_nsearch can report one domain's denial though another timed out, which would pass for the
 * end of every worker. Here a name has no address only if all of its domains say so. */
static kvr_dns_result search(res_state state, kvr_dns_query *query) {
    const char *domains[MAXDNSRCH + 1];
    size_t count = list_domains(state, query->name.host, domains);
    double deadline_s = kvr_now_s() + TIMEOUT_S;
    kvr_dns_result worst = KVR_DNS_NONE;
    for (size_t i = 0; i < count && (worst == KVR_DNS_NONE || kvr_now_s() < deadline_s); i++) {
        kvr_dns_result result = query_domain(state, query, domains[i], AF_INET);
        if (result == KVR_DNS_NONE) {
            result = query_domain(state, query, domains[i], AF_INET6);
        }
        if (result == KVR_DNS_FOUND) {
            return result;
        }
        worst = result == KVR_DNS_FAILED ? result : worst;
    }
    return worst;
}

void kvr_dns_ask(kvr_dns_query *query) {
    struct __res_state state = {0};
    if (res_ninit(&state) != 0) {
        return;
    }
    state.retrans = KVR_MIN(state.retrans, TIMEOUT_S);
    state.retry = KVR_MIN(state.retry, TRIES);
    if (query->resolver.sin_family == AF_INET) {
        state.nsaddr_list[0] = query->resolver;
        state.nscount = 1;
    }
    query->result = search(&state, query);
    res_nclose(&state);
}
