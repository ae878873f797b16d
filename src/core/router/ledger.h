/* ledger.h: the load that requests in flight put on workers. Each is booked once, eased at its
 * first output, and released once: by its caller, by time, or with its worker. */
#ifndef KVR_ROUTER_LEDGER_H
#define KVR_ROUTER_LEDGER_H

#include "core/router/router.h"

/* Books the decision's request on its chosen worker, leaves the last lookup's prompt there as a
 * guess, and sets `reservation_id`. */
kvr_status kvr_ledger_book(kvr_router *router, const kvr_request *request, kvr_decision *decision);

/* Releases a slice of the overdue reservations. Returns true if more are due. */
bool kvr_ledger_expire(kvr_router *router);

/* Drops the worker's reservations, and tells nobody. */
void kvr_ledger_drop_worker(kvr_worker *worker);

#endif
