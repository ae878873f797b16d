/* store_url.h: where the Valkey or Redis server is that replicas share their load through. */
#ifndef KVR_HA_SHARED_LOAD_STORE_URL_H
#define KVR_HA_SHARED_LOAD_STORE_URL_H

#include "io/net/address.h"

enum { KVR_MAX_STORE_WORD_BYTES = 1024 };

typedef struct {
    kvr_address address;
    bool tls;
    char ca_file[KVR_MAX_STORE_WORD_BYTES + 1];  /* empty means the system's authorities */
    char user[KVR_MAX_STORE_WORD_BYTES + 1];     /* may be empty */
    char password[KVR_MAX_STORE_WORD_BYTES + 1]; /* likewise */
    char channel[KVR_MAX_STORE_WORD_BYTES + 1];
} kvr_store_url;

/* Reads "redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/CHANNEL][?QUERY]". The error quotes none of it,
 * as any part of a malformed one may be a password. */
kvr_status kvr_store_url_parse(const char *text, kvr_store_url *url, kvr_error *error);

#endif
