/* batch_text.h: event batches as text, to write them and to compare them. */
#ifndef KVR_SUPPORT_BATCH_TEXT_H
#define KVR_SUPPORT_BATCH_TEXT_H

#include "core/base/buf.h"

/* Appends the msgpack of `json`, which uses ' for its quotes. The string "bin:HEX" becomes bytes,
 * and "u64:DIGITS" an integer too large for JSON. */
void pack_json(kvr_buf *out, const char *json);

void unhex(kvr_buf *out, const char *digits);

/* Appends all that the events mean, such as "stored [1,2] tokens=[7,8] size=1; cleared".
 * What is absent is left out, and a fault shows as the field that it names. */
void describe_events(kvr_buf *out, const kvr_batch *batch);

#endif
