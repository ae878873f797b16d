/* json_oracle.h: holding src/io/json to jansson, and its kernels to the plain cursor, on any input.
 * Each returns NULL, or the disagreement. */
#ifndef KVR_SUPPORT_JSON_ORACLE_H
#define KVR_SUPPORT_JSON_ORACLE_H

#include "kvroute.h"

/* Both accept `input` or both refuse it, and a copy through the cursor and the writer has the same
 * values. */
const char *json_check_document(kvr_text input);

/* Every kernel reads `input` as tokens and as hashes with the same values or the same message. */
const char *json_check_arrays(kvr_text input, size_t limit);

/* Written as a string, `bytes` is valid JSON, and unchanged if it was UTF-8. */
const char *json_check_string(kvr_text bytes);

#endif
