/* tally.h: counts of refused events by reason, with a bounded number of reasons. */
#ifndef KVR_CORE_BASE_TALLY_H
#define KVR_CORE_BASE_TALLY_H

#include "core/base/array.h"
#include "kvroute.h"

typedef KVR_ARRAY(kvr_refusal) kvr_tally;

/* Counts one event, and returns the row that took it. The tally keeps its own copy of a reason,
 * cut to 64 bytes. Past KVR_MAX_REASONS, new reasons share the row "other". NULL if memory ran out.
 */
const kvr_refusal *kvr_tally_add(kvr_tally *tally, const char *reason);

void kvr_tally_free(kvr_tally *tally);

#endif
