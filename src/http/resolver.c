#include "http/resolver.h"

#include <event2/event.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The thread and the loop share only a socket pair, so either can go first. */
struct kvr_lookup {
    int fd;
    struct event *answered;
    void (*done)(void *context, const kvr_places *places);
    void *context;
};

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

static void *answer(void *argument) {
    int fd = (int)(intptr_t)argument;
    kvr_address address;
    if (recv(fd, &address, sizeof address, 0) == sizeof address) {
        kvr_places places;
        resolve(&address, 0, &places);
        send(fd, &places, sizeof places, MSG_NOSIGNAL);
    }
    close(fd);
    return NULL;
}

/* The thread starts with every signal blocked, as they are all meant for the loop's. */
static bool spawn(int fd) {
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    void *argument = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
    bool started = pthread_create(&thread, NULL, answer, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
    }
    return started;
}

static void on_answered(int fd, short what, void *context) {
    (void)what;
    kvr_lookup lookup = *(kvr_lookup *)context;
    kvr_places places;
    if (recv(fd, &places, sizeof places, MSG_DONTWAIT) != sizeof places) {
        places = (kvr_places){.failure = EAI_AGAIN};
    }
    kvr_lookup_cancel(context);
    lookup.done(lookup.context, &places);
}

kvr_lookup *kvr_lookup_start(struct event_base *base, const kvr_address *address,
                             void (*done)(void *context, const kvr_places *places), void *context) {
    int ends[2];
    kvr_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        free(lookup);
        return NULL;
    }
    *lookup = (kvr_lookup){ends[0], event_new(base, ends[0], EV_READ, on_answered, lookup), done,
                           context};
    if (!lookup->answered || event_add(lookup->answered, NULL) != 0 ||
        send(ends[0], address, sizeof *address, MSG_DONTWAIT) < 0 || !spawn(ends[1])) {
        close(ends[1]);
        kvr_lookup_cancel(lookup);
        return NULL;
    }
    return lookup;
}

void kvr_lookup_cancel(kvr_lookup *lookup) {
    if (!lookup) {
        return;
    }
    if (lookup->answered) {
        event_free(lookup->answered);
    }
    close(lookup->fd);
    free(lookup);
}
