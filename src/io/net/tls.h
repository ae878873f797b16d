/* tls.h: what TLS connections share: a server's certificate, and a client's trusted authorities.
 * Files are read again when they change. Any thread may use these. conn.h has the connections. */
#ifndef KVR_IO_NET_TLS_H
#define KVR_IO_NET_TLS_H

#include "kvroute.h"

struct ssl_st;
typedef struct kvr_certificate kvr_certificate;

/* Reads a PEM chain and its key. If new files prove bad, it logs why and keeps the old ones. With
 * both paths NULL it makes a self-signed certificate. NULL on failure. */
kvr_certificate *kvr_certificate_new(const char *chain_path, const char *key_path,
                                     kvr_error *error);

/* Open connections do not need it. Accepts NULL. */
void kvr_certificate_free(kvr_certificate *certificate);

/* When it expires, in seconds since 1970. */
double kvr_certificate_expiry_s(kvr_certificate *certificate);

/* Fails unless the file holds PEM certificates. The error names the path. */
kvr_status kvr_ca_file_check(const char *path, kvr_error *error);

/* ---- For conn.c. Each returns NULL on failure ---- */

/* `alpn` is static. */
struct ssl_st *kvr_tls_server_session(kvr_certificate *certificate, const char *alpn);

/* It verifies that the server is `host`. An empty `ca_file` means the system's authorities. */
struct ssl_st *kvr_tls_client_session(const char *host, const char *ca_file, kvr_error *error);

/* Static words for the oldest error in OpenSSL's queue, which it empties. */
const char *kvr_tls_take_error(void);

#endif
