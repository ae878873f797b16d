#include "io/net/resolver.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/loop/thread_job.h"

struct kvr_lookup {
    kvr_errand *errand;
    void (*done)(void *context, const kvr_places *places);
    void *context;
};

typedef struct {
    kvr_address address;
    kvr_places places;
} question;

static void resolve(const kvr_address *address, int flags, kvr_places *places) {
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    struct addrinfo *found;
    *places = (kvr_places){.failure = getaddrinfo(address->host, port, &hints, &found)};
    if (places->failure) {
        return;
    }
    for (struct addrinfo *at = found; at && places->count < KVR_MAX_HOST_PLACES; at = at->ai_next) {
        if (at->ai_addrlen <= sizeof(kvr_place)) {
            memcpy(&places->items[places->count++], at->ai_addr, at->ai_addrlen);
        }
    }
    freeaddrinfo(found);
}

bool kvr_places_of_number(const kvr_address *address, kvr_places *places) {
    resolve(address, AI_NUMERICHOST, places);
    return places->count > 0;
}

static void answer(void *data) {
    question *asked = data;
    resolve(&asked->address, 0, &asked->places);
}

static void on_answered(void *context, const void *data) {
    static const kvr_places lost = {.failure = EAI_AGAIN};
    kvr_lookup lookup = *(kvr_lookup *)context;
    free(context);
    lookup.done(lookup.context, data ? &((const question *)data)->places : &lost);
}

kvr_lookup *kvr_lookup_start(struct event_base *base, const kvr_address *address,
                             void (*done)(void *context, const kvr_places *places), void *context) {
    kvr_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup) {
        return NULL;
    }
    question asked = {.address = *address};
    kvr_errand_task task = {&asked, sizeof asked, answer, on_answered, lookup};
    *lookup = (kvr_lookup){kvr_errand_start(base, &task), done, context};
    if (!lookup->errand) {
        free(lookup);
        return NULL;
    }
    return lookup;
}

void kvr_lookup_cancel(kvr_lookup *lookup) {
    if (lookup) {
        kvr_errand_cancel(lookup->errand);
        free(lookup);
    }
}
