/* sockets.h: what a process's ZMQ sockets share: one context, on one event loop. */
#ifndef KVR_IO_ZMQ_SOCKETS_H
#define KVR_IO_ZMQ_SOCKETS_H

#include "kvroute.h"

struct event_base;
typedef struct kvr_sockets kvr_sockets;

/* Also raises the process's soft limit on descriptors to its hard one, since a source takes four.
 * NULL if memory or descriptors ran out. */
kvr_sockets *kvr_sockets_new(struct event_base *base);

/* Close every source, listener and publisher first, and free the event loop after. Accepts NULL. */
void kvr_sockets_free(kvr_sockets *sockets);

/* For takeover.c, on the main loop. Two processes cannot share a ZMQ endpoint, so the new one
 * defers its binds, and resumes them when it tells the old one to unbind all. Senders then
 * reconnect. */
void kvr_sockets_defer_binds(void);
void kvr_sockets_resume_binds(void);
void kvr_sockets_unbind_all(void);

/* KVR_EINVAL, with the reason, unless `endpoint` is tcp://HOST:PORT or ipc://PATH. Only one to
 * `bind` may have * for its host, or * or 0 for its port. Opens nothing and resolves no name. */
kvr_status kvr_endpoint_check(const char *endpoint, bool bind, kvr_error *error);

#endif
