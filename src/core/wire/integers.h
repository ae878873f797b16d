/* integers.h: tuned loops for long arrays of integers, which are most of a stream's bytes.
 * A reader takes as many of the `count` members as it can, and returns how many. It stops at any
 * form that engines seldom send, and near the input's end, and leaves those to the cursor.
 * It may write to any of the `count` places. */
#ifndef KVR_CORE_WIRE_INTEGERS_H
#define KVR_CORE_WIRE_INTEGERS_H

#include "core/wire/cursor.h"

enum { KVR_TOKEN_BYTES = 5 /* the most that a token takes */, KVR_MAX_TOKEN_READERS = 3 };

typedef size_t (*kvr_token_reader)(kvr_cursor *cursor, uint32_t *tokens, size_t count);

/* Lists the readers that this processor can run, fastest first, and returns how many. */
size_t kvr_token_readers(kvr_token_reader readers[KVR_MAX_TOKEN_READERS]);

size_t kvr_tokens_read_portable(kvr_cursor *cursor, uint32_t *tokens, size_t count);
size_t kvr_hashes_read(kvr_cursor *cursor, uint64_t *hashes, size_t count);

/* Writes each token in its shortest form, and returns the size. `out` needs KVR_TOKEN_BYTES for
 * each. */
size_t kvr_tokens_write(char *out, const uint32_t *tokens, size_t count);

#endif
