/* transfer.h: kvr_worker_save and kvr_worker_restore in steps of well under a millisecond, for a
 * caller whose loop must go on. Free each before its router. */
#ifndef KVR_ROUTER_TRANSFER_H
#define KVR_ROUTER_TRANSFER_H

#include "core/base/buf.h"

typedef struct kvr_saving kvr_saving;

/* It will give the worker as it is now, whatever events come between the steps. If the worker is
 * emptied or removed meanwhile, it gives a part of that. NULL if memory ran out. */
kvr_saving *kvr_saving_new(kvr_worker *worker);

/* Appends the next piece, and returns true while more is left. `out` fails if memory ran out. */
bool kvr_saving_step(kvr_saving *saving, kvr_buf *out);

/* Accepts NULL. */
void kvr_saving_free(kvr_saving *saving);

typedef struct kvr_restoring kvr_restoring;

/* It borrows `saved`, and leaves the worker alone until the end. NULL if memory ran out. */
kvr_restoring *kvr_restoring_new(kvr_worker *worker, kvr_text saved, double age_s);

/* Returns true while more is left. */
bool kvr_restoring_step(kvr_restoring *restoring);

/* Does what is left, and hands the result to the worker. It fails as kvr_worker_restore does, and
 * for a NULL as if memory had run out. */
kvr_status kvr_restoring_finish(kvr_restoring *restoring, kvr_worker *worker, kvr_error *error);

/* Accepts NULL, and one that has not finished. */
void kvr_restoring_free(kvr_restoring *restoring);

#endif
