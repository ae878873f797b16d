#include "discovery/dns.h"

#include <arpa/nameser.h>
#include <netdb.h>
#include <resolv.h>

#include "base/array.h"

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

static kvr_dns_result search(res_state state, kvr_dns_query *query, int family) {
    unsigned char answer[NS_MAXMSG];
    ns_type type = family == AF_INET ? ns_t_a : ns_t_aaaa;
    query->family = family;
    int size = res_nsearch(state, query->name.host, ns_c_in, (int)type, answer, sizeof answer);
    if (size >= 0) {
        return read_answer(query, answer, KVR_MIN(size, NS_MAXMSG), type);
    }
    bool denied = state->res_h_errno == HOST_NOT_FOUND || state->res_h_errno == NO_DATA;
    return denied ? KVR_DNS_NONE : KVR_DNS_FAILED;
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
    query->result = search(&state, query, AF_INET);
    if (query->result == KVR_DNS_NONE) {
        query->result = search(&state, query, AF_INET6);
    }
    res_nclose(&state);
}
