/* integers.h: tuned loops for long arrays of integers, which are most of a stream's bytes.
 * A reader takes as many of the `count` members as it can, and returns how many. It stops at any
 * form that engines seldom send, and near the input's end, and leaves those to the cursor. */
#ifndef KVR_WIRE_INTEGERS_H
#define KVR_WIRE_INTEGERS_H

#include "wire/cursor.h"

enum { KVR_TOKEN_BYTES = 5 }; /* the most that a token takes */

typedef size_t (*kvr_token_reader)(kvr_cursor *cursor, uint32_t *tokens, size_t count);

/* The fastest that this processor can run. */
kvr_token_reader kvr_token_reader_best(void);

size_t kvr_tokens_read_portable(kvr_cursor *cursor, uint32_t *tokens, size_t count);
size_t kvr_hashes_read(kvr_cursor *cursor, uint64_t *hashes, size_t count);

/* Writes each token in its shortest form, and returns the size. `out` needs KVR_TOKEN_BYTES for
 * each. */
size_t kvr_tokens_write(char *out, const uint32_t *tokens, size_t count);

#endif
