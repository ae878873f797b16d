/* tokens.h: the tokens in an engine's reply to /render or /tokenize. */
#ifndef KVR_FLEET_PROBE_TOKENS_H
#define KVR_FLEET_PROBE_TOKENS_H

#include "io/json/reader.h"

/* Replaces the content of `tokens`. Of several prompts it reads the first. False if the reply has
 * no tokens. */
bool kvr_tokens_read(kvr_tokens *tokens, kvr_text reply);

/* Whether a status says that the engine has no such route, or has it turned off. */
bool kvr_lacks_route(int status);

#endif
