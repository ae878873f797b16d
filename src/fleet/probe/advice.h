/* advice.h: whether routing to an engine is exact, and which of its flags would make it so. */
#ifndef KVR_PROBE_ADVICE_H
#define KVR_PROBE_ADVICE_H

#include "fleet/engines/facts.h"

/* Appends a sentence that starts with "exact" or "guessed". */
void kvr_advice_write(kvr_buf *out, const kvr_facts *facts, bool has_events);

#endif
