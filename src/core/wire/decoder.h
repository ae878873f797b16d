/* decoder.h: what the decoder offers inside the project, beyond kvroute.h. */
#ifndef KVR_CORE_WIRE_DECODER_H
#define KVR_CORE_WIRE_DECODER_H

#include "kvroute.h"

/* Turns off vector instructions and the reuse of shapes. Tests hold both ways to one result. */
void kvr_decoder_make_plain(kvr_decoder *decoder);

#endif
