/* takeover.h: a new process takes over the ports of an old one, with no refused connection.
 *
 * The two meet at a Unix socket. The old one passes its listening sockets, and goes on accepting
 * until the new one says that it is ready. If the new one dies first, nothing has changed. */
#ifndef KVR_IO_NET_TAKEOVER_H
#define KVR_IO_NET_TAKEOVER_H

#include "kvroute.h"

struct event_base;
typedef struct kvr_takeover kvr_takeover;

/* Call it before any acceptor is made. If a process serves at `path`, this waits a few seconds at
 * most for its sockets. `on_replaced` runs when a later process has taken this one's ports, whose
 * acceptors are then closed: drain, and exit. NULL on failure. */
kvr_takeover *kvr_takeover_open(struct event_base *base, const char *path,
                                void (*on_replaced)(void *context), void *context,
                                kvr_error *error);

/* Whether an old process still serves the ports, and can be asked for its state through them. */
bool kvr_takeover_has_predecessor(const kvr_takeover *takeover);

/* Call it once this process is ready. It starts accepting, tells any old process to stop, and
 * serves at the path for the next one. A failure only means that no later process can take over. */
kvr_status kvr_takeover_complete(kvr_takeover *takeover, kvr_error *error);

/* Accepts NULL. */
void kvr_takeover_free(kvr_takeover *takeover);

#endif
