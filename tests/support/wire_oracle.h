/* wire_oracle.h: holds the decoder to msgpack-c's plain one, and its tuned paths to its plain ones.
 */
#ifndef KVR_SUPPORT_WIRE_ORACLE_H
#define KVR_SUPPORT_WIRE_ORACLE_H

#include "kvroute.h"

/* Takes any bytes. Returns NULL, or the first disagreement.
 * It also checks that what decodes survives both encodings. */
const char *check_payload(kvr_text payload);

/* Reads the bytes as an array's members with each tuned loop, and with the cursor. */
const char *check_integers(kvr_text bytes);

#endif
