/* decoder.h: what the decoder offers inside the project, beyond kvroute.h. */
#ifndef KVR_WIRE_DECODER_H
#define KVR_WIRE_DECODER_H

#include "kvroute.h"

/* Turns off vector instructions and the reuse of shapes. Tests hold both ways to one result. */
void kvr_decoder_make_plain(kvr_decoder *decoder);

/* Finds a batch's rank without reading its events. False if it names none, or is no batch. */
bool kvr_payload_rank(kvr_text payload, uint32_t *dp_rank);

/* The same from its last few bytes, for the usual form of batch alone. It takes no time, but can be
 * fooled by a payload that is no batch. */
bool kvr_payload_rank_hint(kvr_text payload, uint32_t *dp_rank);

#endif
