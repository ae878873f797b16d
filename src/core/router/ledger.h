/* ledger.h: the load that tries put on workers. A reservation is booked once, leaves the pending
 * prefill at its first output, and is released once: by its caller, by time, with its job or with
 * its worker. If it was sent, its release runs `finish`. */
#ifndef KVR_CORE_ROUTER_LEDGER_H
#define KVR_CORE_ROUTER_LEDGER_H

#include "core/router/router.h"

/* What a NULL outcome stands for. */
extern const kvr_job_outcome kvr_success;

/* Books the job on the decision's chosen worker, leaves its trails there as a guess, and sets
 * `reservation_id`. */
kvr_status kvr_ledger_book(kvr_job *job, kvr_decision *decision);

/* Lowers a reservation's pending prefill to at most `tokens_left`. Ignores an unknown id. */
void kvr_ledger_set_prefill(kvr_router *router, uint64_t reservation_id, uint32_t tokens_left);

/* Releases a slice of the overdue reservations. Returns true if more are due. */
bool kvr_ledger_expire(kvr_router *router);

void kvr_ledger_finish_job(kvr_job *job, const kvr_job_outcome *outcome);

/* Finishes the worker's reservations as cancelled, and tells the load watcher nothing. */
void kvr_ledger_finish_worker(kvr_worker *worker);

/* Releases the job's reservations, and tells nobody. */
void kvr_ledger_drop_job(kvr_job *job);

#endif
