#include "io/net/resolver.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/loop/thread_job.h"

struct kvr_lookup {
    kvr_thread_job *job;
    void (*done)(void *context, const kvr_sockaddrs *addresses);
    void *context;
};

typedef struct {
    kvr_address address;
    kvr_sockaddrs addresses;
} question;

static void resolve(const kvr_address *address, int flags, kvr_sockaddrs *addresses) {
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    struct addrinfo *found;
    *addresses = (kvr_sockaddrs){.failure = getaddrinfo(address->host, port, &hints, &found)};
    if (addresses->failure) {
        return;
    }
    for (struct addrinfo *at = found; at && addresses->count < KVR_MAX_HOST_ADDRESSES;
         at = at->ai_next) {
        if (at->ai_addrlen <= sizeof(kvr_sockaddr)) {
            memcpy(&addresses->items[addresses->count++], at->ai_addr, at->ai_addrlen);
        }
    }
    freeaddrinfo(found);
}

bool kvr_places_of_number(const kvr_address *address, kvr_sockaddrs *addresses) {
    resolve(address, AI_NUMERICHOST, addresses);
    return addresses->count > 0;
}

static void answer(void *data) {
    question *asked = data;
    resolve(&asked->address, 0, &asked->addresses);
}

static void on_answered(void *context, const void *data) {
    static const kvr_sockaddrs lost = {.failure = EAI_AGAIN};
    kvr_lookup lookup = *(kvr_lookup *)context;
    free(context);
    lookup.done(lookup.context, data ? &((const question *)data)->addresses : &lost);
}

kvr_lookup *kvr_lookup_start(struct event_base *base, const kvr_address *address,
                             void (*done)(void *context, const kvr_sockaddrs *addresses),
                             void *context) {
    kvr_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup) {
        return NULL;
    }
    question asked = {.address = *address};
    kvr_thread_job_task task = {&asked, sizeof asked, answer, on_answered, lookup};
    *lookup = (kvr_lookup){kvr_thread_job_start(base, &task), done, context};
    if (!lookup->job) {
        free(lookup);
        return NULL;
    }
    return lookup;
}

void kvr_lookup_cancel(kvr_lookup *lookup) {
    if (lookup) {
        kvr_thread_job_cancel(lookup->job);
        free(lookup);
    }
}
