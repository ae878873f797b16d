/* keys.h: clients' API keys, and the tenant that each stands for. Only digests are kept. */
#ifndef KVR_DISPATCH_KEYS_H
#define KVR_DISPATCH_KEYS_H

#include "io/http/headers.h"

typedef struct kvr_keys kvr_keys;

/* Reads a file with a key and a tenant on each line. NULL on failure: the error gives the file and
 * the line, and never quotes a key. */
kvr_keys *kvr_keys_load(const char *path, kvr_error *error);

/* Accepts NULL. */
void kvr_keys_free(kvr_keys *keys);

/* Exchanges their contents, so that a reload changes nobody's pointer. */
void kvr_keys_swap(kvr_keys *a, kvr_keys *b);

size_t kvr_keys_count(const kvr_keys *keys);

/* The tenant of the request's bearer token or x-api-key, or NULL: answer 401. It lasts until the
 * next swap. The time that it takes does not depend on how much of a key is right. */
const char *kvr_keys_tenant(const kvr_keys *keys, kvr_http_headers headers);

/* Whether a header can carry a key. With keys in use, neither Lua nor an engine may see it. */
bool kvr_keys_is_key_header(kvr_text name);

#endif
