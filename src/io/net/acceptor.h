/* acceptor.h: a TCP port that accepts connections, within the budget of descriptors.
 * All acceptors live on the process's main loop. */
#ifndef KVR_IO_NET_ACCEPTOR_H
#define KVR_IO_NET_ACCEPTOR_H

#include "io/net/address.h"
#include "io/net/descriptors.h"

struct event_base;
typedef struct kvr_acceptor kvr_acceptor;

typedef struct {
    kvr_address address;
    kvr_descriptor_use descriptors;
    /* Takes over `fd`, which is tuned and never blocks. It must not free the acceptor. */
    void (*on_accept)(void *context, int fd);
    /* Descriptors ran out, so clients wait in the kernel's queue. Runs four times a second. */
    void (*on_exhausted)(void *context);
    void *context;
} kvr_acceptor_options;

/* Listens at once. A host name is resolved here, which may block. NULL on failure. */
kvr_acceptor *kvr_acceptor_new(struct event_base *base, const kvr_acceptor_options *options,
                               kvr_error *error);

/* Accepts NULL. */
void kvr_acceptor_free(kvr_acceptor *acceptor);

/* With the port that was bound, if 0 was asked for. */
const kvr_address *kvr_acceptor_address(const kvr_acceptor *acceptor);

/* Accepts the clients that the kernel has already let in, which closing would reset, and closes. */
void kvr_acceptor_stop(kvr_acceptor *acceptor);

/* Whether another process has taken the port over. */
bool kvr_acceptor_was_handed_over(const kvr_acceptor *acceptor);

/* ---- For takeover.c ---- */

enum { KVR_MAX_ACCEPTORS = 16 };

typedef struct {
    int fds[KVR_MAX_ACCEPTORS];
    size_t count;
} kvr_acceptor_sockets;

/* The sockets of the open acceptors, which stay theirs. */
kvr_acceptor_sockets kvr_acceptors_sockets(void);

/* Closes them, and leaves the clients in their queues to the process that shares them. */
void kvr_acceptors_hand_over(void);

/* Takes `sockets` over. A new acceptor for one's address adopts it instead of binding, and accepts
 * nobody until kvr_acceptors_activate, which also closes those that were not adopted. */
void kvr_acceptors_inherit(const kvr_acceptor_sockets *sockets);
void kvr_acceptors_activate(void);

#endif
